"""Tunes Python's garbage collector in the processes that this package starts itself."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reduced_garbage_collection() -> Iterator[None]:
    """Makes garbage collection rare, and skips the last one at exit. It should enclose all that the process does.

    Importing torch creates a million objects that live to the end. Scanning them again and again, and once more at
    exit, would add a third to the time of a short run.
    """
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.freeze()
