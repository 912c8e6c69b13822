"""Splits the training data, after finding what a split must respect: its classes, groups, times and copies."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer.core.errors import error_context
from trainer.data.array_preparation import MAX_IN_MEMORY, load_images
from trainer.data.batching.datasets import Data
from trainer.data.batching.map_style import MapStyleData
from trainer.data.conversion import is_array, is_frame, numeric_tensor
from trainer.data.images.lazy_images import LazyImages
from trainer.data.input_spec import InputSpec
from trainer.data.old_formats import rules_for
from trainer.data.source import Source
from trainer.data.splitting.copies import RowIds, find_copies
from trainer.data.splitting.dataset_copies import find_dataset_copies
from trainer.data.splitting.splits import Split, assign_halves, select, shared_split_key, split_new_rows, split_rows
from trainer.data.user_data import inputs_and_targets, row_count


def split_source(
    train: Source | Data, given: Any, splits: Mapping[str, Split], seed: int, first_format: int, is_seen: Tensor | None
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the rows of each set and, for those that are split off, the half that each of their rows is in.

    `given` is the training data as the user gave it. `is_seen` marks the rows that an earlier model was trained on.
    """
    kind, key = shared_split_key(splits) or ("", None)
    keys = _read_keys(kind, key, train, given, splits) if kind else None
    size = row_count(train)
    classes = _classes(train)
    copies = None
    wants_copies_together = all(split.copies == "together" for split in splits.values())
    if size and wants_copies_together and rules_for(first_format).keeps_copies_together:
        with error_context("data.train"):
            copies = _copies(train)
    if is_seen is None:
        rows = split_rows(size, splits, seed, classes, keys, copies)
    else:
        rows = split_new_rows(is_seen, splits, seed, classes, keys, copies)

    inseparable = copies if keys is None else keys
    halves = {}
    for name in splits:
        own = rows[name]
        halves[name] = assign_halves(len(own), select(classes, own), select(inseparable, own), kind == "time")
    return rows, halves


def _read_keys(kind: str, key: Any, train: Source | Data, given: Any, splits: Mapping[str, Split]) -> Tensor:
    """Returns the number of each row's group, or the rank of its time."""
    from trainer.data.splitting.keys import split_keys  # Polars takes a while to import.

    if isinstance(key, str) and isinstance(given, tuple) and is_frame(given[0]) and key in given[0].columns:
        key = given[0][key]
    allows_missing = any(split.missing_split == "train" for split in splits.values())
    return torch.from_numpy(split_keys(kind, key, train, row_count(train), allows_missing))


def _classes(train: Source | Data) -> Tensor | None:
    """Returns each row's class to stratify by, if the targets are whole numbers or one-hot rows."""
    if not isinstance(train, Source):
        return None
    _, targets = inputs_and_targets(train, InputSpec(whole=True))
    if not is_array(targets) or targets.ndim > 2 or math.prod(targets.shape) > MAX_IN_MEMORY:
        return None
    values = numeric_tensor(targets).cpu().reshape(len(targets), -1).double()
    if not bool((values == values.round()).all()):
        return None
    return values[:, 0] if values.shape[1] == 1 else values.argmax(1)


def _copies(train: Source | Data) -> Tensor | None:
    """Returns a number for each row that its copies share, or None if no copies are known."""
    copies = None
    if isinstance(train, Source):
        copies = _copies_in_arrays(train)
    elif isinstance(train, MapStyleData):
        copies = find_dataset_copies(train.dataset, has_workers=bool(train.loader.get("num_workers")))
    return None if copies is None else torch.from_numpy(copies)


def _copies_in_arrays(train: Source) -> RowIds | None:
    whole, only_targets = inputs_and_targets(train, InputSpec(whole=True))
    arrays = tree_leaves(whole)
    targets = [each for each in tree_leaves(only_targets) if each is not None]
    inputs = [each for each in arrays if not any(each is target for target in targets)] or arrays
    if any(isinstance(each, np.ndarray) and each.dtype.kind not in "biuf" for each in inputs + targets):
        return None  # Such arrays are refused when they are converted.
    if isinstance(inputs[0], LazyImages):
        load_images(inputs[0])
    return find_copies(inputs, targets)
