"""Reads Parquet files, with the types that pandas writes to them and that Polars does not take as they are."""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from trainer.data.tables.files.table_file import rows_per_chunk, translate_read_errors
from trainer.data.tables.time_zones import offset_seconds

_PERIOD = "pandas.period"
_WEEKDAYS = ("THU", "FRI", "SAT", "SUN", "MON", "TUE", "WED")  # from 1 January 1970
_SECONDS = {"D": 86400, "h": 3600, "H": 3600, "min": 60, "T": 60, "s": 1, "S": 1}


def _scan_parquet(path: Path) -> pl.LazyFrame:
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")  # Otherwise Polars panics at a zone like +05:30.
    if pl.get_extension_type(_PERIOD) is None:  # Before version 2, Polars would give a period as a bare count.
        pl.register_extension_type(_PERIOD, pl.Extension)
    return pl.scan_parquet(path, glob=False)


def _from_pandas_type(column: pl.Series) -> pl.Series:
    """Returns a period or a time with a fixed offset as in a CSV file, and another extension type as it is stored."""
    dtype: Any = column.dtype
    if isinstance(dtype, pl.Datetime) and (ahead := offset_seconds(dtype.time_zone or "")) is not None:
        local = column.to_physical().cast(pl.Datetime(dtype.time_unit)).dt.offset_by(f"{ahead}s")
        return (local.dt.strftime("%Y-%m-%d %H:%M:%S%.f") + dtype.time_zone).alias(column.name)
    if not isinstance(dtype, pl.BaseExtension):
        return column
    stored = column.ext.storage()
    if dtype.ext_name() != _PERIOD:
        return stored
    return _periods(stored, json.loads(dtype.ext_metadata() or "{}").get("freq", "")).alias(column.name)


def _periods(counts: pl.Series, frequency: str) -> pl.Series:
    """Returns periods as they are read from a CSV file that pandas wrote, or the bare counts for an unknown frequency.

    pandas counts periods from the one around the start of 1970.
    """
    unit, _, end = re.sub(r"^\d+", "", frequency).partition("-")
    if unit in ("Y", "A"):
        return 1970 + counts
    if unit == "Q":
        return (1970 + counts // 4).cast(pl.String) + "Q" + (counts % 4 + 1).cast(pl.String)
    if unit == "M":
        return pl.select(pl.date(1970 + pl.lit(counts // 12), pl.lit(counts % 12) + 1, 1)).to_series()
    if unit == "W":
        last_days = 7 * (counts - 1) + _WEEKDAYS.index(end or "SUN")
        return (last_days - 6).cast(pl.Date).cast(pl.String) + "/" + last_days.cast(pl.Date).cast(pl.String)
    return (counts * _SECONDS[unit] * 1000).cast(pl.Datetime("ms")) if unit in _SECONDS else counts


class ParquetFile:
    """A Parquet file, which is read only as far as it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._scan = _scan_parquet(path)
        self.names = self._scan.collect_schema().names()

    def read(self, text_columns: Collection[int], exact_columns: Collection[int]) -> list[Any]:
        with translate_read_errors(self._path):
            return list(map(_from_pandas_type, self._scan.collect()))

    def chunks(self, number_columns: Collection[int]) -> Iterator[list[Any]]:
        size = rows_per_chunk(len(self.names))
        with translate_read_errors(self._path):
            rows = self._scan.select(pl.len()).collect().item()
            for start in range(0, max(1, rows), size):  # An empty file gives one empty chunk.
                yield list(map(_from_pandas_type, self._scan.slice(start, size).collect()))

    def place(self, row: int) -> str:
        return f"{self._path}, row {row + 1}"
