"""Chooses how a table is split for scoring.

A random split flatters a model if new rows will be later ones, or will belong to other customers or patients. So a
date or a repeated identifier decides the split, unless the user says otherwise.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.names import counted
from trainer.data.tables.cells import present_values

SplitKind = Literal["time", "group"]
ReadKeys = Callable[[SplitKind, str], NDArray[np.int64]]

_MIN_ROWS = 30
_MAX_MISSING = 0.1  # A column with more gaps describes an event that only some rows have.
_BIRTH_WORDS = {"birth", "birthday", "birthdate", "dateofbirth", "born", "dob"}
_IDENTIFIER_WORDS = {"id", "uuid", "guid", "key", "identifier"}
_NUMBERING_WORDS = {"no", "nr", "num", "number", "name", "code", "ref"}
_ENTITY_WORDS = {
    *("patient", "subject", "participant", "respondent", "person", "individual", "speaker", "student", "animal"),
    *("customer", "client", "user", "account", "member", "household", "employee", "player", "device", "session"),
}
_CATEGORY_WORDS = {"type", "kind", "class", "category", "status", "level", "zip", "zipcode", "postcode", "postal"}
_SERIAL_NUMBER = r"^(?:[A-Za-z]{1,12}[-_#]?[0-9]+|[0-9a-fA-F-]{16,})$"


@dataclass(frozen=True)
class SplitChoice:
    """A split by one column's times or groups."""

    kind: SplitKind
    column: str
    keys: NDArray[np.int64]  # for each row, as `split_keys` gives them
    is_guessed: bool = False

    @property
    def count(self) -> int:
        """Returns the number of different times or groups."""
        return int(self.keys.max()) + 1

    @property
    def missing(self) -> int:
        """Returns the number of rows that have no time or group."""
        return int((self.keys < 0).sum())

    def describe(self) -> str:
        if self.kind == "time":
            text = f"split by time: the model is scored on rows with a later {self.column} than it trains on"
        else:
            text = f"split by group: the model is scored on values of {self.column} that it has not trained on"
        if self.missing:
            text += f"; it only trains on {counted(self.missing, 'row')} without one"
        return text


def guess_split(columns: Mapping[str, pl.Series], roles: Mapping[str, str], read: ReadKeys) -> SplitChoice | None:
    """Returns a split by the table's date or else by its repeated identifier, or None if it has neither.

    `roles` say what each of the `columns` was read as.
    """

    def usable(kind: SplitKind, names: list[str]) -> list[SplitChoice]:
        choices = []
        for name in names:
            try:
                choice = SplitChoice(kind, name, read(kind, name), is_guessed=True)
            except UsageError:  # The survey reports a column that cannot be read.
                continue
            size = len(choice.keys)
            is_spread = np.bincount(choice.keys + 1).max() <= size / 4
            if size >= _MIN_ROWS and choice.missing <= _MAX_MISSING * size and is_spread:
                choices.append(choice)
        return choices

    if times := usable("time", [name for name in columns if _is_date_of_row(name, columns[name], roles[name])]):
        return max(times, key=_sortedness)  # A file is usually in the order of the date that matters.
    groups = usable("group", [name for name in columns if _is_repeated_identifier(name, columns[name], roles[name])])
    return min(groups, key=lambda choice: choice.count, default=None)  # A patient holds several visits.


def _sortedness(choice: SplitChoice) -> float:
    """Returns roughly the share of rows whose time is no earlier than that of the row before."""
    return round(float((np.diff(choice.keys) >= 0).mean()), 1)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _is_date_of_row(name: str, column: pl.Series, role: str) -> bool:
    """True for dates that may say when each row happened, which times of day and birthdays do not."""
    is_clock = column.dtype == pl.Time or (column.dtype == pl.String and column.str.contains(r"^\d+:").any())
    return role == "date" and not is_clock and _BIRTH_WORDS.isdisjoint(_words(name))


def _is_repeated_identifier(name: str, column: pl.Series, role: str) -> bool:
    """True if the column's name or its values suggest that it names something with several rows."""
    present = present_values(column)
    distinct = present.n_unique()
    words = _words(name)
    if role not in ("category", "identifier", "number") or distinct > 0.98 * len(present):
        return False
    if role == "number" and not (present.cast(pl.Float64, strict=False) % 1 == 0).fill_null(False).all():
        return False
    if not _CATEGORY_WORDS.isdisjoint(words):
        return False
    if len(words) == 1 and words[0].endswith("id") and words[0][:-2] in _ENTITY_WORDS:
        words = [words[0][:-2], "id"]
    stem = words[:-1] if words[1:] and words[-1] in _IDENTIFIER_WORDS | _NUMBERING_WORDS else words
    if stem and stem[-1] in _ENTITY_WORDS and (len(stem) == 1 or role != "number" or words[-1] in _IDENTIFIER_WORDS):
        return distinct >= 8
    if words and words[-1] in _IDENTIFIER_WORDS:
        return distinct >= 20
    if role != "category":  # Text that differs in most rows is no feature, and names something.
        return role == "identifier" and column.dtype == pl.String
    return distinct >= 30 and len(present) <= 50 * distinct and _are_serial_numbers(present)


def _are_serial_numbers(values: Any) -> bool:
    return bool(values.dtype == pl.String and values.unique().str.contains(_SERIAL_NUMBER).mean() > 0.9)
