"""Finds the hooks that a write to the registry concerns."""

import functools
from collections.abc import Callable, Iterable

from trainer.scheduling.ordering import PatternIndex
from trainer.scheduling.scheduled_hook import ScheduledHook


def watcher_lookup(hooks: Iterable[ScheduledHook]) -> Callable[[str], list[tuple[ScheduledHook, str]]]:
    """Returns a cached function that gives the hooks which watch a path, each with its pattern that covers the path."""
    hooks_by_pattern: dict[str, list[ScheduledHook]] = {}
    for hook in hooks:
        for pattern in hook.options.watched:
            hooks_by_pattern.setdefault(pattern, []).append(hook)
    index = PatternIndex(hooks_by_pattern)

    @functools.lru_cache(maxsize=65536)
    def watchers_of(path: str) -> list[tuple[ScheduledHook, str]]:
        return [(hook, pattern) for pattern in index.overlapping(path) for hook in hooks_by_pattern[pattern]]

    return watchers_of
