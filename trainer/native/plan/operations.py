"""Operations, and the values and tensors that they work on. `csrc/operation.h` says what each kind does."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainer.native import core

Kind, Function = core.Kind, core.Function
Numbers = NDArray[np.int64]


@dataclass(eq=False)
class Value:
    """So many numbers for each sample. One operation writes it, once."""

    rows: int
    learns: bool = False  # whether a parameter's gradient passes through it


@dataclass(eq=False)
class Slot:
    """Numbers that all samples share. Without a `tensor`, each program has memory of its own for them."""

    size: int
    tensor: Tensor | None = None
    learns: bool = False
    is_statistic: bool = False  # whether the forward pass changes it
    gradient_of: "Slot | None" = None


class Place(NamedTuple):
    slot: Slot
    offset: int = 0


class Windows(NamedTuple):
    """Position p reads the entries from `starts[p]` up to `starts[p + 1]`."""

    starts: Numbers
    sources: Numbers
    taps: Numbers | None = None
    factors: NDArray[np.float32] | None = None

    @classmethod
    def of(cls, positions: Numbers, count: int, sources: Numbers, taps: Any = None, factors: Any = None) -> "Windows":
        """From entries in any order, each with its position among `count`."""
        order = np.argsort(positions, kind="stable")
        starts = np.concatenate([[0], np.bincount(positions, minlength=count).cumsum()])
        return cls(starts, sources[order], *(None if each is None else each[order] for each in (taps, factors)))

    @property
    def positions(self) -> Numbers:
        """Of each entry."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def inverse(self, count: int) -> "Windows":
        """For each of `count` sources, the positions that read it."""
        return Windows.of(self.sources, count, self.positions, self.taps, self.factors)


@dataclass(eq=False)
class Operation:
    """A mix's windows count the rows of its `reads` one after another."""

    kind: core.Kind
    reads: list[Value | None]
    writes: list[Value]
    tensors: list[Place | None] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # fields of `core.Operation`
    windows: Windows | None = None
    pool: "Operation | None" = None  # of a batch norm: the max pool that was moved from after it to before it

    @property
    def function(self) -> core.Function:
        found: core.Function = self.settings.get("function", Function.none)
        return found

    @property
    def values(self) -> list[Value]:
        return [value for value in self.reads if value]

    @property
    def slots(self) -> list[Slot]:
        return [place.slot for place in self.tensors if place]

    def size(self, name: str) -> int:
        return int(self.settings.get(name, 1))
