"""Reads a table's targets: as numbers, as one label, or as several of yes and no."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from trainer.core.errors import UsageError
from trainer.core.names import listed
from trainer.data.long_numbers import long_columns
from trainer.data.schema import NA_VALUES, Schema
from trainer.data.source import RowLocator
from trainer.data.tables.categories import encode_categories
from trainer.data.tables.cells import cell_location, column_name, first_true, missing_to_null, to_text, with_name
from trainer.data.tables.columns import ColumnReader
from trainer.data.tables.files.frames import as_series

TargetKind = Literal["classes", "binary", "numbers", "any"]  # what the loss takes
_YES = ("yes", "y", "true", "t", "1", "1.0")
_NO = ("no", "n", "false", "f", "0", "0.0")
_ANSWERS = dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)

_SPREADSHEET_ERRORS = ["#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"]


def is_missing_target(column: pl.Series) -> pl.Series:
    """Returns, for each cell, whether the target is missing. Among labels, `None` and `-` may be classes."""
    if column.dtype != pl.String:
        return (column.fill_nan(None) if column.dtype.is_float() else column).is_null()
    present = missing_to_null(column)
    is_numeric = present.str.contains(r"^[^A-Za-z]*\d[^A-Za-z]*$").all()
    gaps = [*NA_VALUES - {"None"}, "?", *_SPREADSHEET_ERRORS]
    return (present.is_null() if is_numeric else column.is_in(gaps)).fill_null(True)


def parse_yes_no(column: pl.Series) -> pl.Series | None:
    """Returns a column of yes and no, or the like, as 1 and 0; or None if it holds anything else."""
    text = missing_to_null(to_text(column)).str.to_lowercase()
    values = text.replace_strict(_ANSWERS, default=None, return_dtype=pl.Float64)
    return values if values.count() == text.count() else None


def lacks_any_target(columns: Sequence[pl.Series]) -> pl.Series:
    """Returns, for each row, whether one of its targets is missing."""
    is_missing = pl.DataFrame([is_missing_target(column) for column in columns])
    return is_missing.select(pl.any_horizontal(pl.all())).to_series()


def read_targets(
    columns: Sequence[pl.Series],
    kind: TargetKind,
    reader: ColumnReader,
    known: Schema | None = None,
    is_categorical: bool = False,
    positive: Any = None,
) -> tuple[Any, list[Any] | None]:
    """Returns the targets as an array, and their labels if they are classes."""
    if len(columns) > 1:
        return _target_matrix([_read_one_of_several(each, reader) for each in columns], positive, known, reader), None

    column = columns[0]
    labels = known.labels if known else None
    is_text = isinstance(labels[0], str) if labels else is_categorical
    numbers = None if is_text else reader.read_numbers(column, required=kind == "numbers" or known is not None)
    if numbers is not None and not labels:
        if known is not None or not _are_classes(numbers, kind):
            return _target_matrix([numbers], positive, known, reader), None
        if reader.rules.keeps_long_numbers and (numbers.cast(pl.Float64).abs() > 2**53).any():
            numbers = None  # Only their text has all their digits.

    if numbers is None:
        codes, labels = _encode_text_labels(column, known, is_categorical, reader)
    else:
        codes, labels = _encode_number_labels(column, numbers, labels, reader.place)
    _check_labels(column, codes, labels, kind, positive, reader.place)
    if positive is not None and _positive_position(positive, labels) == 0:
        if known is not None:
            raise UsageError(f"positive = {positive!r}, but it was {labels[1]!r} in training; keep that")
        codes = 1 - codes
        labels = labels[::-1]
    return codes.cast(pl.Int64).to_numpy(writable=True), labels


def read_separate_labels(
    targets: Any, known: Schema | None, place: RowLocator, first_format: int
) -> tuple[Any, list[Any] | None]:
    """Returns the class numbers and the labels of text targets that were given beside a data frame."""
    reader = ColumnReader(".", None, first_format=first_format)
    reader.begin_chunk(place)
    column = with_name(as_series(targets), str(getattr(targets, "name", None) or "of targets"))
    return read_targets([column], "classes", reader, known, is_categorical=True)


def _read_one_of_several(column: pl.Series, reader: ColumnReader) -> pl.Series | None:
    answers = parse_yes_no(column) if column.dtype == pl.String else None
    return reader.read_numbers(column, required=True) if answers is None else answers


def _check_no_label_is_missing(values: pl.Series, column: pl.Series, place: RowLocator) -> None:
    if (row := first_true(values.is_null())) is not None:
        raise UsageError(
            f'{cell_location(place, row, column)}: the label is missing; fill it in, or set missing_target = "drop"'
        )


def _encode_text_labels(
    column: pl.Series, known: Schema | None, is_categorical: bool, reader: ColumnReader
) -> tuple[pl.Series, list[Any]]:
    """Returns each row's position among the labels, and the labels. An unknown label's position is past their end."""
    _check_no_label_is_missing(to_text(column), column, reader.place)
    labels = known.labels if known else None
    codes, found = encode_categories(column, labels, is_categorical, keeps_case=reader.rules.categories_keep_case)
    is_guessing = known is None and not is_categorical and reader.rules.refuses_doubtful_cells
    if is_guessing and (row := first_true(is_missing_target(column))) is not None:
        raise UsageError(
            f"{cell_location(reader.place, row, column)}: {column[row]!r} may be a label or a gap; "
            'list the column in categories to keep such rows, or set missing_target = "drop"'
        )
    return codes, labels or list(found)


def _encode_number_labels(
    column: pl.Series, numbers: pl.Series, known_labels: list[Any] | None, place: RowLocator
) -> tuple[pl.Series, list[Any]]:
    """Returns each row's position among the labels, and the labels. An unknown label's position is past their end."""
    numbers = numbers.cast(pl.Float64).fill_nan(None)
    _check_no_label_is_missing(numbers, column, place)
    labels = known_labels or _number_labels(numbers, place)
    codes = numbers.replace_strict({float(label): code for code, label in enumerate(labels)}, default=len(labels))
    if not known_labels and column.dtype == pl.String and column.str.contains(r"^0\d+$").any():
        spelling = dict(zip(numbers, column, strict=True))  # Labels such as 007 keep their zeros.
        labels = [spelling.get(label, str(label)) for label in labels]
    return codes, labels


def _check_labels(
    column: pl.Series, codes: pl.Series, labels: list[Any], kind: TargetKind, positive: Any, place: RowLocator
) -> None:
    """Raises if a row has a label that training lacked, or if two labels are needed and there are not two."""
    if (row := first_true(codes >= len(labels))) is not None:
        raise UsageError(
            f"{cell_location(place, row, column)}: the label {column[row]!r} "
            f"is not among the training data's: {listed(labels)}"
        )
    if len(labels) == 2:
        return
    problem = f"needs two labels, but column {column_name(column)} has {len(labels)} ({listed(labels)})"
    if kind == "binary":
        raise UsageError(f"binary_cross_entropy {problem}; use cross_entropy")
    if positive is not None:
        raise UsageError(f"positive {problem}; use cross_entropy without it")


def _target_matrix(columns: Sequence[Any], positive: Any, known: Schema | None, reader: ColumnReader) -> Any:
    """Returns the targets as float32, or as float64 if they are long numbers."""
    if positive is not None:
        raise UsageError("positive chooses one of two labels, and the targets are not labels; leave it out")
    values = pl.DataFrame(columns).cast(pl.Float64).to_numpy(order="c", writable=True)
    if known:
        are_long = not set(known.targets).isdisjoint(known.long)
    else:
        are_long = reader.rules.keeps_long_numbers and bool(long_columns(values, are_targets=True))
    if are_long:
        return values
    with np.errstate(over="ignore"):  # An infinite target is refused later, with its place.
        return values.astype(np.float32)


def _positive_position(label: Any, labels: list[Any]) -> int:
    """Returns the position of the user's `positive` label, however it is spelt."""
    codes, _ = encode_categories(with_name(pl.Series([label]), "positive"), list(map(str, labels)), False)
    if codes[0] is None or codes[0] >= len(labels):
        raise UsageError(f"positive = {label!r} is not one of the labels, {listed(labels)}")
    return int(codes[0])


def _number_labels(values: pl.Series, place: RowLocator) -> list[Any]:
    """Returns the labels of numbered classes. Numbers from 0 with few gaps get a class for each gap too."""
    if (row := first_true(~values.is_finite() | (values != values.round()))) is not None:
        raise UsageError(
            f"{cell_location(place, row, values)}: {values[row]} is not a class; "
            'to predict numbers, use [loss] type = "squared_error"'
        )
    found = [int(value) for value in values.unique().sort()]
    return list(range(found[-1] + 1)) if found[0] == 0 and found[-1] < 2 * len(found) else found


def _are_classes(values: pl.Series, kind: TargetKind) -> bool:
    """True if a training column of numbers holds labels, and not amounts or probabilities."""
    if kind != "binary":
        return kind == "classes"
    if not values.is_between(0, 1).all():
        return True
    return values.cast(pl.Float64).is_in([0.0, 1.0]).all() and values.n_unique() == 2
