"""Holds the rows that are to be predicted against the training rows, and refuses a column that is no longer the same.

A column may have gone empty, be in another unit, or have other names for all its categories. Ordinary drift, such as
later dates or growing numbers, passes.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.data.source import Column, Source

_FEWEST_ROWS = 10  # that can show anything about a whole column
_FEWEST_IF_KNOWN = 50  # where training had such rows too, since a few may well have been picked for being so
_SAMPLE = 1000  # rows of a file that are kept for the judgement
_MOST_PROFILED = 20_000  # training rows
_FEW_CATEGORIES = 12
_FAR = 5  # times the training range, beyond either of its ends


@dataclass(frozen=True)
class Profile:
    """What a feature was like in training. A size is an absolute value other than zero."""

    low: float
    high: float
    gaps: float  # the share of rows in which it was missing
    spread: float  # from the 5th percentile to the 95th
    smallest: float
    small: float  # the 5th percentile of the sizes
    typical: float  # their median
    large: float  # their 95th percentile
    step: float  # by how much it grows with each row, if it counts up as a serial number does; otherwise 0

    @classmethod
    def of_range(cls, low: float, high: float, gaps: float) -> "Profile":
        """For a model that has kept only its features' ranges."""
        large, small = max(abs(low), abs(high)), min(abs(low), abs(high)) if low * high > 0 else 0.0
        may_count_up = low % 1 == high % 1 == 0 and low <= 1
        return cls(low, high, gaps, high - low, small, small, (small + large) / 2, large, may_count_up * (high - low))


def _gaps(values: NDArray[Any], column: Column) -> Any:
    return np.isnan(values) | np.equal(values, np.nan if column.absent is None else column.absent)


def _percentiles(ordered: NDArray[Any]) -> list[float]:
    """Returns the 5th, the 50th and the 95th."""
    return [float(ordered[round(share * (len(ordered) - 1))]) if len(ordered) else 0.0 for share in (0.05, 0.5, 0.95)]


def profiles_of(inputs: NDArray[Any], features: list[Column]) -> list[list[float]]:
    """Returns, for each feature of the training rows, the fields of its `Profile` that follow `high`."""
    found = []
    for values, column in zip(inputs[:: -(-len(inputs) // _MOST_PROFILED)].T, features, strict=True):
        present = values[np.isfinite(values)].astype(np.float64) if column.is_number else np.zeros(0)
        ordered, sizes = np.sort(present), np.sort(np.abs(present[present != 0]))
        fifth, _, last = _percentiles(ordered)
        if column.categories:  # which may follow one another, as seasons do
            step = float((values[1:] != values[:-1]).sum() < len(column.categories))
        else:
            step = (last - fifth) / len(inputs) if _counts_up(present, ordered, len(inputs)) else 0.0
        smallest = float(sizes[0]) if len(sizes) else 0.0
        found.append([float(_gaps(values, column).mean()), last - fifth, smallest, *_percentiles(sizes), step])
    return found


def _counts_up(values: NDArray[Any], ordered: NDArray[Any], rows: int) -> bool:
    """Whether the values grow from row to row, or are different whole numbers that lie close together."""
    if len(values) < _FEWEST_ROWS or ordered[0] < 0:
        return False
    is_serial = (values == values.round()).all() and (np.diff(ordered) > 0).mean() > 0.95
    is_sorted = np.array_equal(values, ordered) or np.array_equal(values[::-1], ordered)
    return bool(is_sorted or (is_serial and ordered[-1] - ordered[0] < 10 * rows))


def _is_rescaled(values: NDArray[np.float64], rows: int, was: Profile) -> bool:
    """Whether nearly all the values are of another size than training's, in a way that drift does not explain.

    `values` are a sample of the column's `rows`.
    """
    if len(values) < _FEWEST_ROWS or was.high == was.low or not was.typical:
        return False
    sizes = np.sort(np.abs(values[values != 0]))
    if not len(sizes):  # as when a failed join is filled with zeros
        return was.low > max(1, was.spread / 4)
    typical = _percentiles(sizes)[1]
    grows, factor = typical > was.typical, max(typical / was.typical, was.typical / typical)
    fifth, _, last = _percentiles(np.sort(values))
    are_whole = bool((values == values.round()).all())
    if grows and was.step:  # it may go on to any size, but not in far longer steps, nor from seconds to milliseconds
        return (factor > 30 and (last - fifth) / rows > 30 * was.step) or (
            factor > 500 and was.spread < was.typical / 2
        )
    # A new unit stretches the spread along with the values. Drift, such as a later week, only moves them.
    stretch = (last - fifth) / was.spread if was.spread and last > fifth else math.nan
    stretch = stretch if grows else 1 / stretch
    if grows and are_whole and stretch < factor / 8:
        return False
    if len(sizes) >= _FEWEST_ROWS and factor >= 8 and sizes[0] < sizes[-1]:
        # Long tails, and values on both sides of zero, overlap with training's even in another unit.
        is_unusual = ((sizes > was.large) if grows else (sizes < was.small)).mean() >= 0.8
        is_new = ((sizes > max(was.high, -was.low)) if grows else (sizes < was.smallest)).mean() >= 0.1
        if is_unusual and (is_new or (factor >= 30 and not grows and not are_whole and rows >= _FEWEST_IF_KNOWN)):
            return True
    distances = np.maximum(was.low - values, values - was.high)
    if factor < 2 or (distances > 0).mean() < 0.9:
        return False
    if factor >= 8 or (not are_whole and np.median(distances) > 2 * (was.high - was.low)):
        return True
    return stretch >= 1.5 and 1 / 2.2 < stretch / factor < 2.2


class ShiftCheck:
    """Sees a table a piece at a time, and judges it as a whole. Its memory does not grow with the rows."""

    def __init__(self, features: list[Column], profiles: list[Profile]) -> None:
        self._features, self._profiles = features, profiles
        self._rows, self._gaps = 0, np.zeros(len(features), np.int64)
        self._random = np.random.default_rng(0)
        self._sample, self._keys = np.zeros((0, len(features))), np.zeros(0)  # the rows that drew the lowest keys
        self._far: dict[str, str] = {}
        # The values so far of each column of a few categories, until one of them is known from training.
        self._strangers = {
            position: set[str]()
            for position, (column, was) in enumerate(zip(features, profiles, strict=True))
            if 2 <= len(column.categories or ()) <= _FEW_CATEGORIES and not was.step
        }

    def see(self, source: Source) -> None:
        values = source.inputs
        values = values if isinstance(values, np.ndarray) else values.detach().cpu().double().numpy()
        self._note_far(values, source)
        self._note_strangers(values, source)
        if source.empty is not None and source.has_spacers:
            values = values[~source.empty]
        self._rows += len(values)
        absent = [np.nan if column.absent is None else column.absent for column in self._features]
        self._gaps += (np.isnan(values) | (values == np.array(absent, np.float32))).sum(0)
        keys = np.concatenate([self._keys, self._random.random(len(values))])
        kept = np.argsort(keys)[:_SAMPLE]
        old, new = kept[kept < len(self._keys)], kept[kept >= len(self._keys)]
        self._sample = np.concatenate([self._sample[old], values[new - len(self._keys)]])
        self._keys = np.concatenate([keys[old], keys[new]])

    def _note_strangers(self, values: NDArray[Any], source: Source) -> None:
        later = source.schema.features if source.schema and self._strangers else []
        for i, found in list(self._strangers.items()):
            codes = np.unique(values[~_gaps(values[:, i], self._features[i]), i])
            if not later or (codes < len(self._features[i].categories or ())).any() or len(found) > _FEW_CATEGORIES:
                del self._strangers[i]
            else:
                found.update((later[i].categories or ())[int(code)] for code in codes)

    def _note_far(self, values: NDArray[Any], source: Source) -> None:
        low, high = np.array([(each.low, each.high) for each in self._profiles]).T
        margin = np.where(high > low, _FAR * (high - low), np.inf)
        is_far = (np.fmin.reduce(values) < low - margin) | (np.fmax.reduce(values) > high + margin)
        for i in np.flatnonzero(is_far):
            if (column := self._features[i]).is_number and not column.made_of and column.name not in self._far:
                row = int(np.nanargmax(np.abs(values[:, i] - (low[i] + high[i]) / 2)))
                place = f" in {source.place(row)}" if len(self._far) < 3 else ""  # finding a line reads the file
                self._far[column.name] = (
                    f"{column.name} is {values[row, i]:g}{place} (training had {low[i]:g} to {high[i]:g})"
                )

    def judge(self, table: str, allow_shift: bool) -> None:
        if not allow_shift and (faults := list(self._faults().values())):
            more = [f"and {len(faults) - 10:,} more columns"] * (len(faults) > 10)
            raise UsageError(
                f"{table} is not like the training data, so its predictions would be wrong. Mend it or, if it is as "
                "you mean it, give --allow-shift (in Python, allow_shift=True):",
                *faults[:10],
                *more,
            )
        if self._far:
            logger.warning(f"some values are far outside training's: {listed(self._far.values(), 3)}")

    def _faults(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for i, (column, was) in enumerate(zip(self._features, self._profiles, strict=True)):
            name, values = column.made_of or column.name, self._sample[:, i]
            values = values[np.isfinite(values)]
            if self._has_gone_empty(int(self._gaps[i]), was):
                found[name] = (
                    f"column {name} is empty in {self._gaps[i]:,} of {self._rows:,} rows, "
                    f"and training had it in {math.floor(100 - 100 * was.gaps)}%"
                )
            elif len(values) >= _FEWEST_ROWS and self._is_renamed(i):
                found[name] = (
                    f"column {name} has {listed(sorted(self._strangers[i]), 4)}, "
                    f"and training had only {listed(filter(None, column.categories or ()), 4)}"
                )
            elif column.is_number and not column.made_of and _is_rescaled(values, self._rows - int(self._gaps[i]), was):
                found[name] = (
                    f"column {name} seems to be in another unit: it runs from {values.min():g} to {values.max():g}, "
                    f"and in training from {was.low:g} to {was.high:g}"
                )
        return found

    def _is_renamed(self, position: int) -> bool:
        """Whether it has as many categories as in training and none of those, as when yes and no became 1 and 0."""
        column = self._features[position]
        known = len(column.categories or ()) - (column.absent is not None)
        return 2 <= known == len(self._strangers.get(position, ()))

    def _has_gone_empty(self, gaps: int, was: Profile) -> bool:
        is_chance = was.gaps > 0.5 or (was.gaps > 0 and gaps * math.log10(was.gaps) > -9)
        return gaps >= max(_FEWEST_IF_KNOWN if was.gaps else _FEWEST_ROWS, 0.99 * self._rows) and not is_chance
