"""Reads a table's targets: as numbers, as one label, or as several of yes and no."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from trainer.core.errors import UsageError
from trainer.core.names import listed
from trainer.data import cells
from trainer.data.columns import ColumnReader
from trainer.data.long_numbers import long_columns
from trainer.data.source import ABSENT, Schema

Targets = Literal["classes", "binary", "numbers", "any"]  # what the loss takes
_ANSWERS = dict.fromkeys(("yes", "y", "true", "t", "1", "1.0"), 1.0) | dict.fromkeys(
    ("no", "n", "false", "f", "0", "0.0"), 0.0
)


def is_missing(column: pl.Series) -> pl.Series:
    """Among labels, a word such as `None` may be meant, so only what no one would call a class is missing."""
    if column.dtype != pl.String:
        return (column.fill_nan(None) if column.dtype.is_float() else column).is_null()
    present = cells.without_missing(column)
    is_numeric = present.str.contains(r"^[^A-Za-z]*\d[^A-Za-z]*$").all()
    return (present.is_null() if is_numeric else column.is_in([*ABSENT - {"None"}, "?"])).fill_null(True)


def answers(column: pl.Series) -> pl.Series | None:
    """A column of yes and no, or the like, as 1 and 0."""
    text = cells.without_missing(cells.as_text(column)).str.to_lowercase()
    values = text.replace_strict(_ANSWERS, default=None, return_dtype=pl.Float64)
    return values if values.count() == text.count() else None


def read_targets(
    columns: Sequence[pl.Series],
    kind: Targets,
    known: Schema | None,
    literal: bool,
    positive: Any,
    reader: ColumnReader,
) -> tuple[Any, list[Any] | None]:
    """The targets, and their labels if they are classes."""
    labels, column = known.labels if known else None, columns[0]
    if len(columns) > 1:
        read = [answers(each) if each.dtype == pl.String else None for each in columns]
        read = [
            reader.numbers(each, True) if found is None else found for each, found in zip(columns, read, strict=True)
        ]
        return _matrix(read, positive, known, reader), None
    is_padded = kind in ("classes", "binary") and column.dtype == pl.String and column.str.contains(r"^0\d+$").any()
    is_text = isinstance(labels[0], str) if labels else literal
    values = None if is_text else reader.numbers(column, kind == "numbers" or known is not None)
    if values is not None and not (labels or (known is None and _are_classes(values, kind))):
        return _matrix([values], positive, known, reader), None
    if values is not None and not labels and reader.is_current and (values.cast(pl.Float64).abs() > 2**53).any():
        values = None  # only their text has all their digits
    values = cells.as_text(column) if values is None else values.cast(pl.Float64).fill_nan(None)
    if (row := cells.first(values.is_null())) is not None:
        raise UsageError(
            f"{reader.place(row)}, column {cells.name_of(column)}: the label is missing; "
            'fill it in, or set missing_target = "drop"'
        )
    if values.dtype == pl.String:
        codes, found = cells.categories(column, labels, literal, keeps_case=reader.is_current)
        labels = labels or list(found)
        if known is None and not literal and reader.is_current and (row := cells.first(is_missing(column))) is not None:
            raise UsageError(
                f"{reader.place(row)}, column {cells.name_of(column)}: {column[row]!r} may be a label or a gap; "
                'list the column in categories to keep such rows, or set missing_target = "drop"'
            )
    else:
        labels = labels or _number_labels(values, reader.place)
        codes = values.replace_strict({float(label): code for code, label in enumerate(labels)}, default=len(labels))
        spelt = dict(zip(values, column, strict=True)) if is_padded and known is None else {}
        labels = [spelt.get(label, str(label)) for label in labels] if spelt else labels
    if (row := cells.first(codes >= len(labels))) is not None:
        raise UsageError(
            f"{reader.place(row)}, column {cells.name_of(column)}: the label {column[row]!r} "
            f"is not among the training data's: {listed(labels)}"
        )
    if (kind == "binary" or positive is not None) and len(labels) != 2:
        raise UsageError(
            f"{'binary_cross_entropy' if kind == 'binary' else 'positive'} needs two labels, but column "
            f"{cells.name_of(column)} has {len(labels)} ({listed(labels)}); use cross_entropy"
            + " without it"
            * (kind != "binary")
        )
    if positive is not None and known is None and _position(positive, labels) == 0:
        codes, labels = 1 - codes, labels[::-1]
    return codes.cast(pl.Int64).to_numpy(writable=True), labels


def _matrix(columns: Sequence[Any], positive: Any, known: Schema | None, reader: ColumnReader) -> Any:
    """Returns the targets as float32, or as float64 if they are long numbers."""
    if positive is not None:
        raise UsageError("positive chooses one of two labels, and the targets are not labels; leave it out")
    values = pl.DataFrame(columns).cast(pl.Float64).to_numpy(order="c", writable=True)
    if set(known.targets) & set(known.long) if known else reader.is_current and long_columns(values, True):
        return values
    with np.errstate(over="ignore"):  # an infinite target is refused later, with its place
        return values.astype(np.float32)


def _position(label: Any, labels: list[Any]) -> int:
    codes, _ = cells.categories(cells.named(pl.Series([label]), "positive"), list(map(str, labels)), False)
    if codes[0] is None or codes[0] >= len(labels):
        raise UsageError(f"positive = {label!r} is not one of the labels, {listed(labels)}")
    return int(codes[0])


def _number_labels(values: pl.Series, place: cells.Place) -> list[Any]:
    if (row := cells.first(~values.is_finite() | (values != values.round()))) is not None:
        raise UsageError(
            f"{place(row)}, column {cells.name_of(values)}: {values[row]} is not a class; "
            'to predict numbers, use [loss] type = "squared_error"'
        )
    found = [int(value) for value in values.unique().sort()]
    return list(range(found[-1] + 1)) if found[0] == 0 and found[-1] < 2 * len(found) else found


def _are_classes(values: pl.Series, kind: Targets) -> bool:
    if kind == "binary":  # anything else between 0 and 1 is a probability
        return not values.is_between(0, 1).all() or bool(
            values.cast(pl.Float64).is_in([0.0, 1.0]).all() and values.n_unique() == 2
        )
    return kind == "classes"
