"""Orders hooks from what they say they read and write."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.registry.patterns import overlap, parse
from trainer.registry.tree import Registry
from trainer.scheduling.options import HookOptions

_CHANGES_WEIGHTS, _VALIDATES, _OTHER = range(3)


class PatternIndex:
    """Finds which of many patterns overlap a given one, without trying every pair."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._at: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._below: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for text in dict.fromkeys(patterns):
            stem = parse(text).stem
            self._at[stem].append(text)
            for depth in range(len(stem)):
                self._below[stem[:depth]].append(text)

    def overlapping(self, text: str) -> list[str]:
        stem = parse(text).stem
        above = [p for depth in range(len(stem) + 1) for p in self._at.get(stem[:depth], ())]
        return [other for other in above + self._below.get(stem, []) if overlap(text, other)]


def _one_name(pattern: str) -> str:
    """`network.self` and `layers` are the same weights."""
    return "layers.**" if pattern == "network.self" else pattern


def names_weights(registry: Registry, patterns: Iterable[str]) -> bool:
    return any(
        isinstance(value, Tensor | nn.Module)
        for pattern in map(_one_name, patterns)
        if overlap(pattern, "layers")
        for value in registry.select(pattern).values()
    )


def _has_scores(patterns: Iterable[str]) -> bool:
    return any(overlap(pattern, "scores") for pattern in patterns)


def _tier(options: HookOptions, registry: Registry) -> int:
    if _has_scores(options.reads):
        return _OTHER
    if names_weights(registry, options.writes):
        return _CHANGES_WEIGHTS
    return _VALIDATES if _has_scores(options.writes) else _OTHER


def ordered(hooks: Mapping[str, HookOptions], registry: Registry) -> list[str]:
    groups: dict[tuple[float, str], dict[str, HookOptions]] = defaultdict(dict)
    for name, options in hooks.items():
        groups[options.priority, options.phase][name] = options
    return [name for key in sorted(groups) for name in _ordered_group(groups[key], registry)]


def _by_pattern(hooks: list[HookOptions], of: Callable[[HookOptions], Iterable[str]]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = defaultdict(list)
    for i, options in enumerate(hooks):
        for pattern in map(_one_name, of(options)):
            found[pattern].append(i)
    return found


def _ordered_group(group: Mapping[str, HookOptions], registry: Registry) -> list[str]:
    names, hooks = list(group), list(group.values())
    tiers = [_tier(options, registry) for options in hooks]
    readers, writers = _by_pattern(hooks, lambda s: s.reads), _by_pattern(hooks, lambda s: s.writes)
    read_index, write_index = PatternIndex(readers), PatternIndex(writers)
    needs: list[set[int]] = [set() for _ in hooks]  # the hooks that must come before each
    # Two kinds of edge yield where they would close a cycle: a roll-back's, which changes the
    # weights that validation read, and the order of adding among hooks that update one key.
    yielding: list[tuple[int, int]] = []
    for pattern, mine in writers.items():
        updaters = {i for other in write_index.overlapping(pattern) for i in writers[other]}
        waiting = {i for other in read_index.overlapping(pattern) for i in readers[other]}
        chain = sorted(updaters, key=lambda i: (tiers[i], i))
        yielding += itertools.pairwise(chain)
        for writer in mine if waiting - updaters else ():
            rolls_back = _has_scores(hooks[writer].reads) and overlap(pattern, "layers")
            for reader in waiting - updaters:
                if not rolls_back:
                    needs[reader].add(writer)
                elif tiers[reader] == _OTHER:
                    yielding.append((writer, reader))
    all_forward = all(first < second for second, mine in enumerate(needs) for first in mine)
    for first, second in dict.fromkeys(yielding):
        all_forward = all_forward and first < second  # and so without a cycle
        if all_forward or second not in _ancestors(needs, [first]):
            needs[second].add(first)
    for tier in (_VALIDATES, _CHANGES_WEIGHTS):  # what a hook waits for is as urgent as it is
        for i in _ancestors(needs, [i for i, t in enumerate(tiers) if t == tier]):
            tiers[i] = min(tiers[i], tier)
    return [names[i] for i in _topological(names, needs, tiers)]


def _ancestors(needs: list[set[int]], starts: list[int]) -> set[int]:
    found, stack = set(starts), list(starts)
    while stack:
        fresh = needs[stack.pop()] - found
        found |= fresh
        stack += fresh
    return found


def _topological(names: list[str], needs: list[set[int]], tiers: list[int]) -> Iterator[int]:
    followers = defaultdict(list)
    for i, mine in enumerate(needs):
        for first in mine:
            followers[first].append(i)
    ready = sorted((tiers[i], i) for i, mine in enumerate(needs) if not mine)
    while ready:
        _, i = heapq.heappop(ready)
        yield i
        for follower in followers[i]:
            needs[follower].discard(i)
            if not needs[follower]:
                heapq.heappush(ready, (tiers[follower], follower))
    if stuck := [i for i, mine in enumerate(needs) if mine]:
        path = [stuck[0]]
        while (earlier := min(needs[path[-1]])) not in path:
            path.append(earlier)
        cycle = [names[i] for i in reversed(path[path.index(earlier) :])]
        raise UsageError(
            f"the hooks {' -> '.join([*cycle, cycle[0]])} each write what the next one reads; "
            "give the one that should run first a lower priority"
        )
