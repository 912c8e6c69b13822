"""Finds long numbers: those that differ only in digits which float32 does not have, such as codes and timestamps.

They stay in float64 until the preprocessing has centred them. All other data is float32 from the start.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT32_WHOLE = 2**24  # float32 has every whole number up to here
_MAX_SAMPLED = 2**21  # elements
_FLOAT64_NOISE = 1e-13  # the share of a value by which float64 arithmetic may have moved it


def _sample_rows(values: Any) -> NDArray[np.float64]:
    """Returns evenly spaced rows of an array or a tensor, as [row, column]."""
    rows = max(16, _MAX_SAMPLED // max(1, math.prod(values.shape[1:])))
    some = values[:: max(1, len(values) // rows)]
    some = some.detach().cpu().double().numpy() if hasattr(some, "detach") else some
    return np.asarray(some, np.float64).reshape(len(some), math.prod(values.shape[1:]))


def long_columns(values: Any, are_targets: bool = False) -> list[int]:
    """Returns the columns of an array or a tensor that need float64.

    A prediction may fall between the targets, so these need it even if float32 happens to hold each of them exactly.
    """
    with np.errstate(all="ignore"):
        sample = _sample_rows(values)
        sizes = np.fmax.reduce(np.abs(sample), initial=0)
        ranges = np.fmax.reduce(sample, initial=-np.inf) - np.fmin.reduce(sample, initial=np.inf)
        # Only columns that are large, or narrow in their middle, are worth a closer look.
        quartile_rows = [len(sample) // 4, 3 * len(sample) // 4]
        first, third = np.sort(sample, axis=0)[quartile_rows] if len(sample) else (0, 0)
        is_candidate = (ranges > 0) & ((sizes > FLOAT32_WHOLE) | ~(third - first >= 1e-3 * np.abs(third)))
        return [int(i) for i in np.flatnonzero(is_candidate) if _is_long(sample[:, i], are_targets)]


def _is_long(column: NDArray[np.float64], are_targets: bool) -> bool:
    """True if rounding to float32 would move the values by a noticeable share of their spread, or merge them."""
    column = column[np.isfinite(column.astype(np.float32))]
    if len(column) < 2:
        return False
    first, middle, third = np.quantile(column, [0.25, 0.5, 0.75])
    spread = min(column.std(), third - first or math.inf)
    if spread <= _FLOAT64_NOISE * abs(middle):
        return False
    rounded = column.astype(np.float32)
    errors = rounded - column
    typical_error = abs(middle) / FLOAT32_WHOLE / 4 if are_targets else np.median(np.abs(errors))
    scaled_rms_error = np.sqrt(np.square(errors).mean()) * spread / column.std()
    if max(typical_error, scaled_rms_error) > spread / 1000:
        return True
    if np.abs(column).max() <= FLOAT32_WHOLE:
        return False
    return merges_too_many(len(np.unique(column)), len(np.unique(rounded)), len(column))


def column_lost_in_float32(values: Any, least_size: float = 0) -> tuple[int, float] | None:
    """Returns the position and a typical value of a column whose variation float32 would mostly lose."""
    with np.errstate(all="ignore"):
        sample = _sample_rows(values)
        sample = sample[np.isfinite(sample.astype(np.float32)).all(1)]
        if len(sample) < 2:
            return None
        rounded = sample.astype(np.float32)
        spread = sample.std(0)
        size = np.abs(sample).mean(0)
        is_lost = ((rounded - sample).std(0) > spread / 100) & (spread > _FLOAT64_NOISE * size) & (size >= least_size)
    for position in np.flatnonzero(is_lost):
        if len(np.unique(rounded[:, position])) < len(np.unique(sample[:, position])):
            return int(position), float(np.median(sample[:, position]))
    return None


def merges_too_many(distinct: int, distinct_if_rounded: int, rows: int) -> bool:
    """True if rounding would merge any two codes, or most of a column's other values."""
    are_codes = 2 * distinct <= rows  # Values that repeat each stand for something.
    return distinct_if_rounded < distinct if are_codes else 2 * distinct_if_rounded < distinct
