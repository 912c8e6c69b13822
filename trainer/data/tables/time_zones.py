"""Puts a column's times on the clock that the training times were on.

That clock is UTC if the training times had a zone. Otherwise it is their own, whose zone is not known.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import polars as pl

from trainer.core.errors import UsageError
from trainer.data.tables.cells import first_true

_SEVERAL = "several"  # in place of a zone, for times whose offsets differ
_OFFSET = re.compile(r"([-+])(0\d|1[0-4]):?([0-5]\d)?")
_REMEDY = 'such as time_zone = "Europe/Paris" or "+01:00" (--time-zone)'


class Times(NamedTuple):
    """A column's times, and what its cells said of their zone."""

    seconds: pl.Series  # since 1970: in UTC where a cell has a zone, and else as its clock shows
    has_zone: pl.Series
    zone: str  # a name or an offset that all those cells share; or "" if there are none


def zone_from_offsets(offsets: Collection[float]) -> str:
    """Names the zone of times that are so many minutes ahead of UTC."""
    if len(offsets) != 1:
        return _SEVERAL if offsets else ""
    minutes = int(next(iter(offsets)))
    if not minutes:
        return "UTC"
    sign = "-" if minutes < 0 else "+"
    return f"{sign}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def offset_seconds(zone: str) -> int | None:
    """Returns how far a zone such as `+05:30` is ahead of UTC, or None for a zone that has a name."""
    if not (found := _OFFSET.fullmatch(zone)):
        return None
    return (-1 if found[1] == "-" else 1) * (3600 * int(found[2]) + 60 * int(found[3] or 0))


def is_named_zone(zone: str) -> bool:
    """True for the name of a zone in the IANA database, such as `Europe/Paris`."""
    if not re.fullmatch(r"[A-Za-z][\w+/-]*", zone):
        return False
    try:
        pl.Series([0]).cast(pl.Datetime("ms")).dt.replace_time_zone(zone)
    except pl.exceptions.PolarsError:
        return False
    return True


def checked_zone(zone: str) -> str:
    """Returns `zone`, and raises if it is neither a zone's name nor an offset."""
    if offset_seconds(zone) is None and not is_named_zone(zone):
        raise UsageError(f"time_zone = {zone!r} is not a zone; give one {_REMEDY}")
    return zone


def _utc_offsets(utc: pl.Series, zone: str) -> pl.Series | int:
    """Returns the seconds by which the zone's clocks are ahead of UTC at those moments."""
    if (fixed := offset_seconds(zone)) is not None:
        return fixed
    instants = (utc * 1000).cast(pl.Int64).cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(zone)
    return (instants.dt.base_utc_offset() + instants.dt.dst_offset()).dt.total_seconds()


def on_training_clock(times: Times, trained: str, given: str | None, cell: Callable[[int], str]) -> pl.Series:
    """Returns the times as seconds on the training times' clock.

    `trained` is the zone of the training times, and `given` the user's zone for any time that has none.
    """
    seconds, has_zone, _ = times
    if trained and (row := first_true(~has_zone & seconds.is_not_null())) is not None:
        if (zone := given or trained) == _SEVERAL:
            raise UsageError(
                f"{cell(row)} has no time zone, and the training times have several offsets; name its zone, {_REMEDY}"
            )
        # The offset at the clock's own reading may be the one from across a change to or from summer time.
        rough_utc = seconds - _utc_offsets(seconds, zone)
        return seconds.zip_with(has_zone, seconds - _utc_offsets(rough_utc, zone))
    if not trained and (row := first_true(has_zone)) is not None:
        if not given:
            raise UsageError(f"{cell(row)} has a time zone, and the training times had none; name theirs, {_REMEDY}")
        return (seconds + _utc_offsets(seconds, given)).zip_with(has_zone, seconds)
    return seconds
