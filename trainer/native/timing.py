"""Collects where the time of some steps goes, for `trainer profile`. It costs next to nothing while no timer runs."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

_running: ContextVar["Timer | None"] = ContextVar("timer", default=None)
_UNTIMED = nullcontext()


class Timer:
    def __init__(self) -> None:
        self.sections: defaultdict[str, float] = defaultdict(float)
        # For each program, the seconds of each task, and then those of gathering batches and of updating weights.
        self.programs: dict[Any, NDArray[np.float64]] = {}
        self.torch_passes = 0  # those that the native engine has left to torch, or has only recorded

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def reset(self) -> None:
        self.sections.clear()
        self.programs.clear()
        self.torch_passes = 0

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        began = perf_counter()
        try:
            yield
        finally:
            self.sections[name] += perf_counter() - began


def is_timing() -> bool:
    return _running.get() is not None


def timed(section: str) -> AbstractContextManager[None]:
    timer = _running.get()
    return timer.section(section) if timer else _UNTIMED


def count_torch_pass() -> None:
    if timer := _running.get():
        timer.torch_passes += 1


def seconds_of(program: Any, tasks: int) -> NDArray[np.float64] | None:
    """Returns the array that a program is to add its times to, or None if no timer runs."""
    timer = _running.get()
    if timer and program not in timer.programs:
        timer.programs[program] = np.zeros(tasks + 2)
    return timer.programs[program] if timer else None
