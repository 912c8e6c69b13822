"""Decides what a new table's targets are: classes, numbers, or several of yes and no."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.names import counted, listed, snake_case
from trainer.data.source import RowLocator
from trainer.data.survey.findings import Survey, Task
from trainer.data.tables.cells import cell_location, column_name
from trainer.data.tables.columns import FEW_ROWS, ColumnReader
from trainer.data.tables.dates import are_dates
from trainer.data.tables.targets import lacks_any_target, parse_yes_no, read_targets

_MAX_CLASSES = 1000
_LEAST_SKEW = 0.7
_MAX_NUMBERED_CLASSES = 20  # Whole numbers with more different values than this are amounts.
_NAMES_A_CLASS = {"class", "label", "category", "type", "kind", "digit", "species", "cluster", "group", "code", "id"}
_NAMES_A_COUNT = {"count", "counts", "cnt", "n", "num", "nb", "quantity", "qty", "total"}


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
    is_class = task == "classification" if task else numbers is None or _look_like_classes(name, numbers)
    values, survey.labels = read_targets(columns, "classes" if is_class else "numbers", reader)
    if not is_class:
        _check_finite(values, columns, reader.place)
        survey.is_skewed = is_skewed(values)
    if numbers is not None and not task and 2 < numbers.n_unique() <= _MAX_NUMBERED_CLASSES:
        survey.other_task = "regression" if is_class else "classification"
    if survey.labels and len(survey.labels) > min(_MAX_CLASSES, max(FEW_ROWS, len(kept) // 2)):
        raise UsageError(f"the target {name} has {len(survey.labels):,} different labels; choose another column")
    if survey.labels and len(survey.labels) == 2:
        survey.keys["positive"] = _positive_label(survey.labels, values)
    return SurveyedTarget(values.reshape(-1), kept.to_numpy())


def is_skewed(values: NDArray[Any], weights: NDArray[Any] | None = None) -> bool:
    """True for one column of amounts from 0 up that has a long tail of large ones, as counts and prices have."""
    if values.size != len(values) or values.min() < 0 or not np.ptp(values):
        return False
    amounts = values.astype(np.float64).ravel()
    mean = np.average(amounts, weights=weights)
    variance, third = (np.average((amounts - mean) ** power, weights=weights) for power in (2, 3))
    return bool(variance > (0.2 * mean) ** 2 and third > _LEAST_SKEW * variance**1.5)


def describe_targets(survey: Survey, all_rows: int) -> str:
    """Returns the note for a target's finding."""
    if survey.labels:
        note = f"the labels {listed(survey.labels, 5)}"
    elif survey.is_multi_label:
        note = "yes or no"
    else:
        note = "an amount from 0 up" if survey.is_skewed else "a number"
    if survey.other_task:
        note += f"; if not, give --task {survey.other_task}"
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


def _look_like_classes(name: str, numbers: pl.Series) -> bool:
    """True for a few different whole numbers, unless their name or their frequencies show that they count something."""
    values, rows = np.unique(numbers.cast(pl.Float64).to_numpy(), return_counts=True)
    if len(values) > min(_MAX_NUMBERED_CLASSES, max(2, len(numbers) // 5)) or (values != values.round()).any():
        return False
    words = set(snake_case(name).split("_"))
    if len(values) <= 2 or words & _NAMES_A_CLASS:
        return True
    return not (words & _NAMES_A_COUNT or _has_a_tail(values, rows))


def _has_a_tail(values: NDArray[Any], rows: NDArray[Any]) -> bool:
    """True if the values rise to one peak, and are ever rarer above it. Numbered classes have no such order."""
    peak = int(rows.argmax())
    changes = np.diff(rows) / np.sqrt(rows[1:] + rows[:-1])  # in standard deviations
    is_single_peak = (changes[:peak] > -3).all() and (changes[peak:] < 3).all()
    return bool(values[0] >= 0 and peak < len(rows) - 2 and is_single_peak and rows[peak] >= 10 * rows[-1])


def _positive_label(labels: list[Any], classes: NDArray[Any]) -> Any:
    """Returns the one of two labels that means yes, or else the rarer one."""
    answers = parse_yes_no(pl.Series([str(label) for label in labels]))
    if answers is not None:
        return labels[answers.arg_max() or 0]
    return labels[1] if classes.mean() <= 0.5 else labels[0]
