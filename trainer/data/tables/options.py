"""What the user has said about a table's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Names = str | Sequence[str]


def as_list(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


@dataclass(frozen=True)
class ColumnOptions:
    """The keys of `[data.<name>]` that choose columns and say how their cells are read."""

    target: list[str]
    features: Names | None
    ignore: list[str]
    categories: Names
    text: Names
    weights: str | None
    missing: tuple[str, ...]
    drops_unlabelled: bool  # whether rows without a target are left out
    unknown: str
    positive: Any
    day_first: bool | None
    time_zone: str | None
