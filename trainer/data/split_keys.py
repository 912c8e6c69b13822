"""Reads the values that rows are split by: their groups, or their times."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.names import squashed
from trainer.data import cells, dates
from trainer.data.source import Source


def split_keys(kind: str, given: Any, source: Any, size: int, allows_missing: bool = False) -> NDArray[np.int64]:
    """Returns a number from 0 for each row, equal within a group and rising with time. A missing value gives -1."""
    place = source.place if isinstance(source, Source) else Source(None, None).place
    if isinstance(given, str):
        carried = getattr(source, "carried", None) or ()
        if (found := next((each for each in carried if squashed(each.name) == squashed(given)), None)) is None:
            raise UsageError(f"{kind} = {given!r} needs a table with that column; in Python, give a value for each row")
        column = cells.named(found, given)
    else:
        values = np.asarray(given)
        column = cells.named(pl.Series(values.tolist() if values.dtype.kind == "O" else values, strict=False), kind)
        if values.shape != (size,):
            raise UsageError(f"{kind} has shape {values.shape}, and needs a value for each of the {size:,} rows")
    if column.dtype in (pl.Categorical, pl.Enum, pl.String):
        column = cells.stripped(column.cast(pl.String))
        markers = [text.strip().lower() for text in getattr(getattr(source, "schema", None), "missing", ())]
        if kind == "time":
            column = column.set(column.str.to_lowercase().is_in(markers).fill_null(False), None)
        elif allows_missing:
            column = cells.without_missing(column)
    if kind == "time" and dates.are_dates(column, compact_too=not cells.are_plain_numbers(column)):
        column = dates.read_times(column, place, getattr(source, "day_first", None))[0].seconds
    elif kind == "time" and column.dtype == pl.String:
        column = cells.numbers(column, ".", place, required=True)  # type: ignore[assignment]
    elif column.dtype == pl.String:
        column = column.str.to_lowercase()
    is_missing = (column.fill_nan(None) if column.dtype.is_float() else column).is_null()
    if (row := cells.first(is_missing)) is not None and (not allows_missing or is_missing.all()):
        raise UsageError(
            f"{place(row)}, column {cells.name_of(column)}: the {kind} is missing; "
            f'fill it in, or set missing = "train" beside {kind} to train on such rows and never score them'
        )
    if kind == "group":  # by first appearance, which is the same whether they are read as numbers or as text
        column = column.to_frame("key").with_row_index().select(pl.col("index").min().over("key")).to_series()
    ranks = column.set(is_missing, None).rank("dense").cast(pl.Int64)
    return (ranks.fill_null(0) - 1).to_numpy(writable=True)
