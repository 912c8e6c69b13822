"""Data as it was read, before splitting and preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.data.schema import Schema

RowLocator = Callable[[int], str]  # names a row for an error message, as in "sales.csv, line 12"


def numbered_row(row: int) -> str:
    """Names a row of data that came from no file."""
    return f"row {row}"


@dataclass
class Source:
    """Arrays of inputs and targets, with what is known of where they came from."""

    inputs: Any
    targets: Any  # Arrays from Python leave this None, and have their targets inside `inputs`.
    schema: Schema | None = None  # if it is a table
    place: RowLocator = numbered_row
    carried: Any = None  # raw columns that are copied to the predictions, or that the rows are split by
    files: list[str] | None = None  # the images' names, for the predictions
    labels: list[Any] | None = None  # the images' classes
    weights: Any = None  # a weight for each sample
    empty: Any = None  # for each row, whether it has no cell at all
    empty_rows_are_padding: bool = False  # whether those rows only space out a file, and so are not to be filled in
    day_first: bool | None = None  # the order of dates, if the user gave one
    kept: Any = None  # the numbers of these rows in the table, if some were dropped
