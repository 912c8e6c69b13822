"""Finds the copies among a map-style `Dataset`'s samples, as far as that is cheap to know."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from trainer.core.randomness import fork_rng
from trainer.data.splitting.copies import RowIds, find_copies, renumber

_MAX_SAMPLES_READ = 50_000
_MAX_ELEMENTS_READ = 2**25


def find_dataset_copies(dataset: Any, has_workers: bool = False) -> RowIds | None:
    """Returns a number for each sample that copies share, or None if no copies are known."""
    if type(dataset) is TensorDataset:
        return _copies_in_columns(list(dataset.tensors))
    # A data set that is loaded by worker processes is slow to read, and may not work outside them.
    read = None if has_workers else _read_samples(dataset)
    if read and (copies := _copies_in_samples(read)) is not None:
        return copies
    origins = renumber(_origins(dataset, {}))
    return origins if origins.max() + 1 < len(origins) else None


def _copies_in_columns(columns: list[Any], are_fingerprints: bool = False) -> RowIds | None:
    """Finds the copies among arrays of which the last holds the targets, unless it is the only one."""
    if len(columns) == 1:
        return find_copies(columns, [], are_fingerprints)
    return find_copies(columns[:-1], columns[-1:], are_fingerprints)


def _read_samples(dataset: Any) -> list[list[Any]] | None:
    """Returns the arrays of each sample, or None if they are too many or hold other things than numbers and text."""
    if len(dataset) > _MAX_SAMPLES_READ:
        return None
    samples = []
    elements = 0
    with fork_rng(0):
        for row in range(len(dataset)):
            arrays = [_as_array(leaf) for leaf in tree_leaves(dataset[row])]
            if not arrays or any(array.dtype.kind not in "biufU" for array in arrays):
                return None
            samples.append(arrays)
            elements += sum(array.size for array in arrays)
            if elements * len(dataset) > _MAX_ELEMENTS_READ * len(samples):
                return None
    return samples if len(set(map(len, samples))) == 1 else None


def _as_array(leaf: Any) -> Any:
    """Returns a part of a sample as an array, which holds None if the part is neither numbers nor text."""
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
        leaf = leaf.detach().cpu()
        leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy()
    return np.array(leaf if isinstance(leaf, np.ndarray | np.generic | int | float | str) else None)


def _copies_in_samples(samples: list[list[Any]]) -> RowIds | None:
    """Stacks each part of the samples, or hashes it if it is text or varies in shape, and finds the copies."""
    columns = []
    has_fingerprints = False
    for arrays in zip(*samples, strict=True):
        if all(array.shape == arrays[0].shape and array.dtype.kind != "U" for array in arrays):
            columns.append(np.stack(arrays))
        else:
            columns.append(renumber(np.array([hashlib.sha256(array.tobytes()).digest() for array in arrays])))
            is_input = len(columns) < max(2, len(samples[0]))
            has_fingerprints |= is_input
    return _copies_in_columns(columns, has_fingerprints)


def _origins(dataset: Any, starts: dict[int, int]) -> RowIds:
    """Numbers each sample by its place in the underlying data sets, which oversampling lists several times."""
    if type(dataset) is Subset:
        return _origins(dataset.dataset, starts)[np.asarray(dataset.indices, np.int64)]
    if type(dataset) is ConcatDataset:
        return np.concatenate([_origins(part, starts) for part in dataset.datasets])
    return starts.setdefault(id(dataset), len(starts) << 40) + np.arange(len(dataset))
