"""Averages the gradients of workers on one host through shared memory, which is faster than gloo's sockets."""

import mmap
import os
import secrets
from contextlib import suppress

import torch
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from trainer.distributed.workers import Workers

_SLOT_BYTES = 2**22  # A larger bucket goes through in pieces.


class SharedAverage:
    """A communication hook for DDP. The workers still wait for each other through gloo, which notices a lost one."""

    def __init__(self, workers: Workers, memory: mmap.mmap) -> None:
        self._workers = workers
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(workers.count + 1, _SLOT_BYTES)

    @classmethod
    def connect(cls, workers: Workers) -> "SharedAverage | None":
        """Returns None unless all the workers can map the same memory. They must call it together."""
        size = (workers.count + 1) * _SLOT_BYTES
        name = f"hooktrainer-{secrets.token_hex(8)}"
        descriptor = None
        if workers.rank == 0 and hasattr(os, "memfd_create"):
            with suppress(OSError):
                descriptor = os.memfd_create(name)
                os.ftruncate(descriptor, size)
        name, path = workers.broadcast((name, f"/proc/{os.getpid()}/fd/{descriptor}"))
        memory = None
        with suppress(OSError, ValueError):
            if name in os.readlink(path):  # On another host, that path is missing or leads elsewhere.
                with open(path, "r+b") as file:
                    memory = mmap.mmap(file.fileno(), size)
        is_shared = all(workers.gather(memory is not None))
        if descriptor is not None:
            os.close(descriptor)
        return cls(workers, memory) if is_shared and memory else None

    def average(self, bucket: GradBucket) -> Future[Tensor]:
        """Each worker adds up its own part of all the workers' values, in the order of their ranks."""
        if bucket.buffer().is_sparse:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            return allreduce_hook(torch.distributed.group.WORLD, bucket)  # type: ignore[arg-type]
        rank, count = self._workers.rank, self._workers.count
        slots = self._slots.view(bucket.buffer().dtype)
        for piece in bucket.buffer().split(slots.shape[1]):
            used = slots[:, : len(piece)]
            torch.div(piece, count, out=used[rank])
            self._wait_for_all()
            first, second, *others, total = used.tensor_split(count, dim=1)[rank]
            torch.add(first, second, out=total)
            for other in others:
                total += other
            self._wait_for_all()
            piece.copy_(used[count])
        done: Future[Tensor] = Future()
        done.set_result(bucket.buffer())
        return done

    def _wait_for_all(self) -> None:
        self._workers.all_reduce(torch.zeros(1))
