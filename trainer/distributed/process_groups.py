"""Starts the process group, and a group of our own for all that is not a gradient."""

import datetime
import secrets
import time
from typing import Any

import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from trainer.core.launchers import rendezvous_url, torchrun_signal_warning
from trainer.core.log import logger

_control_groups: dict[Any, Any] = {}  # for the present default group, the control group that was made beside it


def join(address: str | None, rank: int, count: int, timeout: float) -> None:
    """Initialises torch's default process group, at `address` or else where the launcher says."""
    limit = datetime.timedelta(seconds=timeout)
    if rank == 0 and (advice := torchrun_signal_warning()):
        logger.warning(advice)
    store, *_ = next(rendezvous(address or rendezvous_url(), rank, count, timeout=limit))
    store = PrefixStore(f"trainer/{agree_on_attempt(store, rank, count, timeout)}", store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, timeout=limit, world_size=count, rank=rank, store=store)


def agree_on_attempt(store: Any, rank: int, count: int, timeout: float) -> str:
    """Returns a name for this attempt at the job, which the living workers agree on.

    torchrun keeps one store over its restarts, with the dead workers' addresses in it, and each host counts only
    its own restarts. So each worker leaves a new token, and the first answers each one until all have heard.
    """
    own = secrets.token_hex(8)
    deadline = time.monotonic() + timeout
    if rank:
        store.set(f"trainer/token/{rank}", own)
        name: str = store.get(f"trainer/answer/{own}").decode()
        store.set(f"trainer/{name}/heard/{rank}", "yes")
        return name
    waiting = list(range(1, count))
    while waiting := [each for each in waiting if not store.check([f"trainer/{own}/heard/{each}"])]:
        for key in (f"trainer/token/{each}" for each in waiting):
            if store.check([key]):
                store.set(f"trainer/answer/{store.get(key).decode()}", own)
        if time.monotonic() > deadline:
            raise distributed.DistStoreError(f"worker {waiting[0]} did not come")
        time.sleep(0.005)
    return own


def control_group(timeout: float) -> Any:
    """Returns a gloo group, which takes CPU tensors whatever the default backend. All workers call this together."""
    world = distributed.group.WORLD
    if world not in _control_groups:
        group = distributed.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout))
        _control_groups.clear()
        _control_groups[world] = group
    return _control_groups[world]


def leave() -> None:
    _control_groups.clear()
    distributed.destroy_process_group()
