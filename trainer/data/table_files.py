"""Opens a table of any format, and gives its columns whole or a piece at a time."""

import dataclasses
import gzip
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import polars as pl

from trainer.core.errors import UsageError, at
from trainer.data.delimited import DelimitedFile, Format, rows_in_a_piece
from trainer.data.frames import columns_of
from trainer.data.pandas_types import from_pandas_type, scan_parquet

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class TableFile(Protocol):
    names: list[str]

    def read(self, as_text: Collection[int], exact: Collection[int]) -> list[Any]:
        """The columns for training, without empty rows."""

    def pieces(self) -> Iterator[list[Any]]:
        """The columns of some rows at a time, with every row that a prediction is wanted for."""

    def place(self, row: int) -> str:
        """Of a row of whatever was last read, counted from the table's first."""


class InMemory:
    def __init__(self, name: object, names: list[str], columns: list[Any]) -> None:
        self._name, self.names, self.columns = name, names, columns

    def read(self, as_text: Collection[int], exact: Collection[int]) -> list[Any]:
        return self.columns

    def pieces(self) -> Iterator[list[Any]]:
        yield self.columns

    def place(self, row: int) -> str:
        return f"{self._name}, row {row + 1}"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
        OSError,
        ValueError,
        EOFError,
        RecursionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise UsageError(f"cannot read {path}: {str(error).splitlines()[0]}") from None


def _opened(path: Path) -> io.TextIOBase:
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig")


class _Parquet(InMemory):
    def __init__(self, path: Path) -> None:
        self._name, self._scan = path, scan_parquet(path)
        self._path, self.names = path, self._scan.collect_schema().names()

    def read(self, as_text: Collection[int], exact: Collection[int]) -> list[Any]:
        with _reading(self._path):
            return list(map(from_pandas_type, self._scan.collect()))

    def pieces(self) -> Iterator[list[Any]]:
        size = rows_in_a_piece(len(self.names))
        with _reading(self._path):
            for start in range(0, self._scan.select(pl.len()).collect().item() or 1, size):
                yield list(map(from_pandas_type, self._scan.slice(start, size).collect()))


class _JsonLines(InMemory):
    def __init__(self, path: Path) -> None:
        self._name = self._path = path
        self.names = list(dict.fromkeys(key for record in self._records() for key in record))

    def _records(self) -> Iterator[dict[str, Any]]:
        with _reading(self._path), _opened(self._path) as file:
            for number, line in enumerate(file, 1):
                try:
                    record = json.loads(line) if line.strip() else None
                except ValueError as error:
                    raise UsageError(f"{self._path}, line {number} is not JSON ({error}); mend it") from None
                if line.strip() and not isinstance(record, dict):
                    raise UsageError(f"{self._path}, line {number} is not a record of values by name; mend it")
                if record is not None:
                    yield record

    def _columns(self, records: list[dict[str, Any]]) -> list[Any]:
        return columns_of({name: [record.get(name) for record in records] for name in self.names})[1]

    def read(self, as_text: Collection[int], exact: Collection[int]) -> list[Any]:
        return [
            pl.concat(parts) if len({p.dtype for p in parts}) == 1 else _joined(parts)
            for parts in zip(*self.pieces(), strict=True)
        ]

    def pieces(self) -> Iterator[list[Any]]:
        records, size = self._records(), rows_in_a_piece(len(self.names))
        return map(self._columns, iter(lambda: list(itertools.islice(records, size)), []))


def _joined(parts: Collection[pl.Series]) -> pl.Series:
    """Pieces of a column that is text in only some."""
    return columns_of({"": [item for part in parts for item in part]})[1][0]


def _json(path: Path) -> TableFile:
    with _opened(path) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return _JsonLines(path)
            raise
    if isinstance(content, dict):
        arrays = [each for each in content.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        if content and all(isinstance(each, dict) for each in content.values()):  # as pandas writes it
            rows = list(dict.fromkeys(row for column in content.values() for row in column))
            content = {name: [column.get(row) for row in rows] for name, column in content.items()}
        content = arrays[0] if len(arrays) == 1 else content
    with at(str(path)):
        return InMemory(path, *columns_of(content))


def open_table(path: Path, given: Format, sheet: str | None, expected: Collection[str]) -> TableFile:
    """`expected` are column names, which tell the header from a title, and the table's sheet from others."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    expected = expected if given.header else ()
    if suffix in _WORKBOOKS:
        from trainer.data.workbooks import sheet_as_csv

        given = dataclasses.replace(given, delimiter=",", encoding="utf-8")
        return DelimitedFile(path, given, expected, sheet_as_csv(path, sheet, expected, given.first_format >= 3))
    if suffix == ".npy":
        raise UsageError(f"{path} is not a table that can be read; save it as CSV, Parquet or JSON Lines")
    with _reading(path):
        if suffix in (".parquet", ".pq"):
            return _Parquet(path)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return _json(path) if suffix == ".json" else _JsonLines(path)
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = [np.atleast_1d(each) for each in archive.values()]
                return InMemory(path, list(archive), [pl.Series(a) if a.ndim == 1 else a for a in arrays])
    return DelimitedFile(path, given, expected)
