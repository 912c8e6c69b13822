"""Finds what calamine does not tell of a sheet: its errors, its formulas without a result, and its merged cells."""

import re
import zipfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from trainer.data.tables.cells import UNCOMPUTED
from trainer.data.tables.files.sparse_sheets import members_by_sheet

CellPosition = tuple[int, int]  # a row and a column, counted from 0
CellRange = tuple[CellPosition, CellPosition]  # its top left and bottom right cells
HiddenCells = tuple[dict[CellPosition, str], list[CellRange]]  # the texts of cells, and the merged ranges

_MAY_HIDE = re.compile(rb"""<(\w+:)?(f|mergeCell)[ >/]|\bt=["']e["']""")
_IS_STALE = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")
_MAX_REPEATS = 2**20  # An OpenDocument file may repeat one cell or row any number of times.


def hidden_cells(path: Path, sheet: str) -> HiddenCells | None:
    """Returns what the sheet hides from calamine, or None for the binary formats, .xls and .xlsb."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        if member := members_by_sheet(archive).get(sheet):
            return _scan_excel(archive, member)
        return _scan_open_document(archive, sheet) if "content.xml" in archive.namelist() else None


def _local_name(name: str) -> str:
    """Returns an XML name without its namespace."""
    return name.rpartition("}")[2]


def _parse_cell_name(name: str) -> CellPosition:
    """Returns the position of a cell such as `AB12`."""
    letters = name.rstrip("0123456789")
    column = sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
    return int(name[len(letters) :]) - 1, column - 1


def _uncomputed_marker(position: CellPosition) -> str:
    """Returns the text that stands for a formula without a result, which names its cell."""
    letters = ""
    number = position[1] + 1
    while number:
        number, rest = divmod(number - 1, 26)
        letters = chr(ord("A") + rest) + letters
    return f"{UNCOMPUTED}{letters}{position[0] + 1}"


def _scan_excel(archive: zipfile.ZipFile, member: str) -> HiddenCells:
    texts: dict[CellPosition, str] = {}
    merged: list[CellRange] = []
    if not _MAY_HIDE.search(archive.read(member)):
        return texts, merged
    results: dict[int, dict[CellPosition, str]] = defaultdict(dict)  # the results of each column's formulas
    row = -1
    with archive.open(member) as file:
        for _, element in ElementTree.iterparse(file):
            if _local_name(element.tag) == "mergeCell":
                first, _, last = element.get("ref", "").partition(":")
                merged.append((_parse_cell_name(first), _parse_cell_name(last or first)))
            elif _local_name(element.tag) == "row":
                row = int(element.get("r", row + 2)) - 1  # A row or a cell without a name follows the one before.
                column = -1
                for cell in element:
                    column = _parse_cell_name(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                    parts = {_local_name(part.tag): part.text or "" for part in cell}
                    if cell.get("t") == "e" and parts.get("v"):
                        texts[row, column] = parts["v"]
                    elif "f" in parts and not parts.get("v") and not (cell.get("t") == "str" and "v" in parts):
                        texts[row, column] = _uncomputed_marker((row, column))
                    elif "f" in parts:
                        results[column][row, column] = parts["v"]
                element.clear()
    # XlsxWriter stores 0 as each formula's result, and asks the program that opens the file to compute them.
    if _IS_STALE.search(archive.read("xl/workbook.xml")):
        for cells in results.values():
            if set(cells.values()) == {"0"}:
                texts |= {position: _uncomputed_marker(position) for position in cells}
    return texts, merged


def _scan_open_document(archive: zipfile.ZipFile, sheet: str) -> HiddenCells:
    hidden: HiddenCells = ({}, [])
    is_in_sheet = False
    row = 0
    with archive.open("content.xml") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if event == "start" and _local_name(element.tag) == "table":
                is_in_sheet = _attributes(element).get("name") == sheet
                row = 0
            elif event == "end" and _local_name(element.tag) == "table-row":
                repeats = int(_attributes(element).get("number-rows-repeated", 1))
                if is_in_sheet:
                    _scan_open_document_row(element, row, repeats, hidden)
                row += repeats
                element.clear()
    return hidden


def _scan_open_document_row(cells: ElementTree.Element, row: int, row_repeats: int, hidden: HiddenCells) -> None:
    """Adds what one row hides to `hidden`. One element may stand for several equal rows, or several equal cells."""
    texts, merged = hidden
    column = 0
    for cell in cells:
        attributes = _attributes(cell)
        repeats = int(attributes.get("number-columns-repeated", 1))
        height = int(attributes.get("number-rows-spanned", 1))
        width = int(attributes.get("number-columns-spanned", 1))
        if height * width > 1:
            merged.append(((row, column), (row + height - 1, column + width - 1)))
        is_error = any(_local_name(key) == "value-type" and kind == "error" for key, kind in cell.items())
        is_uncomputed = "formula" in attributes and "value-type" not in attributes and not len(cell)
        if is_error or is_uncomputed:
            for index in range(min(row_repeats * repeats, _MAX_REPEATS)):
                position = (row + index // repeats, column + index % repeats)
                texts[position] = "".join(cell.itertext()).strip() if is_error else _uncomputed_marker(position)
        column += repeats


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    return {_local_name(key): value for key, value in element.items()}
