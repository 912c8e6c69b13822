"""Recognises a row of totals at the end of a table, which would swamp the real rows."""

import re
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum:?")


def ends_with_total_label(column: pl.Series) -> bool:
    """True if the column's last cell, and no other, is a word such as `Total`."""
    if column.dtype != pl.String or not _TOTAL.fullmatch(column[-1] or ""):
        return False
    return bool((column == column[-1]).sum() == 1)


def ends_with_sum(values: NDArray[Any]) -> bool:
    """True if the last value is the sum of the others, which shows a row of totals in any language."""
    values = np.nan_to_num(np.asarray(values, np.float64))
    total = values[-1]
    others = values[:-1]
    with np.errstate(over="ignore"):  # An infinity has become the largest float.
        return bool(total > 3 * np.abs(others).max() and abs(others.sum() - total) <= 1e-3 * total)
