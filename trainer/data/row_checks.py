"""Recognises a map-style `Dataset` again without reading all of it, so that a resume notices other rows.

It looks at a few samples, and at the arrays and lists in the data set's attributes that have an entry for each.
"""

import copy
import functools
import os
import zlib
from collections.abc import Iterator, Mapping, Sized
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainer.core.authorship import is_users
from trainer.core.containers import inside
from trainer.core.randomness import GENERATORS, fork_rng
from trainer.data.loaders import tell_epoch
from trainer.data.sets import Data, checksum

_LEAST_ROWS, _MOST_ROWS, _MOST_SECONDS = 2, 32, 1.0
_RETRIES = 8
_MOST_BYTES = 2**30  # of one attribute's array
_MOST_BYTES_COPIED = 2**20
_VALUES = (Tensor, np.ndarray, np.number, int, float, str, bytes)
Part = str | list[float]  # what stands for one tensor, number or text of a sample


def _stand_in(thing: Any, depth: int = 5) -> Any:
    """Returns a copy that shares large arrays, so that reading it moves none of the user's counters or generators."""
    if isinstance(thing, GENERATORS):
        return copy.deepcopy(thing)
    if type(thing) in (Tensor, np.ndarray) and getattr(thing, "layout", torch.strided) is torch.strided:
        return thing if thing.nbytes > _MOST_BYTES_COPIED else thing.clone() if type(thing) is Tensor else thing.copy()
    if type(thing) is list and len(thing) <= 64:
        return [_stand_in(item, depth - 1) for item in thing]
    if isinstance(thing, list | dict | set):
        return copy.copy(thing)
    is_part = isinstance(thing, Dataset) or is_users(type(thing)) or callable(thing)
    kind: Any = type(thing)
    is_copied = is_part and kind.__new__ is object.__new__ and not hasattr(thing, "__del__")
    if depth <= 0 or not is_copied or not hasattr(thing, "__dict__") or any(map(_has_slots, type(thing).__mro__)):
        return thing
    twin = object.__new__(type(thing))
    vars(twin).update({name: _stand_in(value, depth - 1) for name, value in vars(thing).items()})
    return twin


def _has_slots(kind: type) -> bool:
    return bool(vars(kind).get("__slots__"))


def _text(value: Any) -> str:
    """A file may have moved with its project, so only its name counts."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_path = isinstance(value, os.PathLike) or (isinstance(text, str) and os.sep in text and "\n" not in text)
    return repr(os.path.basename(text) if is_path else text)


def _part(value: Any) -> Part:
    """Floats become a norm and two projections, which another processor's rounding moves only a little."""
    if isinstance(value, str | bytes):
        return f"{zlib.crc32(_text(value).encode()):08x}"
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            return str(array.shape)
        value = torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
    values = value.detach().cpu().to_dense().reshape(-1)
    if not values.is_floating_point():
        return f"{tuple(value.shape)} {checksum([values]) if len(values) else ''}"
    values, places = values.double().nan_to_num(7, 8, 9), torch.arange(1, len(values) + 1, dtype=torch.float64)
    return [float(values.norm()), float(values @ (places * 1.618).sin()), float(values @ (places * 0.577).cos())]


def _are_same(one: Part, two: Part) -> bool:
    if isinstance(one, str) or isinstance(two, str):
        return one == two
    return all(abs(a - b) <= 1e-4 * max(one[0], two[0]) for a, b in zip(one, two, strict=True))


def _spread(size: int) -> list[int]:
    """Returns the first and the last row, and then others that are spread over the whole however many are taken."""
    others = (int(number * 0.6180339887 % 1 * size) for number in range(1, 4 * _MOST_ROWS))
    return list(dict.fromkeys([0, size - 1, *others]))[:_MOST_ROWS] if size else []


def _columns(thing: Any, path: str, size: int, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Yields the arrays and lists in memory that have an entry for each row, also those of an inner data set."""
    if isinstance(thing, Tensor | np.ndarray):
        is_dense = type(thing) in (Tensor, np.ndarray) and getattr(thing, "layout", torch.strided) is torch.strided
        if is_dense and thing.ndim and len(thing) >= size and 0 < thing.nbytes <= _MOST_BYTES:
            yield path, thing
    elif type(thing) is list and len(thing) == size and not isinstance(thing[0], Dataset | Tensor | np.ndarray):
        yield path, thing
    elif depth and (isinstance(thing, Dataset) or depth == 4) and hasattr(thing, "__dict__"):
        for name, value in vars(thing).items():
            yield from _columns(value, f"{path}.{name}".lstrip("."), size, depth - 1)
    elif depth and type(thing) in (list, tuple, dict) and len(thing) <= 64:
        for key, value in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield from _columns(value, f"{path}.{key}", size, depth - 1)


def _column_part(column: Any) -> Part:
    if isinstance(column, list):
        cells = (cell for row in column for cell in (row if type(row) is tuple else [row]))
        texts = (_text(cell) for cell in cells if isinstance(cell, int | str | os.PathLike))
        return f"{functools.reduce(lambda total, text: zlib.crc32(text.encode(), total), texts, 0):08x}"
    return str(column.shape) if getattr(column.dtype, "kind", "f") not in "biuf" else checksum([column])


class RowCheck:
    """It is made before the run's first step, and what it finds then is what checkpoints hold."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._twin = dataset, _stand_in(dataset)
        self._columns = self._column_parts()
        self._has_rechecked = False
        self._rows: dict[int, list[Part]] = {}
        self._unrepeatable: set[int] = set()  # the positions in a sample that differ however the generators are seeded
        began = monotonic()
        for row in _spread(len(dataset)):
            if len(self._rows) >= _LEAST_ROWS and monotonic() > began + _MOST_SECONDS:
                break
            if (parts := self._read(row)) is None:
                break
            self._rows[row] = parts
            self._read_again(row)

    def _column_parts(self) -> dict[str, Part]:
        size = len(self._dataset)
        return {path: _column_part(column) for path, column in _columns(self._dataset, "", size)} if size else {}

    def _read(self, row: int) -> list[Part] | None:
        """Returns None for a data set that can be read only in a loader's worker, or only a batch at a time."""
        with fork_rng(row):
            try:
                tell_epoch(self._twin, 0)
                sample = self._twin[row]
            except Exception:  # training reports the error, if it meets it too
                return None
        sample = np.asarray(sample) if hasattr(sample, "__array_interface__") else sample
        return [_part(value) for value in inside(sample, _VALUES)]

    def _read_again(self, row: int) -> None:
        first, again = self._rows[row], self._read(row) or []
        differing = (at for at, part in enumerate(first) if len(again) != len(first) or not _are_same(part, again[at]))
        self._unrepeatable.update(differing)

    def state_dict(self, has_trained: bool) -> dict[str, Any]:
        """An attribute that has changed once training `has_trained` is a cache or a tally, and is left out."""
        if has_trained and not self._has_rechecked:
            now, self._has_rechecked = self._column_parts(), True
            self._columns = {path: part for path, part in self._columns.items() if now.get(path) == part}
        return {"columns": self._columns, "rows": self._rows, "unrepeatable": sorted(self._unrepeatable)}

    def difference(self, saved: Mapping[str, Any]) -> str | None:
        """Says how the data set differs from the one that `saved` was made of, or returns None."""
        for path, part in saved["columns"].items():
            if self._columns.get(path, part) != part:
                return f"has other values in its attribute {path}"
        for row in (row for row in saved["rows"] if row in self._rows):
            for _ in range(_RETRIES):  # an augmentation with a generator of its own may show itself only now
                if not self._differs(row, saved):
                    break
                self._read_again(row)
            if self._differs(row, saved):
                return f"gives another sample for row {row} (counted from 0)"
        return None

    def _differs(self, row: int, saved: Mapping[str, Any]) -> bool:
        was, now, random = saved["rows"][row], self._rows[row], self._unrepeatable.union(saved["unrepeatable"])
        if len(was) != len(now):
            return not random
        return any(at not in random and not _are_same(*pair) for at, pair in enumerate(zip(was, now, strict=True)))


def row_checks_of(sets: Mapping[str, Data]) -> dict[str, RowCheck]:
    """Takes the sets by their `data.<name>.self` keys. A `Dataset` that several were split from is checked once."""
    checks: dict[str, RowCheck] = {}
    seen: set[int] = set()
    for path, data in sets.items():
        source = getattr(data, "_source", None)
        dataset = source.dataset if isinstance(source, DataLoader) else getattr(data, "dataset", None)
        if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and id(dataset) not in seen:
            seen.add(id(dataset))
            checks[path.removesuffix(".self")] = RowCheck(dataset)
    return checks
