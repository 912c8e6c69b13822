"""What the rules turn a graph's operations into. A task's views say where the values really lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from trainer.native.graph import Node, View
from trainer.native.planning.expressions import Value


class Access(NamedTuple):
    """Where each element of a loop lies in a buffer. Two views that visit the same places in turn give equal ones."""

    buffer: int
    dtype: torch.dtype
    offset: int
    axes: tuple[tuple[int, int], ...]  # the size and the stride of each, outermost first


def merged_axes(axes: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Returns the fewest axes that visit the same places in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)


def access_of(view: View, shape: Sequence[int], order: Sequence[int]) -> Access:
    """Returns how a loop over `shape`, with its axes in `order`, goes through a view that broadcasts to it."""
    strides = view.expand(shape).strides
    return Access(view.buffer, view.dtype, view.offset, merged_axes([(shape[axis], strides[axis]) for axis in order]))


@dataclass(eq=False)
class Task:
    origin: int  # the node that it stands for
    reads: list[View]
    writes: list[View]
    is_essential: bool = field(default=False, kw_only=True)  # whether it must run even if nothing reads its results


Ending = Literal["store", "require", "column_sum", "row_sum", "row_max"]


@dataclass(eq=False)
class Loop(Task):
    """Computes `value` for each element of `shape`, and then does what `ending` says with it."""

    value: Value
    shape: tuple[int, ...]
    order: Sequence[int]
    ending: Ending
    target: Access | None
    row_length: int = 1  # how many elements in turn are reduced to one


@dataclass(eq=False)
class Kernel(Task):
    """One of the operators in csrc/operators/, with the views that it takes. None stands for one that is left out."""

    name: str
    operands: list[View | None]
    results: list[View | None]
    integers: Sequence[int] = ()
    numbers: Sequence[float] = ()
    origins: Sequence[int] = ()  # all the nodes that it stands for, if they are several
    may_overwrite: Sequence[tuple[int, int]] = ()  # pairs of a result's and an operand's buffer that can be one memory


@dataclass(eq=False)
class Call(Task):
    """An operation that torch runs."""

    node: Node


class SaveGenerators(Task):
    """Saves the states of the generators that a pass draws from, so that it can be taken back."""
