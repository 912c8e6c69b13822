"""Fewer passes over memory, for the same bits."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from trainer.native.plan.operations import Function, Kind, Operation, Value


def pruned(operations: Sequence[Operation], kept: Collection[Value]) -> list[Operation]:
    """Without those whose results nothing uses."""
    needed, found = set(kept), []
    for op in reversed(operations):
        if not op.writes or op.kind is Kind.loss or not needed.isdisjoint(op.writes):
            needed.update(op.values)
            found.append(op)
    return found[::-1]


def _uses(operations: Sequence[Operation], kept: Collection[Value]) -> Counter[Value]:
    return Counter([*kept, *(value for op in operations for value in op.values)])


def _is_relu(op: Operation) -> bool:
    return op.kind is Kind.map and op.function is Function.relu


def pooled_first(operations: Sequence[Operation], kept: Collection[Value]) -> list[Operation]:
    """A ReLU and a batch norm before a max pool go after it, where there are fewer values.

    They also stay where they were for any other use, so what a hook reads changes no result.
    """
    makers, found = {op.writes[0]: op for op in operations if op.writes}, []
    for op in operations:
        if op.kind is not Kind.max_pool:
            found.append(op)
            continue
        x, moved = op.values[0], []
        if _is_relu(maker := makers[x]):
            x, moved = maker.values[0], [replace(maker)]
        pool = replace(op, reads=[x], writes=list(op.writes))
        if (maker := makers[x]).kind is Kind.standardise and maker.size("groups") == op.size("groups"):
            pool.reads, pool.tensors = (
                maker.reads[:1],
                maker.tensors[2:3],
            )  # where its weight is negative, the least wins
            moved.insert(0, replace(maker, settings=maker.settings | {"positions": op.size("positions")}, pool=pool))
        for before, after in itertools.pairwise([pool, *moved]):
            before.writes = [replace(op.writes[0]), *before.writes[1:]]
            after.reads, after.writes = [before.writes[0], *after.reads[1:]], op.writes[:1]
        found += [pool, *moved]
    return pruned(found, kept)


def _joined(first: Operation, then: Operation) -> Operation | None:
    """A product ends with a sum, a ReLU and a ReLU's gradient, in that order; a batch norm with the first two."""
    reads, settings, result = list(first.reads), first.settings, first.writes[0]
    if first.function is not Function.none or any(reads[2:]):
        return None
    if then.kind is Kind.combine and then.function is Function.add and not reads[1]:
        reads[1] = next(value for value in then.values if value is not result)
    elif _is_relu(then):
        settings = settings | {"function": Function.relu}
    elif (then.kind, then.function, first.kind) == (Kind.map_back, Function.relu, Kind.product) and then.reads[
        1
    ] is result:
        reads[2] = then.reads[0]
    else:
        return None
    return replace(first, reads=reads, writes=then.writes, settings=settings)


def fused(operations: Sequence[Operation], elsewhere: Sequence[Operation], kept: Collection[Value]) -> list[Operation]:
    """`elsewhere` is the other pass, which may use these values too."""
    uses = _uses([*operations, *elsewhere], kept)
    found: dict[Operation, None] = {}
    open_ends: dict[Value, Operation] = {}
    for op in operations:
        for value in reversed(op.values):
            if (first := open_ends.get(value)) and uses[value] == 1 and (joined := _joined(first, op)):
                del found[first]
                op = joined
                break
        found[op] = None
        if op.kind in (Kind.product, Kind.standardise):
            open_ends[op.writes[0]] = op
    return list(found)
