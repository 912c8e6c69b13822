"""A cache that lets the runs of an experiment share the data that they read and preprocess."""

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
class _Entry:
    key: str
    value: Any
    table: dict[str, Any]  # Making the value has made the paths in it absolute.
    # If making the value drew random numbers, these are the generators' states before and after.
    rng_states: tuple[dict[str, Any], dict[str, Any]] | None


_cache: ContextVar[dict[str, _Entry] | None] = ContextVar("data_cache", default=None)


@contextmanager
def caching_data() -> Iterator[None]:
    """Turns the cache on inside the block. Nested blocks share the outermost one's cache."""
    outer = _cache.get()
    token = _cache.set({} if outer is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


def _is_same_rng_state(one: dict[str, Any], two: dict[str, Any]) -> bool:
    is_numpy_same = one["numpy"][2:] == two["numpy"][2:] and (one["numpy"][1] == two["numpy"][1]).all()
    return bool(torch.equal(one["torch"], two["torch"]) and one["python"] == two["python"] and is_numpy_same)


def cached(
    slot: str,
    table: MutableMapping[str, Any],
    make: Callable[[], _T],
    depends_on: object,
    is_cacheable: Callable[[_T], bool],
) -> _T:
    """Returns `make()`, or inside `caching_data` the slot's last value if `table` and `depends_on` are unchanged.

    A run has the same bits whether or not its data came from the cache, even if `make` draws random numbers.
    """
    if (cache := _cache.get()) is None:
        return make()
    key = repr((table, depends_on))
    before = get_state()
    entry = cache.get(slot)
    if entry and entry.key == key and (entry.rng_states is None or _is_same_rng_state(entry.rng_states[0], before)):
        if entry.rng_states:
            set_state(entry.rng_states[1])
        table.update(copy.deepcopy(entry.table))
        return entry.value  # type: ignore[no-any-return]
    # The old value is freed first, so that two are never in memory at once.
    del entry
    cache.pop(slot, None)
    value = make()
    if is_cacheable(value):
        after = get_state()
        rng_states = None if _is_same_rng_state(before, after) else (before, after)
        cache[slot] = _Entry(key, value, copy.deepcopy(dict(table)), rng_states)
    return value
