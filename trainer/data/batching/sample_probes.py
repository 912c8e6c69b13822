"""Reads a few samples of a map-style `Dataset` without changing it, and compares them."""

import copy
import os
import zlib
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainer.core.containers import find_nested
from trainer.core.randomness import GENERATOR_TYPES, fork_rng
from trainer.core.user_code import is_user_code
from trainer.data.batching.datasets import checksum
from trainer.data.batching.loaders import loader_parts, propagate_epoch
from trainer.storage.attribute_packing import Packer
from trainer.storage.attribute_slots import is_plain_data, is_small_state
from trainer.storage.attribute_snapshots import preserve_attributes
from trainer.storage.attributes import AttributeTracker

_MAX_ROWS = 32
_MAX_BYTES_COPIED = 2**20
_VALUES = (Tensor, np.ndarray, np.number, int, float, str, bytes)
Fingerprint = str | list[float]  # what stands for one tensor, number or text of a sample


def copy_for_reading(thing: Any, depth: int = 5) -> Any:
    """Returns a copy that shares large arrays, so that reading it moves none of the user's counters or generators."""
    if isinstance(thing, GENERATOR_TYPES):
        return copy.deepcopy(thing)
    if type(thing) in (Tensor, np.ndarray) and getattr(thing, "layout", torch.strided) is torch.strided:
        if thing.nbytes > _MAX_BYTES_COPIED:
            return thing
        return thing.clone() if type(thing) is Tensor else thing.copy()
    if type(thing) is list and len(thing) <= 64:
        return [copy_for_reading(item, depth - 1) for item in thing]
    if isinstance(thing, list | dict | set):
        return copy.copy(thing)
    is_part = isinstance(thing, Dataset) or is_user_code(type(thing)) or callable(thing)
    kind: Any = type(thing)
    is_copied = is_part and kind.__new__ is object.__new__ and not hasattr(thing, "__del__")
    if depth <= 0 or not is_copied or not hasattr(thing, "__dict__") or any(map(_has_slots, type(thing).__mro__)):
        return thing
    duplicate = object.__new__(type(thing))
    vars(duplicate).update({name: copy_for_reading(value, depth - 1) for name, value in vars(thing).items()})
    return duplicate


def _has_slots(kind: type) -> bool:
    return bool(vars(kind).get("__slots__"))


def portable_repr(value: Any) -> str:
    """Returns a value's `repr`, with a path cut to its file's name, since it may have moved with its project."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_path = isinstance(value, os.PathLike) or (isinstance(text, str) and os.sep in text and "\n" not in text)
    return repr(os.path.basename(text) if is_path else text)


def _fingerprint(value: Any) -> Fingerprint:
    """Returns a checksum or, for floats, a norm and two projections, which other rounding barely moves."""
    if isinstance(value, str | bytes):
        return f"{zlib.crc32(portable_repr(value).encode()):08x}"
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            return str(array.shape)
        value = torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
    values = value.detach().cpu().to_dense().reshape(-1)
    if not values.is_floating_point():
        return f"{tuple(value.shape)} {checksum([values]) if len(values) else ''}"
    values = values.double().nan_to_num(7, 8, 9)
    places = torch.arange(1, len(values) + 1, dtype=torch.float64)
    return [float(values.norm()), float(values @ (places * 1.618).sin()), float(values @ (places * 0.577).cos())]


def are_same(one: Fingerprint, two: Fingerprint) -> bool:
    if isinstance(one, str) or isinstance(two, str):
        return one == two
    return all(abs(a - b) <= 1e-4 * max(one[0], two[0]) for a, b in zip(one, two, strict=True))


def probe_rows(size: int) -> list[int]:
    """Returns the first and the last row, and then others that are spread over the whole however many are taken."""
    others = (int(number * 0.6180339887 % 1 * size) for number in range(1, 4 * _MAX_ROWS))
    return list(dict.fromkeys([0, size - 1, *others]))[:_MAX_ROWS] if size else []


def preserving_shared(dataset: Any) -> AbstractContextManager[None]:
    """Returns a context that keeps what a copy shares: files, globals, and arrays that `set_epoch` may shuffle."""
    has_epochs = any(hasattr(part, "set_epoch") for part in loader_parts(dataset))

    def is_shared(value: Any) -> bool:
        return is_small_state(value) or (has_epochs and is_plain_data(value))

    tracker = AttributeTracker(dataset, "", Packer({}), follows=is_shared, has_baseline=False)
    return preserve_attributes([tracker], is_thorough=has_epochs)


def read_sample(dataset: Any, row: int, seed: int) -> list[Fingerprint] | None:
    """Returns a fingerprint of each part of a sample.

    It returns None for a data set that can be read only in a loader's worker, or only a batch at a time.
    """
    with fork_rng(seed):
        try:
            propagate_epoch(dataset, 0, 0)
            sample = dataset[row]
        except Exception:  # Training reports the error, if it meets it too.
            return None
    sample = np.asarray(sample) if hasattr(sample, "__array_interface__") else sample
    return [_fingerprint(value) for value in find_nested(sample, _VALUES)]
