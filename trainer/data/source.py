"""Data as read, before splitting and preprocessing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.names import squashed, suggestion
from trainer.registry.patterns import parse


@dataclass(frozen=True)
class Column:
    """A feature. One with `categories` holds positions in that list."""

    name: str
    categories: tuple[str, ...] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "categories": self.categories}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Column":
        return cls(state["name"], state["categories"])


@dataclass
class Schema:
    """What the training table held, which every later table is read against."""

    columns: list[Column]
    targets: list[str] = field(default_factory=list)
    labels: list[Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        columns = [column.state_dict() for column in self.columns]
        return {"columns": columns, "targets": self.targets, "labels": self.labels}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Schema":
        return cls(list(map(Column.of, state["columns"])), state["targets"], state["labels"])


@dataclass
class Source:
    inputs: Any
    targets: Any
    schema: Schema | None = None
    place: Callable[[int], str] = lambda row: f"row {row}"
    carried: Any = None  # columns that are passed on to the predictions
    files: list[str] | None = None  # of pictures, which the predictions name
    labels: list[Any] | None = None  # of pictures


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
