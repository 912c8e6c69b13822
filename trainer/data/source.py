"""Data as read, before splitting and preprocessing."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.names import listed, squashed, suggestion
from trainer.registry.patterns import parse
from trainer.storage.headers import FORMAT

# What pandas reads as missing. A file and its data frame must agree, so among categories these and a gap are one value.
ABSENT = frozenset({"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "nan", "-NaN", "-nan", "None"})
UNCOMPUTED = "#FORMULA in "  # With a cell's name, it stands for a formula that a workbook has no result for.


@dataclass(frozen=True)
class Column:
    """A table's column, or a feature made of one. One with `categories` holds positions in that list."""

    name: str
    categories: tuple[str, ...] | None = None  # in a saved model, one that it does not use is ""
    unit: str = ""  # of amounts, such as "$" or "%"
    parts: tuple[str, ...] = ()  # of a date: the features that are made of it
    start: float = 0.0  # of a date: the first, in seconds
    day_first: bool | None = None
    codes: int = 0  # how many it has, if it holds codes for an embedding
    is_flag: bool = False  # 0 or 1, and so not to be scaled
    made_of: str = ""  # the table's column, if that has another name
    zone: str = ""  # of a date: that of the training times, if they had one; see time_zones.py

    @property
    def is_number(self) -> bool:
        return self.categories is None and not self.codes and not self.is_flag

    @functools.cached_property
    def absent(self) -> int | None:
        """The position of the category that stands for a missing value."""
        return next((position for position, value in enumerate(self.categories or ()) if value in ABSENT), None)

    def listing(self, positions: Collection[int]) -> "Column":
        """Returns the column with "" in place of each category that is not at one of `positions`."""
        kept = set(positions)
        values = tuple(value if position in kept else "" for position, value in enumerate(self.categories or ()))
        return dataclasses.replace(self, categories=values) if values else self

    def making(self, suffix: str, **details: Any) -> "Column":
        return Column(self.name + suffix, made_of=self.made_of or self.name, **details)

    def state_dict(self) -> dict[str, Any]:
        more = {f.name: getattr(self, f.name) for f in _DETAILS if getattr(self, f.name) != f.default}
        return {"name": self.name, "categories": self.categories} | more

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Column":
        return cls(**state)


_DETAILS = dataclasses.fields(Column)[2:]


@dataclass
class Schema:
    """What the training table held, which every later table is read against."""

    columns: list[Column]
    targets: list[str] = field(default_factory=list)
    labels: list[Any] | None = None
    missing: tuple[str, ...] = ()  # further texts that stand for a missing number or date
    unknown: str = "error"  # what one-hot makes of a category that training lacked
    header: bool = True
    is_typed: bool = True  # false in format 1, whose rules its models and runs keep
    first_format: int = FORMAT  # that its run was begun in, whose rules for reading cells it keeps
    long: tuple[str, ...] = ()  # the features and targets that are read as float64; see long_numbers.py

    @property
    def features(self) -> list[Column]:
        """The columns of a `Source`'s inputs."""
        return [f for each in self.columns for f in [each.making(f".{part}") for part in each.parts] or [each]]

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"columns": [column.state_dict() for column in self.columns]}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Schema":
        given: dict[str, Any] = {"is_typed": False, "first_format": 2} | state
        given["columns"] = list(map(Column.of, state["columns"]))
        given["long"] = tuple(given.get("long", ()))
        return cls(**given)


@dataclass
class Source:
    inputs: Any
    targets: Any
    schema: Schema | None = None
    place: Callable[[int], str] = lambda row: f"row {row}"
    carried: Any = None  # columns that are passed on to the predictions
    files: list[str] | None = None  # of pictures, which the predictions name
    labels: list[Any] | None = None  # of pictures, or of targets that came apart from their table
    weights: Any = None  # of the samples
    empty: Any = None  # for each row, whether it has no cell at all
    has_spacers: bool = False  # whether those rows only space out a file, and so are not to be filled in
    day_first: bool | None = None  # as the user has said
    kept: Any = None  # the table's rows that these are, if some were dropped


def chosen(wanted: str | int | Sequence[str | int], names: Sequence[str]) -> list[int]:
    """The positions of features given by name (in any letter case), by pattern or by position."""
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        loose.setdefault(squashed(name), []).append(position)
    exact = {name: position for position, name in enumerate(names)}
    positions: list[int] = []
    for item in [wanted] if isinstance(wanted, str | int) else wanted:
        if isinstance(item, int):
            if not -len(names) <= item < len(names):
                raise UsageError(f"there is no feature {item}; they are numbered 0 to {len(names) - 1}")
            found = [item % len(names)]
        elif item in exact or squashed(item) in loose:
            found = [exact[item]] if item in exact else loose[squashed(item)]
            found = [i for i in found if names[i].casefold() == item.casefold()] or found
            if len(found) > 1:
                raise UsageError(
                    f"{item!r} may be any of the columns {listed(names[i] for i in found)}; spell it exactly"
                )
        elif "*" in item or "{" in item:
            pattern = parse(_flat(item))
            found = [i for i, name in enumerate(names) if pattern.matches(_flat(name))]
        else:
            found = []
        if not found:
            raise UsageError(f"there is no column {item!r}; {suggestion(str(item), names)}")
        positions += found
    return list(dict.fromkeys(positions))


def _flat(name: str) -> str:
    """Dots and angle brackets are ordinary characters in a column's name."""
    return name.casefold().strip().translate({ord("."): "\0", ord("<"): "\1", ord(">"): "\2"})
