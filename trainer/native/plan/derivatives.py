"""The backward pass of a list of operations."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.native import core
from trainer.native.plan.operations import Function, Kind, Operation, Place, Slot, Value, Windows


class Backward:
    """`operations` turn `given`, the gradients of some values, into those of the parameters."""

    def __init__(self, forward: Sequence[Operation], given: Sequence[tuple[Value, Value]]) -> None:
        self.operations: list[Operation] = []
        self._gradients: dict[Slot, Slot] = {}
        # What each value's gradient is the sum of. Rows that were only moved wait, to be moved back together.
        self._terms: dict[Value, list[Value]] = defaultdict(list)
        self._moved: dict[Value, list[tuple[Value, Any, Any, Any]]] = defaultdict(list)
        for value, gradient in given:
            self._add(value, gradient)
        for op in reversed(forward):
            if op.writes and (dy := self._total(op.writes[0])):
                getattr(self, f"_{op.kind.name}")(op, dy)

    def _emit(
        self, kind: core.Kind, reads: Any, rows: int, tensors: Any = (), windows: Any = None, **settings: Any
    ) -> Value:
        result = Value(rows)
        self.operations.append(Operation(kind, list(reads), [result] * (rows > 0), list(tensors), settings, windows))
        return result

    def _combined(self, function: core.Function, x: Value, z: Value | None) -> Value:
        return self._emit(Kind.combine, [x, z], x.rows, function=function)

    def _scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self._emit(Kind.map, [x], x.rows, function=Function.affine, a=factor)

    def _add(self, value: Value | None, gradient: Value) -> None:
        if value and value.learns:
            self._terms[value].append(gradient)

    def _total(self, value: Value) -> Value | None:
        terms = self._terms.pop(value, [])
        if moved := self._moved.pop(value, None):
            gradients, rows, sources, factors = zip(*moved, strict=True)
            firsts = np.cumsum([0, *(each.rows for each in gradients)])
            shifted = np.concatenate([each + first for each, first in zip(sources, firsts, strict=False)])
            windows = Windows.of(np.concatenate(rows), value.rows, shifted, None, np.concatenate(factors))
            terms.append(self._emit(Kind.mix, gradients, value.rows, windows=windows))
        total = terms[0] if terms else None
        for term in terms[1:]:
            total = self._combined(Function.add, term, total)
        return total

    def _gradient(self, place: Place | None) -> Place | None:
        if not (place and place.slot.learns):
            return None
        slot = self._gradients.setdefault(place.slot, Slot(place.slot.size, gradient_of=place.slot))
        return Place(slot, place.offset)

    def _collect(self, value: Value, place: Place | None, start: int = 0, rows: int = 0, repeats: int = 1) -> None:
        """Sums `repeats` runs of `rows` rows from `start`, by default all of `value`, into a parameter's gradient."""
        if not (gradient := self._gradient(place)):
            return
        if rows and rows != value.rows:
            sources = start + np.arange(rows)[:, None] + rows * np.arange(repeats)
            value = self._emit(Kind.mix, [value], rows, windows=Windows(np.arange(rows + 1) * repeats, sources.ravel()))
        self._emit(Kind.collect, [value], 0, [gradient])

    # One method for each kind of operation. Its outputs' gradient is `dy`.

    def _spread(self, op: Operation, dy: Value) -> None:
        self._collect(dy, op.tensors[0])

    def _mix(self, op: Operation, dy: Value) -> None:
        assert op.windows
        sources, positions, first = op.windows.sources, op.windows.positions, 0
        factors = np.ones(len(sources), np.float32) if op.windows.factors is None else op.windows.factors
        for value in op.values:
            if value.learns:
                own = (sources >= first) & (sources < first + value.rows)
                self._moved[value].append((dy, sources[own] - first, positions[own], factors[own]))
            first += value.rows

    def _embed(self, op: Operation, dy: Value) -> None:
        self._emit(Kind.embed_back, [op.reads[0], dy], 0, [self._gradient(op.tensors[0])], **op.settings)

    def _map(self, op: Operation, dy: Value) -> None:
        if op.function is Function.affine:
            return self._add(op.reads[0], self._scaled(dy, op.settings["a"]))
        seen = op.writes[0] if core.slope_is_from_output(op.function) else op.reads[0]
        return self._add(op.reads[0], self._emit(Kind.map_back, [seen, dy], dy.rows, **op.settings))

    def _combine(self, op: Operation, dy: Value) -> None:
        x, z = op.values
        is_additive = op.function in (Function.add, Function.subtract)
        through = (
            dy
            if is_additive or not (x.learns or op.function is Function.divide)
            else self._combined(op.function, dy, z)
        )
        self._add(x, through)
        if not z.learns:
            return
        if is_additive:
            self._add(z, self._scaled(dy, 1 if op.function is Function.add else -1))
        elif op.function is Function.multiply:
            self._add(z, self._combined(Function.multiply, dy, x))
        else:
            self._add(z, self._scaled(self._combined(Function.multiply, through, op.writes[0]), -1))

    def _select(self, op: Operation, dy: Value) -> None:
        condition, x, z = op.reads
        for value, reads in ((x, [condition, dy, None]), (z, [condition, None, dy])):
            if value and value.learns:
                self._add(value, self._emit(Kind.select, reads, dy.rows))

    def _dropout(self, op: Operation, dy: Value) -> None:
        self._add(op.reads[0], self._emit(Kind.dropout, [dy], dy.rows, **op.settings))

    def _product(self, op: Operation, dy: Value) -> None:
        x, (weight, bias), settings = op.values[0], op.tensors, op.settings
        turned = settings | {"inputs": settings["outputs"], "outputs": settings["inputs"]}
        turned |= {"input_stride": settings["output_stride"], "output_stride": settings["input_stride"]}
        is_dense, dweight = op.kind is Kind.product, self._gradient(weight)
        # A gradient is made by rows of adjacent numbers, so that of a transposed weight is made transposed.
        is_turned = not op.windows and settings["output_stride"] == 1 and settings["outputs"] > 1
        if dweight and is_turned:
            self._emit(Kind.weight_gradient, [dy, x], 0, [dweight, None], **turned)
        elif dweight:
            kind = Kind.weight_gradient if is_dense else Kind.depthwise_gradient
            self._emit(kind, [x, dy], 0, [dweight, self._gradient(bias)], op.windows, **settings)
        if is_turned or not dweight:
            self._collect(dy, bias, 0, dy.rows // settings["positions"], settings["positions"])
        if x.learns:
            turned["positions"] = x.rows // (settings["groups"] * settings["inputs"])
            windows = op.windows and op.windows.inverse(turned["positions"])
            reads = [dy, None, None] if is_dense else [dy]
            self._add(x, self._emit(op.kind, reads, x.rows, [weight, None], windows, **turned))

    _depthwise = _product

    def _unpooled(self, op: Operation, dy: Value) -> Value:
        assert op.windows
        rows = op.values[0].rows
        positions = rows // op.size("groups")
        settings, windows = op.settings | {"positions": positions}, op.windows.inverse(positions)
        return self._emit(Kind.max_pool_back, [dy, op.writes[1]], rows, (), windows, **settings)

    def _max_pool(self, op: Operation, dy: Value) -> None:
        self._add(op.reads[0], self._unpooled(op, dy))

    def _channel_sums(self, dy: Value, x: Value, channels: int, moments: Any, affine: Any, eps: float) -> Value:
        """Also gives the gradients of the norm's weight and bias."""
        sizes = {"positions": dy.rows // channels, "groups": channels}
        sums = self._emit(Kind.channel_sums, [dy, x], 2 * channels, moments, a=eps, **sizes)
        for start, place in zip((0, channels), affine, strict=True):
            self._collect(sums, place, start, channels)
        return sums

    def _norm(self, op: Operation, dy: Value) -> None:
        x, (_, standard, scales) = op.values[0], op.writes
        if any(slot.learns for slot in op.slots):
            self._channel_sums(dy, standard, op.size("groups") * op.size("outputs"), [None, None], op.tensors, 0)
        if x.learns:
            self._add(x, self._emit(Kind.norm_back, [dy, standard, scales], x.rows, op.tensors[:1], **op.settings))

    def _standardise(self, op: Operation, dy: Value) -> None:
        x, (mean, variance, weight, _), collected = op.values[0], op.tensors, None
        sums = self._channel_sums(dy, x, op.size("groups"), [mean, variance], op.tensors[2:], op.settings["a"])
        if not (x := op.pool.values[0] if op.pool else x).learns:
            return
        if mean and mean.slot.tensor is None:  # the batch's own, which depend on every sample
            self._emit(Kind.collect, [sums], 0, [collected := Place(Slot(sums.rows))])
        tensors = [mean, variance, weight, collected]
        dy, settings = (
            self._unpooled(op.pool, dy) if op.pool else dy,
            op.settings | {"positions": x.rows // op.size("groups")},
        )
        self._add(x, self._emit(Kind.standardise_back, [dy, x], x.rows, tensors, **settings))

    def _softmax(self, op: Operation, dy: Value) -> None:
        self._add(op.reads[0], self._emit(Kind.softmax_back, [op.writes[0], dy], dy.rows, **op.settings))

    def _transposed(self, x: Value, groups: int, rows: int) -> Value:
        sources = np.arange(x.rows).reshape(groups, rows, -1).swapaxes(1, 2).ravel()
        return self._emit(Kind.mix, [x], x.rows, windows=Windows(np.arange(x.rows + 1), sources))

    def _matmul(self, op: Operation, dy: Value) -> None:
        (x, z), (groups, rows, columns, depth) = op.values, map(op.size, ("groups", "positions", "outputs", "inputs"))
        if x.learns:
            reads = [dy, self._transposed(z, groups, columns)]
            self._add(
                x, self._emit(Kind.matmul, reads, x.rows, groups=groups, positions=rows, inputs=columns, outputs=depth)
            )
        if z.learns:
            reads = [self._transposed(dy, groups, rows), self._transposed(x, groups, rows)]
            self._add(
                z, self._emit(Kind.matmul, reads, z.rows, groups=groups, positions=columns, inputs=rows, outputs=depth)
            )

    def _attention(self, op: Operation, dy: Value) -> None:
        gradients = [Value(value.rows) for value in op.values[:3]]
        self.operations.append(Operation(Kind.attention_back, [*op.reads, *op.writes, dy], gradients, [], op.settings))
        for value, gradient in zip(op.reads, gradients, strict=False):
            self._add(value, gradient)
