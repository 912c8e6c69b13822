"""What every format of table provides, and the options with which a file is opened."""

import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import polars as pl

from trainer.core.errors import UsageError


@dataclass(frozen=True)
class FileOptions:
    """What the user has said of a file. Whatever is None is worked out, where that is certain."""

    delimiter: str | None = None
    decimal: str | None = None
    skip: int | None = None
    encoding: str = "utf-8"
    header: bool = True
    multiline: bool = False  # whether a quoted cell may hold lines that look like rows
    sheet: str | None = None
    reads_hidden_cells: bool = True  # It is false for an old run; see old_formats.py.


def rows_per_chunk(columns: int) -> int:
    """Returns the length of a chunk. It has a floor, since each column of each chunk has a fixed cost."""
    return max(500, min(20_000, 400_000 // max(1, columns)))


class TableFile(Protocol):
    """An open table of any format."""

    names: list[str]

    def read(self, text_columns: Collection[int], exact_columns: Collection[int]) -> list[Any]:
        """Returns the raw columns for training, without empty rows.

        A format that parses numbers leaves the `text_columns` as text, and never rounds the `exact_columns` to float32.
        """

    def chunks(self, number_columns: Collection[int]) -> Iterator[list[Any]]:
        """Yields the raw columns of some rows at a time, with every row that a prediction is wanted for.

        A format that holds text may give the `number_columns` as float64, where all their cells are plain numbers.
        """

    def place(self, row: int) -> str:
        """Names a row of whatever was last read, counted from the table's first, for an error message."""


class InMemoryTable:
    """A table whose columns have all been read already."""

    def __init__(self, name: object, names: list[str], columns: list[Any]) -> None:
        self._label = name
        self.names = names
        self.columns = columns

    def read(self, text_columns: Collection[int], exact_columns: Collection[int]) -> list[Any]:
        return self.columns

    def chunks(self, number_columns: Collection[int]) -> Iterator[list[Any]]:
        yield self.columns

    def place(self, row: int) -> str:
        return f"{self._label}, row {row + 1}"


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turns a library's complaint about a damaged file into a `UsageError` that names the file."""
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
        RuntimeError,  # Deeply nested JSON raises one, and so does a zip file with a damaged header.
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        reason = str(error).partition("\n")[0] or "it is damaged"
        raise UsageError(f"cannot read {path}: {reason}") from None


def has_semicolons(file: TableFile) -> bool:
    """True for a file whose cells are split at semicolons, as they are where the decimal mark is a comma."""
    return getattr(file, "delimiter", "") == ";"
