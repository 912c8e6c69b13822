"""A spreadsheet's cells as CSV text, so that titles, gaps and dates are read as in any other file."""

import csv
import io
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook

from trainer.core.errors import UsageError
from trainer.core.names import listed, squashed, suggestion
from trainer.data.hidden_cells import hidden_cells
from trainer.data.sparse_sheets import without_stray_cells

_TOP = 200  # rows in which a header is looked for
_DAMAGE = (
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


def _text(cell: Any) -> Any:
    if hasattr(cell, "total_seconds"):
        cell = cell.total_seconds()
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _with_hidden(rows: list[list[Any]], path: Path, name: str, sheet: Any) -> list[list[Any]]:
    """Returns the sheet's cells, with those that calamine gives as empty or as 0 although they are not."""
    texts, merged = hidden_cells(path, name) or ({}, sheet.merged_cell_ranges or [])
    width = max(len(rows[0]), *(column + 1 for _, column in texts), 0)
    rows += [[] for _ in range(len(rows), max((row + 1 for row, _ in texts), default=0))]
    rows = [row + [""] * (width - len(row)) for row in rows]
    for (row, column), text in texts.items():
        rows[row][column] = text
    spans = [(first, last) for first, last in merged if first[0] < len(rows) and first[1] < width]
    for (top, left), (bottom, right) in sorted(spans, key=lambda span: span[0][1] != span[1][1]):
        is_title = sum(cell != "" for cell in rows[top]) == 1 and right > left  # or a note, or a section's heading
        for cells in () if is_title else rows[top : bottom + 1]:
            cells[left : right + 1] = [rows[top][left]] * len(cells[left : right + 1])
    return rows


def sheet_as_csv(path: Path, sheet: str | None, expected: Collection[str], finds_hidden: bool) -> str:
    """The named sheet, or the only one that has any of the `expected` column names."""
    wanted = set(map(squashed, expected))
    try:
        mended = without_stray_cells(path, sheet or None)
        with CalamineWorkbook.from_filelike(mended) if mended else CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise UsageError(f"{path} has no sheet {sheet!r}; {suggestion(sheet, book.sheet_names)}")
            sheets = {name: book.get_sheet_by_name(name) for name in ([sheet] if sheet else book.sheet_names)}
            filled = {name: each for name, each in sheets.items() if each.height}
            fitting = [
                name
                for name, each in filled.items()
                if any(
                    wanted.intersection(map(squashed, map(str, row)))
                    for row in each.to_python(nrows=_TOP)
                    if sum(c != "" for c in row) >= min(2, len(wanted))
                )
            ]
            if wanted and not fitting and len(filled) > 1:
                cells = (cell for each in filled.values() for row in each.to_python(nrows=10) for cell in row)
                first, texts = next(iter(expected)), [cell for cell in cells if cell and isinstance(cell, str)]
                raise UsageError(
                    f"{path} has no column {first!r} in the sheets {listed(filled)}; "
                    f"{suggestion(first, texts)}, or choose a sheet (--sheet)"
                )
            fitting = fitting or list(filled)
            if len(fitting) > 1:
                raise UsageError(f"{path} has tables in the sheets {listed(fitting)}; choose one with sheet (--sheet)")
            rows = filled[fitting[0]].to_python(skip_empty_area=False) if fitting else []
            if rows and finds_hidden:
                rows = _with_hidden(rows, path, fitting[0], filled[fitting[0]])
    except UsageError:
        raise
    except _DAMAGE as error:
        raise UsageError(f"cannot read {path}: {error}; save it again, or as CSV") from None
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_text, row) for row in rows)
    return text.getvalue()
