"""The process's global random generators: torch's, numpy's and Python's."""

import hashlib
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from trainer.core.errors import UsageError


def derived(seed: int, *labels: object) -> int:
    """A 32-bit seed of its own for each seed and list of labels."""
    return int.from_bytes(hashlib.blake2s(repr((seed, *labels)).encode(), digest_size=4).digest())


def generator(seed: int, *labels: object) -> torch.Generator:
    return torch.Generator().manual_seed(derived(seed, *labels))


default_seed: ContextVar[int | None] = ContextVar("default_seed", default=None)  # an experiment gives its runs one
_SEED_AT_IMPORT = torch.initial_seed()


def manual_seed() -> int:
    """Returns the seed that `torch.manual_seed` was last given, or 0 if the program never called it.

    Torch starts each process with a large random seed. Following that one would hold out other validation rows
    in each process, so a model that is loaded later would be scored on rows that it was trained on.
    """
    seed = torch.initial_seed()
    return 0 if seed == _SEED_AT_IMPORT and seed >= 2**32 else seed % 2**63


_devices: dict[str, Any] = {}  # torch's module for each kind of accelerator that a run has used, other than CUDA


def use_generator_of(device: torch.device) -> None:
    """From now on it is seeded and saved with the others."""
    if device.type not in ("cpu", "cuda") and hasattr(module := torch.get_device_module(device), "get_rng_state"):
        _devices[device.type] = module


def _accelerators() -> dict[str, Any]:
    return _devices | ({"cuda": torch.cuda} if torch.cuda.is_initialized() else {})


def get_state() -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    return state | {name: module.get_rng_state() for name, module in _accelerators().items()}


def set_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    for name, module in _accelerators().items():
        if name in state:
            module.set_rng_state(state[name])


def set_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    for module in _accelerators().values():
        module.manual_seed(seed)


class BackgroundThread(threading.Thread):
    """A thread that runs beside training, and so must leave the global generators alone."""


@contextmanager
def fork_rng(seed: int | None = None) -> Iterator[None]:
    """Numbers drawn inside from torch, numpy or Python, from `seed` if given, do not change those that follow."""
    if isinstance(threading.current_thread(), BackgroundThread):
        yield
        return
    state = get_state()
    try:
        if seed is not None:
            set_seed(seed)
        yield
    finally:
        set_state(state)


def has_drawn(seed: int) -> bool:
    """Whether any of the global generators has been drawn from since it was given `seed`. This draws from them."""

    def draw() -> tuple[float, ...]:
        return float(torch.rand(())), np.random.rand(), random.random()

    if isinstance(threading.current_thread(), BackgroundThread):
        return False
    now = draw()
    with fork_rng(seed):
        return now != draw()


def draws_in_background(work: Callable[[], object]) -> bool:
    """Whether `work`, run beside training, would take numbers from the generators that training uses."""
    with fork_rng(0):
        (thread := BackgroundThread(target=work)).start()
        thread.join()
        return has_drawn(0)


# The kinds of generator that users keep for themselves.
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def state_of_generator(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


_holder = threading.RLock()


@contextmanager
def generators_held() -> Iterator[None]:
    """Only one thread at a time can seed the generators and rely on what they give."""
    if isinstance(threading.current_thread(), BackgroundThread):
        yield
        return
    if not _holder.acquire(blocking=False):
        raise UsageError(
            "another thread is training, and the two would share torch's random generator; "
            "train one run at a time, or each in a process of its own"
        )
    try:
        yield
    finally:
        _holder.release()


def _forget_holder() -> None:
    global _holder
    _holder = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_holder)
