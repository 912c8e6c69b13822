"""Writes what `maximise` has found."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.analysis.maximisation import Found
from trainer.analysis.pictures import sample_grid
from trainer.core.errors import UsageError
from trainer.models.model import Model
from trainer.registry.plain import shown
from trainer.storage.atomic import replacing


def save_found(found: Sequence[Found], path: Path | str, model: Model | None = None) -> None:
    """Writes the inputs as .npy, all fields as .npz, a picture as .png, or a table as .csv.

    A table has the columns that `model` was trained on, if it is given.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return _write_table(found, path, model)
    if suffix not in (".npy", ".npz", ".png"):
        raise UsageError(f"{path} should end in .npy, .npz, .png or .csv")
    keys = ("input", "network_input", "success", "cost", "target")
    arrays: dict[str, Any] = {key: np.stack([getattr(each, key) for each in found]) for key in keys}
    titles = [f"{each.target[:24]}\n{'cost' if each.success else 'failed,'} {each.cost:.3g}" for each in found]
    if suffix == ".npz" and model and model.preprocess.schema:
        cells = _cells(found, model)
        arrays |= {"columns": [name for name, _ in cells], "cells": [list(map(shown, each)) for _, each in cells]}
    with replacing(path) as partial, partial.open("wb") as file:
        if suffix == ".png":
            sample_grid(arrays["network_input"], titles).savefig(file, format="png")
        elif suffix == ".npz":
            np.savez(file, title=titles, **arrays)
        else:
            np.save(file, arrays["input"])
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
