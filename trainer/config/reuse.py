"""Lets the runs of an experiment share the data that they read."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from trainer.core.randomness import get_state, set_state

_T = TypeVar("_T")


@dataclass
class _Kept:
    key: str
    value: Any
    table: dict[str, Any]  # with its paths made absolute
    drew: tuple[dict[str, Any], dict[str, Any]] | None  # the generators before and after, if making it used them


_kept: ContextVar[dict[str, _Kept] | None] = ContextVar("kept", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    token = _kept.set({} if (outer := _kept.get()) is None else outer)
    try:
        yield
    finally:
        _kept.reset(token)


def _are_same(one: dict[str, Any], two: dict[str, Any]) -> bool:
    is_numpy_same = one["numpy"][2:] == two["numpy"][2:] and (one["numpy"][1] == two["numpy"][1]).all()
    return bool(torch.equal(one["torch"], two["torch"]) and one["python"] == two["python"] and is_numpy_same)


def reused(
    slot: str, table: MutableMapping[str, Any], make: Callable[[], _T], *others: object,
    may_keep: Callable[[_T], bool],
) -> _T:  # fmt: skip
    """What `make` makes of `table` and `others`. Inside `reusing`, each `slot` keeps the latest.

    A run has the same bits whether or not its data was kept, also if making that draws random numbers.
    """
    if (slots := _kept.get()) is None:
        return make()
    key, before, kept = repr((table, others)), get_state(), slots.get(slot)
    if kept and kept.key == key and (kept.drew is None or _are_same(kept.drew[0], before)):
        if kept.drew:
            set_state(kept.drew[1])
        table.update(copy.deepcopy(kept.table))
        return kept.value  # type: ignore[no-any-return]
    del kept
    slots.pop(slot, None)  # so that two are never in memory at once
    if may_keep(value := make()):
        drew = None if _are_same(before, after := get_state()) else (before, after)
        slots[slot] = _Kept(key, value, copy.deepcopy(dict(table)), drew)
    return value
