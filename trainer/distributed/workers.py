"""The processes that train one run together, and what they can tell each other."""

import datetime
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from trainer.core.errors import RunError

_ALONE = nullcontext()
_SIGNS_OF_LOSS = ("gloo", "NCCL", "Connection ", "Timed out", "timed out")


class LostWorkerError(RunError):
    """Another worker has died or cannot be reached."""


class Rounds(Protocol):
    """Set as `Workers.rounds` by a hook under which the workers' networks differ between merges."""

    def is_merged(self) -> bool:
        """Whether a round ended at this step."""

    def next_step(self) -> float:
        """The step of the next round, unless that is at an epoch's end."""

    def preview(self) -> None:
        """Puts one temporary network in every worker's place."""

    def go_on(self, keep: bool) -> None:
        """Ends a preview. With `keep`, the network as it is now is everyone's new starting point."""


class Workers:
    """`run.workers`. Each method must be called by all the workers, and is trivial with one."""

    def __init__(self, rank: int = 0, count: int = 1, timeout: float = 0) -> None:
        self.rank, self.count, self.timeout = rank, count, timeout
        self.rounds: Rounds | None = None

    @classmethod
    def joined(cls, timeout: float, address: str | None = None) -> "Workers":
        """Those of the process group, which is started if torchrun's variables ask for one."""
        if distributed.is_available() and not distributed.is_initialized():
            rank, count = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE"))
            if count > 1:
                backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
                limit = datetime.timedelta(seconds=timeout)
                with cls(rank, count, timeout).in_touch():
                    store, *_ = next(rendezvous(address or "env://", rank, count, timeout=limit))
                    # torchrun keeps one store over its restarts, with the dead workers' addresses.
                    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
                    store = PrefixStore(f"trainer/{attempt}", store)
                    distributed.init_process_group(backend, timeout=limit, world_size=count, rank=rank, store=store)
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), timeout)
        return cls()

    def alone(self) -> "Workers":
        """This worker without the others."""
        return Workers()

    def leave(self) -> None:
        """Ends the process group, for a program that has no more use for it."""
        if self.count > 1 and distributed.is_initialized():
            distributed.destroy_process_group()

    def in_touch(self) -> AbstractContextManager[None]:
        return _ALONE if self.count == 1 else self._watching()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            is_transport = isinstance(error, distributed.DistError) or any(s in str(error) for s in _SIGNS_OF_LOSS)
            if isinstance(error, RunError) or not is_transport:
                raise
            raise LostWorkerError(
                f"worker {self.rank} lost touch with another: it has died, or was silent for "
                f"{self.timeout:g} s (distributed.timeout); start again with --resume"
            ) from error

    def broadcast(self, value: Any) -> Any:
        """The first worker's `value`."""
        box = [value]
        if self.count > 1:
            with self.in_touch():
                distributed.broadcast_object_list(box, 0, device=torch.device("cpu"))
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, by rank."""
        values = [value] * self.count
        if self.count > 1:
            with self.in_touch():
                distributed.all_gather_object(values, value)
        return values

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sums over the workers, in place."""
        if self.count > 1:
            with self.in_touch():
                distributed.all_reduce(tensor)
        return tensor

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        kinds = defaultdict(list)
        for tensor in tensors if self.count > 1 else ():
            kinds[tensor.dtype, tensor.device].append(tensor)
        with self.in_touch(), torch.no_grad():
            for alike in kinds.values():
                flat = torch.cat([tensor.reshape(-1) for tensor in alike])
                distributed.broadcast(flat.view(torch.uint8), 0)
                for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                    tensor.copy_(part.view(tensor.shape))
