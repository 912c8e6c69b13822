"""Reads a sheet of an Excel or OpenDocument workbook, through calamine."""

import itertools
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from trainer.core.errors import UsageError
from trainer.core.names import listed, normalize_name, suggestion
from trainer.data.tables.files.hidden_cells import CellPosition, CellRange, hidden_cells
from trainer.data.tables.files.records import SAMPLED_RECORDS, Record, RecordFile
from trainer.data.tables.files.sparse_sheets import without_stray_cells
from trainer.data.tables.files.table_file import FileOptions

_DAMAGE_ERRORS = (
    CalamineError,
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    LookupError,
    ParseError,
    zipfile.BadZipFile,
    zlib.error,
)


class WorkbookFile(RecordFile):
    """A workbook's sheet. Its cells become text, so that titles, gaps and dates are read as in a CSV file."""

    _line_word = "row"

    def __init__(self, path: Path, options: FileOptions, expected: Collection[str]) -> None:
        try:
            rows = _read_sheet(path, options, expected)
        except UsageError:
            raise
        except _DAMAGE_ERRORS as error:
            raise UsageError(f"cannot read {path}: {error}; save it again, or as CSV") from None
        self._rows = [list(map(_cell_text, row)) for row in rows]
        super().__init__(path, options, expected)

    def _records(self, with_blanks: bool = False) -> Iterator[Record]:
        numbered_rows = enumerate(self._rows, 1)
        for number, cells in itertools.islice(numbered_rows, self._options.skip, None):
            if any(map(str.strip, cells)):
                yield Record(number, cells)
            elif with_blanks:
                yield Record(number, [])


def _cell_text(cell: Any) -> str:
    """Returns a cell as text: a duration in seconds, and a whole number without a decimal point."""
    if hasattr(cell, "total_seconds"):
        cell = cell.total_seconds()
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return str(cell).lstrip(" ")


def _read_sheet(path: Path, options: FileOptions, expected: Collection[str]) -> list[list[Any]]:
    """Returns the rows of the sheet that the user named, or else of the one that holds the table."""
    wanted = options.sheet
    trimmed = without_stray_cells(path, wanted or None)
    with CalamineWorkbook.from_filelike(trimmed) if trimmed else CalamineWorkbook.from_path(path) as book:
        if wanted is not None and wanted not in book.sheet_names:
            raise UsageError(f"{path} has no sheet {wanted!r}; {suggestion(wanted, book.sheet_names)}")
        names = [wanted] if wanted else book.sheet_names
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        filled = {name: sheet for name, sheet in sheets.items() if sheet.height}
        if not filled:
            return []
        name = _choose_sheet(path, filled, expected)
        rows: list[list[Any]] = filled[name].to_python(skip_empty_area=False)
        if rows and options.reads_hidden_cells:
            found = hidden_cells(path, name)
            texts, merged = found or ({}, book.get_sheet_by_name(name, load_merged_cells=True).merged_cell_ranges or [])
            rows = _with_texts(rows, texts)
            _fill_merged_ranges(rows, merged)
        return rows


def _choose_sheet(path: Path, sheets: dict[str, CalamineSheet], expected: Collection[str]) -> str:
    """Returns the name of the only sheet, or of the only one that has any of the `expected` column names."""
    wanted = set(map(normalize_name, expected))
    matching = [name for name, sheet in sheets.items() if _has_header(sheet, wanted)]
    if wanted and not matching and len(sheets) > 1:
        cells = (cell for sheet in sheets.values() for row in sheet.to_python(nrows=10) for cell in row)
        texts = [cell for cell in cells if cell and isinstance(cell, str)]
        first = next(iter(expected))
        raise UsageError(
            f"{path} has no column {first!r} in the sheets {listed(sheets)}; "
            f"{suggestion(first, texts)}, or choose a sheet (--sheet)"
        )
    matching = matching or list(sheets)
    if len(matching) > 1:
        raise UsageError(f"{path} has tables in the sheets {listed(matching)}; choose one with sheet (--sheet)")
    return matching[0]


def _has_header(sheet: CalamineSheet, wanted: set[str]) -> bool:
    for row in sheet.to_python(nrows=SAMPLED_RECORDS):
        is_wide_enough = sum(cell != "" for cell in row) >= min(2, len(wanted))
        if is_wide_enough and wanted.intersection(normalize_name(str(cell)) for cell in row):
            return True
    return False


def _with_texts(rows: list[list[Any]], texts: dict[CellPosition, str]) -> list[list[Any]]:
    """Returns the rows with `texts` in their cells, as a rectangle that is large enough for them."""
    height = max([len(rows), *(row + 1 for row, _ in texts)])
    width = max([len(rows[0]), *(column + 1 for _, column in texts)])
    rows = rows + [[]] * (height - len(rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    for (row, column), text in texts.items():
        rows[row][column] = text
    return rows


def _fill_merged_ranges(rows: list[list[Any]], merged: list[CellRange]) -> None:
    """Copies the first cell of each merged range to all its cells, unless it is a title that spans an empty row."""

    def spans_columns(corners: CellRange) -> bool:
        (_, left), (_, right) = corners
        return left != right

    # The ranges within one column come first, since they fill rows that would otherwise look like titles.
    for (top, left), (bottom, right) in sorted(merged, key=spans_columns):
        if top >= len(rows) or left >= len(rows[0]):
            continue
        if right > left and sum(cell != "" for cell in rows[top]) == 1:
            continue
        for cells in rows[top : bottom + 1]:
            cells[left : right + 1] = [rows[top][left]] * len(cells[left : right + 1])
