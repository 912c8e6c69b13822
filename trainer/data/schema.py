"""The description of a table's columns, which is stored with a model so that later tables are read in the same way."""

import dataclasses
import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from trainer.data.old_formats import upgrade_schema_state
from trainer.storage.headers import FORMAT

# What pandas reads as missing. A file and its data frame must agree, so among categories these and a gap are one value.
NA_VALUES = frozenset({"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "nan", "-NaN", "-nan", "None"})
TOKEN_HASHES = 2**20  # A token of prose is a whole number below this.


@dataclass(frozen=True)
class Column:
    """A table's column, or a feature that is made of one. One with `categories` holds positions in that list."""

    name: str
    categories: tuple[str, ...] | None = None  # A saved model has "" for those that it does not use.
    unit: str = ""  # such as "$" or "%", if it holds amounts
    parts: tuple[str, ...] = ()  # the features that are made of it, if it holds dates
    start: float = 0.0  # the earliest date, in seconds since 1970
    day_first: bool | None = None
    codes: int = 0  # the number of codes, if it holds codes for an embedding
    is_flag: bool = False  # A flag is 0 or 1, and is not scaled.
    made_of: str = ""  # the table's column, if that has another name
    zone: str = ""  # the time zone of the training times, if they had one; see tables/time_zones.py
    slots: int = 0  # how many tokens are kept of each cell, if it holds prose; see tables/prose.py
    is_token: bool = False  # whether it is the feature for one of those slots

    @property
    def is_number(self) -> bool:
        return self.categories is None and not (self.codes or self.is_flag or self.slots or self.is_token)

    @functools.cached_property
    def absent(self) -> int | None:
        """Returns the position of the category that stands for a missing value, or None if there is none."""
        return next((position for position, value in enumerate(self.categories or ()) if value in NA_VALUES), None)

    def with_only_categories(self, positions: Collection[int]) -> "Column":
        """Returns the column with "" in place of each category that is not at one of `positions`."""
        kept = set(positions)
        values = tuple(value if position in kept else "" for position, value in enumerate(self.categories or ()))
        return dataclasses.replace(self, categories=values) if values else self

    @property
    def source_name(self) -> str:
        """Returns the name of the table's column that this feature comes from."""
        return self.made_of or self.name

    @functools.cached_property
    def features(self) -> list["Column"]:
        """Returns what it becomes in a `Source`: a feature for each part of a date or slot of a text, or itself."""
        tokens = [self.derive(f".token_{slot + 1}", is_token=True) for slot in range(self.slots)]
        return tokens or [self.derive(f".{part}") for part in self.parts] or [self]

    def derive(self, suffix: str, **details: Any) -> "Column":
        """Returns the description of a new feature that is made of this one."""
        return Column(self.name + suffix, made_of=self.source_name, **details)

    def state_dict(self) -> dict[str, Any]:
        state = {"name": self.name, "categories": self.categories}
        values = vars(self)
        return state | {name: values[name] for name, default in _COLUMN_DEFAULTS.items() if values[name] != default}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Column":
        return cls(**state)


_COLUMN_DEFAULTS = {each.name: each.default for each in dataclasses.fields(Column)}


@dataclass
class Schema:
    """The columns of the training table, which every later table is read against."""

    columns: list[Column]
    targets: list[str] = field(default_factory=list)
    labels: list[Any] | None = None
    missing: tuple[str, ...] = ()  # further texts that stand for a missing number or date
    unknown: str = "error"  # what one-hot makes of a category that training lacked
    header: bool = True
    is_typed: bool = True  # It is false in format 1, where `NA` and a gap were different categories.
    first_format: int = FORMAT  # the format that its run was begun in; see old_formats.py
    long: tuple[str, ...] = ()  # the features and targets that are read as float64; see long_numbers.py

    @property
    def features(self) -> list[Column]:
        """Returns the columns of a `Source`'s inputs."""
        return [feature for column in self.columns for feature in column.features]

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"columns": [column.state_dict() for column in self.columns]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Schema":
        state = upgrade_schema_state(state)
        state["columns"] = [Column.from_state(column) for column in state["columns"]]
        state["long"] = tuple(state["long"])
        return cls(**state)
