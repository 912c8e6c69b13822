"""Reads a column as categories: a list of its different values, and each cell's position in that list."""

from collections.abc import Collection, Sequence

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.data.schema import NA_VALUES
from trainer.data.tables.cells import column_name, to_text
from trainer.data.tables.spellings import NUMBER_OF_TRUTH, canonical_number, clean_spellings, known_spellings

MAX_CATEGORIES = 2_000_000


def encode_categories(
    column: pl.Series, known: Sequence[str] | None, verbatim: bool, merges_absent: bool = False, keeps_case: bool = True
) -> tuple[pl.Series, tuple[str, ...]]:
    """Returns each cell's position in a list of values, and that list, which starts with the `known` ones.

    Unless `verbatim`, near spellings are one value. With `keeps_case`, common ones that differ in case stay apart.

    With `merges_absent`, a gap and `NA` and its like are one value: a category if the table has one, and else missing.
    """
    was_text = column.dtype == pl.String
    column = to_text(column)
    counts = _value_counts(column, is_limited=known is None)
    known_values = set(known or ())
    absent = next((value for value in (counts if known is None else known) if value in NA_VALUES), None)

    read_as: dict[str, str | None] = {}
    for value in counts:
        if known and not was_text and canonical_number(value):
            continue  # A number has lost its spelling, so an exact match proves nothing.
        if merges_absent and value in NA_VALUES:
            read_as[value] = absent
        elif (known and value in known_values) or (not known and verbatim):
            read_as[value] = value
    if rest := {value: count for value, count in counts.items() if value not in read_as}:
        read_as |= _match_known(column, rest, known, keeps_case) if known else _merge_similar(column, rest, keeps_case)

    new = {value for value in read_as.values() if value is not None} - known_values
    values = (*(known or ()), *_sort_categories(new, absent, numbers_by_size=merges_absent))
    positions = {value: position for position, value in enumerate(values)}
    code_of = {value: positions[category] for value, category in read_as.items() if category is not None}
    if code_of:
        codes = column.replace_strict(code_of, default=None, return_dtype=pl.Float32)
    else:
        codes = column.clear(len(column))
    codes = codes.cast(pl.Float32)
    if merges_absent and absent:
        codes = codes.fill_null(positions[absent])
    return codes, values


def _value_counts(column: pl.Series, is_limited: bool) -> dict[str, int]:
    """Returns the number of rows that have each value, commonest first."""
    counts = column.drop_nulls().alias("value").value_counts(name="rows")
    if is_limited and len(counts) > MAX_CATEGORIES:
        raise UsageError(
            f"column {column_name(column)} has {len(counts):,} different values, such as {counts[0, 0]!r:.40}, "
            f"and the limit for categories is {MAX_CATEGORIES:,}; list it in ignore"
        )
    return dict(counts.sort(["rows", "value"], descending=[True, False]).iter_rows())


def _sort_categories(values: set[str], absent: str | None, numbers_by_size: bool) -> list[str]:
    """Sorts alphabetically or, if they are all numbers, by size with the `absent` one last."""
    present = {value for value in values if value != absent}
    if numbers_by_size and all(map(canonical_number, present)):
        return [*sorted(present, key=lambda value: (float(value), value)), *(values - present)]
    return sorted(values, key=lambda value: (value.casefold(), value))


def _merge_similar(column: pl.Series, rows: dict[str, int], keeps_case: bool) -> dict[str, str]:
    """Returns the spelling that each value of a training column is read as, and tells the user of near ones."""
    clean = clean_spellings(rows, keeps_case)
    if merged := [value for value in rows if clean[value] != value]:
        logger.warning(
            f"column {column_name(column)}: {merged[0]!r} is read as {clean[merged[0]]!r}; "
            "if they are different things, list the column in categories"
        )
    cases: dict[str, list[str]] = {}
    for value in dict.fromkeys(clean.values()):
        cases.setdefault(value.casefold(), []).append(value)
    if differing := next((group for group in cases.values() if len(group) > 1), None):
        logger.warning(
            f"column {column_name(column)}: {listed(map(repr, differing))} are each common, so they stay apart; "
            "if they are one thing, spell them alike"
        )
    return clean


def _match_known(column: pl.Series, values: Collection[str], known: Sequence[str], keeps_case: bool) -> dict[str, str]:
    """Returns the spelling that each value of a later table is read as. 1 and 0 may stand for true and false."""
    found = known_spellings(values, known, keeps_case)
    known_by_number: dict[str | None, list[str]] = {}
    for value in filter(None, known):
        known_by_number.setdefault(canonical_number(value), []).append(value)
    for value in known_by_number.pop(None, ()):
        if number := NUMBER_OF_TRUTH.get(value.lower()):
            known_by_number.setdefault(number, [value])
    for value in values:
        alike = known_by_number.get(canonical_number(value), [])
        if len(alike) > 1:
            raise UsageError(
                f"column {column_name(column)}: {value} may be {alike[0]!r} or {alike[1]!r}; give it as text"
            )
        if alike:
            found[value] = alike[0]
    return found
