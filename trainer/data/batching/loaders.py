"""What has to be done around a `DataLoader`, whether it is the user's or ours."""

import functools
import multiprocessing
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainer.core.containers import children_of, find_nested
from trainer.core.randomness import derive_seed, fork_rng
from trainer.core.signals import STOP_SIGNALS
from trainer.storage.attribute_packing import Packer
from trainer.storage.attribute_slots import is_array, is_modest
from trainer.storage.attribute_snapshots import preserve_attributes
from trainer.storage.attributes import AttributeTracker

_shielded: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
# If the garbage collector took a persistent iterator's queues along with it, its workers would never hear that
# they should end, and torch would wait ten seconds for each.
_queues: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def loader_parts(source: Any, depth: int = 6) -> Iterator[Any]:
    """Yields a loader, its samplers and its data set, and those inside them."""
    yield source
    if not depth:
        return
    for name in ("sampler", "batch_sampler", "dataset"):
        if (part := getattr(source, "__dict__", {}).get(name)) is not None:
            yield from loader_parts(part, depth - 1)


def loaders_in(source: Any) -> list[DataLoader[Any]]:
    """Returns the source if it is a loader, or else those that it keeps, alone or in a short list or dict."""
    if isinstance(source, DataLoader):
        return [source]
    found: list[Any] = []
    for kept in getattr(source, "__dict__", {}).values():
        is_short = type(kept) in (list, tuple, dict) and len(kept) <= 1000
        found += children_of(kept).values() if is_short else [kept]
    return [each for each in found if isinstance(each, DataLoader)]


def propagate_epoch(source: Any, epoch: int, seed: int, is_repeated: bool = False, rewound: Sequence[Any] = ()) -> None:
    """Calls `set_epoch` on each part of a loader that has it, such as a `DistributedSampler`.

    If the epoch has begun before, the call `is_repeated` only to make again what no checkpoint holds. So it gets the
    same random numbers, and what it does to a data set's saved attributes is undone, except to the generators that
    have been `rewound` to the epoch's start.
    """
    unique = {id(part): part for part in loader_parts(source)}.values()
    if parts := [part for part in unique if callable(getattr(part, "set_epoch", None))]:
        with fork_rng(derive_seed(seed, "set_epoch", epoch)), preserve_datasets(parts if is_repeated else (), rewound):
            for part in parts:
                part.set_epoch(epoch)


def preserve_datasets(parts: Iterable[Any], skipped: Sequence[Any] = ()) -> AbstractContextManager[None]:
    """Returns a context that undoes changes to what a checkpoint holds of the map-style data sets among `parts`."""
    datasets = [each for each in parts if hasattr(each, "__getitem__") and not isinstance(each, IterableDataset)]
    packer = Packer({str(position): each for position, each in enumerate(skipped)})  # What it knows is left alone.
    return preserve_attributes(
        [AttributeTracker(each, "data", packer, follows=_can_be_saved, has_baseline=False) for each in datasets]
    )


def _can_be_saved(value: Any) -> bool:
    return is_array(value) or is_modest(value)


def _init_shielded_worker(init_worker: Callable[[int], None] | None, number: int) -> None:
    for each in STOP_SIGNALS:  # SIG_IGN will not do: the programs that a data set runs would inherit it.
        signal.signal(each, lambda *_: None)
    if init_worker:
        init_worker(number)


def _kill_shielded() -> None:
    """Kills the shielded workers at exit, where multiprocessing would send them SIGTERM and wait for ever."""
    living = [process for process in _shielded if process.is_alive()]
    if living and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Otherwise torch would report their deaths.
    for process in living:
        process.kill()


@functools.cache
def _clean_up_on_exit(process: BaseProcess) -> None:
    Finalize(None, _kill_shielded, exitpriority=0)


@contextmanager
def shield_workers(loaders: Sequence[DataLoader[Any]]) -> Iterator[None]:
    """Makes the workers that `loaders` start inside it outlive a signal to the whole job, so that the run can save.

    They still end with their loader, or when this process does.
    """
    initialisers = {loader: loader.worker_init_fn for loader in loaders if loader.num_workers}
    before = set(multiprocessing.active_children()) if initialisers else set()
    for loader, init_worker in initialisers.items():
        loader.worker_init_fn = functools.partial(_init_shielded_worker, init_worker)
    try:
        yield
    finally:
        for loader, init_worker in initialisers.items():
            loader.worker_init_fn = init_worker
            if (iterator := getattr(loader, "_iterator", None)) is not None:
                _queues[iterator] = getattr(iterator, "_index_queues", None)
        if initialisers:
            _shielded.update(set(multiprocessing.active_children()) - before)
            _clean_up_on_exit(multiprocessing.current_process())


def wait_for_pinned_uploads(raw: Any, device: torch.device) -> None:
    """Waits until the GPU has read any pinned tensor in `raw`, since the user's code may then refill it."""
    if device.type == "cuda" and any(each.is_cpu and each.is_pinned() for each in find_nested(raw, torch.Tensor)):
        torch.cuda.current_stream(device).synchronize()
