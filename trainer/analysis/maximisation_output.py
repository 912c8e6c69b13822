"""Writes the results of `maximise` to a file."""

import struct
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainer.analysis.maximisation import Found
from trainer.analysis.pictures import sample_grid
from trainer.core.errors import UsageError
from trainer.core.paths import local_path
from trainer.models.model import Model
from trainer.registry.formatting import format_value
from trainer.storage.atomic import atomic_write
from trainer.storage.output_files import PRODUCER, check_output, first_bytes

# A .npy file cannot name its producer, but its header may be padded at will. So ours have a length that numpy's do not.
_NPY_HEADER_LENGTH = 694
_NPY_START = b"\x93NUMPY\x01\x00" + struct.pack("<H", _NPY_HEADER_LENGTH)
_FILE_STARTS = {".csv": b"target,success,cost,", ".npy": _NPY_START}
_RESULT_COLUMNS = ("target", "success", "cost")


def _is_maximise_output(path: Path) -> bool:
    """Returns whether `save_found` wrote this file, so that it may be overwritten."""
    if path.suffix.lower() == ".npz":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return {"network_input.npy", "success.npy", "title.npy"} <= set(archive.namelist())
        return False
    if path.suffix.lower() == ".png":
        return f"tEXtSoftware\0{PRODUCER}".encode() in first_bytes(path)
    return first_bytes(path).startswith(_FILE_STARTS[path.suffix.lower()])


def check_maximise_output(path: Path) -> Path:
    """Returns where to write, or refuses a name that `save_found` cannot or must not write to."""
    if path.suffix.lower() not in (".npy", ".npz", ".png", ".csv"):
        raise UsageError(f"{path} should end in .npy, .npz, .png or .csv")
    return check_output(path, "a result of maximise", _is_maximise_output)


def _write_npy(array: Any, file: BinaryIO) -> None:
    header = repr({"descr": array.dtype.str, "fortran_order": False, "shape": array.shape})
    file.write(_NPY_START + f"{header.ljust(_NPY_HEADER_LENGTH - 1)}\n".encode() + array.tobytes())


def _title(found: Found) -> str:
    outcome = "cost" if found.success else "failed,"
    return f"{found.target[:24]}\n{outcome} {found.cost:.3g}"


def save_found(found: Sequence[Found], path: Path | str, model: Model | None = None) -> None:
    """Writes the inputs as .npy, all fields as .npz, a picture as .png, or a table as .csv.

    A table has the columns that `model` was trained on, if it is given.
    """
    path = local_path(path, "path")
    suffix = path.suffix.lower()
    path = check_maximise_output(path)
    if suffix == ".csv":
        _write_table(found, path, model)
        return
    keys = ("input", "network_input", "success", "cost", "target")
    arrays: dict[str, Any] = {key: np.stack([getattr(each, key) for each in found]) for key in keys}
    titles = list(map(_title, found))
    if suffix == ".npz" and model and model.preprocess.schema:
        columns = _input_columns(found, model)
        arrays["columns"] = [name for name, _ in columns]
        arrays["cells"] = [list(map(format_value, values)) for _, values in columns]
    with atomic_write(path) as partial, partial.open("wb") as file:
        if suffix == ".png":
            sample_grid(arrays["network_input"], titles).savefig(file, format="png", metadata={"Software": PRODUCER})
        elif suffix == ".npz":
            np.savez(file, title=titles, **arrays)
        else:
            _write_npy(arrays["input"], file)


def _input_columns(found: Sequence[Found], model: Model | None) -> list[tuple[str, Sequence[Any]]]:
    """Returns each input column's name, with its value in each result. Categories are given by name."""
    rows = [each.input.flatten().tolist() for each in found]
    schema = model.preprocess.schema if model else None
    columns: list[tuple[str, Sequence[Any]]] = []
    for position, values in enumerate(zip(*rows, strict=True)):
        column = schema.features[position] if schema else None
        cells = [column.categories[round(v)] for v in values] if column and column.categories else values
        columns.append((column.name if column else f"input_{position}", cells))
    return columns


def _write_table(found: Sequence[Found], path: Path, model: Model | None) -> None:
    import polars as pl  # It is imported here because that takes a while.

    from trainer.models.prediction_tables import write_table

    columns = [pl.Series(name, [getattr(each, name) for each in found]) for name in _RESULT_COLUMNS]
    for name, cells in _input_columns(found, model):
        columns.append(pl.Series(f"input_{name}" if name in _RESULT_COLUMNS else name, cells))
    write_table([columns], path)
