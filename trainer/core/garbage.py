"""The garbage collector's settings in a process of our own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Around all that the process does.

    torch's imports make a million objects that live to the end. Looking for garbage among them
    again and again, and once more on leaving, would add a third to a short run.
    """
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.freeze()
