"""Reads the values that rows are split by: their groups, or their times."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.names import normalize_name
from trainer.data.source import Source
from trainer.data.tables.cells import (
    cell_location,
    first_true,
    missing_to_null,
    null_where,
    strip_text,
    to_text,
    with_name,
)
from trainer.data.tables.dates import are_dates, parse_times
from trainer.data.tables.files.frames import as_series
from trainer.data.tables.numbers import are_plain_numbers, parse_numbers

_QUARTER_OR_WEEK = r"^\d{4}(Q[1-4]|-\d\d-\d\d/\d{4}-\d\d-\d\d)$"  # as pandas writes those periods


def split_keys(kind: str, given: Any, source: Any, size: int, allows_missing: bool = False) -> NDArray[np.int64]:
    """Returns a number from 0 for each row, equal within a group and rising with time. A missing value gives -1.

    `kind` is "group" or "time". `given` is a value for each row, or the name of a column that `source` carries.
    """
    source = source if isinstance(source, Source) else Source(None, None)
    column = _key_column(kind, given, source, size)
    if column.dtype in (pl.Categorical, pl.Enum, pl.String):
        column = strip_text(column.cast(pl.String))
    if kind == "time":
        column = _parse_time_keys(column, source)
    elif column.dtype == pl.String:
        column = (missing_to_null(column) if allows_missing else column).str.to_lowercase()

    is_missing = (column.fill_nan(None) if column.dtype.is_float() else column).is_null()
    if (row := first_true(is_missing)) is not None and (not allows_missing or is_missing.all()):
        raise UsageError(
            f"{cell_location(source.place, row, column)}: the {kind} is missing; "
            f'fill it in, or set missing_split = "train" beside {kind} to train on such rows and never score them'
        )
    if kind == "group":  # The order of first appearance is the same whether groups are read as numbers or as text.
        column = column.to_frame("key").with_row_index().select(pl.col("index").min().over("key")).to_series()
    ranks = column.set(is_missing, None).rank("dense").cast(pl.Int64)
    return (ranks.fill_null(0) - 1).to_numpy(writable=True)


def group_names(given: Any, source: Source) -> tuple[list[str], NDArray[np.int64]]:
    """Returns the different groups as text, and each row's position among them."""
    column = to_text(_key_column("group", given, source, len(source.inputs))).fill_null("")
    return column.unique().sort().to_list(), (column.rank("dense").cast(pl.Int64) - 1).to_numpy()


def _key_column(kind: str, given: Any, source: Source, size: int) -> pl.Series:
    if isinstance(given, str):
        for column in source.carried or ():
            if normalize_name(column.name) == normalize_name(given):
                return with_name(column, given)
        raise UsageError(f"{kind} = {given!r} needs a table with that column; in Python, give a value for each row")
    values = np.asarray(given)
    column = pl.Series(values.tolist() if values.dtype.kind == "O" else values, strict=False)
    if column.dtype == pl.Object:  # Polars cannot sort objects such as pandas' periods.
        column = as_series(values)
    if values.shape != (size,):
        raise UsageError(f"{kind} has shape {values.shape}, and needs a value for each of the {size:,} rows")
    return with_name(column, kind)


def _parse_time_keys(column: pl.Series, source: Source) -> pl.Series:
    """Returns dates, or numbers that stand for times, as values that sort in the order of time."""
    if column.dtype == pl.String:
        markers = [text.strip().lower() for text in (source.schema.missing if source.schema else ())]
        column = null_where(column, column.str.to_lowercase().is_in(markers))
        if column.str.contains(_QUARTER_OR_WEEK).all():
            return column  # Such text sorts in the order of time.
    if are_dates(column, compact_too=not are_plain_numbers(column)):
        times, _ = parse_times(column, source.place, source.day_first)
        return times.seconds
    if column.dtype == pl.String:
        numbers = parse_numbers(column, ".", source.place, required=True)
        assert numbers is not None
        return numbers
    return column
