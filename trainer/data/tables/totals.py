"""Recognises a row of totals at the end of a table, which would swamp the real rows."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.data.schema import Schema

_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum:?")


def ends_with_total_label(column: pl.Series) -> bool:
    """True if the column's last cell, and no other, is a word such as `Total`."""
    if column.dtype != pl.String or not _TOTAL.fullmatch(column[-1] or ""):
        return False
    return bool((column == column[-1]).sum() == 1)


def ends_with_totals(columns: Sequence[Any], known: Schema | None) -> bool:
    """True if the last row begins with such a word, unless that is a category of the `known` table."""
    series = [each for each in columns if isinstance(each, pl.Series) and len(each) > 2]
    first = next((each for each in series if each[-1] is not None and str(each[-1]).strip()), None)
    if first is None or not ends_with_total_label(first):
        return False
    label = first[-1].casefold()
    return not any(label in map(str.casefold, each.categories or ()) for each in (known.columns if known else ()))


def ends_with_sum(values: NDArray[Any]) -> bool:
    """True if the last value is the sum of the others, which shows a row of totals in any language."""
    values = np.nan_to_num(np.asarray(values, np.float64))
    total = values[-1]
    others = values[:-1]
    with np.errstate(over="ignore"):  # An infinity has become the largest float.
        return bool(total > 3 * np.abs(others).max() and abs(others.sum() - total) <= 1e-3 * total)
