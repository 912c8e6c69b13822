"""Finds the copies among a map-style `Dataset`'s samples, as far as that is cheap to know."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from trainer.core.randomness import fork_rng
from trainer.data.copies import Numbers, find_copies, renumber
from trainer.data.samples import Samples

_MOST_SAMPLES_READ = 50_000
_MOST_ELEMENTS_READ = 2**25


def find_dataset_copies(samples: Samples) -> Numbers | None:
    """Returns a number for each sample that copies share, or None if no copies are known."""
    dataset = samples.dataset
    if type(dataset) is TensorDataset:
        return _among_columns(list(dataset.tensors))
    # A data set that is loaded by worker processes is slow to read, and may not work outside them.
    read = None if samples.loader.get("num_workers") else _read(dataset)
    if read and (copies := _among_samples(read)) is not None:
        return copies
    origins = renumber(_origins(dataset, {}))
    return origins if origins.max() + 1 < len(origins) else None


def _among_columns(columns: list[Any], are_fingerprints: bool = False) -> Numbers | None:
    """The last column holds the targets, unless it is the only one."""
    return find_copies(columns[:-1] or columns, columns[1:][-1:], are_fingerprints)


def _read(dataset: Any) -> list[list[Any]] | None:
    """Returns the arrays of each sample, or None if they are too many or hold other things than numbers and text."""
    if len(dataset) > _MOST_SAMPLES_READ:
        return None
    samples, elements = [], 0
    with fork_rng(0):
        for row in range(len(dataset)):
            arrays = [_as_array(leaf) for leaf in tree_leaves(dataset[row])]
            if not arrays or any(array.dtype.kind not in "biufU" for array in arrays):
                return None
            samples.append(arrays)
            elements += sum(array.size for array in arrays)
            if elements * len(dataset) > _MOST_ELEMENTS_READ * len(samples):
                return None
    return samples if len(set(map(len, samples))) == 1 else None


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
        leaf = leaf.detach().cpu()
        leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy()
    return np.array(leaf if isinstance(leaf, np.ndarray | np.generic | int | float | str) else None)


def _among_samples(samples: list[list[Any]]) -> Numbers | None:
    columns, has_fingerprints = [], False
    for arrays in zip(*samples, strict=True):
        if all(array.shape == arrays[0].shape and array.dtype.kind != "U" for array in arrays):
            columns.append(np.stack(arrays))
        else:
            columns.append(renumber(np.array([hashlib.sha256(array.tobytes()).digest() for array in arrays])))
            has_fingerprints |= len(columns) < max(2, len(samples[0]))
    return _among_columns(columns, has_fingerprints)


def _origins(dataset: Any, starts: dict[int, int]) -> Numbers:
    """Numbers each sample by its place in the underlying data sets, which oversampling lists several times."""
    if type(dataset) is Subset:
        return _origins(dataset.dataset, starts)[np.asarray(dataset.indices, np.int64)]
    if type(dataset) is ConcatDataset:
        return np.concatenate([_origins(part, starts) for part in dataset.datasets])
    return starts.setdefault(id(dataset), len(starts) << 40) + np.arange(len(dataset))
