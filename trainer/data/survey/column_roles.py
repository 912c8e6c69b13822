"""Decides what each column of a new table is: a number, an amount, a date, a category, prose, or of no use."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from trainer.core.errors import UsageError
from trainer.core.names import counted, listed
from trainer.data.schema import Column
from trainer.data.survey.findings import Finding
from trainer.data.tables.cells import null_where, present_values, to_text
from trainer.data.tables.columns import FEW_ROWS, ColumnReader
from trainer.data.tables.dates import are_compact_dates, are_dates, matches_date_format
from trainer.data.tables.numbers import exceeds_float64, look_like_numbers
from trainer.data.tables.selection import PANDAS_INDEX

_NAMES_A_CODE = re.compile(r"(?i:(?:^|[\W_])(?:id|code|zip|zipcode|postcode|key))$|[a-z]I[dD]$|^[A-Z]+ID$")
_MAX_ODD_TEXTS = 20  # So many different texts among numbers or dates are taken as missing.
# Chinese, Japanese, Thai and Lao have no spaces.
_WORD = r"[\u3040-\u9fff]{1,3}|[\u0e00-\u0eff]{1,6}|[^\s\u3040-\u9fff\u0e00-\u0eff]+"
_WORDS_IN_PROSE = 3  # in the mean cell. Text that often repeats itself needs twice as many.


class ColumnClassifier:
    """Classifies columns one by one, and collects the settings that reading them in that way will need."""

    def __init__(self, path: Path, reader: ColumnReader, keeps_numbers: bool) -> None:
        self._path = path
        self._reader = reader
        self._keeps_numbers = keeps_numbers
        self.missing: list[str] = []  # texts that were taken as gaps
        self.categorical: list[str] = []  # columns that are categories although they look like numbers
        self.problems: list[str] = []  # errors that only the user can settle

    def classify(self, name: str, column: pl.Series, is_unnamed: bool = False) -> Finding:
        if column.dtype.is_float():
            self.missing += to_text(column.filter(column.is_infinite())).unique().to_list()
            column = column.set(~column.is_finite().fill_null(True), None)
        present = present_values(column)
        distinct = present.n_unique()
        gaps = len(column) - len(present)
        if distinct + bool(gaps) < 2:
            return Finding(name, "constant", "empty" if gaps else f"always {present[0]}")
        try:
            finding = self._by_type(name, column, present)
        except UsageError as error:
            message = str(error)
            if any(words in message for words in ("day_first", "one order", "time_zone")):
                self.problems.append(message)
            return Finding(name, "unreadable", message.removeprefix(f"{self._path}, ").partition(";")[0])

        may_be_identifier = finding.role == "number" and (not self._keeps_numbers or _NAMES_A_CODE.search(name))
        is_unique = len(present) > FEW_ROWS and distinct >= 0.98 * len(present)
        is_identifier = may_be_identifier and is_unique and _are_row_numbers(name, finding.values, is_unnamed)
        if is_identifier or PANDAS_INDEX.fullmatch(name):
            return Finding(name, "identifier", "it differs in every row")
        if is_unnamed and finding.column:
            return Finding(name, "unnamed", "give it a name to use it")
        if gaps and finding.column:
            finding.note = _join_notes(finding.note, f"{gaps:,} missing")
        return finding

    def _by_type(self, name: str, column: pl.Series, present: pl.Series) -> Finding:
        """Tries dates, then numbers, then categories. `present` are the cells that are not gaps."""
        is_zero_padded = (
            column.dtype == pl.String and present.str.contains(r"^\d+$").all() and present.str.contains(r"^0\d").any()
        )
        if are_compact_dates(column) or (not is_zero_padded and are_dates(column)):
            return self._as_dates(name, column, present)
        if is_zero_padded or exceeds_float64(present):
            return self._as_categories(name, column, present, are_codes=True)
        is_number = _look_like_numbers(present)
        if 2 * is_number.sum() < len(present):
            return self._as_categories(name, column, present, are_codes=False)
        finding = self._as_numbers(name, column, present, is_number)
        return finding or self._as_categories(name, column, present, are_codes=True)

    def _as_dates(self, name: str, column: pl.Series, present: pl.Series) -> Finding:
        column, note = self._odd_texts_to_null(column, present, matches_date_format(present))
        _, description = self._reader.read_feature(column, False, None)
        return Finding(name, "date", _join_notes(", ".join(description.parts), note), description)

    def _as_numbers(self, name: str, column: pl.Series, present: pl.Series, is_number: pl.Series) -> Finding | None:
        """Returns None if the column has too much text among its numbers, or if they are codes."""
        odd = present.filter(~is_number)
        distinct = present.n_unique()
        if odd.n_unique() > _MAX_ODD_TEXTS or (len(odd) > len(present) / 10 and distinct <= 2 * FEW_ROWS):
            return None
        column, note = self._odd_texts_to_null(column, present, is_number)
        (values,), description = self._reader.read_feature(column, False, None)
        are_codes = _NAMES_A_CODE.search(name) and (values == values.cast(pl.Float64).round()).all()
        if description.categories is not None or (are_codes and 2 < distinct < 0.98 * len(present)):
            return None
        role = f"amount in {description.unit}" if description.unit else "number"
        return Finding(name, role, note, description, values.cast(pl.Float64).to_numpy())

    def _as_categories(self, name: str, column: pl.Series, present: pl.Series, are_codes: bool) -> Finding:
        """Returns a category, unless most rows have a value of their own. With `are_codes`, the cells are numbers."""
        distinct = present.n_unique()
        words = present.str.count_matches(_WORD).sum() / len(present) if column.dtype == pl.String else 0
        is_varied = len(present) > FEW_ROWS and distinct > max(FEW_ROWS, len(present) / 2)
        if (is_varied and words >= _WORDS_IN_PROSE) or (distinct > 5 * FEW_ROWS and words >= 2 * _WORDS_IN_PROSE):
            return as_text(name, distinct)
        if is_varied:
            return Finding(name, "identifier", f"{distinct:,} different values")
        must_be_listed = are_codes or column.dtype.is_numeric() or self._passes_for_numbers(column, present)
        if must_be_listed:
            self.categorical.append(name)
        (codes,), description = self._reader.read_feature(column, must_be_listed, None)
        note = counted(len(description.categories or ()), "value")
        return Finding(name, "category", note, description, codes.to_numpy())

    def _passes_for_numbers(self, column: pl.Series, present: pl.Series) -> bool:
        """True if the reader would take the text for numbers, or refuse it, unless it were listed in `categories`."""
        if not _look_like_numbers(present).any():
            return False
        try:
            return self._reader.read_numbers(column, required=False) is not None
        except UsageError:
            return True

    def _odd_texts_to_null(
        self, column: pl.Series, present: pl.Series, is_readable: pl.Series
    ) -> tuple[pl.Series, str]:
        """Takes a few unreadable texts, such as `unknown`, as missing. Returns the column, and a note that says so."""
        odd = present.filter(~is_readable)
        if not len(odd) or odd.n_unique() > _MAX_ODD_TEXTS:
            return column, ""
        texts = to_text(odd).unique().sort().to_list()
        self.missing += texts
        note = f"{listed(map(repr, texts), 3)} taken as missing in {counted(len(odd), 'row')}"
        return null_where(column, to_text(column).is_in(texts)), note


def as_text(name: str, distinct: int) -> Finding:
    """Returns the finding for a column of prose. How many slots it gets is decided only when it is read."""
    return Finding(name, "text", f"{distinct:,} different values", Column(name, slots=1))


def _join_notes(*notes: str) -> str:
    return "; ".join(note for note in notes if note)


def _look_like_numbers(present: pl.Series) -> pl.Series:
    return look_like_numbers(present) if present.dtype == pl.String else present.is_not_null()


def _are_row_numbers(name: str, values: Any, is_unnamed: bool) -> bool:
    """True if numbers that differ in every row only tell the rows apart."""
    values = values[np.isfinite(values)]
    if not len(values) or (values != values.round()).any():
        return False
    steps = np.diff(values)
    is_counter = np.ptp(values) < 2 * len(values) or ((steps > 0).all() and np.median(steps) <= 10)
    return bool(is_unnamed or _NAMES_A_CODE.search(name) or is_counter or name.lower().endswith(("id", "no", "number")))
