"""Turns a table that is in memory into Polars columns: a pandas or Polars data frame, or records."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from trainer.core.errors import UsageError
from trainer.data.tables.time_zones import is_named_zone


def _is_gap(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def as_series(values: Any) -> pl.Series:
    """Returns any column as a series. Objects stay numbers if they all are, and else become text, as in a file."""
    if isinstance(values, pl.Series):
        return values
    zone = str(getattr(getattr(values, "dtype", None), "tz", ""))  # Only a pandas series has one.
    if is_named_zone(zone):
        return pl.Series(values.to_numpy("datetime64[us]")).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    if hasattr(values, "__array__") and (array := np.asarray(values)).dtype.kind in "biufMm":
        is_coarse = array.dtype.kind in "Mm" and np.datetime_data(array.dtype)[0] not in ("ms", "us", "ns")
        return pl.Series(array.astype(f"{array.dtype.kind}8[ms]") if is_coarse else array)
    items = values.tolist() if hasattr(values, "tolist") else values
    return _series_of_objects([None if _is_gap(item) else item for item in items])


def _series_of_objects(items: list[Any]) -> pl.Series:
    kinds = set(map(type, items)) - {type(None)}
    if any(issubclass(kind, Mapping | list | tuple | set) for kind in kinds):
        return pl.Series(items, dtype=pl.Object)
    is_numeric = all(issubclass(kind, int | float | np.number) and kind is not bool for kind in kinds)
    if is_numeric and all(item is None or abs(item) < 2**53 for item in items):
        if kinds and all(issubclass(kind, int | np.integer) for kind in kinds):
            return pl.Series([None if item is None else int(item) for item in items], dtype=pl.Int64)
        return pl.Series([None if item is None else float(item) for item in items], dtype=pl.Float64)
    return pl.Series(
        [None if item is None else str(item).encode(errors="replace").decode() for item in items], dtype=pl.String
    )


def columns_of(table: Any) -> tuple[list[str], list[pl.Series]]:
    """Returns the names and the columns of a data frame, one record, a list of records, or a dict of columns."""
    if isinstance(table, pl.DataFrame):
        return table.columns, table.get_columns()
    if hasattr(table, "columns"):
        return list(map(str, table.columns)), [as_series(table.iloc[:, i]) for i in range(len(table.columns))]
    if isinstance(table, Mapping):
        are_lists = [isinstance(each, list | tuple) or getattr(each, "shape", ()) != () for each in table.values()]
        if are_lists and all(are_lists):
            return list(map(str, table)), [as_series(each) for each in table.values()]
        table = [table]
    if not isinstance(table, Sequence) or not all(isinstance(record, Mapping) for record in table):
        raise UsageError("it is not a table; give a list of records, each with its values by column name")
    keys = list(dict.fromkeys(key for record in table for key in record))
    return list(map(str, keys)), [as_series([record.get(key) for record in table]) for key in keys]
