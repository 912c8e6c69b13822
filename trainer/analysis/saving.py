"""Writes what `maximise` has found."""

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
from trainer.registry.plain import shown
from trainer.storage.atomic import replacing
from trainer.storage.outputs import PRODUCER, check_output, first_bytes

# A .npy file has no place for a mark, but its header may be padded at will. Ours have a length that numpy's do not.
_NPY_HEADER = 694
_NPY_START = b"\x93NUMPY\x01\x00" + struct.pack("<H", _NPY_HEADER)
_MARKS = {".csv": b"target,success,cost,", ".npy": _NPY_START}


def _is_found(path: Path) -> bool:
    if path.suffix.lower() == ".npz":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return {"network_input.npy", "success.npy", "title.npy"} <= set(archive.namelist())
        return False
    if path.suffix.lower() == ".png":
        return f"tEXtSoftware\0{PRODUCER}".encode() in first_bytes(path)
    return first_bytes(path).startswith(_MARKS[path.suffix.lower()])


def check_found_output(path: Path) -> Path:
    """Returns where to write, or refuses a name that `save_found` cannot or must not write to."""
    if path.suffix.lower() not in (".npy", ".npz", ".png", ".csv"):
        raise UsageError(f"{path} should end in .npy, .npz, .png or .csv")
    return check_output(path, "a result of maximise", _is_found)


def _write_npy(array: Any, file: BinaryIO) -> None:
    header = repr({"descr": array.dtype.str, "fortran_order": False, "shape": array.shape})
    file.write(_NPY_START + f"{header.ljust(_NPY_HEADER - 1)}\n".encode() + array.tobytes())


def save_found(found: Sequence[Found], path: Path | str, model: Model | None = None) -> None:
    """Writes the inputs as .npy, all fields as .npz, a picture as .png, or a table as .csv.

    A table has the columns that `model` was trained on, if it is given.
    """
    path = local_path(path, "path")
    suffix, path = path.suffix.lower(), check_found_output(path)
    if suffix == ".csv":
        return _write_table(found, path, model)
    keys = ("input", "network_input", "success", "cost", "target")
    arrays: dict[str, Any] = {key: np.stack([getattr(each, key) for each in found]) for key in keys}
    titles = [f"{each.target[:24]}\n{'cost' if each.success else 'failed,'} {each.cost:.3g}" for each in found]
    if suffix == ".npz" and model and model.preprocess.schema:
        cells = _cells(found, model)
        arrays |= {"columns": [name for name, _ in cells], "cells": [list(map(shown, each)) for _, each in cells]}
    with replacing(path) as partial, partial.open("wb") as file:
        if suffix == ".png":
            sample_grid(arrays["network_input"], titles).savefig(file, format="png", metadata={"Software": PRODUCER})
        elif suffix == ".npz":
            np.savez(file, title=titles, **arrays)
        else:
            _write_npy(arrays["input"], file)
    return None


def _cells(found: Sequence[Found], model: Model | None) -> list[tuple[str, Sequence[Any]]]:
    """Each column's name, and its value in each input."""
    rows, schema = [each.input.flatten().tolist() for each in found], model and model.preprocess.schema
    columns: list[tuple[str, Sequence[Any]]] = []
    for position, values in enumerate(zip(*rows, strict=True)):
        column = schema.features[position] if schema else None
        cells = [column.categories[round(v)] for v in values] if column and column.categories else values
        columns.append((column.name if column else f"input_{position}", cells))
    return columns


def _write_table(found: Sequence[Found], path: Path, model: Model | None) -> None:
    import polars as pl  # it takes a while to import

    from trainer.models.tables import write_table

    columns = [pl.Series(name, [getattr(each, name) for each in found]) for name in ("target", "success", "cost")]
    for name, cells in _cells(found, model):
        columns.append(pl.Series(f"input_{name}" if name in ("target", "success", "cost") else name, cells))
    write_table([columns], path)
