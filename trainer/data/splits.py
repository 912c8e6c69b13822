"""Which rows of the training data go to which set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import torch
from torch import Tensor

from trainer.core.arguments import Count, Natural
from trainer.core.errors import UsageError
from trainer.core.names import counted
from trainer.core.randomness import generator

Folds = Annotated[int, pydantic.Field(ge=2, le=1000)]
_MOST_STRATA = 100  # classes that groups are balanced by


@dataclass(frozen=True)
class Split:
    """A share of `train`, or one of its folds. It is drawn with the run's seed unless it has its own.

    `group` and `time` are a column's name, or a value for each row. With `missing = "train"`, rows that have no such
    value are only trained on. Copies of a row stay on one side, unless `copies` says that equal rows are `"separate"`.
    """

    split: float | None = None
    seed: Natural | None = None
    folds: Folds | None = None
    fold: Count | Literal["all"] | None = None
    group: Any = None
    time: Any = None
    refit: Annotated[int, pydantic.Field(ge=0, le=100)] = 0
    missing: Literal["error", "train"] = "error"
    copies: Literal["together", "separate"] = "together"

    def __post_init__(self) -> None:
        if (self.split is None) == (self.folds is None):
            raise UsageError("it needs either split = 0.2 or folds = 5, and not both")
        if self.group is not None and self.time is not None:
            raise UsageError("it has both group and time; keep one")
        if (self.refit or self.fold == "all") and not self.folds:
            raise UsageError("refit is for folds; give folds = 5 in place of split")
        if isinstance(self.fold, int) and self.fold > (self.folds or 0):
            raise UsageError(f"fold = {self.fold} needs at least that many folds")
        if self.folds and not self.fold:
            raise UsageError(
                f"folds = {self.folds} makes that many runs, and a Trainer is one; "
                "use trainer.experiments.cross_validate, or choose one with fold = 1"
            )

    @property
    def by(self) -> tuple[str, Any] | None:
        return next(
            ((kind, key) for kind, key in (("group", self.group), ("time", self.time)) if key is not None), None
        )


def is_split(item: Any) -> bool:
    """Whether a table of a config, or a dict from Python, describes one."""
    return isinstance(item, Mapping) and any(isinstance(item.get(key), int | float) for key in ("split", "folds"))


def divided_by(splits: Mapping[str, Split]) -> tuple[str, Any] | None:
    """One set's `group` or `time` holds for all, since a test set that was drawn at random would leak."""
    given = {name: split.by for name, split in splits.items() if split.by}
    first = next(iter(given.values()), None)
    for name, (kind, key) in list(given.items())[1:]:
        if first and (kind != first[0] or not np.array_equal(key, first[1])):
            raise UsageError(f"data.{name} is split by another {kind} than data.{next(iter(given))}; use one for both")
    return first


def split_rows(
    size: int,
    splits: Mapping[str, Split],
    seed: int,
    classes: Tensor | None,
    keys: Tensor | None = None,
    copies: Tensor | None = None,
) -> dict[str, Tensor]:
    """Returns the row indices of each split, and of `train`.

    `keys` number the groups or rank the times, with -1 for a row that has none. `copies` number the different rows.
    Shares are set aside first, so that a test set is the same for every fold.
    """
    if not size:
        raise UsageError("data.train has no rows")
    if keys is not None and (is_missing := keys < 0).any():
        known = (~is_missing).nonzero().flatten()
        parts = (None if each is None else each[known] for each in (classes, keys, copies))
        rows = {name: known[each] for name, each in split_rows(len(known), splits, seed, *parts).items()}
        if copies is not None:  # A copy of a row that is held out must not be trained on.
            is_missing &= ~torch.isin(copies, copies[known]) | torch.isin(copies, copies[rows["train"]])
        return rows | {"train": torch.cat([rows["train"], is_missing.nonzero().flatten()]).sort().values}
    shares = {name: split.split for name, split in splits.items() if split.split is not None}
    counts = {name: round(share * size) if 0 < share < 1 else 0 for name, share in shares.items()}
    if min(counts.values(), default=1) < 1 or sum(counts.values()) >= size:
        given = ", ".join(f"data.{name}: split = {share}" for name, share in shares.items())
        raise UsageError(f"{given} must leave each set some of the {size} rows; use a share such as 0.2")
    folded = {name: (s.folds, s.fold if isinstance(s.fold, int) else s.folds) for name, s in splits.items() if s.folds}
    if len(folded) > 1:
        raise UsageError(f"the sets {' and '.join(folded)} both have folds; give one of them a split")
    random = generator(next((split.seed for split in splits.values() if split.seed is not None), seed), "split")
    kind, _ = divided_by(splits) or ("", None)
    if keys is None and copies is not None:
        rows = _by_original(copies, counts, folded, classes, random)
    elif keys is None:
        rows = _stratified(size, counts, folded, classes, random)
    elif kind == "time":
        rows = _by_time(keys, counts, folded)
        rows = rows if copies is None else _without_later_copies(rows, copies)
    else:
        keys = keys if copies is None else _join_groups(keys, copies)
        rows = _by_group(keys, counts, folded, classes, random)
    if empty := [name for name, each in rows.items() if not len(each)]:
        remedy = "" if copies is None else ', or set copies = "separate" if equal rows are separate observations'
        units = copies if keys is None else keys
        have = counted(size, "row") if units is None else counted(len(units.unique()), f"different {kind or 'row'}")
        raise UsageError(
            f"data.{empty[0]} would have no rows, as the data has {have}; use fewer folds or a larger share{remedy}"
        )
    for name in (name for name, split in splits.items() if split.fold == "all"):
        rows["train"] = torch.cat([rows["train"], rows[name]])
    return {name: each.sort().values for name, each in rows.items()}


def _join_groups(groups: Tensor, copies: Tensor) -> Tensor:
    """Makes one group of those that hold copies of the same row."""

    def lowest(values: Tensor, within: Tensor) -> Tensor:
        minima = values.new_zeros(int(within.max()) + 1)
        return minima.scatter_reduce(0, within, values, "amin", include_self=False)[within]

    joined = lowest(groups, copies)
    while not (spread := lowest(lowest(joined, groups), copies)).equal(joined):
        joined = spread
    numbers: Tensor = joined.unique(return_inverse=True)[1]
    return numbers


def _without_later_copies(rows: Mapping[str, Tensor], copies: Tensor) -> dict[str, Tensor]:
    """Leaves out of each set the rows that an earlier set has too. `rows` lists the latest set first."""
    kept, seen = {}, copies[:0]
    for name, each in reversed(list(rows.items())):
        kept[name] = each[~torch.isin(copies[each], seen)]
        if len(each) and not len(kept[name]):
            raise UsageError(
                f"data.{name} has only copies of earlier rows; remove them, "
                'or set copies = "separate" if equal rows are separate observations'
            )
        seen = torch.cat([seen, copies[each]])
    return kept


def halve(size: int, classes: Tensor | None, keys: Tensor | None, is_by_time: bool = False) -> Tensor:
    """Returns 0 or 1 for each row. Rows of one key stay together, and each class is spread over both halves."""
    keys = torch.arange(size) if keys is None else keys.unique(return_inverse=True)[1]
    if is_by_time:  # Neighbours in time are alike, so each half takes two of four long stretches.
        return keys * min(4, int(keys.max()) + 1) // (int(keys.max()) + 1) % 2
    rows = _by_original(keys, {}, {"half": (2, 1)}, classes, generator(0, "halves"))["half"]
    return torch.zeros(size, dtype=torch.int64).index_fill_(0, rows, 1)


_Folded = Mapping[str, tuple[int, int]]


def _stratified(
    size: int, counts: Mapping[str, int], folded: _Folded, classes: Tensor | None, random: torch.Generator
) -> dict[str, Tensor]:
    """Evenly spaced picks from rows that are grouped by class, so each class is spread to within a row."""
    order, rows = torch.randperm(size, generator=random), {}
    if classes is not None:
        order = order[classes[order].argsort(stable=True)]
    for name, count in counts.items():
        start = float(torch.rand((), generator=random))
        picks = ((torch.arange(count, dtype=torch.float64) + start) * (len(order) / count)).long()
        rest = torch.ones(len(order), dtype=torch.bool).index_fill_(0, picks, False)
        rows[name], order = order[picks], order[rest]
    for name, (folds, fold) in folded.items():
        is_held = (torch.arange(len(order)) % folds == fold - 1) & (len(order) >= folds)
        rows[name], order = order[is_held], order[~is_held]
    return rows | {"train": order}


def _by_original(
    copies: Tensor, counts: Mapping[str, int], folded: _Folded, classes: Tensor | None, random: torch.Generator
) -> dict[str, Tensor]:
    """Splits the different rows, spreading each class and each number of copies evenly. The copies follow them."""
    _, first, original, sizes = map(torch.from_numpy, np.unique(copies.numpy(), True, True, True))
    strata = sizes if classes is None else classes[first].unique(return_inverse=True)[1] * (len(copies) + 1) + sizes
    counts = {name: max(1, round(count * len(first) / len(copies))) for name, count in counts.items()}
    if sum(counts.values()) >= len(first):
        return dict.fromkeys(counts, copies[:0])
    chosen = _stratified(len(first), counts, folded, strata, random)
    return {name: torch.isin(original, each).nonzero().flatten() for name, each in chosen.items()}


def _by_time(times: Tensor, counts: Mapping[str, int], folded: _Folded) -> dict[str, Tensor]:
    """The set that is listed last has the latest rows. A fold trains on what precedes it, and no time is divided."""
    ranks, order = times.sort(stable=True)
    end, rows = len(order), {}

    def edge(position: int) -> int:
        if not 0 < position < end:
            return min(max(position, 0), end)
        sides = (int(torch.searchsorted(ranks, ranks[position], right=right)) for right in (False, True))
        return min(sides, key=lambda side: (side in (0, end), abs(side - position)))

    for name, count in reversed(list(counts.items())):
        start = edge(end - count)
        rows[name], end = order[start:end], start
    for name, (folds, fold) in folded.items():
        length = end // (folds + 1)
        edges = [edge(end - length * later) for later in range(folds, -1, -1)]
        rows[name] = order[edges[fold - 1] : edges[fold] * (len(set(edges)) > folds)]
        end = edges[fold - 1]
    return rows | {"train": order[:end]}


def _by_group(
    groups: Tensor, counts: Mapping[str, int], folded: _Folded, classes: Tensor | None, random: torch.Generator
) -> dict[str, Tensor]:
    """Each group, large ones first, goes to the part that lacks most of its classes."""
    rest = len(groups) - sum(counts.values())
    name, (folds, fold) = next(iter(folded.items()), ("", (1, 0)))
    wanted = np.array([*counts.values(), *[rest / folds] * folds])
    strata = torch.zeros_like(groups) if classes is None else classes.unique(return_inverse=True)[1]
    strata = strata * (int(strata.max()) < _MOST_STRATA)
    members = np.zeros((int(groups.max()) + 1, int(strata.max()) + 1))  # [group, class]
    np.add.at(members, (groups.numpy(), strata.numpy()), 1)
    weighed, filled = members / members.sum(0), np.zeros((len(wanted), members.shape[1]))
    sizes = members.sum(1) * (1 + torch.rand(len(members), generator=random).numpy() / 2)  # so that the seed matters
    parts, empty = np.zeros(len(members), np.int64), list(np.argsort(-wanted, kind="stable"))
    for left, group in zip(range(len(members), 0, -1), np.argsort(-sizes, kind="stable"), strict=True):
        costs = (filled + members[group] / 2) @ weighed[group] / wanted
        parts[group] = part = empty[0] if left <= len(empty) else costs.argmin()
        filled[part] += members[group]
        if part in empty:
            empty.remove(part)
    part_of = torch.from_numpy(parts)[groups]
    held = {each: position for position, each in enumerate(counts)} | ({name: len(counts) + fold - 1} if name else {})
    rows = {each: (part_of == part).nonzero().flatten()[: 0 if empty else None] for each, part in held.items()}
    return rows | {"train": (~torch.isin(part_of, torch.tensor(list(held.values())))).nonzero().flatten()}
