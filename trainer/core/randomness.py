"""Seeds, saves and guards the global random generators of torch, numpy and Python, and users' own generators."""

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


def derive_seed(seed: int, *labels: object) -> int:
    """Returns an independent 32-bit seed for each combination of `seed` and `labels`."""
    return int.from_bytes(hashlib.blake2s(repr((seed, *labels)).encode(), digest_size=4).digest())


def make_generator(seed: int, *labels: object) -> torch.Generator:
    """Returns a new torch RNG whose seed depends on `seed` and `labels`."""
    return torch.Generator().manual_seed(derive_seed(seed, *labels))


# An experiment sets this to give its runs a seed.
default_seed: ContextVar[int | None] = ContextVar("default_seed", default=None)
_SEED_AT_IMPORT = torch.initial_seed()


def last_manual_seed() -> int:
    """Returns the seed that `torch.manual_seed` was last given, or 0 if the program never called it.

    Torch starts each process with a large random seed. Following that one would hold out other validation rows
    in each process, so a model that is loaded later would be scored on rows that it was trained on.
    """
    seed = torch.initial_seed()
    return 0 if seed == _SEED_AT_IMPORT and seed >= 2**32 else seed % 2**63


# This holds torch's module, such as `torch.mps`, for each kind of accelerator other than CUDA that a run has used.
_device_modules: dict[str, Any] = {}


def track_device_generator(device: torch.device) -> None:
    """Includes the device's RNG in all later seeding, saving and restoring of the global generators."""
    if device.type in ("cpu", "cuda"):
        return
    module = torch.get_device_module(device)
    if hasattr(module, "get_rng_state"):
        _device_modules[device.type] = module


def _accelerators() -> dict[str, Any]:
    """Returns torch's module for each kind of accelerator that is in use."""
    cuda = {"cuda": torch.cuda} if torch.cuda.is_initialized() else {}
    return _device_modules | cuda


def get_state() -> dict[str, Any]:
    """Returns the state of every global RNG, for `set_state`."""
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


def in_background_thread() -> bool:
    return isinstance(threading.current_thread(), BackgroundThread)


@contextmanager
def fork_rng(seed: int | None = None) -> Iterator[None]:
    """Restores the global generators of torch, numpy and Python on exit, and first seeds them if `seed` is given."""
    if in_background_thread():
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
    """Returns whether any global RNG has been drawn from since it was given `seed`. It draws from them itself."""

    def draw() -> tuple[float, ...]:
        return float(torch.rand(())), np.random.rand(), random.random()

    if in_background_thread():
        return False
    actual = draw()
    with fork_rng(seed):
        return actual != draw()


def draws_in_background(work: Callable[[], object]) -> bool:
    """Returns whether `work`, run in a background thread, draws from the generators that training uses."""
    with fork_rng(0):
        thread = BackgroundThread(target=work)
        thread.start()
        thread.join()
        return has_drawn(0)


# Users may keep generators of these types in their own objects.
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def get_generator_state(rng: Any) -> Any:
    """Returns the state of an RNG of any of the `GENERATOR_TYPES`."""
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    if isinstance(rng, random.Random):
        return rng.getstate()
    return rng.get_state()


def seed_generator(rng: Any, seed: int) -> None:
    """Seeds an RNG of any of the `GENERATOR_TYPES` in place."""
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = type(rng.bit_generator)(seed).state
    elif isinstance(rng, torch.Generator):
        rng.manual_seed(seed)
    else:
        rng.seed(seed)


def set_generator_state(rng: Any, state: Any) -> None:
    """Restores a state that `get_generator_state` returned."""
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(rng, random.Random):
        rng.setstate(state)
    else:
        rng.set_state(state)


_training_lock = threading.RLock()


@contextmanager
def lock_global_generators() -> Iterator[None]:
    """Reserves the global generators for this thread, and raises if another thread is training with them."""
    if in_background_thread():
        yield
        return
    if not _training_lock.acquire(blocking=False):
        raise UsageError(
            "another thread is training, and the two would share torch's random generator; "
            "train one run at a time, or each in a process of its own"
        )
    try:
        yield
    finally:
        _training_lock.release()


def _reset_lock_after_fork() -> None:
    global _training_lock
    _training_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_after_fork)
