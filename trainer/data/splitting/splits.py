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
from trainer.core.randomness import make_generator
from trainer.data.splitting.methods import Folded, split_by_copies, split_by_group, split_by_time, stratified_split

Folds = Annotated[int, pydantic.Field(ge=2, le=1000)]


@dataclass(frozen=True)
class Split:
    """A share of `train`, or one of its folds. It is drawn with the run's seed unless it has its own.

    `group` and `time` are a column's name, or a value for each row. With `missing_split = "train"`, rows that have no
    such value are only trained on. Copies of a row stay on one side, unless `copies` says that equal rows are
    `"separate"`.
    """

    split: float | None = None
    seed: Natural | None = None
    folds: Folds | None = None
    fold: Count | Literal["all"] | None = None
    group: Any = None
    time: Any = None
    refit: Annotated[int, pydantic.Field(ge=0, le=100)] = 0
    missing_split: Literal["error", "train"] = "error"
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
        """Returns the kind of key that the rows are split by, "group" or "time", and that key; or None."""
        if self.group is not None:
            return "group", self.group
        if self.time is not None:
            return "time", self.time
        return None


def is_split(item: Any) -> bool:
    """True if a table of a config, or a dict from Python, describes a `Split`."""
    return isinstance(item, Mapping) and any(isinstance(item.get(key), int | float) for key in ("split", "folds"))


def shared_split_key(splits: Mapping[str, Split]) -> tuple[str, Any] | None:
    """Returns the kind and the key that all the sets are split by, or None if none has one.

    One set's `group` or `time` holds for all, since a test set that was drawn at random would leak.
    """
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
    if keys is not None and (keys < 0).any():
        return _split_with_missing_keys(splits, seed, classes, keys, copies)
    counts = _held_out_counts(splits, size)
    folded = _folded_sets(splits)
    own_seeds = [split.seed for split in splits.values() if split.seed is not None]
    random = make_generator(own_seeds[0] if own_seeds else seed, "split")
    kind, _ = shared_split_key(splits) or ("", None)

    if keys is None and copies is not None:
        rows = split_by_copies(copies, counts, folded, classes, random)
    elif keys is None:
        rows = stratified_split(size, counts, folded, classes, random)
    elif kind == "time":
        rows = split_by_time(keys, counts, folded)
        if copies is not None:
            rows = _without_later_copies(rows, copies)
    else:
        if copies is not None:
            keys = _join_groups(keys, copies)
        rows = split_by_group(keys, counts, folded, classes, random)

    if empty := [name for name, each in rows.items() if not len(each)]:
        remedy = "" if copies is None else ', or set copies = "separate" if equal rows are separate observations'
        units = copies if keys is None else keys
        have = counted(size, "row") if units is None else counted(len(units.unique()), f"different {kind or 'row'}")
        raise UsageError(
            f"data.{empty[0]} would have no rows, as the data has {have}; use fewer folds or a larger share{remedy}"
        )
    for name, split in splits.items():
        if split.fold == "all":
            rows["train"] = torch.cat([rows["train"], rows[name]])
    return {name: each.sort().values for name, each in rows.items()}


def split_new_rows(
    is_seen: Tensor,
    splits: Mapping[str, Split],
    seed: int,
    classes: Tensor | None,
    keys: Tensor | None,
    copies: Tensor | None,
) -> dict[str, Tensor]:
    """Does what `split_rows` does, but only trains on the rows that are seen, and on their copies and groups."""
    kind, _ = shared_split_key(splits) or ("", None)
    if copies is not None:
        is_seen = torch.isin(copies, copies[is_seen])
    if keys is not None and kind == "group":
        is_seen = is_seen | torch.isin(keys, keys[is_seen & (keys >= 0)])
    new = (~is_seen).nonzero().flatten()
    if not len(new):
        raise UsageError(
            f"the model that it starts from has seen every {'group' if kind == 'group' else 'row'}, so none is left "
            "to score on; add new ones, or train from the beginning. If they only resemble old rows, set "
            "all_rows_are_new = true"
        )
    if keys is not None:  # They are numbered from 0 again.
        keys = torch.cat([keys.new_full((1,), -1), keys[new]]).unique(return_inverse=True)[1][1:] - 1
    positions = split_rows(len(new), splits, seed, select(classes, new), keys, select(copies, new))
    rows = {name: new[each] for name, each in positions.items()}
    return rows | {"train": torch.cat([rows["train"], is_seen.nonzero().flatten()]).sort().values}


def select(values: Tensor | None, rows: Tensor) -> Tensor | None:
    """Returns `values[rows]`, or None if there are no values."""
    return None if values is None else values[rows]


def _split_with_missing_keys(
    splits: Mapping[str, Split], seed: int, classes: Tensor | None, keys: Tensor, copies: Tensor | None
) -> dict[str, Tensor]:
    """Splits the rows that have a group or a time, and adds the others to `train`."""
    is_added = keys < 0
    keyed = (~is_added).nonzero().flatten()
    positions = split_rows(len(keyed), splits, seed, select(classes, keyed), keys[keyed], select(copies, keyed))
    rows = {name: keyed[each] for name, each in positions.items()}
    if copies is not None:  # A copy of a row that is held out must not be trained on.
        is_added &= ~torch.isin(copies, copies[keyed]) | torch.isin(copies, copies[rows["train"]])
    rows["train"] = torch.cat([rows["train"], is_added.nonzero().flatten()]).sort().values
    return rows


def _held_out_counts(splits: Mapping[str, Split], size: int) -> dict[str, int]:
    """Returns the number of rows for each set that is given as a share."""
    shares = {name: split.split for name, split in splits.items() if split.split is not None}
    counts = {name: round(share * size) if 0 < share < 1 else 0 for name, share in shares.items()}
    if min(counts.values(), default=1) < 1 or sum(counts.values()) >= size:
        given = ", ".join(f"data.{name}: split = {share}" for name, share in shares.items())
        raise UsageError(f"{given} must leave each set some of the {size} rows; use a share such as 0.2")
    return counts


def _folded_sets(splits: Mapping[str, Split]) -> Folded:
    """Returns the set that has folds, if one does. With `fold = "all"`, it holds the last fold."""
    folded = {}
    for name, split in splits.items():
        if split.folds:
            folded[name] = (split.folds, split.fold if isinstance(split.fold, int) else split.folds)
    if len(folded) > 1:
        raise UsageError(f"the sets {' and '.join(folded)} both have folds; give one of them a split")
    return folded


def _join_groups(groups: Tensor, copies: Tensor) -> Tensor:
    """Returns the groups renumbered, so that those which hold copies of the same row are one."""

    def lowest(values: Tensor, within: Tensor) -> Tensor:
        minima = values.new_zeros(int(within.max()) + 1)
        return minima.scatter_reduce(0, within, values, "amin", include_self=False)[within]

    joined = lowest(groups, copies)
    while not (propagated := lowest(lowest(joined, groups), copies)).equal(joined):
        joined = propagated
    numbers: Tensor = joined.unique(return_inverse=True)[1]
    return numbers


def _without_later_copies(rows: Mapping[str, Tensor], copies: Tensor) -> dict[str, Tensor]:
    """Leaves out of each set the rows that an earlier set has too. `rows` lists the latest set first."""
    kept = {}
    seen = copies[:0]
    for name, each in reversed(list(rows.items())):
        kept[name] = each[~torch.isin(copies[each], seen)]
        if len(each) and not len(kept[name]):
            raise UsageError(
                f"data.{name} has only copies of earlier rows; remove them, "
                'or set copies = "separate" if equal rows are separate observations'
            )
        seen = torch.cat([seen, copies[each]])
    return kept


def assign_halves(size: int, classes: Tensor | None, keys: Tensor | None, is_by_time: bool = False) -> Tensor:
    """Returns 0 or 1 for each row. Rows of one key stay together, and each class is spread over both halves."""
    keys = torch.arange(size) if keys is None else keys.unique(return_inverse=True)[1]
    if is_by_time:  # Neighbours in time are alike, so each half takes two of four long stretches.
        times = int(keys.max()) + 1
        stretches = keys * min(4, times) // times
        return stretches % 2
    rows = split_by_copies(keys, {}, {"half": (2, 1)}, classes, make_generator(0, "halves"))["half"]
    return torch.zeros(size, dtype=torch.int64).index_fill_(0, rows, 1)
