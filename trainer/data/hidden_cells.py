"""Finds what calamine does not tell of a sheet: its errors, its formulas without a result, and its merged cells."""

import re
import zipfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from trainer.data.source import UNCOMPUTED
from trainer.data.sparse_sheets import members_by_sheet

Position = tuple[int, int]  # a row and a column, counted from 0
Hidden = tuple[dict[Position, str], list[tuple[Position, Position]]]  # cells' texts, and the corners of merged ranges

_MAY_HIDE = re.compile(rb"""<(\w+:)?(f|mergeCell)[ >/]|\bt=["']e["']""")
_IS_STALE = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")
_MOST_REPEATS = 2**20  # of one cell or row, in an OpenDocument file


def hidden_cells(path: Path, sheet: str) -> Hidden | None:
    """Returns None for the binary formats, .xls and .xlsb."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        if member := members_by_sheet(archive).get(sheet):
            return _of_excel(archive, member)
        return _of_open_document(archive, sheet) if "content.xml" in archive.namelist() else None


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _position(name: str) -> Position:
    letters = name.rstrip("0123456789")
    column = sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
    return int(name[len(letters) :]) - 1, column - 1


def _uncomputed(position: Position) -> str:
    letters, number = "", position[1] + 1
    while number:
        number, rest = divmod(number - 1, 26)
        letters = chr(ord("A") + rest) + letters
    return f"{UNCOMPUTED}{letters}{position[0] + 1}"


def _of_excel(archive: zipfile.ZipFile, member: str) -> Hidden:
    texts: dict[Position, str] = {}
    merged: list[tuple[Position, Position]] = []
    if not _MAY_HIDE.search(archive.read(member)):
        return texts, merged
    results: dict[int, dict[Position, str]] = defaultdict(dict)  # of each column's formulas
    row = -1
    with archive.open(member) as file:
        for _, element in ElementTree.iterparse(file):
            if _local(element.tag) == "mergeCell":
                first, _, last = element.get("ref", "").partition(":")
                merged.append((_position(first), _position(last or first)))
            elif _local(element.tag) == "row":
                row, column = int(element.get("r", row + 2)) - 1, -1
                for cell in element:
                    column = _position(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                    parts = {_local(part.tag): part.text or "" for part in cell}
                    if cell.get("t") == "e" and parts.get("v"):
                        texts[row, column] = parts["v"]
                    elif "f" in parts and not parts.get("v") and not (cell.get("t") == "str" and "v" in parts):
                        texts[row, column] = _uncomputed((row, column))
                    elif "f" in parts:
                        results[column][row, column] = parts["v"]
                element.clear()
    # XlsxWriter stores 0 as each formula's result, and asks the program that opens the file to compute them.
    if _IS_STALE.search(archive.read("xl/workbook.xml")):
        for cells in (cells for cells in results.values() if set(cells.values()) == {"0"}):
            texts |= {position: _uncomputed(position) for position in cells}
    return texts, merged


def _of_open_document(archive: zipfile.ZipFile, sheet: str) -> Hidden:
    texts: dict[Position, str] = {}
    merged: list[tuple[Position, Position]] = []
    is_wanted, row = False, 0
    with archive.open("content.xml") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if event == "start" and _local(element.tag) == "table":
                is_wanted, row = _attributes(element).get("name") == sheet, 0
            elif event == "end" and _local(element.tag) == "table-row":
                rows, column = int(_attributes(element).get("number-rows-repeated", 1)), 0
                for cell in element if is_wanted else ():
                    given = _attributes(cell)
                    columns = int(given.get("number-columns-repeated", 1))
                    height, width = (int(given.get(f"number-{each}-spanned", 1)) for each in ("rows", "columns"))
                    if height * width > 1:
                        merged.append(((row, column), (row + height - 1, column + width - 1)))
                    is_error = any(_local(key) == "value-type" and kind == "error" for key, kind in cell.items())
                    if is_error or ("formula" in given and "value-type" not in given and not len(cell)):
                        for index in range(min(rows * columns, _MOST_REPEATS)):
                            position = (row + index // columns, column + index % columns)
                            texts[position] = "".join(cell.itertext()).strip() if is_error else _uncomputed(position)
                    column += columns
                row += rows
                element.clear()
    return texts, merged


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    return {_local(key): value for key, value in element.items()}
