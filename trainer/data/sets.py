"""The kinds of data set: arrays in memory or on disk, map-style data sets, and streams."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, default_collate

from trainer.core.errors import UsageError
from trainer.core.randomness import derived, draws_in_background, fork_rng
from trainer.data.batches import Batch, as_batch
from trainer.distributed.workers import Workers

_MOST_RANGES = 4096  # elements of a sample that each keep a range of their own


class Data:
    """A named data set, as `data.<name>.self`."""

    size: int | None = None
    labels: list[Any] | None = None
    rows: Tensor | None = None  # of its source, after a split or a shuffle
    # A DataLoader's own choices, which stand in for the run's.
    batch_size: int | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    device = torch.device("cpu")
    dtype = torch.float32  # that float64 values become
    whole = False  # whether batches go to a BatchLoss unsplit

    def batches(self, size: int, workers: Workers | None = None) -> Iterator[Batch]:
        """All samples in their own order; with `workers`, this worker's part of them."""
        raise NotImplementedError

    def to(self, device: torch.device) -> None:
        self.device = device

    @functools.cached_property
    def digest(self) -> str:
        """Differs for different data, as far as can be told without reading a data set's samples."""
        return f"{self.size} samples"

    @functools.cached_property
    def range(self) -> tuple[Tensor, Tensor] | None:
        """The lowest and highest input, where they are known."""
        return None

    @functools.cached_property
    def shape(self) -> tuple[int, ...] | None:
        """Of one sample's input, where that is known without running the user's code."""
        return None

    def is_random(self) -> bool:
        """Whether loading a batch draws from the global generators, as random augmentation does."""
        return draws_in_background(lambda: next(self.batches(1)))

    def first_shape(self) -> tuple[int, ...] | None:
        inputs = next(self.batches(1)).inputs
        return tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else None


class Indexed(Data):
    size: int

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        """A batch for each tensor of row numbers."""
        raise NotImplementedError

    def batches(self, size: int, workers: Workers | None = None) -> Iterator[Batch]:
        rows = torch.arange(self.size)
        rows = rows.tensor_split(workers.count)[workers.rank] if workers else rows
        size = self.batch_size or size
        return self.load((rows[start : start + size] for start in range(0, len(rows), size)), 0)


def _checksum(arrays: Iterable[Any]) -> str:
    total = 0
    for values in arrays:
        if isinstance(values, Tensor):
            values = values.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        total = zlib.crc32(np.ascontiguousarray(values).data, total)
    return f"{total:08x}"


class _Stored(Indexed):
    @functools.cached_property
    def shape(self) -> tuple[int, ...] | None:
        return self.first_shape()


class Arrays(_Stored):
    """Tensors in memory, batched by indexing."""

    def __init__(self, inputs: Any, targets: Any) -> None:
        self.inputs, self.targets = inputs, targets
        self.size = len(tree_leaves(inputs)[0])
        self.is_one_pair_in_memory = isinstance(inputs, Tensor) and isinstance(targets, Tensor)

    def take(self, rows: Tensor) -> Batch:
        if self.is_one_pair_in_memory:
            inputs, targets = self.inputs.index_select(0, rows), self.targets.index_select(0, rows)
        else:
            both = (self.inputs, self.targets)
            inputs, targets = tree_map_only(Tensor, lambda t: t.index_select(0, rows), both)
        return Batch(inputs, targets, rows.shape[0])

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        if self.device.type != "cpu":
            rows = (each.to(self.device) for each in rows)
        return map(self.take, rows)

    def to(self, device: torch.device) -> None:
        super().to(device)
        both = (self.inputs, self.targets)
        self.inputs, self.targets = tree_map_only(Tensor, lambda t: t.to(device), both)

    @functools.cached_property
    def digest(self) -> str:
        leaves = [t for t in tree_leaves((self.inputs, self.targets)) if isinstance(t, Tensor)]
        return f"{self.size} samples with checksum {_checksum(leaves)}"

    @functools.cached_property
    def range(self) -> tuple[Tensor, Tensor] | None:
        if not (isinstance(self.inputs, Tensor) and self.inputs.is_floating_point()):
            return None
        axes = 0 if self.inputs[0].numel() <= _MOST_RANGES else ()
        return self.inputs.amin(axes).cpu(), self.inputs.amax(axes).cpu()


class Mapped(_Stored):
    """Some rows of an array on disk, read and preprocessed a batch at a time."""

    def __init__(self, inputs: NDArray[Any], rows: Tensor, finish: Callable[[NDArray[Any], Tensor], Any]) -> None:
        self._inputs, self._rows, self._finish = inputs, rows, finish
        self.size = len(rows)

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        for chosen in (self._rows[each] for each in rows):
            pair = self._finish(self._inputs[chosen.numpy()], chosen)
            yield as_batch(pair, self.whole, self.device, self.dtype)

    @functools.cached_property
    def digest(self) -> str:
        spread = torch.arange(0, self.size, max(1, self.size // 256))
        batch = next(self.load([spread], 0))
        return f"{self.size} samples with checksum {_checksum(tree_leaves(batch.inputs))}"


class _SeededBatches(torch.utils.data.Dataset[Any]):
    """A batch's random augmentation depends on its rows and the epoch, not on who loads it."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self.dataset, self._collate, self._seed = dataset, collate, seed

    def __getitem__(self, rows: list[int]) -> Any:
        with fork_rng(derived(self._seed, rows[0], rows[-1])):
            several = getattr(self.dataset, "__getitems__", None)
            return self._collate(several(rows) if several else [self.dataset[row] for row in rows])


def _unchanged(batch: Any) -> Any:
    return batch


class Samples(Indexed):
    """A map-style data set, whose order is ours to choose."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] = default_collate, **loader: Any) -> None:
        self.dataset, self.collate, self.loader = dataset, collate, loader
        self.size = len(dataset)
        classes = getattr(dataset, "classes", None)
        self.labels = list(classes) if isinstance(classes, Sequence) else None

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        loader = DataLoader(
            _SeededBatches(self.dataset, self.collate, seed),
            batch_size=None,
            sampler=(each.tolist() for each in rows),
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seed),
            **self.loader,
        )
        return (as_batch(raw, self.whole, self.device, self.dtype) for raw in loader)


class Stream(Data):
    """Any iterable of batches."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source
        try:
            self.length = len(source) if isinstance(source, Sized) else None  # in batches
        except TypeError:  # a DataLoader of a data set that has no length
            self.length = None

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self._source, Iterator)

    def epoch(self, epoch: int, seed: int) -> Iterator[Batch]:
        """Seeded batch by batch, so that a resumed run can replay its way to where it was."""
        for part in (self._source, *(getattr(self._source, n, None) for n in ("sampler", "dataset"))):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)
        with fork_rng(derived(seed, epoch)):
            batches = iter(self._source)
        for index in itertools.count():
            with fork_rng(derived(seed, epoch, index)):
                raw = next(batches, None)
            if raw is None:
                break
            yield as_batch(raw, self.whole, self.device, self.dtype)
        if index == 0:
            raise UsageError(
                "the data yielded no batch; an iterator or generator can be read only once, "
                "so pass a DataLoader, a list or another object with __iter__"
            )

    def batches(self, size: int, workers: Workers | None = None) -> Iterator[Batch]:
        workers = workers or Workers()
        return itertools.islice(self.epoch(0, 0), workers.rank, None, workers.count)

    @functools.cached_property
    def digest(self) -> str:
        return f"a stream of {self.length or 'uncounted'} batches"
