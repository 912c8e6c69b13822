"""Reads a column of text as numbers, and refuses what could be misread."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.data.long_numbers import merges_too_many
from trainer.data.source import RowLocator
from trainer.data.tables.cells import cell_location, column_name, first_true, missing_to_null

_FEW_WORDS = 3  # So few different words among so many different numbers are likely to stand for gaps.
_MANY_NUMBERS = 20
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?$"  # Its fields are the thousands mark and the decimal mark.
_SPACES = "[ \u00a0\u202f'\u2019]"
_NUMBER_WITH_UNIT = r"^[-+(]?\s*(?:[$€£¥]|[A-Z]{3} )?\s*[-+]?\d[\d.,' \u00a0\u202f]*\s*(?:[%$€£¥)-]| [A-Za-z]{1,3})?$"
_CURRENCY = r"(?:US|CA|AU|NZ|HK|[ACR])?[$]|[€£¥₹₩₽₺₪]"
_MAY_HAVE_UNIT = rf"\d(?:{_SPACES}[\dA-Za-z]|[)])|[%$€£¥₹₩₽₺₪]|^[A-Z]{{3}} ?\d"  # a quick test before `_AMOUNT`
_AMOUNT = (
    rf"^[(]?\s*[-+]?\s*(?<before>{_CURRENCY}|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY)?\s*[-+(]?"
    rf"(?<digits>[.,]?\d(?:(?:[\d.,]|{_SPACES})*\d)?)[)]?"
    rf"(?<after>\s*(?:{_CURRENCY}|%)|\s[A-Za-z]{{1,3}})?\s*[)]?$"
)


def parse_plain_numbers(column: pl.Series) -> pl.Series | None:
    """Returns a column of text as numbers if each cell is one just as it stands, which is quick to find out."""
    values = column.cast(pl.Float64, strict=False)
    return values if values.null_count() == column.null_count() and not values.is_nan().any() else None


def are_plain_numbers(column: pl.Series) -> bool:
    return column.dtype.is_numeric() or (column.dtype == pl.String and parse_plain_numbers(column) is not None)


def exceeds_float64(column: pl.Series) -> bool:
    """True if the column holds whole numbers so long that even float64 would merge too many of them."""
    if not (column.dtype.is_integer() or column.dtype == pl.String):
        return False
    values = column.cast(pl.Float64, strict=False)
    largest: Any = values.max()
    if largest is None or largest <= 2**53:
        return False
    exact = column.filter(values.is_not_null()).cast(pl.Int128, strict=False).drop_nulls()
    return merges_too_many(exact.n_unique(), exact.cast(pl.Float64).n_unique(), len(exact))


class Amounts(NamedTuple):
    """A column whose unit has been taken off its cells."""

    bare: pl.Series
    unit: str = ""
    has_unit: pl.Series | None = None  # for each cell, whether it had the unit


def strip_units(column: pl.Series, place: RowLocator) -> Amounts:
    """Takes the unit off a column of amounts, such as `$1,200` or `5 kg`. Any other column stays as it is."""
    if column.dtype != pl.String or not column.str.contains(_MAY_HAVE_UNIT).any():
        return Amounts(column)
    text = missing_to_null(column.str.replace("\u2212", "-"))
    parts = text.str.extract_groups(_AMOUNT).struct.unnest()
    has_paired_brackets = text.str.contains("[(]") == text.str.contains("[)]")
    is_amount = parts["digits"].is_not_null() & has_paired_brackets
    if 2 * is_amount.sum() < text.count():
        return Amounts(column)

    units = parts["before"].fill_null(parts["after"]).str.strip_chars()
    unit = str(units.drop_nulls().first() or "")
    is_money = bool(re.fullmatch(f"{_CURRENCY}|[A-Z]{{3}}", unit))
    needs_unit = (parts["digits"] != "0") & (not is_money)
    has_other_unit = (units.fill_null("") != unit) & (units.is_not_null() | needs_unit)
    row = first_true(parts["before"].is_not_null() & parts["after"].is_not_null())
    if row is None:
        row = first_true(has_other_unit & is_amount)
    if row is not None:
        raise UsageError(
            f"{cell_location(place, row, column)}: {column[row]!r:.60} is not in {unit}, as others are; "
            "use one unit, or list the column in categories or ignore"
        )

    digits = _strip_thousands_marks(parts["digits"], unit)
    is_negative = text.str.contains(r"^[^\d]*[-(]").fill_null(False)  # Accountants put a loss in brackets.
    digits = ("-" + digits).zip_with(is_negative, digits)
    bare = digits.zip_with(is_amount.fill_null(False), column)
    return Amounts(bare.alias(column.name), unit, units.is_not_null())


def _strip_thousands_marks(digits: pl.Series, unit: str) -> pl.Series:
    """Removes the marks that are certain: spaces, and the commas of currencies that are written with a point."""
    has_spaces = digits.str.contains(_GROUPED.format(_SPACES, "[.,]")).fill_null(False)
    digits = digits.str.replace_all(_SPACES, "").zip_with(has_spaces, digits)
    if unit and unit[-1] in "$£¥₹₩" and not digits.str.contains(r",\d{1,2}$").any():
        has_commas = digits.str.contains(r"^[1-9]\d{0,2}(?:,\d{2})*(?:,\d{3})+(?:[.]\d*)?$").fill_null(False)
        digits = digits.str.replace_all(",", "").zip_with(has_commas, digits)
    return digits


def look_like_numbers(text: pl.Series) -> pl.Series:
    """Returns, for each cell, whether it is a number or an amount, with either decimal mark."""
    has_digit = text.str.contains("[0-9]")
    if not has_digit.any():
        return has_digit
    text = text.str.replace("\u2212", "-")
    is_float = text.str.replace(",", ".").cast(pl.Float64, strict=False).is_finite().fill_null(False)
    return text.str.contains(_AMOUNT) | is_float


def detect_decimal_mark(columns: Sequence[pl.Series], place: RowLocator, suspects_commas: bool) -> str | None:
    """Returns the table's decimal mark, from the cells that can be read in only one way, or None if no cell has one.

    With `suspects_commas`, as in a file with semicolons, even a point before three digits is not taken on trust.
    """
    proof: dict[str, tuple[pl.Series, int]] = {}  # for each mark, the first cell in which it must be the decimal one
    doubt: dict[str, tuple[pl.Series, int]] = {}  # the first in which it may also mark thousands, as in 1,234
    for column in columns:
        if column.dtype != pl.String:
            if column.dtype.is_float() and (row := first_true(column != column.round())) is not None:
                proof.setdefault(".", (column, row))
            continue
        if 2 * column.str.contains(r"^[-+]?[\d.,]+(?:[eE][-+]?\d+)?$").sum() < column.count():
            continue
        for mark, other in ((".", ","), (",", ".")):
            is_ambiguous = column.str.contains(rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
            fits = column.str.contains(rf"^[-+]?(?:\d*|\d{{1,3}}(?:[{other}]\d{{3}})+)[{mark}]\d+(?:[eE][-+]?\d+)?$")
            for found, mask in ((proof, fits & ~is_ambiguous), (doubt, is_ambiguous)):
                if (row := first_true(mask)) is not None:
                    found.setdefault(mark, (column, row))

    def cell(column: pl.Series, row: int) -> str:
        return f"{cell_location(place, row, column)}, has {str(column[row])!r}"

    if len(proof) == 2:
        raise UsageError(f"{cell(*proof[','])} but {cell(*proof['.'])}; use one decimal mark, and set decimal")
    if not proof and ("," in doubt or ("." in doubt and suspects_commas)):
        raise UsageError(
            f"{cell(*(doubt.get(',') or doubt['.']))}, which may be a fraction or thousands; "
            'set decimal = "," or decimal = "."'
        )
    return next(iter(proof), None)


def parse_numbers(
    column: pl.Series, mark: str, place: RowLocator, required: bool, refuses_doubtful: bool = True
) -> pl.Series | None:
    """Returns the column as numbers, or None if it is text. A mixture of the two is refused if it is mostly numbers.

    With `refuses_doubtful`, so are many different numbers among a few words. With `required`, any text is refused.
    """
    if not required and not column.str.contains("[0-9]|(?i:inf)").any() and missing_to_null(column).count():
        return None  # This shortcut saves parsing a column without any digit.
    text = missing_to_null(column.str.replace("^\u2212", "-"))
    other = "," if mark == "." else "."
    is_grouped = text.str.contains(_GROUPED.format(f"(?:[{other}]|{_SPACES})", f"[{mark}]"))
    if is_grouped.any():
        text = text.str.replace_all(f"[{other}]|{_SPACES}", "").zip_with(is_grouped.fill_null(False), text)
    if mark == ",":
        text = text.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    values = text.cast(pl.Float64, strict=False)
    row = first_true(values.is_null() & text.is_not_null())
    if row is None:
        return values
    has_unit = text.str.contains(_NUMBER_WITH_UNIT) | column.str.contains(_NUMBER_WITH_UNIT)
    number_like_count = (values.is_not_null() | has_unit).sum()
    if required or 2 * number_like_count >= text.count():
        remedy = "" if required else ", or list the column in categories or ignore"
        with_mark = f" with decimal = {mark!r}" if any(map(str.isdigit, column[row])) else ""
        raise UsageError(
            f"{cell_location(place, row, column)}: {column[row]!r:.60} is not a number{with_mark}; "
            f"mend the cell{remedy}"
        )
    words = text.filter(values.is_null()).drop_nulls().unique().sort()
    if refuses_doubtful and len(words) <= _FEW_WORDS and values.drop_nulls().n_unique() > _MANY_NUMBERS:
        raise UsageError(
            f"{cell_location(place, row, column)}: it has many different numbers, and {listed(map(repr, words))}; "
            "if that means a gap, add it to missing, or else list the column in categories"
        )
    if values.count():
        logger.warning(f"column {column_name(column)} has {values.count()} numbers among its text; all are categories")
    return None
