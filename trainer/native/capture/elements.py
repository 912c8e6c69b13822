"""Follows each element of a tensor, and builds the operations that compute it.

A network is traced on `PROBE` samples, and each element has an id: four times its row, plus its sample or `SHARED`.
Rows are counted through all values and slots. Slicing, reshaping and concatenating only move ids, so they cost nothing
until an operation needs its operand in a certain order. An operation whose rows differ between samples is refused.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.native import core
from trainer.native.plan.operations import Function, Kind, Numbers, Operation, Place, Slot, Value, Windows
from trainer.native.tensors import UnsupportedError

PROBE = SHARED = 3
MOST_ROWS = 2**23  # of all values together. Capture would be slow beyond, and at such sizes torch is fast
_MOST_OPERATIONS = 1000
_NO_GRADIENT = (Function.none, Function.whole, Function.less, Function.less_equal, Function.equal)
_MIXES = "mixes the samples of a batch"


def check_size(rows: int) -> None:
    if rows > MOST_ROWS:
        raise UnsupportedError(f"takes the network past {MOST_ROWS:,} values for each sample")


@dataclass(frozen=True)
class Arrangement:
    """How a tensor of the shape (outer, samples, inner) is made from a value."""

    shape: tuple[int, ...]  # with -1 for the axis that grows with the batch
    rows: Tensor | None  # the value's rows in the tensor's order, if they differ
    outer: int
    dtype: torch.dtype = torch.float32

    def of(self, values: Tensor) -> Tensor:
        """`values` has a row for each sample."""
        values = values if self.rows is None else values.index_select(1, self.rows)
        if -1 not in self.shape:
            values = values[0]
        elif self.outer > 1:
            values = values.unflatten(1, (self.outer, -1)).transpose(0, 1).contiguous()
        if self.shape != (-1, *values.shape[1:]):
            values = values.reshape(self.shape)
        return values if self.dtype is torch.float32 else values.to(self.dtype)


@dataclass(frozen=True)
class Mask:
    """A dropout layer's, which is `arrangement` of `rows` numbers for each sample."""

    layer: int
    p: float
    rows: int
    arrangement: Arrangement


def _inner(samples: Numbers) -> int:
    """For the samples of a tensor's elements, in order: how many in a row belong to each."""
    firsts = [int(np.argmax(samples == sample)) for sample in (0, 1)]
    inner = firsts[1] - firsts[0]
    if inner <= 0 or len(samples) % (PROBE * inner):
        raise UnsupportedError(_MIXES)
    return inner


def arrangement_of(lead: Numbers, trailing: Sequence[int] = (), dtype: torch.dtype = torch.float32) -> Arrangement:
    flat = lead.ravel()
    if flat[0] & 3 == SHARED:
        return Arrangement((*lead.shape, *trailing), None, 1, dtype)
    inner = _inner(flat & 3)
    axis = max(axis for axis in range(lead.ndim) if math.prod(lead.shape[axis:]) > inner)
    rows = flat.reshape(-1, PROBE, inner)[:, 0].ravel() >> 2
    order = None if np.array_equal(rows, np.arange(len(rows))) else torch.from_numpy(rows)
    shape = (*lead.shape[:axis], -1, *lead.shape[axis + 1 :], *trailing)
    return Arrangement(shape, order, len(flat) // (PROBE * inner), dtype)


def count_of(lead: Numbers) -> int:
    """Its positions in each sample."""
    return (int(lead.max()) >> 2) + 1


def lead_of(shape: Sequence[int], *operands: Numbers) -> Numbers:
    """Numbers the places of `shape`, the operands' leading axes, in order: an id for each, counted from row 0."""
    size = math.prod(shape)
    samples = np.minimum.reduce([(each.reshape(size, -1) & 3).min(1) for each in operands])
    places = np.arange(size)
    if samples.min() < SHARED:
        inner = _inner(samples)
    else:  # it may still have been expanded to the batch's size
        axes = [a for a in range(len(shape)) if shape[a] == PROBE]
        same = [a for a in axes if all((each == each.take([0], a)).all() for each in operands)]
        if not same:
            return (4 * places + SHARED).reshape(shape)
        inner = math.prod(shape[same[0] + 1 :])
    return (4 * (places // (PROBE * inner) * inner + places % inner) + places // inner % PROBE).reshape(shape)


class Elements:
    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self.operations: list[Operation] = []
        self.masks: list[Mask] = []
        self._owners: list[Value | Slot] = []
        self._firsts: list[int] = []  # the first row of each
        self._first_of: dict[Value | Slot, int] = {}
        self._constants: set[Slot] = set()
        self._made: dict[Any, Value] = {}
        self._rows = self._next = 0
        self._layer = 0  # names a dropout mask: the products so far, and the activations and masks since the last

    def first_row(self, owner: Value | Slot) -> int:
        if owner not in self._first_of:
            self._owners.append(owner)
            self._firsts.append(self._next)
            self._first_of[owner] = self._next
            self._next += owner.rows if isinstance(owner, Value) else owner.size
        return self._first_of[owner]

    def owner_of(self, row: int) -> Value | Slot:
        return self._owners[int(np.searchsorted(self._firsts, row, "right")) - 1]

    def ids(self, value: Value, lead: Numbers, trailing: Sequence[int] = ()) -> Numbers:
        """Of a value that has a block of the shape `trailing` at each place of `lead`."""
        width, first = math.prod(trailing), 4 * self.first_row(value)
        starts = first + (lead if width == 1 else (lead & ~3) * width + (lead & 3))
        return np.add.outer(starts, 4 * np.arange(width).reshape(trailing)) if trailing else np.asarray(starts)

    def constant(self, values: Any) -> Slot:
        tensor = torch.from_numpy(np.array(values, np.float32).ravel())
        self._constants.add(slot := Slot(len(tensor), tensor))
        return slot

    def constant_ids(self, values: Any) -> Numbers:
        """Equal numbers get one id, so that a constant which has the batch's size is the same for each sample."""
        bits, ids = np.unique(np.asarray(values, np.float32).view(np.int32), return_inverse=True)
        return np.asarray(
            4 * (self.first_row(self.constant(bits.view(np.float32))) + ids.reshape(np.shape(values))) + SHARED
        )

    def emit(
        self, kind: core.Kind, reads: Sequence[Value | None], rows: int | Sequence[int],
        tensors: Sequence[Place | None] = (), windows: Windows | None = None, **settings: Any,
    ) -> Value:  # fmt: skip
        """Returns the first of its results, which have `rows`."""
        op = Operation(kind, list(reads), [], list(tensors), settings, windows)
        learns = any(each.learns for each in (*op.values, *op.slots))  # type: ignore[attr-defined]
        learns &= kind not in (Kind.map, Kind.combine) or op.function not in _NO_GRADIENT
        op.writes = [Value(count, learns) for count in ([rows] if isinstance(rows, int) else rows)]
        self._rows += sum(value.rows for value in op.writes)
        check_size(self._rows)
        if self._rows > self._most_rows:
            raise UnsupportedError(
                f"takes the network past {self._most_rows:,} values for each sample, where torch is faster for so "
                "small a batch"
            )
        if len(self.operations) >= _MOST_OPERATIONS:
            raise UnsupportedError(f"takes the network past {_MOST_OPERATIONS:,} operations")
        if kind is Kind.product:
            self._layer = (self._layer >> 20) + 1 << 20
        self._layer += kind in (Kind.map, Kind.dropout, Kind.attention)
        self.operations.append(op)
        return op.writes[0] if op.writes else Value(0)

    def mask(self, p: float, lead: Numbers, trailing: Sequence[int] = ()) -> int:
        """Notes the mask of the operation that comes next, and returns its layer."""
        if lead.flat[0] & 3 == SHARED:
            raise UnsupportedError("draws one mask for the whole batch")
        self.masks.append(Mask(self._layer, p, count_of(lead) * math.prod(trailing), arrangement_of(lead, trailing)))
        return self._layer

    def rows_of(self, ids: Numbers, lead: Numbers) -> Numbers:
        """The rows of the block at each position of a sample."""
        flat, lead = ids.reshape(lead.size, -1), lead.reshape(-1, 1)
        rows, samples, positions = flat >> 2, flat & 3, lead[:, 0] >> 2
        found = np.empty((count_of(lead), flat.shape[1]), np.int64)
        found[positions] = rows
        if not (((samples == lead & 3) | (samples == SHARED)).all() and np.array_equal(found[positions], rows)):
            raise UnsupportedError(_MIXES)
        return found

    def value(self, ids: Numbers, lead: Numbers) -> Value:
        """One that holds `ids` in the order of `lead`, which is their leading axes."""
        owner, trailing = self.owner_of(int(ids.flat[0]) >> 2), ids.shape[lead.ndim :]
        is_whole = isinstance(owner, Value) and owner.rows == count_of(lead) * math.prod(trailing)
        if is_whole and isinstance(owner, Value) and np.array_equal(ids, self.ids(owner, lead, trailing)):
            return owner
        return self.copied(self.rows_of(ids, lead).ravel())

    def copied(self, rows: Numbers) -> Value:
        if (key := rows.tobytes()) not in self._made:
            values, sources = self._read(rows)
            is_same = len(values) == 1 and np.array_equal(sources, np.arange(values[0].rows))
            windows = Windows(np.arange(len(rows) + 1), sources)
            self._made[key] = values[0] if is_same else self.emit(Kind.mix, values, len(rows), windows=windows)
        return self._made[key]

    def summed(self, starts: Numbers, rows: Numbers, factors: Any = None) -> Value:
        values, sources = self._read(rows)
        factors = None if factors is None else np.broadcast_to(factors, rows.shape).astype(np.float32)
        return self.emit(Kind.mix, values, len(starts) - 1, windows=Windows(starts, sources, None, factors))

    def _read(self, rows: Numbers) -> tuple[list[Value], Numbers]:
        """The values that hold `rows`, and where each is among theirs."""
        owners = np.searchsorted(self._firsts, rows, "right") - 1
        values, sources, before = [], np.empty_like(rows), 0
        for index in np.flatnonzero(np.bincount(owners)):
            owner, is_own = self._owners[index], owners == index
            own = rows[is_own] - self._firsts[index]
            if isinstance(owner, Slot):
                if owner in self._constants and owner.tensor is not None:  # a copy in the order wanted
                    owner, own = self.constant(owner.tensor.numpy()[own]), np.arange(len(own))
                low, high = int(own.min()), int(own.max()) + 1
                if (key := (owner, low, high)) not in self._made:
                    self._made[key] = self.emit(Kind.spread, [], high - low, [Place(owner, low)])
                owner, own = self._made[key], own - low
            values.append(owner)
            sources[is_own], before = own + before, before + owner.rows
        return values, sources

    def rowwise_lead(self, *operands: Numbers) -> Numbers:
        """For an elementwise operation: the order that one of its operands has already, if there is one."""
        is_shared = all((each & 3).min() == SHARED for each in operands)
        for ids in () if is_shared else operands:
            owner = self.owner_of(int(ids.flat[0]) >> 2)
            if isinstance(owner, Value) and ids.size == PROBE * owner.rows:
                lead = ids - 4 * self.first_row(owner)
                if lead.min() >= 0 and lead.max() < 4 * owner.rows:
                    seen = np.zeros(4 * owner.rows, bool)
                    seen[lead] = True
                    if seen.reshape(-1, 4)[:, :PROBE].all():
                        return lead
        return lead_of(operands[0].shape, *operands)

    def rowwise(self, kind: core.Kind, *operands: Numbers | None, **settings: Any) -> Numbers:
        """An elementwise operation, with broadcasting."""
        shape = np.broadcast_shapes(*(each.shape for each in operands if each is not None))
        check_size(math.prod(shape) // PROBE)
        wide = [None if each is None else np.broadcast_to(each, shape) for each in operands]
        lead = self.rowwise_lead(*(each for each in wide if each is not None))
        reads = [None if each is None else self.value(each, lead) for each in wide]
        if kind is Kind.dropout:
            settings["index"] = self.mask(settings["a"], lead)
        return self.ids(self.emit(kind, reads, count_of(lead), **settings), lead)

    def mapped(self, function: core.Function, x: Numbers, a: float = 0, b: float = 0) -> Numbers:
        return self.rowwise(Kind.map, x, function=function, a=float(a), b=float(b))

    def combined(self, function: core.Function, x: Numbers, z: Numbers) -> Numbers:
        return self.rowwise(Kind.combine, x, z, function=function)
