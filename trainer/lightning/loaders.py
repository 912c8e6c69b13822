"""Turns what a module's `train_dataloader` and its like return into our data sets."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from trainer.core.errors import UsageError
from trainer.data.batching.datasets import Data, IndexedData
from trainer.data.batching.streams import StreamData, from_loader
from trainer.data.input_spec import InputSpec
from trainer.lightning.overrides import lightning_module


class _Batches:
    """The first batches of a loader, or of a `CombinedLoader`, which is its own iterator and has no length at first."""

    def __init__(self, loader: Any, limit: int | None) -> None:
        self.loader = loader
        self.loaders = list(getattr(loader, "flattened", ()))
        self.limit = limit

    def __iter__(self) -> Iterator[Any]:
        if not self.loaders:
            return itertools.islice(self.loader, self.limit)
        return (batch for batch, _, _ in itertools.islice(self.loader, self.limit))


class _CountedBatches(_Batches):
    def __len__(self) -> int:
        return self.limit or 0


def _length_of(loader: Any) -> int | None:
    try:
        if not hasattr(loader, "flattened"):
            return len(loader)
        lengths = [len(each) for each in loader.flattened]
    except (TypeError, NotImplementedError):
        return None
    return {"min_size": min, "sequential": sum}.get(loader._mode, max)(lengths)  # type: ignore[no-any-return,operator]


def batch_count(data: Data) -> float:
    """Returns how many batches a set has, as Lightning counts them."""
    if isinstance(data, IndexedData) and data.batch_size:
        return data.size // data.batch_size if data.drop_last else -(-data.size // data.batch_size)
    length = getattr(data, "length", None)
    return float("inf") if length is None else length


def as_data(loader: Any, limit: float, module: Any) -> Data:
    """`limit` is a number of batches if it is an int, and otherwise a share of them."""
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise UsageError(
            f"a {type(loader).__name__} is not a loader; give a DataLoader, or another iterable of batches"
        )
    length = _length_of(loader)
    count = length
    if isinstance(limit, int):
        count = limit if length is None else min(limit, length)
    elif limit < 1 and (length is None or not (count := int(limit * length))):
        raise UsageError(f"a share of {limit} of this loader is not a number of batches from 1 up; give a number")
    data: Data
    if count != length or hasattr(loader, "flattened"):
        data = StreamData(_Batches(loader, count) if count is None else _CountedBatches(loader, count))
    else:
        data = from_loader(loader) if isinstance(loader, DataLoader) else StreamData(loader)
    data.spec = dataclasses.replace(InputSpec.of(module, whole=True, batch_size=32), converts=False)
    return data


def combined(loaders: Any, module: Any) -> Any:
    """Returns one training loader. Several are read side by side, and the shorter ones start again."""
    if not isinstance(loaders, list | tuple | Mapping):
        return loaders
    return lightning_module(module, "utilities").CombinedLoader(loaders, "max_size_cycle")


def in_turn(loaders: Any) -> list[Any]:
    """Returns the loaders of a validation or a test, which are read one after the other."""
    if getattr(loaders, "_mode", None) == "sequential":
        return list(loaders.flattened)
    if isinstance(loaders, list | tuple | Mapping):
        values = loaders.values() if isinstance(loaders, Mapping) else loaders
        return [each for value in values for each in in_turn(value)]
    return [] if loaders is None else [loaders]
