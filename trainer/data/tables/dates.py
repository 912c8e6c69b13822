"""Reads dates and times, in their usual spellings, as seconds since 1970."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import polars as pl

from trainer.core.errors import UsageError
from trainer.data.source import RowLocator
from trainer.data.tables.cells import cell_location, column_name, first_true, missing_to_null, null_where, to_text
from trainer.data.tables.time_zones import Times, zone_from_offsets

_MONTHS = (
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
)
_MONTH_NUMBERS = {name[:size]: str(n) for n, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}
_MONTH = f"(?<month>{'|'.join(_MONTH_NUMBERS)})[.]?"
_DAY = r"(?<day>\d{1,2})(?:st|nd|rd|th|[.])?"
_YEAR = r"(?<year>\d{4}|\d{2})"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.]?,? )?"
_TIME = r"(?<hour>\d{1,2}):(?<minute>[0-5]\d)(?::(?<second>[0-5]\d(?:[.]\d+)?))? ?(?<half>am|pm)? ?(?<utc>z|utc|gmt)?"
_ZONE = r"(?:(?<zone>[-+](?:0\d|1[0-4])):?(?<zone_minutes>00|15|30|45)?)?"
_DAY_OR_MONTH_FIRST = rf"(?<day>\d{{1,2}})[-/.](?<month>\d{{1,2}})[-/.]{_YEAR}"
_UNAMBIGUOUS_DATES = (
    r"(?<year>\d{4})[-/.](?<month>\d{1,2})[-/.](?<day>\d{1,2})",
    rf"{_DAY}[-/ ]?{_MONTH}[-/, ]*{_YEAR}",
    rf"{_MONTH}[-/ ]{_DAY}[-/, ]+{_YEAR}",
    r"(?<year>(?:19|20)\d{2})[-/](?<month>0[1-9]|1[0-2])",
    rf"{_MONTH}[-/, ]+(?<year>\d{{4}})",
)
_FIELDS = ("year", "month", "day", "hour", "minute", "second", "half", "utc", "zone", "zone_minutes")


def _with_weekday_and_time(date: str) -> str:
    return rf"^{_WEEKDAY}{date}(?:(?:t|,? |, ?){_TIME}{_ZONE})?$"


_CLOCK = f"^{_TIME}{_ZONE.replace('[-+]', '[+]')}$"  # Without a date, 09:00-11:30 is a range and not a zone.
_DATES = [_with_weekday_and_time(date) for date in (_DAY_OR_MONTH_FIRST, *_UNAMBIGUOUS_DATES)]
_PATTERNS = [each.replace(r"\d", "[0-9]") for each in (*_DATES, _CLOCK)]  # \d would match every script's digits.
# Such as 20240131, 20240131120000 and 20240131T120000Z. The last day of 9999 is how databases say "no end".
_COMPACT = r"^((?:19|20)[0-9]{2}|9999)([0-9]{2})([0-9]{2})(?:[.]0+$|$|([t ]))"
_COMPACT_TIME = r"^((?:19|20)[0-9]{6})[t ]?([0-9]{2})([0-9]{2})([0-9]{2})($|[-+z])"
_NO_DATE = r"^(?:0+|-[0-9]+|0000-00-00.*)(?:[.]0*)?$"  # what databases write in place of one
_NAMES_A_DATE = re.compile(
    r"date|datum|fecha|day|month|week|period|time|ymd|birth|(?:^|[\W_])(?:dt|dob|ds|at|on)$", re.I
)
_NAMES_A_CODE = re.compile(r"(?i:(?:^|[\W_])(?:id|code|no|nr|number|sku))$|[a-z]I[dD]$")


def _normalize(column: pl.Series) -> pl.Series:
    """Returns the cells as text in lower case, with marks between the parts of a date that has only digits."""
    text = missing_to_null(to_text(column) if column.dtype != pl.String else column)
    text = null_where(text, text.str.contains(_NO_DATE))
    text = text.str.to_lowercase().str.replace_all(r"\s+", " ")
    return text.str.replace(_COMPACT_TIME, "${1}t${2}:${3}:${4}${5}").str.replace(_COMPACT, "${1}-${2}-${3}${4}")


def _are_compact(column: pl.Series) -> pl.Series:
    """Returns, for each cell, whether it is a day of the calendar written as digits, with or without a time."""
    text = to_text(column).str.to_lowercase().str.replace(_COMPACT_TIME, "${1}t")
    return text.str.contains(_COMPACT) & text.str.head(8).str.to_date("%Y%m%d", strict=False).is_not_null()


def are_compact_dates(column: pl.Series) -> bool:
    """True if the column holds dates such as 20240131, and not ordinary numbers of eight digits.

    Few numbers are days of the calendar, so nearly all must be. Some codes still are, so a column whose name does not
    speak of dates must also have several months, and days that only dates would have.
    """
    if column.dtype.is_numeric():
        largest: Any = column.max()
        if column.dtype == pl.Float32 or largest is None or largest < 19_000_101:
            return False
    elif column.dtype != pl.String or not column.str.contains(r"^(?:19|20)[0-9]{6}").any():
        return False
    present = missing_to_null(to_text(column)).drop_nulls()
    present = present.filter(~present.str.contains(_NO_DATE))
    is_date = _are_compact(present)
    if is_date.sum() < max(1, 0.95 * len(present)) or present.str.contains(r"^[0-9]{1,7}(?:[.]|$)").any():
        return False
    days = present.filter(is_date).str.head(8).unique().cast(pl.Int64)
    name = column_name(column)
    if _NAMES_A_DATE.search(name):
        return True
    if _NAMES_A_CODE.search(name) or len(days) < 8 or (days // 100 % 100).n_unique() < 2:
        return False
    return bool((days % 100 > 12).any() or (days % 100 == 1).all())


def are_dates(column: pl.Series, compact_too: bool = True) -> bool:
    """True if the column holds dates or times of day, or mostly such text. `compact_too` counts 20240131 as a date."""
    if compact_too and are_compact_dates(column):
        return True
    if column.dtype != pl.String:
        return column.dtype in (pl.Date, pl.Datetime, pl.Time)
    sample = column.drop_nulls()
    sample = sample.gather_every(max(1, len(sample) // 500))
    if not sample.str.contains(r"[0-9][-/.][0-9]+[-/.]|[0-9]:[0-9]|[0-9]{4}[-/]|[A-Za-z]{3}[-/., ]*[0-9]").any():
        return False  # This one pattern is much quicker than all of them.
    sample = missing_to_null(sample).drop_nulls()
    return 2 * (matches_date_format(sample) & ~_are_compact(sample)).sum() > len(sample)


def matches_date_format(column: pl.Series) -> pl.Series:
    """Returns, for each cell, whether it has the form of a date or a time, and null for a gap."""
    if column.dtype.is_temporal():
        return column.is_not_null()
    text = _normalize(column)
    matches = functools.reduce(operator.or_, (text.str.contains(pattern) for pattern in _PATTERNS))
    is_no_day = ~_are_compact(column) & to_text(column).str.contains(r"^[0-9]+$")
    return (matches & ~is_no_day).set(text.is_null(), None)


def parse_times(column: pl.Series, place: RowLocator, day_first: bool | None) -> tuple[Times, bool | None]:
    """Returns the column's times, and whether the day comes before the month.

    That order is as given, or else as the cells show it, or None if nothing does.
    """
    if column.dtype.is_temporal():
        seconds = column.to_physical() / 1e9 if column.dtype == pl.Time else column.dt.epoch("us") / 1e6
        zone = getattr(column.dtype, "time_zone", None) or ""
        return Times(seconds, column.is_not_null() & bool(zone), zone), day_first

    if 2 * len(firsts := column.arg_unique()) < len(column):  # Each different text is parsed only once.
        times, day_first = parse_times(column[firsts], lambda row: place(firsts[row]), day_first)
        rows = column.replace_strict(column[firsts], pl.int_range(len(firsts), eager=True))
        return Times(times.seconds[rows], times.has_zone[rows], times.zone), day_first

    def cell(row: int) -> str:
        return f"{cell_location(place, row, column)}: {column[row]!r:.60}"

    text = _normalize(column)
    parts = _extract_fields(text)
    is_ambiguous = text.str.contains(_PATTERNS[0]).fill_null(False)
    if day_first is None:
        day_first = _detect_day_first(parts, is_ambiguous, cell)
    if day_first is False:
        day, month = parts["day"], parts["month"]
        parts = parts.with_columns(day=month.zip_with(is_ambiguous, day), month=day.zip_with(is_ambiguous, month))
    seconds = parts.select(_epoch_seconds()).to_series()
    if (row := first_true(seconds.is_null() & text.is_not_null())) is not None:
        order = remedy = ""
        if is_ambiguous[row]:
            order = f" with the {'day' if day_first else 'month'} first"
            remedy = ", or set day_first (--day-first or --month-first)"
        raise UsageError(f"{cell(row)} is not a date or a time{order}; write it like 2024-01-31{remedy}")
    has_zone = parts["utc"].is_not_null() | parts["zone"].is_not_null()
    offsets = parts.filter(has_zone).select(_minutes_ahead().unique()).to_series()
    return Times(seconds.alias(column.name), has_zone, zone_from_offsets(offsets.to_list())), day_first


def _extract_fields(text: pl.Series) -> pl.DataFrame:
    """Returns a column for each of `_FIELDS`, and `short` for years of two digits. It takes the day to be first."""
    parts = pl.select(pl.repeat(None, len(text), dtype=pl.String).alias(name) for name in _FIELDS)
    for pattern in _PATTERNS:
        if text.str.contains(pattern).any():
            found = text.str.extract_groups(pattern).struct.unnest()
            parts = parts.with_columns(parts[each.name].fill_null(each) for each in found)
    parts = parts.with_columns(pl.col("month").replace(_MONTH_NUMBERS), short=pl.col("year").str.len_chars() == 2)
    return parts.with_columns(pl.exclude("half", "short", "utc", "zone").cast(pl.Float64))


def _detect_day_first(parts: pl.DataFrame, is_ambiguous: pl.Series, cell: Callable[[int], str]) -> bool | None:
    """Returns the order that a number above 12 proves, or None if the order does not matter. Otherwise it raises."""
    day_first_row = first_true(is_ambiguous & (parts["day"] > 12))
    month_first_row = first_true(is_ambiguous & (parts["month"] > 12))
    if day_first_row is not None and month_first_row is not None:
        raise UsageError(
            f"{cell(day_first_row)} has the day first, but {cell(month_first_row)} the month; use one order"
        )
    if day_first_row is not None or month_first_row is not None:
        return day_first_row is not None
    if (row := first_true(is_ambiguous & (parts["day"] != parts["month"]))) is not None:
        raise UsageError(
            f"{cell(row)} may have the day or the month first; set day_first = true or false "
            "(--day-first or --month-first)"
        )
    return None


def _minutes_ahead() -> pl.Expr:
    """Returns an expression for the offset of each row's zone from UTC, which is 0 without a zone."""
    zone = pl.col("zone")
    ahead = zone.cast(pl.Float64).abs() * 60 + pl.col("zone_minutes").fill_null(0)
    return pl.when(zone.str.starts_with("-")).then(-ahead).otherwise(ahead).fill_null(0)


def _epoch_seconds() -> pl.Expr:
    """Returns an expression for each row's seconds since 1970, which is null if its fields make no real time."""
    year = pl.col("year")
    hour = pl.col("hour")
    half = pl.col("half")  # "am" or "pm"
    century = pl.when(year < 69).then(2000.0).otherwise(1900.0)
    year = pl.when("short").then(year + century).otherwise(year)
    pieces = (year, pl.col("month"), pl.col("day").fill_null(1))
    date = pl.concat_str([each.cast(pl.Int32) for each in pieces], separator="-").str.to_date("%Y-%m-%d", strict=False)
    midnight = pl.when(year.is_null() & hour.is_not_null()).then(0.0).otherwise(date.dt.epoch("s").cast(pl.Float64))
    hours = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm").cast(pl.Float64)).fill_null(0)
    clock_minutes = 60 * hours + pl.col("minute").fill_null(0)
    minutes = clock_minutes - _minutes_ahead()
    is_valid = (clock_minutes <= 24 * 60) & ~(hour > 24).fill_null(False)
    is_valid &= ~((hour > 12) & (half == "am")).fill_null(False)
    return pl.when(is_valid).then(midnight + 60 * minutes + pl.col("second").fill_null(0))
