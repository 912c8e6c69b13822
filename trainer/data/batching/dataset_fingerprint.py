"""Recognises a map-style `Dataset` again without reading all of it, so that a resume notices other rows.

It looks at a few samples, and at the arrays and lists in the data set's attributes that have an entry for each.
"""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Integral
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from trainer.data.batching.datasets import Data, checksum
from trainer.data.batching.loaders import loader_parts
from trainer.data.batching.sample_probes import (
    Fingerprint,
    are_same,
    copy_for_reading,
    portable_repr,
    preserving_shared,
    probe_rows,
    read_sample,
)

_MIN_ROWS = 2
_MAX_SECONDS = 1.0
_RETRIES = 8
_MAX_BYTES = 2**30  # of one attribute's array


def _per_row_attributes(thing: Any, path: str, size: int, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Yields the arrays and lists in memory that have an entry for each row, also those of an inner data set."""
    if isinstance(thing, Tensor | np.ndarray):
        is_dense = type(thing) in (Tensor, np.ndarray) and getattr(thing, "layout", torch.strided) is torch.strided
        if is_dense and thing.ndim and len(thing) >= size and 0 < thing.nbytes <= _MAX_BYTES:
            yield path, thing
    elif type(thing) is list and len(thing) == size and not isinstance(thing[0], Dataset | Tensor | np.ndarray):
        yield path, thing
    elif depth and (isinstance(thing, Dataset) or depth == 4) and hasattr(thing, "__dict__"):
        for name, value in vars(thing).items():
            yield from _per_row_attributes(value, f"{path}.{name}".lstrip("."), size, depth - 1)
    elif depth and type(thing) in (list, tuple, dict) and len(thing) <= 64:
        for key, value in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield from _per_row_attributes(value, f"{path}.{key}", size, depth - 1)


def _attribute_fingerprint(values: Any) -> Fingerprint:
    """Returns a checksum of an array of numbers, or of the whole numbers, texts and paths in a list."""
    if not isinstance(values, list):
        holds_numbers = getattr(values.dtype, "kind", "f") in "biuf"
        return checksum([values]) if holds_numbers else str(values.shape)
    total = 0
    for row in values:
        for cell in row if type(row) is tuple else [row]:
            if isinstance(cell, int | str | os.PathLike):
                total = zlib.crc32(portable_repr(cell).encode(), total)
    return f"{total:08x}"


def _are_numbers(rows: Any) -> bool:
    return getattr(rows, "is_cpu", True) and (type(rows) is not list or all(isinstance(row, Integral) for row in rows))


class DatasetFingerprint:
    """What a `Dataset` held before the run's first step. Checkpoints store it, and a resume compares it."""

    def __init__(self, dataset: Any, samplers: Iterable[Any] = ()) -> None:
        """`samplers` may choose some of its rows, by their `indices`."""
        self._dataset = dataset
        self._samplers = [each for each in samplers if isinstance(each, Sampler)]
        self._copy = copy_for_reading(dataset)
        self._per_row_attributes = self._attribute_fingerprints()
        self._has_rechecked = False
        self._rows: dict[int, list[Fingerprint]] = {}
        self._unrepeatable: set[int] = set()  # the positions in a sample that differ however the generators are seeded
        began = monotonic()
        with preserving_shared(self._dataset):
            for row in probe_rows(len(dataset)):
                if len(self._rows) >= _MIN_ROWS and monotonic() > began + _MAX_SECONDS:
                    break
                if (parts := read_sample(self._copy, row, row)) is None:
                    break
                self._rows[row] = parts
                self._read_again(row)

    def _attribute_fingerprints(self) -> dict[str, Fingerprint]:
        size = len(self._dataset)
        columns = dict(_per_row_attributes(self._dataset, "", size) if size else ())
        for sampler in self._samplers:
            if type(rows := getattr(sampler, "indices", None)) in (list, np.ndarray, Tensor) and _are_numbers(rows):
                columns["sampler.indices"] = np.sort(np.asarray(rows), axis=None)
        return {path: _attribute_fingerprint(column) for path, column in columns.items()}

    def _read_again(self, row: int) -> None:
        """Reads a row once more, and notes the parts that come out differently."""
        first = self._rows[row]
        again = read_sample(self._copy, row, row) or []
        for position, part in enumerate(first):
            if len(again) != len(first) or not are_same(part, again[position]):
                self._unrepeatable.add(position)

    def state_dict(self, has_trained: bool) -> dict[str, Any]:
        """Returns the fingerprint, without attributes that have changed once the run `has_trained`.

        Such an attribute is a cache or a tally.
        """
        if has_trained and not self._has_rechecked:
            self._has_rechecked = True
            now = self._attribute_fingerprints()
            self._per_row_attributes = {
                path: part for path, part in self._per_row_attributes.items() if now.get(path) == part
            }
        return {"columns": self._per_row_attributes, "rows": self._rows, "unrepeatable": sorted(self._unrepeatable)}

    def difference(self, saved: Mapping[str, Any]) -> str | None:
        """Says how the data set differs from the one that `saved` was made of, or returns None."""
        for path, part in saved["columns"].items():
            if self._per_row_attributes.get(path, part) != part:
                return f"has other values in its attribute {path}"
        for row in (row for row in saved["rows"] if row in self._rows):
            for _ in range(_RETRIES):  # An augmentation with a generator of its own may only now show itself.
                if not self._differs(row, saved):
                    break
                with preserving_shared(self._dataset):
                    self._read_again(row)
            if self._differs(row, saved):
                return f"gives another sample for row {row} (counted from 0)"
        return None

    def _differs(self, row: int, saved: Mapping[str, Any]) -> bool:
        before = saved["rows"][row]
        now = self._rows[row]
        unrepeatable = self._unrepeatable.union(saved["unrepeatable"])
        if len(before) != len(now):
            return not unrepeatable
        repeatable = [position for position in range(len(now)) if position not in unrepeatable]
        return not all(are_same(before[position], now[position]) for position in repeatable)


def dataset_fingerprints(sets: Mapping[str, Data]) -> dict[str, DatasetFingerprint]:
    """Returns a fingerprint for each set that is a `Dataset`, given the sets by their `data.<name>.self` keys.

    A `Dataset` that several sets were split from gets only one.
    """
    checks: dict[str, DatasetFingerprint] = {}
    seen: set[int] = set()
    for path, data in sets.items():
        source = getattr(data, "source", None)
        dataset = source.dataset if isinstance(source, DataLoader) else getattr(data, "dataset", None)
        if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and id(dataset) not in seen:
            seen.add(id(dataset))
            checks[path.removesuffix(".self")] = DatasetFingerprint(dataset, loader_parts(source))
    return checks
