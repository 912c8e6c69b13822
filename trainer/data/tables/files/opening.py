"""Opens a table in the format that its file's name implies."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import polars as pl

from trainer.core.errors import UsageError
from trainer.data.tables.files.delimited import DelimitedFile
from trainer.data.tables.files.json_files import JsonLinesFile, open_json
from trainer.data.tables.files.parquet import ParquetFile
from trainer.data.tables.files.table_file import FileOptions, InMemoryTable, TableFile, translate_read_errors

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def open_table(path: Path, options: FileOptions, expected: Collection[str]) -> TableFile:
    """Opens a table. `expected` are column names, which tell the header from a title, and its sheet from others."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not options.header:
        expected = ()
    if suffix in _WORKBOOKS:
        from trainer.data.tables.files.workbooks import WorkbookFile  # Only workbooks need calamine.

        return WorkbookFile(path, options, expected)
    if suffix == ".npy":
        raise UsageError(f"{path} is not a table that can be read; save it as CSV, Parquet or JSON Lines")
    with translate_read_errors(path):
        if suffix in (".parquet", ".pq"):
            return ParquetFile(path)
        if suffix == ".json":
            return open_json(path)
        if suffix in (".jsonl", ".ndjson"):
            return JsonLinesFile(path)
        if suffix == ".npz":
            return _open_npz(path)
    return DelimitedFile(path, options, expected)


def _open_npz(path: Path) -> TableFile:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        arrays = [np.atleast_1d(each) for each in archive.values()]
        columns = [pl.Series(array) if array.ndim == 1 else array for array in arrays]
        return InMemoryTable(path, list(archive), columns)
