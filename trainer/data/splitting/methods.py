"""The ways of dividing rows: stratified by class, with copies kept together, by time, and by group.

Each takes `counts`, the number of rows that each held-out set should get, and returns the rows of those sets and of
`train`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MAX_STRATA = 100  # With more classes than this, groups are balanced by their sizes alone.
# At most one set's name, with its number of folds and the fold that it holds, counted from 1.
Folded = Mapping[str, tuple[int, int]]


def stratified_split(
    size: int, counts: Mapping[str, int], folded: Folded, classes: Tensor | None, random: torch.Generator
) -> dict[str, Tensor]:
    """Sorts the shuffled rows by class and picks at even spaces, so each class is spread to within a row."""
    order = torch.randperm(size, generator=random)
    rows = {}
    if classes is not None:
        order = order[classes[order].argsort(stable=True)]
    for name, count in counts.items():
        start = float(torch.rand((), generator=random))
        picks = ((torch.arange(count, dtype=torch.float64) + start) * (len(order) / count)).long()
        rest = torch.ones(len(order), dtype=torch.bool).index_fill_(0, picks, False)
        rows[name] = order[picks]
        order = order[rest]
    for name, (folds, fold) in folded.items():
        is_held = (torch.arange(len(order)) % folds == fold - 1) & (len(order) >= folds)
        rows[name] = order[is_held]
        order = order[~is_held]
    return rows | {"train": order}


def split_by_copies(
    copies: Tensor, counts: Mapping[str, int], folded: Folded, classes: Tensor | None, random: torch.Generator
) -> dict[str, Tensor]:
    """Splits the different rows, spreading each class and each number of copies evenly. The copies follow them."""
    unique = np.unique(copies.numpy(), return_index=True, return_inverse=True, return_counts=True)
    _, first, original, sizes = map(torch.from_numpy, unique)
    strata = sizes
    if classes is not None:
        strata = classes[first].unique(return_inverse=True)[1] * (len(copies) + 1) + sizes
    counts = {name: max(1, round(count * len(first) / len(copies))) for name, count in counts.items()}
    if sum(counts.values()) >= len(first):
        return dict.fromkeys(counts, copies[:0])
    chosen = stratified_split(len(first), counts, folded, strata, random)
    return {name: torch.isin(original, each).nonzero().flatten() for name, each in chosen.items()}


def split_by_time(times: Tensor, counts: Mapping[str, int], folded: Folded) -> dict[str, Tensor]:
    """Gives the latest rows to the set that is listed last. A fold trains on the rows that precede it."""
    ranks, order = times.sort(stable=True)
    end = len(order)  # The rows before this have no set yet.
    rows = {}

    def edge(position: int) -> int:
        """Returns the nearest cut that divides no time's rows, and leaves rows on both sides if it can."""
        if not 0 < position < end:
            return min(max(position, 0), end)
        sides = (int(torch.searchsorted(ranks, ranks[position], right=right)) for right in (False, True))
        return min(sides, key=lambda side: (side in (0, end), abs(side - position)))

    for name, count in reversed(list(counts.items())):
        start = edge(end - count)
        rows[name] = order[start:end]
        end = start
    for name, (folds, fold) in folded.items():
        length = end // (folds + 1)
        edges = [edge(end - length * later) for later in range(folds, -1, -1)]
        has_every_fold = len(set(edges)) > folds  # Otherwise the set is left empty, which the caller reports.
        rows[name] = order[edges[fold - 1] : edges[fold]] if has_every_fold else order[:0]
        end = edges[fold - 1]
    return rows | {"train": order[:end]}


def split_by_group(
    groups: Tensor, counts: Mapping[str, int], folded: Folded, classes: Tensor | None, random: torch.Generator
) -> dict[str, Tensor]:
    """Deals whole groups out to parts: one for each share, and then one for each fold, or one for `train`."""
    folded_name, (folds, fold) = next(iter(folded.items()), ("", (1, 0)))
    rest = len(groups) - sum(counts.values())
    wanted_sizes = np.array([*counts.values(), *[rest / folds] * folds])
    part_of_group, has_empty_part = _assign_groups(_class_counts(groups, classes), wanted_sizes, random)
    part_of_row = torch.from_numpy(part_of_group)[groups]

    held_out = {name: part for part, name in enumerate(counts)}
    if folded_name:
        held_out[folded_name] = len(counts) + fold - 1
    rows = {name: (part_of_row == part).nonzero().flatten() for name, part in held_out.items()}
    if has_empty_part:  # The caller reports the sets that are left empty.
        rows = {name: each[:0] for name, each in rows.items()}
    is_held_out = torch.isin(part_of_row, torch.tensor(list(held_out.values())))
    return rows | {"train": (~is_held_out).nonzero().flatten()}


def _class_counts(groups: Tensor, classes: Tensor | None) -> NDArray[np.float64]:
    """Returns the number of rows for each [group, class]."""
    strata = torch.zeros_like(groups) if classes is None else classes.unique(return_inverse=True)[1]
    if int(strata.max()) >= _MAX_STRATA:
        strata = torch.zeros_like(strata)
    counts = np.zeros((int(groups.max()) + 1, int(strata.max()) + 1))
    np.add.at(counts, (groups.numpy(), strata.numpy()), 1)
    return counts


def _assign_groups(
    class_counts: NDArray[np.float64], wanted_sizes: NDArray[Any], random: torch.Generator
) -> tuple[NDArray[np.int64], bool]:
    """Gives each group, large ones first, to the part that lacks most of its classes.

    Returns the part of each group, and whether any part got none.
    """
    group_count, class_count = class_counts.shape
    class_shares = class_counts / class_counts.sum(0)
    filled = np.zeros((len(wanted_sizes), class_count))  # [part, class]
    jitter = 1 + torch.rand(group_count, generator=random).numpy() / 2  # so that the seed matters
    largest_first = np.argsort(-(class_counts.sum(1) * jitter), kind="stable")
    empty_parts = list(np.argsort(-wanted_sizes, kind="stable"))
    part_of_group = np.zeros(group_count, np.int64)
    for done, group in enumerate(largest_first):
        costs = (filled + class_counts[group] / 2) @ class_shares[group] / wanted_sizes
        must_fill_empty = group_count - done <= len(empty_parts)
        part = empty_parts[0] if must_fill_empty else costs.argmin()
        part_of_group[group] = part
        filled[part] += class_counts[group]
        if part in empty_parts:
            empty_parts.remove(part)
    return part_of_group, bool(empty_parts)
