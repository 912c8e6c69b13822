"""Reads a column of text as numbers or as categories, and refuses what could be misread."""

import unicodedata
from collections.abc import Callable, Sequence

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.data.preprocessors import MAX_CATEGORIES

Place = Callable[[int], str]

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"]
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?$"  # thousands mark, decimal mark
_SPACES = "[ \u00a0\u202f'\u2019]"
_DRESSED = r"^[-+(]?\s*(?:[$€£¥]|[A-Z]{3} )?\s*[-+]?\d[\d.,' \u00a0\u202f]*\s*(?:[%$€£¥)-]| [A-Za-z]{1,3})?$"


def named(column: pl.Series, name: str) -> pl.Series:
    """Polars takes a series's name such as `*` or `^a.*$` for a pattern, so ours get a character in front."""
    return column.alias(f":{name}")


def name_of(column: pl.Series) -> str:
    return column.name[1:]


def stripped(column: pl.Series) -> pl.Series:
    return column.str.strip_chars().replace("", None)


def without_missing(text: pl.Series) -> pl.Series:
    return text.set(text.str.to_lowercase().is_in(_MISSING).fill_null(False), None)


def first(mask: pl.Series) -> int | None:
    hits = mask.fill_null(False).arg_true()
    return hits[0] if len(hits) else None


def decimal_mark(columns: Sequence[pl.Series], place: Place, suspects_commas: bool) -> str:
    """The table's decimal mark, from the cells that can be read in only one way."""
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
    return next(iter(proof), ".")


def numbers(column: pl.Series, mark: str, place: Place, required: bool) -> pl.Series | None:
    """The column as numbers, or None if it is text. A mixture of the two is refused."""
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
            f"{place(row)}, column {name_of(column)}: {column[row]!r:.60} is not a number "
            f"with decimal = {mark!r}; mend the cell{remedy}"
        )
    if values.count():
        logger.warning(f"column {name_of(column)} has {values.count()} numbers among its text; all are categories")
    return None


def _loosely(text: str) -> str:
    """Equal for texts that differ in letter case, spacing, a final full stop or how accents are encoded."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def categories(column: pl.Series, known: Sequence[str] | None, literal: bool) -> tuple[pl.Series, tuple[str, ...]]:
    """Positions in a list of values that starts with `known`. Unless `literal`, near spellings are one."""
    counts = column.drop_nulls().alias("value").value_counts(name="rows")
    if len(counts) > MAX_CATEGORIES and known is None:
        raise UsageError(
            f"column {name_of(column)} has {len(counts):,} different values, such as {counts[0, 0]!r:.40}, "
            f"and the limit for categories is {MAX_CATEGORIES:,}; list it in ignore"
        )
    usual = {_loosely(value): value for value in reversed(known or ())}
    spelling, exact = {}, set(known or ())
    for value in counts.sort(["rows", "value"], descending=[True, False])["value"]:
        stays = value in exact or (literal and known is None)
        spelling[value] = value if stays else usual.setdefault(_loosely(value), value)
    if known is None and (merged := [value for value, same in spelling.items() if value != same]):
        logger.warning(
            f"column {name_of(column)}: {merged[0]!r} is read as {spelling[merged[0]]!r}; "
            "list the column in categories to keep them apart"
        )
    values = (*(known or ()), *sorted(set(spelling.values()) - exact, key=lambda v: (v.casefold(), v)))
    code = {value: position for position, value in enumerate(values)}
    codes = {value: code[same] for value, same in spelling.items()}
    if not codes:
        return column.cast(pl.Float32), values
    return column.replace_strict(codes, default=None, return_dtype=pl.Float32), values
