"""What the rules write their tasks with. It also knows where each recorded view's elements really lie."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from trainer.native.graph import Graph, Scalar, View, dense_strides, views_in
from trainer.native.planning.expressions import KINDS, Operand, Value, as_dtype, constant, require
from trainer.native.planning.heads import find_heads
from trainer.native.planning.layouts import Layout, order_following
from trainer.native.planning.tasks import Ending, Kernel, Loop, Task, access_of

_LONGEST_ROW = 2**18  # A loop keeps several whole rows for each thread.
_MOST_AXES = 12


class Slice(NamedTuple):
    axis: int
    places: range
    source: View


class Builder:
    """A rule is given its operands where they really lie, and its results as they were recorded.

    It passes each result through `place` before it writes to it.
    """

    def __init__(self, graph: Graph) -> None:
        self.tasks: list[Task] = []
        self.origin = 0
        self.buffer_bytes = list(graph.buffer_bytes)
        # This buffer has a flag that turns the checks off, and then each `Scalar`.
        self.scalars = len(self.buffer_bytes)
        self.buffer_bytes.append(4)
        self.narrowed: set[int] = set()  # the buffers of indices that really hold 32 bits for each
        # Buffers in which torch keeps things for its backward pass, and what a rule keeps in the place of each.
        self.replaced: dict[int, tuple[View, ...]] = {}
        self.heads = {head.product: head for head in find_heads(graph)}
        self._layouts: dict[int, Layout] = {}
        self._moved: dict[int, int] = {}  # the new number of each buffer that is back in its recorded layout
        self._copies: dict[int, dict[tuple[View, tuple[int, ...]], View]] = {}  # of each buffer as it is now
        self._formulas: dict[int, Callable[[View], Value]] = {}  # for values that need no memory, such as zeros
        self._writes: Counter[int] = Counter()  # how many tasks have written each buffer
        self._slices: dict[View, tuple[list[Slice], list[int]]] = {}  # and those counts when they were noted
        self._graph = graph

    # Where values lie.

    def temporary(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
        self.buffer_bytes.append(math.prod(shape) * dtype.itemsize)
        return View(len(self.buffer_bytes) - 1, dtype, 0, tuple(shape), dense_strides(shape, order))

    def covers(self, view: View) -> bool:
        """Returns whether the view has each element of its buffer once."""
        return view.numel * view.dtype.itemsize == self.buffer_bytes[view.buffer] and view.is_dense()

    def locate(self, view: View) -> View:
        """Returns where the elements of a recorded view lie. If no strides can say that, it copies the buffer."""
        layout = self._layouts.get(view.buffer)
        return (layout and view.numel and layout.translate(view)) or self.as_recorded(view)

    def as_recorded(self, view: View) -> View:
        """Returns a view with the recorded strides, which may be one of a copy."""
        if layout := self._layouts.get(view.buffer):
            return view._replace(buffer=self.in_order(layout.actual, layout.recorded.order).buffer)
        return view._replace(buffer=self._moved[view.buffer]) if view.buffer in self._moved else view

    def prepare_to_change(self, view: View, needs_recorded: bool) -> None:
        """Sees to it that a write through a recorded view will reach the buffer itself, and not only a copy."""
        layout = self._layouts.get(view.buffer)
        if layout and (needs_recorded or not layout.translate(view)):
            self._moved[view.buffer] = self.as_recorded(view).buffer
            del self._layouts[view.buffer]

    def place(self, result: View, order: Sequence[int] | None = None, like: Iterable[object] = ()) -> View:
        """Chooses the order of a new result's axes: `order`, or that of an operand whose order was changed."""
        if order is None:
            leaders = [each for each in like if type(each) is View and each.buffer in self._layouts]
            leader = max((each for each in leaders if each.rank == result.rank), key=_elements_read, default=None)
            order = leader and order_following(result, leader)
        if order is None or result.is_dense(order) or not self.covers(result):
            return result
        layout = self._layouts[result.buffer] = Layout(result, order)
        return layout.actual

    def in_order(self, view: View, order: Sequence[int]) -> View:
        """Returns the view if it is dense with its axes in `order`, and else such a copy of it."""
        if view.is_dense(order):
            return view
        key = (view, tuple(order))
        if key not in self._copies.get(view.buffer, ()):
            copy = self.store(self.temporary(view.shape, view.dtype, order), self.load(view))
            self._copies.setdefault(view.buffer, {})[key] = copy
        return self._copies[view.buffer][key]

    def contiguous(self, view: View) -> View:
        return self.in_order(view, range(view.rank))

    # Reading.

    def load(self, operand: View | Scalar | float) -> Value:
        if isinstance(operand, Scalar):
            self.buffer_bytes[self.scalars] = max(self.buffer_bytes[self.scalars], 4 * (operand.index + 2))
            return Value("load", "float", source=View(self.scalars, torch.float32, operand.index + 1, (), ()))
        if not isinstance(operand, View):
            return constant(operand)
        require(operand.numel)
        if formula := self._formulas.get(operand.buffer):
            return formula(operand)
        return _loaded(operand)

    def formula_of(self, view: View) -> Callable[[View], Value] | None:
        return self._formulas.get(view.buffer)

    def slices_of(self, view: View) -> list[Slice] | None:
        """Returns what `store_slices` has put in the view, if that and its sources are still the same."""
        slices, writes = self._slices.get(view, (None, None))
        return slices if slices and writes == self._writes_of(view, slices) else None

    def _writes_of(self, view: View, slices: list[Slice]) -> list[int]:
        return [self._writes[each.buffer] for each in (view, *(piece.source for piece in slices))]

    @functools.cached_property
    def _readers(self) -> dict[int, set[str]]:
        readers: dict[int, set[str]] = {view.buffer: {"the caller"} for view in self._graph.results}
        for node in self._graph.nodes:
            for view in views_in((node.args, node.kwargs)):
                readers.setdefault(view.buffer, set()).add(node.name)
        return readers

    def readers_of(self, view: View) -> set[str]:
        """Returns the names of the graph's operations that read the view's buffer."""
        return self._readers.get(view.buffer, set())

    # Tasks.

    def add(self, task: Task) -> None:
        self.tasks.append(task)
        for view in task.writes:
            self._writes[view.buffer] += 1
            self._copies.pop(view.buffer, None)
            self._formulas.pop(view.buffer, None)

    def kernel(
        self,
        name: str,
        operands: Sequence[View | None],
        results: Sequence[View | None],
        integers: Sequence[int] = (),
        numbers: Sequence[float] = (),
        changed: Sequence[View] = (),
    ) -> None:
        """`changed` are further results, which the operator reads before it writes them."""
        reads = [each for each in (*operands, *changed) if each]
        writes = [each for each in (*results, *changed) if each]
        require(all(each.numel for each in (*reads, *writes)))
        self.add(Kernel(self.origin, reads, writes, name, list(operands), [*results, *changed], integers, numbers))

    def store(self, target: View, value: Operand) -> View:
        """Writes the value, which broadcasts to the target's shape, and returns the target."""
        if not target.numel:
            return target
        value = as_dtype(value, target.dtype)
        if any(view.buffer == target.buffer and view != target for view in value.loads()):  # They may overlap.
            value = self.load(self.store(self.temporary(target.shape, target.dtype, target.order), value))
        self._loop(value, target.shape, target.order, "store", target)
        return target

    def store_formula(self, target: View, formula: Callable[[View], Value]) -> None:
        """Stores `formula(target)`. If that fills the buffer, later loops compute the formula and do not read it."""
        self.store(target, formula(target))
        if self.covers(target):
            dtype = target.dtype
            self._formulas[target.buffer] = lambda view: (
                as_dtype(formula(view), dtype) if view.dtype is dtype else _loaded(view)
            )

    def fill(self, target: View, number: Operand) -> None:
        self.store_formula(target, lambda _: constant(number))

    def store_slices(self, target: View, slices: list[Slice]) -> None:
        """Stores slices along one axis that do not overlap, and zeros everywhere else."""
        values = [self.load(piece.source) for piece in slices]
        if sum(len(piece.places) for piece in slices) < target.shape[slices[0].axis]:
            self.fill(target, 0)
        for (axis, places, _), value in zip(slices, values, strict=True):
            self.store(target.narrow(axis, places.start, len(places), places.step), value)
        self._slices[target] = (slices, self._writes_of(target, slices))

    def keep(self, value: Value, like: View) -> Value:
        """Computes a value once for each element of `like`'s shape, in that view's order."""
        return self.load(self.store(self.temporary(like.shape, torch.float32, like.order), value.to("float")))

    def check(self, condition: Value, like: View) -> None:
        """Fails the pass unless the condition holds for each element of `like`'s shape, or checks are turned off."""
        is_off = Value("load", "bool", source=View(self.scalars, torch.float32, 0, (), ()))
        self._loop(condition | is_off, like.shape, like.order, "require", None)

    def sum(self, value: Value, like: View, axes: Sequence[int]) -> View:
        """Returns the sums along `axes` of a value that has `like`'s shape. Those axes are kept, with a size of 1."""
        order = [axis for axis in like.order if like.shape[axis] > 1]
        order.sort(key=lambda axis: like.strides[axis] != 0)
        inner = len(order)
        while inner and order[inner - 1] in axes:
            inner -= 1
        if value.kind == "int" or (inner and set(order[inner:]) == set(order) & set(axes)):
            return self._reduce_rows("row_sum", value, like, axes)
        if 0 < inner < len(order):  # The innermost axes are summed first, and then the outer ones.
            rows = self._reduce_rows("row_sum", value, like, order[inner:])
            return self.sum(self.load(rows), rows, axes)
        result = self._reduced(like, axes, torch.float32)
        order = sorted(like.order, key=lambda axis: axis not in axes)
        self._loop(value.to("float"), like.shape, order, "column_sum", result)
        return result

    def max(self, value: Value, like: View, axes: Sequence[int]) -> View:
        require(value.kind != "int")
        return self._reduce_rows("row_max", value, like, axes)

    def _reduced(self, like: View, axes: Sequence[int], dtype: torch.dtype) -> View:
        return self.temporary([1 if axis in axes else size for axis, size in enumerate(like.shape)], dtype, like.order)

    def _reduce_rows(self, ending: Ending, value: Value, like: View, axes: Sequence[int]) -> View:
        length = math.prod(like.shape[axis] for axis in axes)
        require(length <= _LONGEST_ROW)
        result = self._reduced(like, axes, torch.int64 if value.kind == "int" else torch.float32)
        if length == 1:
            return self.store(result, value)
        self._loop(value, like.shape, sorted(like.order, key=lambda axis: axis in axes), ending, result, length)
        return result

    def _loop(
        self,
        value: Value,
        shape: tuple[int, ...],
        order: Sequence[int],
        ending: Ending,
        target: View | None,
        row_length: int = 1,
    ) -> None:
        require(len(shape) <= _MOST_AXES and math.prod(shape))
        access = target and access_of(target, target.shape, order)
        reads = list(dict.fromkeys(value.loads()))
        writes = [target] if target else []
        self.add(
            Loop(self.origin, reads, writes, value, shape, order, ending, access, row_length, is_essential=not target)
        )


def _loaded(view: View) -> Value:
    return Value("load", KINDS.get(view.dtype, "float" if view.dtype.is_floating_point else "int"), source=view)


def _elements_read(view: View) -> int:
    return math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)
