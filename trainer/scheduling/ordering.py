"""Orders hooks from what they say they read and write."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.registry.patterns import overlap, parse
from trainer.registry.tree import Registry
from trainer.scheduling.options import HookOptions

# Among hooks that do not depend on each other, a lower tier runs first.
_CHANGES_WEIGHTS, _VALIDATES, _OTHER = range(3)


class PatternIndex:
    """Finds which of many patterns overlap a given one, without trying every pair."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._with_stem: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._with_longer_stem: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for text in dict.fromkeys(patterns):
            stem = parse(text).stem
            self._with_stem[stem].append(text)
            for depth in range(len(stem)):
                self._with_longer_stem[stem[:depth]].append(text)

    def overlapping(self, text: str) -> list[str]:
        stem = parse(text).stem
        candidates = []
        for depth in range(len(stem) + 1):
            candidates += self._with_stem.get(stem[:depth], [])
        candidates += self._with_longer_stem.get(stem, [])
        return [other for other in candidates if overlap(text, other)]


def _canonical(pattern: str) -> str:
    """Returns `layers.**` for `network.self`, since they are the same weights, and any other pattern as it is."""
    return "layers.**" if pattern == "network.self" else pattern


def matches_weights(registry: Registry, patterns: Iterable[str]) -> bool:
    """Returns whether any of the patterns matches a tensor or a module of the network."""
    return any(
        isinstance(value, Tensor | nn.Module)
        for pattern in map(_canonical, patterns)
        if overlap(pattern, "layers")
        for value in registry.select(pattern).values()
    )


def _has_scores(patterns: Iterable[str]) -> bool:
    return any(overlap(pattern, "scores") for pattern in patterns)


def _tier(options: HookOptions, registry: Registry) -> int:
    if _has_scores(options.reads):
        return _OTHER
    if matches_weights(registry, options.writes):
        return _CHANGES_WEIGHTS
    return _VALIDATES if _has_scores(options.writes) else _OTHER


def ordered(hooks: Mapping[str, HookOptions], registry: Registry) -> list[str]:
    """Returns the hooks' names in the order in which they run: by priority, and then by what they read and write."""
    groups: dict[tuple[float, str], dict[str, HookOptions]] = defaultdict(dict)
    for name, options in hooks.items():
        groups[options.priority, options.phase][name] = options
    return [name for key in sorted(groups) for name in _ordered_group(groups[key], registry)]


def _positions_by_pattern(patterns_of_hooks: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    """Returns, for each pattern, the positions of the hooks that list it."""
    found: dict[str, list[int]] = defaultdict(list)
    for position, patterns in enumerate(patterns_of_hooks):
        for pattern in patterns:
            found[_canonical(pattern)].append(position)
    return found


def _ordered_group(group: Mapping[str, HookOptions], registry: Registry) -> list[str]:
    """Orders hooks of one priority and phase. Below, a hook is known by its position in `group`."""
    names = list(group)
    hooks = list(group.values())
    tiers = [_tier(options, registry) for options in hooks]
    needs, optional_edges = _dependencies(hooks, tiers)
    _add_optional_edges(needs, optional_edges)
    for tier in (_VALIDATES, _CHANGES_WEIGHTS):  # What a hook waits for is as urgent as the hook itself.
        members = [hook for hook, own_tier in enumerate(tiers) if own_tier == tier]
        for hook in _ancestors(needs, members):
            tiers[hook] = min(tiers[hook], tier)
    return [names[hook] for hook in _topological_order(names, needs, tiers)]


def _dependencies(hooks: list[HookOptions], tiers: list[int]) -> tuple[list[set[int]], list[tuple[int, int]]]:
    """Returns the hooks that must come before each one, and the (first, second) pairs that should if they can.

    Two kinds of edge are optional, since they may close a cycle: the order of adding among hooks that write one key,
    and those of a hook that rolls back the weights which validation has read.
    """
    readers = _positions_by_pattern(options.reads for options in hooks)
    writers = _positions_by_pattern(options.writes for options in hooks)
    read_index = PatternIndex(readers)
    write_index = PatternIndex(writers)
    needs: list[set[int]] = [set() for _ in hooks]
    optional_edges: list[tuple[int, int]] = []
    for pattern, own_writers in writers.items():
        all_writers = {hook for other in write_index.overlapping(pattern) for hook in writers[other]}
        all_readers = {hook for other in read_index.overlapping(pattern) for hook in readers[other]}
        optional_edges += itertools.pairwise(sorted(all_writers, key=lambda hook: (tiers[hook], hook)))
        only_readers = all_readers - all_writers
        if not only_readers:
            continue
        for writer in own_writers:
            rolls_back = _has_scores(hooks[writer].reads) and overlap(pattern, "layers")
            for reader in only_readers:
                if not rolls_back:
                    needs[reader].add(writer)
                elif tiers[reader] == _OTHER:
                    optional_edges.append((writer, reader))
    return needs, optional_edges


def _add_optional_edges(needs: list[set[int]], edges: list[tuple[int, int]]) -> None:
    """Adds to `needs` each edge that closes no cycle."""
    # While all edges follow the order of adding there can be no cycle, which saves searching for one.
    all_forward = all(first < second for second, needed in enumerate(needs) for first in needed)
    for first, second in dict.fromkeys(edges):
        all_forward = all_forward and first < second
        if all_forward or second not in _ancestors(needs, [first]):
            needs[second].add(first)


def _ancestors(needs: list[set[int]], starts: list[int]) -> set[int]:
    """Returns `starts` and all the hooks that they wait for, directly or not."""
    found = set(starts)
    stack = list(starts)
    while stack:
        new = needs[stack.pop()] - found
        found |= new
        stack += new
    return found


def _topological_order(names: list[str], needs: list[set[int]], tiers: list[int]) -> Iterator[int]:
    """Yields each hook after those that it needs, and else by tier and position. It empties the sets in `needs`."""
    followers = defaultdict(list)
    for hook, needed in enumerate(needs):
        for first in needed:
            followers[first].append(hook)
    ready = sorted((tiers[hook], hook) for hook, needed in enumerate(needs) if not needed)
    while ready:
        _, hook = heapq.heappop(ready)
        yield hook
        for follower in followers[hook]:
            needs[follower].discard(hook)
            if not needs[follower]:
                heapq.heappush(ready, (tiers[follower], follower))
    if any(needs):
        cycle = [names[hook] for hook in _find_cycle(needs)]
        raise UsageError(
            f"the hooks {' -> '.join([*cycle, cycle[0]])} each write what the next one reads; "
            "give the one that should run first a lower priority"
        )


def _find_cycle(needs: list[set[int]]) -> list[int]:
    """Returns a cycle among the hooks that are still waiting, with each one before the hook that waits for it."""
    path = [next(hook for hook, needed in enumerate(needs) if needed)]
    while (earlier := min(needs[path[-1]])) not in path:
        path.append(earlier)
    return path[path.index(earlier) :][::-1]
