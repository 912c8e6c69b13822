"""Reads a column of text as numbers or as categories, and refuses what could be misread."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.data.source import ABSENT
from trainer.data.spellings import as_number, clean_spellings, known_spellings

Place = Callable[[int], str]
MAX_CATEGORIES = 2_000_000
_FEW_WORDS, _MANY_NUMBERS = 3, 20

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n", "<na>", "#na", "nat"]
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?$"  # thousands mark, decimal mark
_SPACES = "[ \u00a0\u202f'\u2019]"
_DRESSED = r"^[-+(]?\s*(?:[$€£¥]|[A-Z]{3} )?\s*[-+]?\d[\d.,' \u00a0\u202f]*\s*(?:[%$€£¥)-]| [A-Za-z]{1,3})?$"


_CURRENCY = r"(?:US|CA|AU|NZ|HK|[ACR])?[$]|[€£¥₹₩₽₺₪]"
_AMOUNT = (
    rf"^[(]?\s*[-+]?\s*(?<before>{_CURRENCY}|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY)?\s*[-+(]?"
    rf"(?<digits>[.,]?\d(?:(?:[\d.,]|{_SPACES})*\d)?)[)]?"
    rf"(?<after>\s*(?:{_CURRENCY}|%)|\s[A-Za-z]{{1,3}})?\s*[)]?$"
)


def named(column: pl.Series, name: str) -> pl.Series:
    """Polars takes a series's name such as `*` or `^a.*$` for a pattern, so ours get a character in front."""
    return column.alias(f":{name}")


def name_of(column: pl.Series) -> str:
    return column.name[1:]


def stripped(column: pl.Series) -> pl.Series:
    text = column.str.strip_chars()
    is_empty = text == ""
    return text.set(is_empty.fill_null(False), None) if is_empty.any() else text


def without_missing(text: pl.Series) -> pl.Series:
    return text.set(text.str.to_lowercase().is_in(_MISSING).fill_null(False), None)


def first(mask: pl.Series) -> int | None:
    hits = mask.fill_null(False).arg_true()
    return hits[0] if len(hits) else None


def plain_numbers(column: pl.Series) -> pl.Series | None:
    """Returns a column of text as numbers if each cell is one just as it stands, which is quick to find out."""
    values = column.cast(pl.Float64, strict=False)
    return values if values.null_count() == column.null_count() and not values.is_nan().any() else None


def are_plain_numbers(column: pl.Series) -> bool:
    return column.dtype.is_numeric() or (column.dtype == pl.String and plain_numbers(column) is not None)


def are_too_long(column: pl.Series) -> bool:
    """Whether it holds whole numbers of which even float64 would merge any codes, or most other values."""
    if not (column.dtype.is_integer() or column.dtype == pl.String):
        return False
    values = column.cast(pl.Float64, strict=False)
    largest: Any = values.max()
    if largest is None or largest <= 2**53:
        return False
    exact = column.filter(values.is_not_null()).cast(pl.Int128, strict=False).drop_nulls()
    before, after = exact.n_unique(), exact.cast(pl.Float64).n_unique()
    return after < before if 2 * before <= len(exact) else 2 * after < before


def undressed(column: pl.Series, place: Place) -> tuple[pl.Series, str, pl.Series | None]:
    """A column of amounts without their unit; that unit; and which cells had it. Any other column stays as it is."""
    if (
        column.dtype != pl.String
        or not column.str.contains(rf"\d(?:{_SPACES}[\dA-Za-z]|[)])|[%$€£¥₹₩₽₺₪]|^[A-Z]{{3}} ?\d").any()
    ):
        return column, "", None
    text = without_missing(column.str.replace("\u2212", "-"))
    found = text.str.extract_groups(_AMOUNT).struct.unnest()
    is_amount = found["digits"].is_not_null() & (text.str.contains("[(]") == text.str.contains("[)]"))
    if 2 * is_amount.sum() < text.count():
        return column, "", None
    units = found["before"].fill_null(found["after"]).str.strip_chars()
    unit, row = (
        str(units.drop_nulls().first() or ""),
        first(found["before"].is_not_null() & found["after"].is_not_null()),
    )
    is_money = bool(re.fullmatch(f"{_CURRENCY}|[A-Z]{{3}}", unit))
    is_other = (units.fill_null("") != unit) & (units.is_not_null() | ((found["digits"] != "0") & (not is_money)))
    if (row := first(is_other & is_amount) if row is None else row) is not None:
        raise UsageError(
            f"{place(row)}, column {name_of(column)}: {column[row]!r:.60} is not in {unit}, as others are; "
            "use one unit, or list the column in categories or ignore"
        )
    digits = found["digits"]
    digits = digits.str.replace_all(_SPACES, "").zip_with(
        digits.str.contains(_GROUPED.format(_SPACES, "[.,]")).fill_null(False), digits
    )
    if unit and unit[-1] in "$£¥₹₩" and not digits.str.contains(r",\d{1,2}$").any():  # their commas mark thousands
        is_grouped = digits.str.contains(r"^[1-9]\d{0,2}(?:,\d{2})*(?:,\d{3})+(?:[.]\d*)?$").fill_null(False)
        digits = digits.str.replace_all(",", "").zip_with(is_grouped, digits)
    digits = ("-" + digits).zip_with(text.str.contains(r"^[^\d]*[-(]").fill_null(False), digits)
    return digits.zip_with(is_amount.fill_null(False), column).alias(column.name), unit, units.is_not_null()


def look_like_numbers(text: pl.Series) -> pl.Series:
    if not (has_digit := text.str.contains("[0-9]")).any():
        return has_digit
    text = text.str.replace("\u2212", "-")
    return text.str.contains(_AMOUNT) | text.str.replace(",", ".").cast(pl.Float64, strict=False).is_finite().fill_null(
        False
    )


def decimal_mark(columns: Sequence[pl.Series], place: Place, suspects_commas: bool) -> str | None:
    """The table's decimal mark, from the cells that can be read in only one way, or None if no cell has one."""
    proof: dict[str, tuple[pl.Series, int]] = {}
    doubt: dict[str, tuple[pl.Series, int]] = {}
    for column in columns:
        if column.dtype != pl.String:
            if column.dtype.is_float() and (row := first(column != column.round())) is not None:
                proof.setdefault(".", (column, row))
            continue
        if 2 * column.str.contains(r"^[-+]?[\d.,]+(?:[eE][-+]?\d+)?$").sum() < column.count():
            continue
        for mark, other in ((".", ","), (",", ".")):
            either = column.str.contains(rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
            fits = column.str.contains(rf"^[-+]?(?:\d*|\d{{1,3}}(?:[{other}]\d{{3}})+)[{mark}]\d+(?:[eE][-+]?\d+)?$")
            for found, mask in ((proof, fits & ~either), (doubt, either)):
                if (row := first(mask)) is not None:
                    found.setdefault(mark, (column, row))

    def cell(column: pl.Series, row: int) -> str:
        return f"{place(row)}, column {name_of(column)}, has {str(column[row])!r}"

    if len(proof) == 2:
        raise UsageError(f"{cell(*proof[','])} but {cell(*proof['.'])}; use one decimal mark, and set decimal")
    if not proof and ("," in doubt or ("." in doubt and suspects_commas)):
        raise UsageError(
            f"{cell(*(doubt.get(',') or doubt['.']))}, which may be a fraction or thousands; "
            'set decimal = "," or decimal = "."'
        )
    return next(iter(proof), None)


def numbers(column: pl.Series, mark: str, place: Place, required: bool, is_wary: bool = True) -> pl.Series | None:
    """The column as numbers, or None if it is text. A mixture of the two is refused if it is mostly numbers.

    With `is_wary`, so are many different numbers among a few words, which are likely to stand for gaps.
    """
    if not required and not column.str.contains("[0-9]|(?i:inf)").any() and without_missing(column).count():
        return None  # much sooner
    text = without_missing(column.str.replace("^\u2212", "-"))
    other = "," if mark == "." else "."
    is_grouped = text.str.contains(_GROUPED.format(f"(?:[{other}]|{_SPACES})", f"[{mark}]"))
    if is_grouped.any():
        text = text.str.replace_all(f"[{other}]|{_SPACES}", "").zip_with(is_grouped.fill_null(False), text)
    if mark == ",":
        text = text.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    values = text.cast(pl.Float64, strict=False)
    row = first(values.is_null() & text.is_not_null())
    if row is None:
        return values
    number_like = (values.is_not_null() | text.str.contains(_DRESSED) | column.str.contains(_DRESSED)).sum()
    if required or 2 * number_like >= text.count():
        remedy = "" if required else ", or list the column in categories or ignore"
        raise UsageError(
            f"{place(row)}, column {name_of(column)}: {column[row]!r:.60} is not a number"
            f"{f' with decimal = {mark!r}' * any(map(str.isdigit, column[row]))}; mend the cell{remedy}"
        )
    words = text.filter(values.is_null()).drop_nulls().unique().sort()
    if is_wary and len(words) <= _FEW_WORDS and values.drop_nulls().n_unique() > _MANY_NUMBERS:
        raise UsageError(
            f"{place(row)}, column {name_of(column)}: it has many different numbers, and {listed(map(repr, words))}; "
            "if that means a gap, add it to missing, or else list the column in categories"
        )
    if values.count():
        logger.warning(f"column {name_of(column)} has {values.count()} numbers among its text; all are categories")
    return None


def as_text(column: pl.Series) -> pl.Series:
    """Without stray spaces. A whole number has no point, whatever type it came in."""
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return stripped(column.cast(pl.String))


def categories(
    column: pl.Series, known: Sequence[str] | None, literal: bool, merges_absent: bool = False, keeps_case: bool = True
) -> tuple[pl.Series, tuple[str, ...]]:
    """Positions in a list of values that starts with `known`. Unless `literal`, near spellings are one.

    With `merges_absent`, a gap and `NA` and its like are one value: a category if the table has one, and else missing.
    With `keeps_case`, common spellings that differ in letter case stay apart.
    """
    was_text, column = column.dtype == pl.String, as_text(column)
    counts = column.drop_nulls().alias("value").value_counts(name="rows")
    if len(counts) > MAX_CATEGORIES and known is None:
        raise UsageError(
            f"column {name_of(column)} has {len(counts):,} different values, such as {counts[0, 0]!r:.40}, "
            f"and the limit for categories is {MAX_CATEGORIES:,}; list it in ignore"
        )
    seen = dict(counts.sort(["rows", "value"], descending=[True, False]).iter_rows())
    exact = set(known or ())
    absent = next((value for value in (seen if known is None else known) if value in ABSENT), None)
    spelling = {value: absent for value in seen if value in ABSENT and merges_absent}
    spelling |= {value: value for value in seen if value not in spelling and (value in exact if known else literal)}
    if known and not was_text:  # its spelling is lost, so an exact match proves nothing
        spelling = {value: same for value, same in spelling.items() if not as_number(value)}
    if rest := {value: rows for value, rows in seen.items() if value not in spelling}:
        spelling |= _matched(column, rest, known, keeps_case) if known else _cleaned(column, rest, keeps_case)
    new = {same for same in spelling.values() if same is not None} - exact
    is_numeric = merges_absent and all(value == absent or as_number(value) for value in new)
    order: Any = (lambda v: (v == absent, v != absent and float(v), v)) if is_numeric else lambda v: (v.casefold(), v)
    values = (*(known or ()), *sorted(new, key=order))
    code = {value: position for position, value in enumerate(values)}
    codes = {value: code[same] for value, same in spelling.items() if same is not None}
    found = column.replace_strict(codes, default=None, return_dtype=pl.Float32) if codes else column.clear(len(column))
    found = found.cast(pl.Float32)
    return found.fill_null(code[absent]) if merges_absent and absent else found, values


def _cleaned(column: pl.Series, rows: dict[str, int], keeps_case: bool) -> dict[str, str]:
    """Returns the spelling that each value of a training column is read as, and tells the user of near ones."""
    clean = clean_spellings(rows, keeps_case)
    if merged := [value for value in rows if clean[value] != value]:
        logger.warning(
            f"column {name_of(column)}: {merged[0]!r} is read as {clean[merged[0]]!r}; "
            "if they are different things, list the column in categories"
        )
    cases: dict[str, list[str]] = {}
    for value in dict.fromkeys(clean.values()):
        cases.setdefault(value.casefold(), []).append(value)
    if apart := next((group for group in cases.values() if len(group) > 1), None):
        logger.warning(
            f"column {name_of(column)}: {listed(map(repr, apart))} are each common, so they stay apart; "
            "if they are one thing, spell them alike"
        )
    return clean


def _matched(column: pl.Series, values: Collection[str], known: Sequence[str], keeps_case: bool) -> dict[str, str]:
    """Returns the spelling that each value of a later table is read as."""
    found, numbered = known_spellings(values, known, keeps_case), dict[str | None, list[str]]()
    for value in filter(None, known):
        numbered.setdefault(as_number(value), []).append(value)
    for value in values:
        alike = numbered.get(as_number(value) or "", [])
        if len(alike) > 1:
            raise UsageError(f"column {name_of(column)}: {value} may be {alike[0]!r} or {alike[1]!r}; give it as text")
        if alike:
            found[value] = alike[0]
    return found
