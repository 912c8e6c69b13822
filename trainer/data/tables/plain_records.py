"""Reads records whose values are plainly what their columns take, in a small share of the time of a table's reader.

It must give just what that reader gives. So wherever there is anything to decide or to report, it gives up.
"""

import datetime
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from trainer.core.log import logger
from trainer.core.names import listed, normalize_name
from trainer.data.schema import NA_VALUES, Column, Schema
from trainer.data.tables.cells import MISSING_WORDS, UNCOMPUTED
from trainer.data.tables.date_features import date_features
from trainer.data.tables.prose import tokens_of
from trainer.data.tables.spellings import spelling_keys

_ISO_TIME = re.compile(r"[12]\d{3}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?", re.ASCII)
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d\d?|\.\d{4,})?", re.ASCII)  # 1.234 may mean over a thousand.
_EPOCH = datetime.datetime(1970, 1, 1)


class _NotPlainError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotPlainError


def _is_gap(value: Any) -> bool:
    return value is None or (type(value) is float and math.isnan(value)) or (type(value) is str and not value)


class PlainRecords:
    """Reads for one schema. `usual` has the range of each feature outside which a number is worth a warning."""

    def __init__(self, schema: Schema, usual: Sequence[tuple[float, float]]) -> None:
        self.schema = schema
        self._markers = {text.strip().lower() for text in schema.missing}
        self._numeric_markers = set(pl.Series(list(self._markers), dtype=pl.String).cast(pl.Float64, strict=False))
        self._names = {column.name for column in schema.columns}
        self._normalized_names = set(map(normalize_name, self._names))
        ranges = dict(zip((each.name for each in schema.features), usual, strict=True))
        self._readers = [(each.name, self._reader_of(each, ranges.get(each.name))) for each in schema.columns]

    def read(self, records: Sequence[Any]) -> NDArray[np.float32] | None:
        """Returns the features of the records, or None if one of them is not plain."""
        rows = []
        unseen: dict[str, str] = {}
        try:
            for record in records:
                _require(isinstance(record, Mapping) and self._has_columns(record))
                _require(not all(_is_gap(record[name]) for name in self._names))
                rows.append([each for name, read in self._readers for each in read(record[name], unseen)])
        except _NotPlainError:
            return None
        if unseen:
            found = (f"{name} (such as {value!r:.40})" for name, value in unseen.items())
            logger.warning(f"a record has values that training did not, or too rarely to learn: {listed(found)}")
        return np.array(rows, np.float32)

    def _has_columns(self, record: Mapping[Any, Any]) -> bool:
        """True if it has each column under its exact name, and no other key that could be taken for one."""
        others = record.keys() - self._names
        has_all = len(record) - len(others) == len(self._names)
        return has_all and self._normalized_names.isdisjoint(normalize_name(str(key)) for key in others)

    def _reader_of(
        self, column: Column, usual: tuple[float, float] | None
    ) -> Callable[[Any, dict[str, str]], Sequence[float]]:
        if column.slots:
            return lambda value, _: _tokens(column, value)
        if column.parts:
            return lambda value, _: self._date_parts(column, value)
        if column.categories is not None:
            return _Categories(column)
        assert usual
        return lambda value, _: [self._number(column, value, *usual)]

    def _number(self, column: Column, value: Any, low: float, high: float) -> float:
        if _is_gap(value):
            return math.nan
        _require(type(value) in (int, float, np.float64, np.int64) or (type(value) is str and _NUMBER.fullmatch(value)))
        _require(type(value) is not int or abs(value) < 2**53)
        number = float(value)
        _require(low <= number <= high and abs(number) < 1e15 and column.unit != "%")
        _require(number not in self._numeric_markers)
        return number

    def _date_parts(self, column: Column, value: Any) -> list[float]:
        _require(not column.zone)
        seconds = math.nan
        if not _is_gap(value):
            _require(type(value) in (str, datetime.date, datetime.datetime))
            _require(_ISO_TIME.fullmatch(text := str(value)) and text.lower() not in self._markers)
            try:
                seconds = (datetime.datetime.fromisoformat(text) - _EPOCH).total_seconds()
            except ValueError:
                raise _NotPlainError from None
        return _features_of_date(seconds, column.parts, column.start)


@functools.lru_cache(4096)
def _features_of_date(seconds: float, parts: tuple[str, ...], start: float) -> list[float]:
    return date_features(torch.tensor([seconds], dtype=torch.float64), parts, start)[0].tolist()


def _tokens(column: Column, value: Any) -> list[float]:
    if _is_gap(value):
        return [math.nan] * column.slots
    _require(type(value) is str and value.strip().lower() not in MISSING_WORDS and UNCOMPUTED not in value)
    tokens = tokens_of(value.strip(), column.slots)
    return [*tokens, *[0] * (column.slots - len(tokens))]


class _Categories:
    def __init__(self, column: Column) -> None:
        self._column = column
        self._positions = {value: position for position, value in enumerate(column.categories or ()) if value}
        self._keys: set[str] | None = None

    def __call__(self, value: Any, unseen: dict[str, str]) -> list[float]:
        column = self._column
        if _is_gap(value) or (type(value) is str and value in NA_VALUES):
            return [math.nan if column.absent is None else column.absent]
        _require(type(value) is str and value == value.strip() and value.isprintable() and UNCOMPUTED not in value)
        if value in self._positions:
            return [self._positions[value]]
        if self._keys is None:
            self._keys = {key for each in self._positions for key in spelling_keys(each)}
        _require(self._keys.isdisjoint(spelling_keys(value)))
        unseen.setdefault(column.name, value)
        return [len(column.categories or ())]
