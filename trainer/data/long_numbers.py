"""Finds long numbers: those that differ only in digits which float32 does not have, such as codes and timestamps.

They stay in float64 until the preprocessing has centred them. All other data is float32 from the start.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT32_WHOLE = 2**24  # float32 has every whole number up to here
_MOST_JUDGED = 2**21  # elements
_NOISE = 1e-13  # the share of a value by which float64 arithmetic may have moved it


def sample_of(values: Any) -> NDArray[np.float64]:
    """Returns evenly spaced rows of an array or a tensor, as [row, column]."""
    rows = max(16, _MOST_JUDGED // max(1, math.prod(values.shape[1:])))
    some = values[:: max(1, len(values) // rows)]
    some = some.detach().cpu().double().numpy() if hasattr(some, "detach") else some
    return np.asarray(some, np.float64).reshape(len(some), math.prod(values.shape[1:]))


def long_columns(values: Any, are_targets: bool = False) -> list[int]:
    """Returns the columns of an array or a tensor that need float64.

    A prediction may fall between the targets, so these need it even if float32 happens to hold each of them exactly.
    """
    with np.errstate(all="ignore"):
        sample = sample_of(values)
        sizes = np.fmax.reduce(np.abs(sample), initial=0)
        ranges = np.fmax.reduce(sample, initial=-np.inf) - np.fmin.reduce(sample, initial=np.inf)
        # Only columns that are large, or narrow in their middle, are worth a closer look.
        first, third = np.sort(sample, axis=0)[[len(sample) // 4, 3 * len(sample) // 4]] if len(sample) else (0, 0)
        may_be = (ranges > 0) & ((sizes > FLOAT32_WHOLE) | ~(third - first >= 1e-3 * np.abs(third)))
        return [int(i) for i in np.flatnonzero(may_be) if _is_long(sample[:, i], are_targets)]


def _is_long(column: NDArray[np.float64], are_targets: bool) -> bool:
    column = column[np.isfinite(column.astype(np.float32))]
    if len(column) < 2:
        return False
    first, middle, third = np.quantile(column, [0.25, 0.5, 0.75])
    spread = min(column.std(), third - first or math.inf)
    if spread <= _NOISE * abs(middle):
        return False
    rounded = column.astype(np.float32)
    error = abs(middle) / FLOAT32_WHOLE / 4 if are_targets else np.median(np.abs(rounded - column))
    if max(error, np.sqrt(np.square(rounded - column).mean()) * spread / column.std()) > spread / 1000:
        return True
    if np.abs(column).max() <= FLOAT32_WHOLE:
        return False
    before, after = len(np.unique(column)), len(np.unique(rounded))
    are_codes = 2 * before <= len(column)  # each stands for something, so no two may become one
    return after < before if are_codes else 2 * after < before


def ruined_column(values: Any, least_size: float = 0) -> tuple[int, float] | None:
    """Finds a column of which float32 would lose much of what varies. Returns its position and a typical value."""
    with np.errstate(all="ignore"):
        sample = sample_of(values)
        sample = sample[np.isfinite(sample.astype(np.float32)).all(1)]
        if len(sample) < 2:
            return None
        rounded, spread, size = sample.astype(np.float32), sample.std(0), np.abs(sample).mean(0)
        is_lost = ((rounded - sample).std(0) > spread / 100) & (spread > _NOISE * size) & (size >= least_size)
    for position in np.flatnonzero(is_lost):
        if len(np.unique(rounded[:, position])) < len(np.unique(sample[:, position])):
            return int(position), float(np.median(sample[:, position]))
    return None
