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
_MOST_PER_FILLED = 50  # cells in a larger one, for each that has something in it
_PLACE = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]{1,3})(\d{1,10})["'][^>]*(?<!/)>""")
_CELL = re.compile(_PLACE.pattern + rb"(.*?)</(?:\w+:)?c>", re.S)


def without_stray_cells(path: Path, sheet: str | None) -> io.BytesIO | None:
    """Returns a copy of an .xlsx workbook without its far blank cells, or None if it can be read as it is.

    `sheet` is the one that will be read, if not all are.
    """
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        mended: dict[str, bytes] = {}
        for name, member in members_by_sheet(archive).items():
            if sheet in (None, name) and _farthest(content := archive.read(member)):
                mended[member] = _without_blanks(content, _blank_strings(archive))
                if cell := _farthest(mended[member]):
                    raise UsageError(
                        f"{path}, sheet {name}: the cell {cell} is far from the rest, so that the sheet is nearly all "
                        "empty; delete that cell, or choose another sheet (--sheet)"
                    )
        if not mended:
            return None
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as written:
            for member in dict.fromkeys(archive.namelist()):
                written.writestr(member, mended.get(member) or archive.read(member))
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


def _farthest(content: bytes) -> str | None:
    """Names the cell that stretches the sheet most, if the sheet is too large for what it holds."""
    count, lowest, widest = 0, (0, b""), (0, b"", 0)
    for found in _PLACE.finditer(content):
        letters, row = found[1], int(found[2])
        count += 1
        if row > lowest[0]:
            lowest = (row, letters)
        if (len(letters), letters) > widest[:2]:
            widest = (len(letters), letters, row)
    width = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(widest[1])))
    if lowest[0] * width <= max(_ALWAYS_READ, _MOST_PER_FILLED * count):
        return None
    return f"{lowest[1].decode()}{lowest[0]}" if lowest[0] > count else f"{widest[1].decode()}{widest[2]}"


def _blank_strings(archive: zipfile.ZipFile) -> set[bytes]:
    """Returns the numbers by which cells refer to texts of only spaces."""
    if "xl/sharedStrings.xml" not in archive.namelist():
        return set()
    texts = ElementTree.fromstring(archive.read("xl/sharedStrings.xml")).iterfind("{*}si")
    return {b"%d" % number for number, text in enumerate(texts) if not "".join(text.itertext()).strip()}


def _without_blanks(content: bytes, blank_strings: set[bytes]) -> bytes:
    def kept(cell: re.Match[bytes]) -> bytes:
        text = re.sub(rb"<[^>]*>", b"", cell[3]).strip()
        is_shared = re.search(rb"""\bt=["']s["']""", cell[0].partition(b">")[0])
        return b"" if not text or (is_shared and text in blank_strings) else cell[0]

    return _CELL.sub(kept, content)
