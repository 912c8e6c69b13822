"""A recorded computation: torch's operations in the order in which they ran, on strided views of numbered buffers.

A graph holds no tensor, so two runs of the same code give equal graphs. It leaves out operations that make views.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class View(NamedTuple):
    """A tensor, as a place in a buffer. The offset and the strides count elements."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """Returns the place after its last element. It must have one."""
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> list[int]:
        """Returns the axes from the outermost in memory to the innermost."""
        return sorted(range(self.rank), key=lambda axis: -self.strides[axis])

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Returns whether the elements fill their memory, with the axes in `order` if that is given."""
        expected = 1
        for axis in reversed(self.order if order is None else order):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def with_axes(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        return View(self.buffer, self.dtype, self.offset, tuple(shape), tuple(strides))

    def permute(self, order: Sequence[int]) -> "View":
        return self.with_axes([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def expand(self, shape: Sequence[int]) -> "View":
        if self.shape == shape:
            return self
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.with_axes(shape, [0] * (len(shape) - self.rank) + own)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape = list(self.shape)
        strides = list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return View(self.buffer, self.dtype, self.offset + start * self.strides[axis], tuple(shape), tuple(strides))

    def split_axis(self, axis: int, sizes: Sequence[int]) -> "View":
        """Returns the view with axes of `sizes` in the place of one. With no sizes, that axis is dropped."""
        axis %= self.rank
        strides = [self.strides[axis] * stride for stride in dense_strides(sizes)]
        return self.with_axes(
            (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
        )

    def unsqueeze(self, *axes: int) -> "View":
        """Returns the view with an axis of size 1 at each of `axes`, which ascend and count the result's axes."""
        shape = list(self.shape)
        strides = list(self.strides)
        for axis in axes:
            shape.insert(axis, 1)
            strides.insert(axis, 0)
        return self.with_axes(shape, strides)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides = [0] * len(shape)
    size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = size
        size *= shape[axis]
    return tuple(strides)


@dataclass(frozen=True)
class Scalar:
    """Stands for a Python float among an operation's arguments. Its value is an input of the program."""

    index: int


@dataclass(frozen=True)
class Opaque:
    """Stands for an object that only torch can read, such as a generator or a sparse tensor."""

    index: int


class Node(NamedTuple):
    """One operation. In its arguments, lists have become tuples."""

    op: Any  # an overload of torch's, `DROPOUT_MASK` or `READ`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Any, ...]  # a new view, an `Opaque`, None for an alias or no tensor, or a value that Python got
    mutated: tuple[View, ...] = ()
    grad_enabled: bool = False  # A recurrent layer keeps more for its backward pass if this is true.

    @property
    def name(self) -> str:
        return self.op if isinstance(self.op, str) else str(self.op.overloadpacket.__name__)

    @property
    def draws(self) -> bool:
        """True if it may draw from one of torch's generators. An extension's operation need not say that it does."""
        if isinstance(self.op, str) or "attention" in self.name:  # On a CPU, torch's fused attention has no dropout.
            return False
        return torch.Tag.nondeterministic_seeded in self.op.tags or self.op.namespace != "aten"


# It fills a view with 0 and 1. Its other arguments are the chance of a 1, the layer's number and a sample's elements.
DROPOUT_MASK = "dropout"
READ = "read"  # Python has read all of a tensor's values. Its output is their list.


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    buffer_bytes: tuple[int, ...]
    inputs: tuple[View, ...]  # Each has a buffer of its own.
    externals: tuple[int, ...]  # the buffers that outlive the computation, such as weights
    results: tuple[View, ...]
    # A graph may be run in two parts, as a module's forward and backward passes are. The second has the later nodes,
    # inputs and results, from these places on.
    second_part: tuple[int, int, int] | None = None

    @functools.cached_property
    def digest(self) -> str:
        """Returns a text that is the same for two graphs only if they are equal, in any process."""
        parts = (self.nodes, self.buffer_bytes, self.inputs, self.externals, self.results, self.second_part)
        return digest_of(parts)


def digest_of(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=12).hexdigest()


def leaves_of(arguments: Any) -> Iterator[Any]:
    """Yields each value in a node's arguments or outputs."""
    if type(arguments) in (tuple, dict):
        for each in arguments.values() if type(arguments) is dict else arguments:
            yield from leaves_of(each)
    else:
        yield arguments


def views_in(arguments: Any) -> list[View]:
    return [each for each in leaves_of(arguments) if type(each) is View]


def map_views(function: Callable[[View], Any], arguments: Any) -> Any:
    kind = type(arguments)
    if kind is tuple:
        return tuple([map_views(function, each) for each in arguments])
    if kind is dict:
        return {name: map_views(function, each) for name, each in arguments.items()}
    return function(arguments) if kind is View else arguments
