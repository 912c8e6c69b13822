"""The columns that pandas writes to Parquet and that Polars does not take as they are."""

import json
import os
import re
from pathlib import Path
from typing import Any

import polars as pl

from trainer.data.time_zones import offset_seconds

_PERIOD = "pandas.period"
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("THU", "FRI", "SAT", "SUN", "MON", "TUE", "WED")  # from 1 January 1970
_SECONDS = {"D": 86400, "h": 3600, "H": 3600, "min": 60, "T": 60, "s": 1, "S": 1}


def scan_parquet(path: Path) -> pl.LazyFrame:
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")  # Otherwise Polars panics at a zone like +05:30.
    if pl.get_extension_type(_PERIOD) is None:  # Before version 2, Polars would give a period as a bare count.
        pl.register_extension_type(_PERIOD, pl.Extension)
    return pl.scan_parquet(path, glob=False)


def from_pandas_type(column: pl.Series) -> pl.Series:
    """Returns a period as its start, a time with a fixed offset as text, and another extension type as it is stored."""
    dtype: Any = column.dtype
    if isinstance(dtype, pl.Datetime) and (ahead := offset_seconds(dtype.time_zone or "")) is not None:
        local = column.to_physical().cast(pl.Datetime(dtype.time_unit)).dt.offset_by(f"{ahead}s")
        return (local.dt.strftime("%Y-%m-%d %H:%M:%S%.f") + dtype.time_zone).alias(column.name)
    if not isinstance(dtype, pl.BaseExtension):
        return column
    stored = column.ext.storage()
    if dtype.ext_name() != _PERIOD:
        return stored
    return _period_starts(stored, json.loads(dtype.ext_metadata() or "{}").get("freq", "")).alias(column.name)


def _period_starts(counts: pl.Series, frequency: str) -> pl.Series:
    """pandas counts periods from the one around the start of 1970. For an unknown kind, the counts stay."""
    unit, _, end = re.sub(r"^\d+", "", frequency).partition("-")
    if unit in ("M", "Q", "Y", "A"):
        early = 11 - _MONTHS.index(end) if end in _MONTHS else 0  # by which a financial year starts before January
        months = counts * {"M": 1, "Q": 3}.get(unit, 12) - early
        return pl.select(pl.date(1970 + pl.lit(months // 12), pl.lit(months % 12) + 1, 1)).to_series()
    if unit == "W":
        return (7 * (counts - 1) + _WEEKDAYS.index(end or "SUN") - 6).cast(pl.Date)
    return (counts * _SECONDS[unit] * 1000).cast(pl.Datetime("ms")) if unit in _SECONDS else counts
