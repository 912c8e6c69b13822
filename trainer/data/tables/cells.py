"""Small operations on a column of cells, which the readers of numbers, dates and categories share."""

import polars as pl

from trainer.core.errors import UsageError
from trainer.data.source import RowLocator

UNCOMPUTED = "#FORMULA in "  # With a cell's name, it stands for a formula that a workbook has no result for.
MISSING_WORDS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n", "<na>", "#na", "nat"]


def with_name(column: pl.Series, name: str) -> pl.Series:
    """Names a column. It gets a prefix, since Polars takes a name such as `*` or `^a.*$` for a pattern."""
    return column.alias(f":{name}")


def column_name(column: pl.Series) -> str:
    """Returns the name that `with_name` gave the column."""
    return column.name[1:]


def cell_location(place: RowLocator, row: int, column: pl.Series) -> str:
    """Names a cell for an error message, as in "sales.csv, line 12, column price"."""
    return f"{place(row)}, column {column_name(column)}"


def first_true(mask: pl.Series) -> int | None:
    """Returns the first row in which the mask is true, or None."""
    hits = mask.fill_null(False).arg_true()
    return hits[0] if len(hits) else None


def null_where(column: pl.Series, mask: pl.Series) -> pl.Series:
    """Returns the column with a null in each row where the mask is true."""
    return column.set(mask.fill_null(False), None)


def strip_text(column: pl.Series) -> pl.Series:
    """Strips the spaces around each cell, and makes the empty ones null."""
    text = column.str.strip_chars()
    is_empty = text == ""
    return null_where(text, is_empty) if is_empty.any() else text


def missing_to_null(text: pl.Series) -> pl.Series:
    """Replaces the usual words for a missing value, such as `NA` and `?`, with null."""
    return null_where(text, text.str.to_lowercase().is_in(MISSING_WORDS))


def present_values(column: pl.Series) -> pl.Series:
    """Returns the cells that are neither null nor a word for a missing value."""
    return (missing_to_null(column) if column.dtype == pl.String else column).drop_nulls()


def to_text(column: pl.Series) -> pl.Series:
    """Returns any column as stripped text. A whole number has no decimal point, whatever type it came in."""
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return strip_text(column.cast(pl.String))


def holds_scalars(column: pl.Series) -> bool:
    """True unless the column holds lists, records, bytes or Python objects."""
    return not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object))


def has_uncomputed_formula(column: pl.Series) -> bool:
    """True if the column has a workbook's formula without a result."""
    return column.dtype == pl.String and column.str.starts_with(UNCOMPUTED).any()


def normalize_column(column: pl.Series) -> pl.Series:
    """Returns a raw column as numbers, dates or stripped text, and raises if it can be none of them."""
    if not holds_scalars(column):
        raise UsageError(
            f"column {column_name(column)} holds {column.dtype}; turn it into numbers, or list it in ignore"
        )
    if has_uncomputed_formula(column):
        cell = column.filter(column.str.starts_with(UNCOMPUTED))[0].removeprefix(UNCOMPUTED)
        raise UsageError(
            f"column {column_name(column)}: the formula in {cell} was never computed; "
            "open the workbook in a spreadsheet program and save it again, or list the column in ignore"
        )
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if column.dtype.is_temporal() or column.dtype.is_float() or column.dtype.is_integer():
        return column
    return column.cast(pl.Float64) if column.dtype.is_numeric() else strip_text(column.cast(pl.String))
