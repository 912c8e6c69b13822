"""Tells a quoted cell that holds line breaks from a stray quote that swallows the rows below it."""

import csv
import re
from collections.abc import Collection, Sequence


def is_unclosed(lines: Sequence[str], delimiter: str) -> bool:
    """True if the lines of one record break the rules of quoting. Spaces around a quoted cell are allowed."""
    padding = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    tidy = lines if delimiter == " " else [padding.sub('"', line) for line in lines]
    return not (_is_valid(lines, delimiter) or _is_valid(tidy, delimiter))


def _is_valid(lines: Sequence[str], delimiter: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True))
    except csv.Error:
        return False
    return True


def are_whole_rows(lines: Sequence[str], delimiter: str, width: int, numeric: Collection[int]) -> bool:
    """True if each line of a valid record is also a row of the table, with numbers in the `numeric` columns.

    That happens when two stray quotes, such as ditto marks, pair up.
    """
    rows = [line.split(delimiter) for line in lines if line.strip()]
    if not numeric or len(rows) < 2 or any(len(row) != width for row in rows):
        return False
    return all(row[i].strip() and is_number(row[i]) for row in rows for i in numeric)


def is_number(cell: str) -> bool:
    """True if the cell is a plain number, or empty."""
    try:
        float(cell or 0)
    except ValueError:
        return False
    return True
