"""Reads JSON and JSON Lines files."""

import gzip
import io
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from trainer.core.errors import UsageError, error_context
from trainer.data.tables.files.frames import as_series, columns_of
from trainer.data.tables.files.table_file import InMemoryTable, TableFile, rows_per_chunk, translate_read_errors


def _open_text(path: Path) -> io.TextIOBase:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


class JsonLinesFile:
    """A file with a JSON record on each line. Its columns are all the keys that any record has."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.names = list(dict.fromkeys(key for record in self._records() for key in record))

    def _records(self) -> Iterator[dict[str, Any]]:
        with translate_read_errors(self._path), _open_text(self._path) as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    record = json.loads(line)
                except ValueError as error:
                    raise UsageError(f"{self._path}, line {number} is not JSON ({error}); mend it") from None
                if not isinstance(record, dict):
                    raise UsageError(f"{self._path}, line {number} is not a record of values by name; mend it")
                yield record

    def read(self, text_columns: Collection[int], exact_columns: Collection[int]) -> list[Any]:
        return [_concatenate(parts) for parts in zip(*self.chunks(()), strict=True)]

    def chunks(self, number_columns: Collection[int]) -> Iterator[list[Any]]:
        records = self._records()
        while chunk := list(itertools.islice(records, rows_per_chunk(len(self.names)))):
            yield [as_series([record.get(name) for record in chunk]) for name in self.names]

    def place(self, row: int) -> str:
        return f"{self._path}, row {row + 1}"


def _concatenate(parts: Sequence[pl.Series]) -> pl.Series:
    """Joins the chunks of a column. If their types differ, as when only some hold text, it finds one for all."""
    if len({part.dtype for part in parts}) == 1:
        return pl.concat(parts)
    return as_series([item for part in parts for item in part])


def open_json(path: Path) -> TableFile:
    """Opens a .json file, which may hold records, columns or JSON Lines."""
    with _open_text(path) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return JsonLinesFile(path)
            raise
    if isinstance(content, dict):
        content = _table_in(content)
    with error_context(str(path)):
        return InMemoryTable(path, *columns_of(content))


def _table_in(content: dict[str, Any]) -> Any:
    """Returns the records or the columns that a JSON object holds."""
    values = list(content.values())
    record_lists = [each for each in values if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(record_lists) == 1:
        return record_lists[0]
    if values and all(isinstance(each, dict) for each in values):  # pandas writes {column: {row: value}}.
        rows = list(dict.fromkeys(row for column in values for row in column))
        return {name: [column.get(row) for row in rows] for name, column in content.items()}
    return content
