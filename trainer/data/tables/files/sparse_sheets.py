"""Keeps a stray cell far below or beside a table from costing gigabytes.

Calamine holds a sheet as a full rectangle up to its last cell, even if that cell has only a space in it.
"""

import io
import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from trainer.core.errors import UsageError

_ALWAYS_READ = 4_000_000  # cells in the rectangle
_MAX_CELLS_PER_FILLED = 50  # cells in a larger one, for each that has something in it
_CELL_START = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]{1,3})(\d{1,10})["'][^>]*(?<!/)>""")
_CELL = re.compile(_CELL_START.pattern + rb"(.*?)</(?:\w+:)?c>", re.S)


def without_stray_cells(path: Path, sheet: str | None) -> io.BytesIO | None:
    """Returns a copy of an .xlsx workbook without its far blank cells, or None if it can be read as it is.

    `sheet` is the one that will be read, if not all are.
    """
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        trimmed: dict[str, bytes] = {}
        for name, member in members_by_sheet(archive).items():
            if sheet not in (None, name):
                continue
            content = archive.read(member)
            if _farthest_cell(content):
                trimmed[member] = _without_blanks(content, _blank_strings(archive))
                if cell := _farthest_cell(trimmed[member]):
                    raise UsageError(
                        f"{path}, sheet {name}: the cell {cell} is far from the rest, so that the sheet is nearly all "
                        "empty; delete that cell, or choose another sheet (--sheet)"
                    )
        if not trimmed:
            return None
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as written:
            for member in dict.fromkeys(archive.namelist()):
                written.writestr(member, trimmed.get(member) or archive.read(member))
    copy.seek(0)
    return copy


def members_by_sheet(archive: zipfile.ZipFile) -> dict[str, str]:
    """Returns the archive's member for each sheet's name. Other kinds of workbook have none."""
    members = set(archive.namelist())
    if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= members:
        return {}
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): "xl/" + link.get("Target", "").lstrip("/").removeprefix("xl/") for link in links}
    return {
        sheet.get("name", ""): targets[value]
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id") and targets.get(value) in members
    }


def _farthest_cell(content: bytes) -> str | None:
    """Names the cell that stretches the sheet most, if the sheet is too large for what it holds."""
    count = 0
    lowest = (0, b"")  # the row and the column's letters of the lowest cell
    widest = (0, b"", 0)  # the number of letters, the letters and the row of the rightmost cell
    for found in _CELL_START.finditer(content):
        letters = found[1]
        row = int(found[2])
        count += 1
        if row > lowest[0]:
            lowest = (row, letters)
        if (len(letters), letters) > widest[:2]:
            widest = (len(letters), letters, row)
    width = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(widest[1])))
    if lowest[0] * width <= max(_ALWAYS_READ, _MAX_CELLS_PER_FILLED * count):
        return None
    return f"{lowest[1].decode()}{lowest[0]}" if lowest[0] > count else f"{widest[1].decode()}{widest[2]}"


def _blank_strings(archive: zipfile.ZipFile) -> set[bytes]:
    """Returns the numbers by which cells refer to texts of only spaces."""
    if "xl/sharedStrings.xml" not in archive.namelist():
        return set()
    texts = ElementTree.fromstring(archive.read("xl/sharedStrings.xml")).iterfind("{*}si")
    return {b"%d" % number for number, text in enumerate(texts) if not "".join(text.itertext()).strip()}


def _without_blanks(content: bytes, blank_strings: set[bytes]) -> bytes:
    """Returns a sheet's XML without the cells that hold only spaces."""

    def unless_blank(cell: re.Match[bytes]) -> bytes:
        text = re.sub(rb"<[^>]*>", b"", cell[3]).strip()
        is_shared = re.search(rb"""\bt=["']s["']""", cell[0].partition(b">")[0])
        return b"" if not text or (is_shared and text in blank_strings) else cell[0]

    return _CELL.sub(unless_blank, content)
