"""A map-style `Dataset`, whose order is ours to choose."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate, get_worker_info

from trainer.core.containers import inside
from trainer.core.randomness import GENERATORS, derived, fork_rng, seed_generator
from trainer.data.batches import Batch
from trainer.data.loaders import shielding, tell_epoch
from trainer.data.sets import Indexed
from trainer.storage.attributes import Attributes
from trainer.storage.packing import Packer


class _SeededBatches(Dataset[Any]):
    """A batch's random augmentation depends on its rows and the epoch, not on who loads it."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self._collate = dataset, collate

    @functools.cached_property
    def _generators(self) -> list[Any]:
        found = Attributes(self.dataset, "data", Packer({}), only_small=True).leaves()
        return [slot.value for _, slot in found if isinstance(slot.value, GENERATORS)]

    def __getitem__(self, order: tuple[int, list[int]]) -> Any:
        seed, rows = order
        for number, generator in enumerate(self._generators if get_worker_info() else ()):
            seed_generator(generator, derived(seed, number))  # Each process has a copy, which no checkpoint sees.
        with fork_rng(seed):
            several = getattr(self.dataset, "__getitems__", None)
            return len(rows), self._collate(several(rows) if several else [self.dataset[row] for row in rows])


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(users: Callable[[int], None] | None, number: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects the user's data set
    if users:
        users(number)


def _switched_off(dataset: Any) -> Any:
    """Returns a copy whose `training` is false, also inside a `Subset` or a `ConcatDataset`; or else the data set."""
    changes: dict[str, Any] = {"training": False} if getattr(dataset, "training", None) is True else {}
    if isinstance(dataset, Subset) and (inner := _switched_off(dataset.dataset)) is not dataset.dataset:
        changes["dataset"] = inner
    if isinstance(dataset, ConcatDataset) and (parts := list(map(_switched_off, dataset.datasets))) != dataset.datasets:
        changes["datasets"] = parts
    twin = copy.copy(dataset) if changes else dataset
    for name, value in changes.items():
        setattr(twin, name, value)
    return twin


def _are_equal(first: Any, second: Any) -> bool:
    one, two = list(inside(first, Tensor)), list(inside(second, Tensor))
    return len(one) == len(two) and all(
        a.shape == b.shape and a.dtype is b.dtype and a.to_dense().allclose(b.to_dense(), 0, 0, True)
        for a, b in zip(one, two, strict=True)
    )


class _Orders:
    """A sampler that is given each pass's rows anew, so that one loader can keep its processes."""

    def __init__(self) -> None:
        self.coming: Iterator[tuple[int, list[int]]] | None = None

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        yield from self.coming or ()


class Samples(Indexed):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] = default_collate, **loader: Any) -> None:
        self.dataset, self.collate, self.loader = dataset, collate, loader
        self.size = len(dataset)
        classes = getattr(dataset, "classes", None)
        self.labels = list(classes) if isinstance(classes, Sequence) else None
        self._idle: list[DataLoader[Any]] = []  # with persistent workers
        self._marks: dict[Any, Any] | None = None  # of the data set's attributes, when we last started workers to keep

    def _first(self, seed: int) -> Batch:
        return next(self.load([torch.arange(min(self.size, 8))], seed))

    def _unaugmented(self) -> Any:
        """A copy of the data set with its `training` switch off, if all that this does is to end its randomness."""
        if (dataset := _switched_off(self.dataset)) is self.dataset or not self.augments():
            return self.dataset
        plain = Samples(dataset, self.collate, **self.loader)
        plain.spec = replace(self.spec, whole=True)  # it may have no targets now
        is_same = plain.size == self.size and _are_equal(plain._first(0).targets, self._first(0).targets)
        return dataset if is_same and not plain.augments() else self.dataset

    def subset(self, rows: Tensor, is_trained_on: bool) -> "Samples":
        dataset = self.dataset if is_trained_on else self._unaugmented()
        part = Samples(dataset, self.collate, **self.loader)
        part.rows, part.size = rows, len(rows)
        for name in ("batch_size", "shuffle", "drop_last"):
            setattr(part, name, getattr(self, name))
        return part

    def augments(self) -> bool:
        """Whether a sample differs from one seed to another."""
        return not _are_equal(self._first(0).inputs, self._first(1).inputs)

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self.dataset, epoch)

    def _loader(self, seed: int) -> DataLoader[Any]:
        start: Any = functools.partial(_start_worker, self.loader.get("worker_init_fn"))
        defaults: dict[str, Any] = {
            "pin_memory": self.device.type == "cuda",
            "persistent_workers": self._marks is not None,
        }
        return DataLoader(
            _SeededBatches(self.dataset, self.collate),
            batch_size=None,
            sampler=_Orders(),
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seed),
            **defaults | self.loader | {"worker_init_fn": start},
        )

    def _drop_stale_workers(self) -> None:
        """Workers of ours are kept from one pass to the next, for as long as their copy of the data set is current."""
        if not self.loader.get("num_workers") or "persistent_workers" in self.loader:
            return
        marks = Attributes(self.dataset, "data", Packer({})).marks()
        if marks != self._marks:
            self._marks, self._idle = marks, []

    def load(self, rows: Iterable[Tensor], seed: int) -> Iterator[Batch]:
        self._drop_stale_workers()
        loader: Any = self._idle.pop() if self._idle else self._loader(seed)
        loader.sampler.coming = (
            (derived(seed, int(each[0]), int(each[-1])), (each if self.rows is None else self.rows[each]).tolist())
            for each in rows
        )
        try:
            with shielding([loader]):
                batches = iter(loader)
            for samples, raw in batches:
                yield self._batch(raw, samples)
        finally:
            loader.sampler.coming = None
            if loader.persistent_workers and not self._idle:
                self._idle.append(loader)
