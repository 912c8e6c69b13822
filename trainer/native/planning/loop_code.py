"""Writes a group of loops as the steps of one `loop` operator (csrc/operators/loop_plan.h)."""

import functools
import math
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from trainer.native import core
from trainer.native.graph import View
from trainer.native.planning.expressions import Value
from trainer.native.planning.fusion import LoopGroup, repeated_along_rows
from trainer.native.planning.tasks import Access, Kernel, Loop, access_of

# What a step has a value for, from the finest to the coarsest.
_ELEMENT, _ROW, _UNIFORM = range(3)
_ENDINGS = ("store", "column_sum", "require")


class _Step(NamedTuple):
    op: str
    level: int
    operands: tuple[int, ...] = ()  # earlier steps
    source: Any = None  # an access, a number as text, or an access with the layer and the width of a mask


@functools.cache
def _opcodes() -> dict[str, int]:
    return {name: code for code, name in enumerate(core.OPCODES)}


def _view_of(access: Access) -> View:
    shape, strides = zip(*access.axes or [(1, 0)], strict=True)
    return View(access.buffer, access.dtype, access.offset, shape, strides)


def loop_kernel(group: LoopGroup, needed: Collection[int]) -> Kernel | None:
    """Returns the group as one operator, which stores only the buffers in `needed`. None if that leaves it no work."""
    writer = _StepWriter(group)
    for loop in group.loops:
        writer.add(loop, needed)
    steps = _with_multiplies_joined(writer.steps, writer.endings.values())
    if not steps:
        return None
    reads: list[View] = []
    writes: list[View] = []
    numbers: list[float] = []
    integers = [group.count, group.row_length]
    places: dict[int, int] = {}
    for number, step in steps.items():
        places[number] = len(places)
        fields = [places[operand] for operand in step.operands]
        if step.op in ("load", "position"):
            fields = [len(reads)]
            reads.append(_view_of(step.source))
        elif step.op == "random":
            fields = [len(reads), *step.source[1]]
            reads.append(_view_of(step.source[0]))
        elif step.op in ("store", "column_sum"):
            fields.append(len(writes))
            writes.append(_view_of(step.source))
        elif step.op == "number":
            fields = [len(numbers)]
            numbers.append(float(step.source))
        elif step.op == "integer":
            fields = [int(step.source)]
        integers += [_opcodes()[step.op], step.level, *fields, 0, 0, 0][:5]
    loaded = [view for view in reads if view.buffer >= 0]
    origins = [loop.origin for loop in group.loops]
    return Kernel(
        origins[0], loaded, writes, "loop", [*reads], [*writes], integers, numbers, origins, _overwritable(steps, group)
    )


def _overwritable(steps: dict[int, _Step], group: LoopGroup) -> list[tuple[int, int]]:
    """Returns each pair of a flat result and a flat operand that is used up before that result is made."""
    last_use = {operand: number for number, step in steps.items() for operand in step.operands}
    accesses = [(number, step) for number, step in steps.items() if step.op in ("load", "store", "column_sum")]
    uses = Counter(step.source.buffer for _, step in accesses)
    flat = (torch.float32, 0, ((group.count, 1),))
    whole = [(number, step) for number, step in accesses if step.source[1:] == flat and uses[step.source.buffer] == 1]
    return [
        (store.source.buffer, load.source.buffer)
        for _, store in whole
        for number, load in whole
        if store.op == "store" and load.op == "load" and last_use[number] <= store.operands[0]
    ]


def _reachable(steps: list[_Step], endings: Collection[int]) -> dict[int, _Step]:
    live = set(endings)
    for number in range(len(steps) - 1, -1, -1):
        if number in live:
            live.update(steps[number].operands)
    return {number: steps[number] for number in sorted(live)}


def _with_multiplies_joined(steps: list[_Step], endings: Collection[int]) -> dict[int, _Step]:
    """Returns the steps that the endings need, by number. A product that only one sum reads becomes part of it."""
    live = _reachable(steps, endings)
    uses = Counter(operand for step in live.values() for operand in step.operands)
    for number, step in list(live.items()):
        if step.op != "add":
            continue
        for product, other in (step.operands, step.operands[::-1]):
            if steps[product].op == "multiply" and uses[product] == 1 and steps[product].level == step.level:
                live[number] = _Step("multiply_then_add", step.level, (*steps[product].operands, other))
                del live[product]
                break
    return live


class _StepWriter:
    def __init__(self, group: LoopGroup) -> None:
        self.steps: list[_Step] = []
        self.endings: dict[Any, int] = {}  # A later store to the same place replaces an earlier one.
        self._group = group
        self._numbers: dict[_Step, int] = {}
        self._stored: dict[Access, int] = {}  # the step that has the values of each place which the group has written

    def add(self, loop: Loop, needed: Collection[int]) -> None:
        level = _ELEMENT if math.prod(loop.shape) == self._group.count else _ROW
        result = self._compute(loop.value, loop, level, {})
        if loop.ending.startswith("row_"):
            op = f"int_{loop.ending}" if loop.value.kind == "int" else loop.ending
            result = self._step(_Step(op, _ROW, (self._at_level(result, _ELEMENT),)))
            level = _ROW
        if not loop.target:
            self.endings[len(self.steps)] = self._step(_Step("require", level, (self._at_level(result, level),)))
            return
        if loop.target.buffer in needed:
            op = "column_sum" if loop.ending == "column_sum" else "store"
            self.endings[loop.target] = self._step(_Step(op, level, (self._at_level(result, level),), loop.target))
        self._stored[self._for_elements(loop.target, level)] = result

    def _for_elements(self, access: Access, level: int) -> Access:
        return repeated_along_rows(access, self._group.row_length) if level == _ROW else access

    def _step(self, step: _Step) -> int:
        if step.op in _ENDINGS or step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def _at_level(self, number: int, level: int) -> int:
        return number if self.steps[number].level == level else self._step(_Step("expand", level, (number,)))

    def _compute(self, value: Value, loop: Loop, level: int, known: dict[Value, int]) -> int:
        if value in known:
            return known[value]
        if value.operands:
            operands = [self._compute(operand, loop, level, known) for operand in value.operands]
            own = min(self.steps[each].level for each in operands)
            operands = [each if self.steps[each].level == _UNIFORM else self._at_level(each, own) for each in operands]
            number = self._step(_Step(value.op, own, tuple(operands)))
        elif value.op in ("number", "integer"):
            number = self._step(_Step(value.op, _UNIFORM, source=repr(value.source)))
        else:
            view, stream = value.source if value.op == "random" else (value.source, None)
            number = self._read(value.op, self._for_elements(access_of(view, loop.shape, loop.order), level), stream)
        known[value] = number
        return number

    def _read(self, op: str, access: Access, stream: tuple[int, int] | None) -> int:
        """Returns the step that reads a view, at the coarsest level that can tell its values apart."""
        if access in self._stored and op == "load":
            return self._stored[access]
        level = _ELEMENT
        length = self._group.row_length
        if not any(stride for _, stride in access.axes):
            level = _UNIFORM
            access = access._replace(axes=())
        elif length > 1 and access.axes[-1][1] == 0 and access.axes[-1][0] % length == 0:
            level = _ROW
            rest = access.axes[-1][0] // length
            access = access._replace(axes=access.axes[:-1] + (((rest, 0),) if rest > 1 else ()))
        return self._step(_Step(op, level, source=access if stream is None else (access, stream)))
