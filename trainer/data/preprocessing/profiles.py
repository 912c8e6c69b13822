"""Sums up each feature of the training rows, and tells from such a summary whether later values are in another unit."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.schema import Column

MIN_ROWS = 10  # Fewer rows show nothing about a whole column.
MIN_ROWS_IF_SEEN = 50  # More are needed if training had such rows too, since a few may have been picked for being so.
_MAX_PROFILED = 20_000  # training rows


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
    def from_range(cls, low: float, high: float, gaps: float) -> "Profile":
        """Returns a rough profile for a model of format 2, which has kept only its features' ranges."""
        large = max(abs(low), abs(high))
        small = min(abs(low), abs(high)) if low * high > 0 else 0.0
        may_count_up = low % 1 == high % 1 == 0 and low <= 1
        return cls(
            low=low,
            high=high,
            gaps=gaps,
            spread=high - low,
            smallest=small,
            small=small,
            typical=(small + large) / 2,
            large=large,
            step=high - low if may_count_up else 0.0,
        )


def is_gap(values: NDArray[Any], column: Column) -> Any:
    """Returns, for each value of a feature, whether it is missing."""
    return np.isnan(values) | np.equal(values, np.nan if column.absent is None else column.absent)


def _percentiles(ordered: NDArray[Any]) -> list[float]:
    """Returns the 5th, the 50th and the 95th percentile of sorted values."""
    return [float(ordered[round(share * (len(ordered) - 1))]) if len(ordered) else 0.0 for share in (0.05, 0.5, 0.95)]


def feature_ranges(inputs: Tensor) -> list[list[float]]:
    """Returns the lowest value of each feature, and the highest. Both are 0 for one that is always missing."""
    lows = inputs.nan_to_num(torch.inf).amin(0)
    highs = inputs.nan_to_num(-torch.inf).amax(0)
    return [ends.nan_to_num(0, 0, 0).tolist() for ends in (lows, highs)]


def profiles_of(inputs: Tensor, features: list[Column]) -> list[list[float]]:
    """Returns, for each feature of the training rows, the fields of its `Profile` that follow `high`."""
    matrix = inputs.to(torch.promote_types(inputs.dtype, torch.float32)).numpy()
    sample = matrix[:: math.ceil(len(matrix) / _MAX_PROFILED)]
    return [_profile_fields(values, column, len(matrix)) for values, column in zip(sample.T, features, strict=True)]


def _profile_fields(values: NDArray[Any], column: Column, rows: int) -> list[float]:
    present = values[np.isfinite(values)].astype(np.float64) if column.is_number else np.zeros(0)
    ordered = np.sort(present)
    sizes = np.sort(np.abs(present[present != 0]))
    spread = _spread(ordered)
    if column.categories:  # They count up if each follows the one before for good, as seasons do.
        step = float((values[1:] != values[:-1]).sum() < len(column.categories))
    else:
        step = spread / rows if _counts_up(present, ordered, rows) else 0.0
    smallest = float(sizes[0]) if len(sizes) else 0.0
    return [float(is_gap(values, column).mean()), spread, smallest, *_percentiles(sizes), step]


def _spread(ordered: NDArray[Any]) -> float:
    """Returns the distance from the 5th percentile of sorted values to the 95th."""
    low, _, high = _percentiles(ordered)
    return high - low


def _counts_up(values: NDArray[Any], ordered: NDArray[Any], rows: int) -> bool:
    """True if the values grow from row to row, or are different whole numbers that lie close together."""
    if len(values) < MIN_ROWS or ordered[0] < 0:
        return False
    is_serial = (values == values.round()).all() and (np.diff(ordered) > 0).mean() > 0.95
    is_sorted = np.array_equal(values, ordered) or np.array_equal(values[::-1], ordered)
    return bool(is_sorted or (is_serial and ordered[-1] - ordered[0] < 10 * rows))


def is_rescaled(values: NDArray[np.float64], rows: int, trained: Profile) -> bool:
    """True if nearly all the values are of another size than training's, in a way that drift does not explain.

    `values` are a sample of the column's `rows`.
    """
    if len(values) < MIN_ROWS or trained.high == trained.low or not trained.typical:
        return False
    sizes = np.sort(np.abs(values[values != 0]))
    if not len(sizes):  # All are zero, as when a failed join is filled in.
        return trained.low > max(1, trained.spread / 4)
    typical = _percentiles(sizes)[1]
    has_grown = typical > trained.typical
    factor = max(typical / trained.typical, trained.typical / typical)
    spread = _spread(np.sort(values))
    are_whole = bool((values == values.round()).all())

    if has_grown and trained.step:  # A counter may reach any size.
        has_longer_steps = factor > 30 and spread / rows > 30 * trained.step
        is_in_milliseconds = factor > 500 and trained.spread < trained.typical / 2
        return has_longer_steps or is_in_milliseconds

    # A new unit stretches the spread along with the values. Drift, such as a later week, only moves them.
    stretch = spread / trained.spread if trained.spread and spread > 0 else math.nan
    if not has_grown:
        stretch = 1 / stretch
    if has_grown and are_whole and stretch < factor / 8:
        return False

    # Long tails, and values on both sides of zero, overlap with training's even in another unit.
    if len(sizes) >= MIN_ROWS and factor >= 8 and sizes[0] < sizes[-1]:
        is_unusual = sizes > trained.large if has_grown else sizes < trained.small
        is_new = sizes > max(trained.high, -trained.low) if has_grown else sizes < trained.smallest
        has_shrunk_far = not has_grown and factor >= 30 and not are_whole and rows >= MIN_ROWS_IF_SEEN
        if is_unusual.mean() >= 0.8 and (is_new.mean() >= 0.1 or has_shrunk_far):
            return True

    distances = np.maximum(trained.low - values, values - trained.high)  # beyond the training range
    if factor < 2 or (distances > 0).mean() < 0.9:
        return False
    if factor >= 8 or (not are_whole and np.median(distances) > 2 * (trained.high - trained.low)):
        return True
    return stretch >= 1.5 and 1 / 2.2 < stretch / factor < 2.2
