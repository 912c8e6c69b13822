"""What has to be done around a `DataLoader`, whether it is the user's or ours."""

import functools
import multiprocessing
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import DataLoader

from trainer.core.containers import parts_of
from trainer.core.signals import STOP_SIGNALS

_shielded: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
# If the garbage collector took a persistent iterator's queues along with it, its workers would never hear that
# they should end, and torch would wait ten seconds for each.
_queues: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def parts(source: Any, depth: int = 6) -> Iterator[Any]:
    """A loader, its samplers and its data set, and those inside them."""
    yield source
    for name in ("sampler", "batch_sampler", "dataset") if depth else ():
        if (part := getattr(source, "__dict__", {}).get(name)) is not None:
            yield from parts(part, depth - 1)


def loaders_in(source: Any) -> list[DataLoader[Any]]:
    """The source itself, or those that an iterable of the user's keeps, alone or in a short list or dict."""
    found = [source]
    for kept in () if isinstance(source, DataLoader) else getattr(source, "__dict__", {}).values():
        is_short = type(kept) in (list, tuple, dict) and len(kept) <= 1000
        found += parts_of(kept).values() if is_short else [kept]
    return [each for each in found if isinstance(each, DataLoader)]


def tell_epoch(source: Any, epoch: int) -> None:
    for part in {id(part): part for part in parts(source)}.values():
        if callable(set_epoch := getattr(part, "set_epoch", None)):
            set_epoch(epoch)


def _start_shielded(start: Callable[[int], None] | None, number: int) -> None:
    for each in STOP_SIGNALS:  # not SIG_IGN, which the programs that a data set runs would inherit
        signal.signal(each, lambda *_: None)
    if start:
        start(number)


def _kill_shielded() -> None:
    """On leaving, multiprocessing would send them SIGTERM, and wait for ever."""
    if (living := [process for process in _shielded if process.is_alive()]) and (
        threading.current_thread() is threading.main_thread()
    ):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch would report them
    for process in living:
        process.kill()


@functools.cache
def _clean_up_on_exit(process: BaseProcess) -> None:
    Finalize(None, _kill_shielded, exitpriority=0)


@contextmanager
def shielding(loaders: Sequence[DataLoader[Any]]) -> Iterator[None]:
    """The processes that `loaders` start inside outlive a signal to the whole job, so that the run can save.

    They still end with their loader, or when this process does.
    """
    starts = {loader: loader.worker_init_fn for loader in loaders if loader.num_workers}
    before = set(multiprocessing.active_children()) if starts else set()
    for loader, start in starts.items():
        loader.worker_init_fn = functools.partial(_start_shielded, start)
    try:
        yield
    finally:
        for loader, start in starts.items():
            loader.worker_init_fn = start
            if (iterator := getattr(loader, "_iterator", None)) is not None:
                _queues[iterator] = getattr(iterator, "_index_queues", None)
        if starts:
            _shielded.update(set(multiprocessing.active_children()) - before)
            _clean_up_on_exit(multiprocessing.current_process())
