"""The interface of a run's data sets, and those that are arrays in memory or on disk."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer.core.containers import HALF_DTYPES, find_nested, map_tensors
from trainer.core.devices import data_budget_bytes, upload
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.core.randomness import draws_in_background
from trainer.data.batching.batch import Batch, as_batch, split_batch
from trainer.data.input_spec import InputSpec
from trainer.data.seen_rows import SeenRows
from trainer.distributed.workers import Workers
from trainer.storage.streaming import memory_of

_MAX_RANGES = 4096  # A sample with more elements than this has one range for all of them.


class Data:
    """A named data set, as `data.<name>.self`."""

    size: int | None = None
    labels: list[Any] | None = None
    rows: Tensor | None = None  # the rows of its source that it has, after a split or a shuffle
    kept: Any = None  # the table's rows that its source has, if some were dropped
    seen: SeenRows | None = None  # the rows of the training table, and of those that the run's first weights saw
    fold: int | str | None = None  # the fold that it is, counted from 1; or "all" if it is trained on too
    is_later = False  # whether it was split off by time
    halves: Tensor | None = None  # 0 or 1 for each row of a set that was split off; see `assign_halves`
    # A DataLoader's own choices, which stand in for the run's.
    batch_size: int | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    device = torch.device("cpu")
    spec = InputSpec()
    needs_targets = True
    is_iterator = False  # whether it can be read only once
    is_spent = False  # True once a replay has read from an iterator
    old_digest: str | None = None  # its digest in an earlier format, if that differs
    _has_warned_of_rows = False

    def batches(self, size: int, workers: Workers | None = None) -> Iterator[Batch]:
        """Yields all the samples in their own order or, with `workers`, this worker's part of them."""
        raise NotImplementedError

    def to(self, device: torch.device) -> None:
        self.device = device

    def widen_halves(self) -> None:
        """Makes its half-precision values come in the network's type from here on."""
        self.spec = replace(self.spec, widens_halves=True)

    def compare(self, workers: Workers) -> None:
        """Raises unless all the workers have the same data, since rows are shared out by their numbers."""
        found = workers.gather((self.size, self.digest))
        if len({size for size, _ in found}) > 1:
            raise UsageError(
                f"the workers have {listed(size for size, _ in found)} samples; give each all the data, "
                "or else a DataLoader with a DistributedSampler, or an iterable of its own batches"
            )
        if len(set(found)) > 1:
            raise UsageError(
                f"the workers' data differ, and each would use only one in {workers.count} of its own rows; "
                "give each all the data, or else an iterable of its own batches"
            )

    @functools.cached_property
    def digest(self) -> str:
        """Returns a text that differs for different data, as far as is known without reading a `Dataset`."""
        return f"{self.size} samples"

    @functools.cached_property
    def split_digest(self) -> str | None:
        """Returns a text that differs if other rows were split off, or if the source's rows are in another order."""
        targets = [each for each in tree_leaves(getattr(self, "targets", None)) if isinstance(each, Tensor)]
        return None if self.rows is None else checksum([self.rows, *targets[:1]])

    @functools.cached_property
    def range(self) -> tuple[Tensor, Tensor] | None:
        """Returns the lowest and highest input, where they are known."""
        return None

    @functools.cached_property
    def shape(self) -> tuple[int, ...] | None:
        """Returns the shape of one sample's input, where that is known without running the user's code."""
        return None

    def is_random(self) -> bool:
        """True if loading a batch draws from the global generators, as random augmentation does."""
        return draws_in_background(lambda: next(self.batches(1)))

    def user_objects(self) -> tuple[Any, Any]:
        """Returns the user's map-style `Dataset` and `collate_fn` behind it. Either may be None."""
        return None, None

    @property
    def is_repeatable(self) -> bool:
        """True if a batch can be read without taking it from training, as it would be from an iterator."""
        return True

    def check_unspent(self) -> None:
        if self.is_spent:
            raise UsageError(
                "a replay has read from an iterator that the training data is or holds, and that cannot start again; "
                "build the Trainer anew (a fork then goes on with resume=True), or give a list or a DataLoader"
            )

    def source_rows(self, rows: Tensor) -> list[int]:
        """Returns the numbers that some of its rows have in its source, counting those that were dropped too."""
        numbers = (rows.cpu() if self.rows is None else self.rows[rows.cpu()]).numpy()
        found: list[int] = (numbers if self.kept is None else self.kept[numbers]).tolist()
        return found

    def place(self, rows: Tensor) -> str:
        """Names some of its rows by their numbers in its source."""
        noun = "rows" if len(rows) > 1 else "row"
        return f"{noun} {listed(self.source_rows(rows), 64)} (counted from 0)"

    def _batch(self, raw: Any, samples: int | None = None, usual: int | None = None) -> Batch:
        """Converts what the user's code yielded to a `Batch`, and warns once if its rows cannot be counted."""
        batch = as_batch(raw, self.spec, self.device, samples, self.needs_targets, usual)
        if batch.doubt and not self._has_warned_of_rows:
            self._has_warned_of_rows = True
            logger.warning(
                f"the rows of a {type(raw).__name__} batch cannot be counted: {batch.doubt}. Each such batch counts "
                "as one row in run.samples and train.epoch_loss, and in other means unless the loss counts labels or "
                "returns a weight"
            )
        return batch

    def first_shape(self) -> tuple[int, ...] | None:
        """Loads a batch, and returns the shape of one sample's input if that is a single tensor."""
        inputs = next(self.batches(1)).inputs
        if self.spec.whole:
            inputs = split_batch(inputs, replace(self.spec, whole=False), needs_targets=False)[0]
        return tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else None


class IndexedData(Data):
    """A data set whose rows can be read in any order."""

    size: int

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        """Yields a batch for each tensor of row numbers."""
        raise NotImplementedError

    def arrays(self) -> tuple[Batch, list[Tensor]] | None:
        """Returns a batch of whole arrays, and a list of them, if every batch is simply some of their rows."""
        return None

    def array_rows(self, rows: Tensor) -> Tensor:
        """Returns where some of its rows lie in those arrays."""
        return rows

    def set_epoch(self, epoch: int, seed: int, is_repeated: bool) -> None:
        """Tells the user's data set that an epoch of training begins."""

    def batches(self, size: int, workers: Workers | None = None) -> Iterator[Batch]:
        rows = torch.arange(self.size)
        rows = rows.tensor_split(workers.count)[workers.rank] if workers else rows
        size = self.batch_size or size
        return self.load((rows[start : start + size] for start in range(0, len(rows), size)), 0)


def checksum(arrays: Iterable[Any]) -> str:
    """Returns the CRC-32 of the bytes of some arrays or tensors, in hexadecimal."""
    total = 0
    for values in arrays:
        if isinstance(values, Tensor):
            values = memory_of(values.detach().cpu().contiguous())
        total = zlib.crc32(np.ascontiguousarray(values).data, total)
    return f"{total:08x}"


class _StoredData(IndexedData):
    """A data set of arrays, which can be read without running the user's code."""

    @functools.cached_property
    def shape(self) -> tuple[int, ...] | None:
        """Returns the shape of one sample's input, unless a batch has several parts for a `BatchLoss`."""
        return self.first_shape() if isinstance(next(self.batches(1)).inputs, Tensor) else None


class ArrayData(_StoredData):
    """Tensors in memory, batched by indexing. They move to an accelerator if they fit, and else each batch does."""

    def __init__(self, inputs: Any, targets: Any) -> None:
        self.inputs = inputs
        self.targets = targets
        self.size = len(tree_leaves(inputs)[0])
        self._is_tensor_pair = isinstance(inputs, Tensor) and isinstance(targets, Tensor)
        is_pair = type(inputs) is tuple and len(inputs) == 2 and all(isinstance(each, Tensor) for each in inputs)
        self._is_whole_pair = is_pair and inputs[1] is targets  # for a `BatchLoss`

    @property
    def storage_device(self) -> torch.device:
        """Returns the device that the tensors are on."""
        device: torch.device = tree_leaves(self.inputs)[0].device
        return device

    def take(self, rows: Tensor) -> Batch:
        """Returns the rows as a batch on the run's device."""
        if self.device.type == "cpu":
            return self._select(rows)
        batch = self._select(upload(rows, self.storage_device))
        if self.storage_device.type == "cpu":
            # The cache uploads the targets once, although a `BatchLoss` has them twice.
            moved = functools.cache(functools.partial(upload, device=self.device))
            batch.inputs, batch.targets = map_tensors(moved, (batch.inputs, batch.targets))
        return batch

    def _select(self, rows: Tensor) -> Batch:
        if self._is_tensor_pair:
            inputs = self.inputs.index_select(0, rows)
            targets = self.targets.index_select(0, rows)
        elif self._is_whole_pair:
            targets = self.targets.index_select(0, rows)
            inputs = (self.inputs[0].index_select(0, rows), targets)
        else:
            both = (self.inputs, self.targets)
            inputs, targets = map_tensors(lambda tensor: tensor.index_select(0, rows), both)
        return Batch(inputs, targets, rows.shape[0])

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        return map(self._select if self.device.type == "cpu" else self.take, rows)

    def arrays(self) -> tuple[Batch, list[Tensor]]:
        both = [self.inputs, self.targets]
        return Batch(self.inputs, self.targets, self.size), both if self._is_tensor_pair else list(
            find_nested(both, Tensor)
        )

    def to(self, device: torch.device) -> None:
        super().to(device)
        both = (self.inputs, self.targets)
        if any(tensor.layout is not torch.strided for tensor in find_nested(both, Tensor)):
            raise UsageError(
                "a sparse tensor cannot be cut into batches; to train on all of it in each step, "
                "give a list of one batch, such as [(features, adjacency, targets)]"
            )
        is_large = sum(tensor.nbytes for tensor in set(find_nested(both, Tensor))) > data_budget_bytes(device)
        if not (is_large and self.storage_device.type == "cpu"):
            self.inputs, self.targets = map_tensors(functools.cache(lambda tensor: tensor.to(device)), both)

    def widen_halves(self) -> None:
        _ = self.digest  # This caches the digest of the data as the user gave it.
        both = (self.inputs, self.targets)
        self.inputs, self.targets = map_tensors(lambda t: t.to(self.spec.dtype) if t.dtype in HALF_DTYPES else t, both)

    @functools.cached_property
    def digest(self) -> str:
        leaves = [t for t in tree_leaves((self.inputs, self.targets)) if isinstance(t, Tensor)]
        return f"{self.size} samples with checksum {checksum(leaves)}"

    @functools.cached_property
    def range(self) -> tuple[Tensor, Tensor] | None:
        if not (isinstance(self.inputs, Tensor) and self.inputs.is_floating_point()):
            return None
        axes = 0 if self.inputs[0].numel() <= _MAX_RANGES else ()
        return self.inputs.amin(axes).cpu(), self.inputs.amax(axes).cpu()


class MemoryMappedData(_StoredData):
    """Some rows of an array on disk, read and preprocessed a batch at a time."""

    def __init__(self, inputs: NDArray[Any], rows: Tensor, preprocess: Callable[[NDArray[Any], Tensor], Any]) -> None:
        self._inputs = inputs
        self._rows = rows
        self._preprocess = preprocess
        self.size = len(rows)

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        for chosen in (self._rows[each] for each in rows):
            pair = self._preprocess(self._inputs[chosen.numpy()], chosen)
            yield self._batch(pair, len(chosen))

    @functools.cached_property
    def old_digest(self) -> str:  # type: ignore[override]
        """Returns the digest of an earlier format, which covers only some of the inputs."""
        spread = torch.arange(0, self.size, max(1, self.size // 256))
        batch = next(self.load([spread], 0))
        return f"{self.size} samples with checksum {checksum(tree_leaves(batch.inputs))}"

    @functools.cached_property
    def digest(self) -> str:
        """Returns a digest of some of the inputs, and of all the targets."""
        targets = self._preprocess(self._inputs[self._rows[:1].numpy()], self._rows)[1]
        return f"{self.old_digest} and {checksum(each for each in tree_leaves(targets) if each is not None)}"
