"""Recognises each form of data that Python code may give: arrays, frames, a `Dataset`, a loader or an iterable."""

import dataclasses
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, IterableDataset

from trainer.core.errors import UsageError
from trainer.data.batching.batch import split_batch
from trainer.data.batching.datasets import Data
from trainer.data.batching.map_style import MapStyleData
from trainer.data.batching.streams import StreamData, from_loader
from trainer.data.conversion import is_array, is_frame
from trainer.data.input_spec import InputSpec
from trainer.data.schema import Schema
from trainer.data.source import Source
from trainer.storage.headers import FORMAT


def as_source(item: Any, batch_size: int, known: Schema | None, first_format: int = FORMAT) -> Source | Data:
    """Returns arrays and frames as a `Source`, which can be preprocessed, and anything else as a data set."""
    if isinstance(item, Source | Data):
        return item
    if is_frame(item):
        raise UsageError("a data frame goes with its targets, as (frame.drop(columns='y'), frame['y'])")
    if isinstance(item, tuple) and len(item) == 2 and is_frame(item[0]):
        table = read_frame(item[0], known, first_format)
        if _is_text(item[1]):
            return _with_text_labels(table, item[1], known)
        pair: Any = as_source((table.inputs, item[1]), batch_size, None)
        return dataclasses.replace(table, targets=pair.inputs[1])
    if isinstance(item, Mapping) and not isinstance(item, dict) and all(map(is_array, item.values())):
        item = dict(item)  # such as a tokenizer's output
    if is_array(item) or (isinstance(item, tuple | dict) and all(map(is_array, tree_leaves(item)))):
        return _source_of_arrays(item)
    if type(item) is dict and item and all(isinstance(key, str) for key in item):
        other = next(key for key, value in item.items() if not all(map(is_array, tree_leaves(value))))
        raise UsageError(f"its item {other!r} is no array, so it cannot be cut into rows; put a whole batch in a list")
    if isinstance(item, DataLoader):
        return from_loader(item)
    if isinstance(item, IterableDataset):
        return StreamData(DataLoader(item, batch_size, generator=torch.Generator()))
    if isinstance(item, Sized) and hasattr(item, "__getitem__") and not isinstance(item, list | tuple | str):
        return MapStyleData(item)
    if isinstance(item, Iterable) and not isinstance(item, str | tuple):
        return StreamData(item)
    raise UsageError(
        f"a {type(item).__name__} is not data; give a tuple (inputs, targets) of tensors or arrays, "
        "a Dataset, a DataLoader, an iterable of batches, or a share of train such as 0.2"
    )


def _source_of_arrays(arrays: Any) -> Source:
    arrays = tree_map(lambda array: array.to_numpy() if hasattr(array, "to_numpy") else array, arrays)
    lengths = {array.shape[:1] for array in tree_leaves(arrays)}
    if len(lengths) != 1 or () in lengths:
        shapes = " and ".join(str(tuple(array.shape)) for array in tree_leaves(arrays))
        raise UsageError(
            f"its arrays have shapes {shapes}, but need the same number of rows; put a whole batch in a list"
        )
    return Source(arrays, None)


def read_frame(frame: Any, known: Schema | None, first_format: int = FORMAT, **format: Any) -> Source:
    """Reads all the columns of a data frame, or of records, as features."""
    from trainer.data.tables.reader import FrameReader  # Polars takes a while to import.

    return FrameReader(frame, **format).read(None, known, first_format=first_format)


def _is_text(targets: Any) -> bool:
    if isinstance(targets, Tensor | tuple):
        return False
    array = np.asarray(targets)
    return array.ndim == 1 and array.dtype.kind in "OUS"


def _with_text_labels(table: Source, targets: Any, known: Schema | None) -> Source:
    """Returns the table with `targets` as class numbers, and notes the labels in its schema."""
    from trainer.data.tables.targets import read_separate_labels  # Polars takes a while to import.

    assert table.schema
    classes, table.schema.labels = read_separate_labels(targets, known, table.place, table.schema.first_format)
    if len(classes) != len(table.inputs):
        raise UsageError(f"the data frame has {len(table.inputs):,} rows, and its targets {len(classes):,}")
    return dataclasses.replace(table, targets=classes)


def row_count(source: Source | Data) -> int:
    """Returns the number of rows, and raises for a stream, whose rows cannot be chosen."""
    size = len(tree_leaves(source.inputs)[0]) if isinstance(source, Source) else source.size
    if size is None:
        raise UsageError("a stream, or a loader with its own order, cannot be split; give each set its own data")
    return size


def inputs_and_targets(source: Source, spec: InputSpec) -> tuple[Any, Any]:
    """Returns the source's inputs and targets. Arrays from Python are divided as a batch of them would be."""
    if source.targets is None:
        return split_batch(source.inputs, spec)
    return source.inputs, source.targets
