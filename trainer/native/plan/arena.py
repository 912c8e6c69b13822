"""Gives each value a place in one arena, by its lifetime."""

import bisect
from collections.abc import Collection, Sequence

from trainer.native.plan.operations import Kind, Operation, Value

# The operands that each kind may overwrite with one of its results, and which result.
_IN_PLACE = {
    Kind.map: ((0,), 0), Kind.map_back: ((1, 0), 0), Kind.combine: ((0, 1), 0), Kind.select: ((1, 2), 0),
    Kind.dropout: ((0,), 0), Kind.norm: ((0,), 1), Kind.norm_back: ((0,), 0), Kind.standardise: ((0, 1), 0),
    Kind.standardise_back: ((0, 1), 0), Kind.softmax: ((0,), 0), Kind.softmax_back: ((1,), 0),
}  # fmt: skip


def placed(operations: Sequence[Operation], kept: Collection[Value]) -> tuple[dict[Value, int], int]:
    """The first row of each value, and the arena's rows. `kept` values last to the end."""
    ends = {value: at for at, op in enumerate(operations) for value in (*op.writes, *op.values)}
    ends |= dict.fromkeys(kept, len(operations))
    starts: dict[Value, int] = {}
    taken: list[tuple[int, int]] = []  # from and to, in order
    rows = 0

    def span(value: Value) -> tuple[int, int]:
        return starts[value], starts[value] + value.rows + value.rows % 2  # two rows fill a cache line

    for at, op in enumerate(operations):
        dying = dict.fromkeys(value for value in (*op.values, *op.writes) if ends[value] == at)
        operands, result = _IN_PLACE.get(op.kind, ((), 0))
        for position, value in enumerate(op.writes):
            heirs = [old for i in operands if (old := op.reads[i]) in dying and old] if position == result else []
            if heirs:
                starts[value] = starts[heirs[0]]
                del dying[heirs[0]]
                continue
            gaps = zip([0, *(end for _, end in taken)], [*(start for start, _ in taken), 2**62], strict=True)
            starts[value] = min((end - start, start) for start, end in gaps if end - start >= value.rows)[1]
            bisect.insort(taken, span(value))
            rows = max(rows, span(value)[1])
        for value in dying:
            taken.remove(span(value))
    return starts, rows
