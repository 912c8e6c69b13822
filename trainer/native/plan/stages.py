"""Orders operations into stages, between which threads wait for each other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from trainer.native import core
from trainer.native.plan.operations import Kind, Operation, Slot

Stages = list[list[Operation]]
_WAITING_VALUES = 2**19  # gradients of a batch that are kept so that their weights' can be made together
_SHORTEST_ROW = 128  # of a weight that is updated piece by piece; shorter ones would leave most of each vector idle


def _gradients(op: Operation) -> list[Slot]:
    return [slot for slot in op.slots if slot.gradient_of]


def _covers(op: Operation, position: int) -> bool:
    """Whether it writes all of its tensor at `position`."""
    place, channels = op.tensors[position], op.size("groups") * op.size("outputs")
    weights = channels if position else channels * op.size("inputs") * op.size("taps")
    written = op.values[0].rows if op.kind is Kind.collect else weights
    return place is None or (op.kind is not Kind.embed_back and written == place.slot.size)


def accumulating(backward: Sequence[Operation]) -> tuple[list[Operation], set[Slot]]:
    """Has all but the first writer of each gradient add to it. Returns the gradients that must start from zero, too."""
    written, cleared, found = set[Slot](), set[Slot](), []
    for op in backward:
        slots = _gradients(op)
        if slots and not (written.isdisjoint(slots) and all(_covers(op, i) for i in range(len(op.tensors)))):
            cleared.update(slot for slot in slots if slot not in written)
            op = replace(op, settings=op.settings | {"adds": True})
        written.update(slots)
        found.append(op)
    return found, cleared


def set_apart(backward: Sequence[Operation], samples: int) -> tuple[list[Operation], list[Operation]]:
    """The rest, and the weight gradients that come last, so that each piece can update its weight at once.

    Their operands must be kept until then, which pays if they are smaller than the gradient that is never stored.
    """
    writers = Counter(slot for op in backward for slot in _gradients(op))
    rest, last, checked = [], [], set()
    for op in backward:
        is_last = op.kind is Kind.weight_gradient and not op.settings.get("adds")
        is_last = is_last and all(writers[slot] == 1 for slot in op.slots) and op.size("inputs") >= _SHORTEST_ROW
        if is_last and samples * sum(value.rows for value in op.values) <= op.slots[0].size:
            last.append(op)
            rest += [Operation(Kind.check, [value], []) for value in op.values if value not in checked]
            checked.update(op.values)
        else:
            rest.append(op)
    return rest, last


def in_stages(operations: Sequence[Operation], samples: int) -> Stages:
    """Gradients of parameters wait until the threads must meet anyway, or until too much is kept for them."""
    stages: Stages = [[]]
    waiting: list[Operation] = []

    def meet(now: list[Operation]) -> None:
        turns, writers = [now], Counter[Slot]()  # writers of one gradient take turns
        for op in waiting:
            turn = max(writers[slot] for slot in _gradients(op))
            turns += [[]] * (turn == len(turns))
            turns[turn].append(op)
            for slot in _gradients(op):
                writers[slot] = turn + 1
        stages.extend([*turns, []])
        waiting.clear()

    for op in operations:
        if _gradients(op):
            waiting.append(op)
            if samples * sum(each.values[-1].rows for each in waiting) > _WAITING_VALUES:
                meet([])
        elif core.is_across_samples(op.kind):
            meet([op])
        else:
            stages[-1].append(op)
    meet([])
    return [stage for stage in stages if stage]
