"""Decides what a new table's targets are: classes, numbers, or several of yes and no."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.names import counted, listed
from trainer.data.source import RowLocator
from trainer.data.survey.findings import Survey, Task
from trainer.data.tables.cells import cell_location, column_name
from trainer.data.tables.columns import FEW_ROWS, ColumnReader
from trainer.data.tables.dates import are_dates
from trainer.data.tables.targets import lacks_any_target, parse_yes_no, read_targets

_MAX_CLASSES = 1000
_MAX_NUMBERED_CLASSES = 20  # Whole numbers with more different values than this are amounts.


@dataclass
class SurveyedTarget:
    """The values of a table's only target."""

    values: NDArray[Any]
    rows: NDArray[Any]  # the table's rows that have one


def survey_targets(
    survey: Survey, columns: list[pl.Series], task: Task | None, decimal: str, place: RowLocator
) -> SurveyedTarget | None:
    """Notes in `survey` what the targets are, and raises if they cannot be learnt. Returns None for several."""
    kept = (~lacks_any_target(columns)).arg_true()
    if len(kept) < survey.rows:
        survey.keys["missing_target"] = "drop"
    survey.rows = len(kept)
    columns = [column[kept] for column in columns]
    name = column_name(columns[0])
    if len(kept) < 2 or all(column.n_unique() < 2 for column in columns):
        raise UsageError(f"the target {name} has no two different values; choose another column")

    reader = ColumnReader(decimal, None)
    reader.begin_chunk(lambda row: place(kept[row]))
    if len(columns) > 1:
        survey.is_multi_label = task != "regression" and all(parse_yes_no(column) is not None for column in columns)
        values, _ = read_targets(columns, "numbers", reader)
        _check_finite(values, columns, reader.place)
        return None
    if are_dates(columns[0]):
        raise UsageError(f"the target {name} holds dates; make a column of numbers from it, such as days")

    numbers = reader.read_numbers(columns[0], required=task == "regression")
    is_class = task == "classification" if task else numbers is None or _look_like_classes(numbers)
    values, survey.labels = read_targets(columns, "classes" if is_class else "numbers", reader)
    if not is_class:
        _check_finite(values, columns, reader.place)
    if survey.labels and len(survey.labels) > min(_MAX_CLASSES, max(FEW_ROWS, len(kept) // 2)):
        raise UsageError(f"the target {name} has {len(survey.labels):,} different labels; choose another column")
    if survey.labels and len(survey.labels) == 2:
        survey.keys["positive"] = _positive_label(survey.labels, values)
    return SurveyedTarget(values.reshape(-1), kept.to_numpy())


def describe_targets(survey: Survey, all_rows: int) -> str:
    """Returns the note for a target's finding."""
    if survey.labels:
        note = f"the labels {listed(survey.labels, 5)}"
    elif survey.is_multi_label:
        note = "yes or no"
    else:
        note = "a number"
    if survey.rows < all_rows:
        note += f"; {counted(all_rows - survey.rows, 'row')} without it left out"
    return note


def _check_finite(values: NDArray[Any], columns: list[pl.Series], place: RowLocator) -> None:
    """Raises for an infinite target, which the run would refuse. `values` are [row, column]."""
    infinite = np.argwhere(np.isinf(values))
    if len(infinite):
        row, position = infinite[0].tolist()
        raise UsageError(
            f"{cell_location(place, row, columns[position])}: the value is infinite, or too large for float32; mend it"
        )


def _look_like_classes(numbers: pl.Series) -> bool:
    are_few = numbers.n_unique() <= min(_MAX_NUMBERED_CLASSES, max(2, len(numbers) // 5))
    return are_few and bool((numbers == numbers.cast(pl.Float64).round()).all())


def _positive_label(labels: list[Any], classes: NDArray[Any]) -> Any:
    """Returns the one of two labels that means yes, or else the rarer one."""
    answers = parse_yes_no(pl.Series([str(label) for label in labels]))
    if answers is not None:
        return labels[answers.arg_max() or 0]
    return labels[1] if classes.mean() <= 0.5 else labels[0]
