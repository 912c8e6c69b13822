"""A map-style `Dataset`, whose order is ours to choose."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

from trainer.core.containers import find_nested, map_tensors
from trainer.core.randomness import GENERATOR_TYPES, derive_seed, fork_rng, seed_generator
from trainer.data.batching.batch import Batch, split_batch
from trainer.data.batching.datasets import IndexedData
from trainer.data.batching.loaders import propagate_epoch, shield_workers, wait_for_pinned_uploads
from trainer.storage.attribute_packing import Packer
from trainer.storage.attributes import AttributeTracker


class _SeededBatches(Dataset[Any]):
    """A `Dataset` of whole batches, each seeded so that its augmentation does not depend on who loads it."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self._collate = collate

    @functools.cached_property
    def _generators(self) -> list[Any]:
        def is_generator(value: Any) -> bool:
            return isinstance(value, GENERATOR_TYPES)

        owners = [self.dataset] if self._collate is default_collate else [self.dataset, self._collate]
        trackers = [AttributeTracker(each, "data", Packer({}), follows=is_generator) for each in owners]
        return [slot.value for each in trackers for _, slot in each.leaves()]

    def __getitem__(self, order: tuple[int, list[int]]) -> Any:
        seed, rows = order
        if get_worker_info():  # Each process has a copy of the data set's generators, which no checkpoint sees.
            for number, generator in enumerate(self._generators):
                seed_generator(generator, derive_seed(seed, number))
        with fork_rng(seed):
            get_items = getattr(self.dataset, "__getitems__", None)
            samples = get_items(rows) if get_items else [self.dataset[row] for row in rows]
            return len(rows), self._collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch


def _init_worker(user_init: Callable[[int], None] | None, number: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # The user's code expects the user's data set.
    if user_init:
        user_init(number)


def _with_training_off(dataset: Any) -> Any:
    """Returns a copy whose `training` is false, also inside a `Subset` or a `ConcatDataset`; or else the data set."""
    changes: dict[str, Any] = {"training": False} if getattr(dataset, "training", None) is True else {}
    if isinstance(dataset, Subset) and (inner := _with_training_off(dataset.dataset)) is not dataset.dataset:
        changes["dataset"] = inner
    if (
        isinstance(dataset, ConcatDataset)
        and (parts := list(map(_with_training_off, dataset.datasets))) != dataset.datasets
    ):
        changes["datasets"] = parts
    duplicate = copy.copy(dataset) if changes else dataset
    for name, value in changes.items():
        setattr(duplicate, name, value)
    return duplicate


def _are_equal(first: Any, second: Any) -> bool:
    """True if both hold equal tensors, where NaN equals NaN."""
    one = list(find_nested(first, Tensor))
    two = list(find_nested(second, Tensor))
    return len(one) == len(two) and all(
        a.shape == b.shape
        and a.dtype is b.dtype
        and a.to_dense().allclose(b.to_dense(), rtol=0, atol=0, equal_nan=True)
        for a, b in zip(one, two, strict=True)
    )


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout is torch.strided else tensor


class _RefillableSampler:
    """A sampler that is given each pass's rows anew, so that one loader can keep its processes."""

    def __init__(self) -> None:
        self.pending: Iterator[tuple[int, list[int]]] | None = None

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        yield from self.pending or ()


class MapStyleData(IndexedData):
    """A user's map-style `Dataset`, read through a `DataLoader` of ours. `loader` are options for that."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] = default_collate, **loader: Any) -> None:
        self.dataset = dataset
        self.collate = collate
        self.loader = loader
        self.size = len(dataset)
        classes = getattr(dataset, "classes", None)
        self.labels = list(classes) if isinstance(classes, Sequence) else None
        self._idle_loaders: list[DataLoader[Any]] = []  # kept for their persistent workers
        self._dataset_marks: dict[Any, Any] | None = None  # its attributes when those workers were started

    def user_objects(self) -> tuple[Any, Any]:
        return self.dataset, self.collate

    def _first_batch(self, seed: int) -> Batch:
        return next(self.load([torch.arange(min(self.size, 8))], seed))

    def _unaugmented(self) -> Any:
        """Returns a copy of the data set with its `training` switch off, if that only ends its randomness."""
        if (dataset := _with_training_off(self.dataset)) is self.dataset or not self.augments():
            return self.dataset
        plain = MapStyleData(dataset, self.collate, **self.loader)
        plain.spec = replace(self.spec, whole=True)  # With the switch off, it may have no targets.
        is_same = plain.size == self.size and _are_equal(plain._first_batch(0).targets, self._first_batch(0).targets)
        return dataset if is_same and not plain.augments() else self.dataset

    def subset(self, rows: Tensor, is_trained_on: bool) -> "MapStyleData":
        """Returns some of the rows as a data set, which is not augmented unless it is trained on."""
        dataset = self.dataset if is_trained_on else self._unaugmented()
        part = MapStyleData(dataset, self.collate, **self.loader)
        part.rows = rows
        part.size = len(rows)
        for name in ("batch_size", "shuffle", "drop_last"):
            setattr(part, name, getattr(self, name))
        return part

    def augments(self) -> bool:
        """True if a sample differs from one seed to another."""
        return not _are_equal(self._first_batch(0).inputs, self._first_batch(1).inputs)

    def set_epoch(self, epoch: int, seed: int, is_repeated: bool) -> None:
        propagate_epoch(self.dataset, epoch, seed, is_repeated)

    def _new_loader(self, seed: int) -> DataLoader[Any]:
        start: Any = functools.partial(_init_worker, self.loader.get("worker_init_fn"))
        defaults: dict[str, Any] = {
            "pin_memory": self.device.type == "cuda" and bool(self.loader.get("num_workers")),
            "persistent_workers": self._dataset_marks is not None,
        }
        return DataLoader(
            _SeededBatches(self.dataset, self.collate),
            batch_size=None,
            sampler=_RefillableSampler(),
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seed),
            **defaults | self.loader | {"worker_init_fn": start},
        )

    def _drop_stale_workers(self) -> None:
        """Drops the workers that were kept from an earlier pass, if the data set has changed since."""
        if not self.loader.get("num_workers") or "persistent_workers" in self.loader:
            return
        marks = AttributeTracker(self.dataset, "data", Packer({})).signatures()
        if marks != self._dataset_marks:
            self._dataset_marks = marks
            self._idle_loaders = []

    def _uploaded(self, raw: Any, samples: int, loader: DataLoader[Any]) -> Batch:
        if self.device.type != "cuda" or loader.num_workers:
            return self._batch(raw, samples)
        # The loader's own `pin_memory` would fail on a data set that keeps its tensors on the GPU.
        batch = self._batch(raw if "pin_memory" in self.loader else map_tensors(_pinned, raw), samples)
        if self.collate is not default_collate:
            wait_for_pinned_uploads(raw, self.device)
        return batch

    def _tensors(self) -> list[Tensor] | None:
        """Returns the tensors of a `TensorDataset`, or of subsets of one, if its batches are simply their rows."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or self.collate is not default_collate or self.device.type != "cpu":
            return None
        tensors = list(dataset.tensors)
        are_plain = all(type(each) is Tensor and each.layout is torch.strided and each.is_cpu for each in tensors)
        return tensors if are_plain else None

    def arrays(self) -> tuple[Batch, list[Tensor]] | None:
        tensors = self._tensors()
        return (Batch(*split_batch(tensors, self.spec, self.needs_targets), self.size), tensors) if tensors else None

    def array_rows(self, rows: Tensor) -> Tensor:
        rows = rows if self.rows is None else self.rows[rows]
        dataset: Any = self.dataset
        while type(dataset) is Subset:
            rows = torch.tensor([int(dataset.indices[row]) for row in rows.tolist()], dtype=torch.int64)
            dataset = dataset.dataset
            rows = rows.where(rows >= 0, rows + len(dataset))
        return rows

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        return map(self._select, rows) if self._tensors() else self._load_by_samples(rows, seed)

    def _select(self, rows: Tensor) -> Batch:
        rows = self.array_rows(rows)
        return self._batch([each.index_select(0, rows).contiguous() for each in self._tensors() or ()], len(rows))

    def _load_by_samples(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        self._drop_stale_workers()
        loader: Any = self._idle_loaders.pop() if self._idle_loaders else self._new_loader(seed)
        loader.sampler.pending = (
            (derive_seed(seed, int(each[0]), int(each[-1])), (each if self.rows is None else self.rows[each]).tolist())
            for each in rows
        )
        try:
            with shield_workers([loader]):
                batches = iter(loader)
            for samples, raw in batches:
                yield self._uploaded(raw, samples, loader)
        finally:
            loader.sampler.pending = None
            if loader.persistent_workers and not self._idle_loaders:
                self._idle_loaders.append(loader)
