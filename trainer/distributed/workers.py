"""The processes that train one run together, and what they can tell each other."""

import io
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, distributed

from trainer.core.errors import RunError
from trainer.core.launchers import rank_and_world_size
from trainer.distributed import process_groups

_NO_CONTEXT = nullcontext()
_BUCKET_BYTES = 2**25  # Small tensors travel together, in a copy of about this size.
_LARGE_BYTES = 2**16
# Gloo raises a plain `RuntimeError`, which can be told only by the source file that it names.
_FROM_GLOO = re.compile(r"\[[^\]]*gloo/[\w/]+\.\w+:\d+\]")


class LostWorkerError(RunError):
    """Another worker has died or cannot be reached."""


class Rounds(Protocol):
    """What a hook puts in `Workers.rounds` if, under it, the workers' networks differ between merges."""

    def is_merged(self) -> bool:
        """Returns whether a round ended at this step."""

    def next_step(self) -> float:
        """Returns the step of the next round, unless that is at an epoch's end."""

    def preview(self) -> None:
        """Puts one temporary network in every worker's place."""

    def discard_preview(self) -> None:
        """Gives each worker its own network back."""

    def start_next_round(self) -> None:
        """Ends any preview, and makes the network as it is now everyone's new starting point."""


class Workers:
    """The object behind `run.workers`. Each method must be called by all the workers, and is trivial with one."""

    def __init__(self, rank: int = 0, count: int = 1, timeout: float = 0) -> None:
        self.rank = rank
        self.count = count
        self.timeout = timeout
        self.rounds: Rounds | None = None
        self._control: Any = None

    @classmethod
    def connect(cls, timeout: float, address: str | None = None) -> "Workers":
        """Returns the workers of the process group, and starts that if torchrun or srun has launched several."""
        if distributed.is_available() and not distributed.is_initialized():
            rank, count = rank_and_world_size()
            if count > 1:
                with cls(rank, count, timeout).translate_errors():
                    process_groups.join(address, rank, count, timeout)
        if not (distributed.is_available() and distributed.is_initialized()):
            return cls()
        workers = cls(distributed.get_rank(), distributed.get_world_size(), timeout)
        with workers.translate_errors():
            workers._control = process_groups.control_group(timeout) if workers.count > 1 else None
        return workers

    def alone(self) -> "Workers":
        """Returns this worker without the others."""
        return Workers()

    def leave(self) -> None:
        """Ends the process group, for a program that has no more use for it."""
        if self.count > 1 and distributed.is_initialized():
            process_groups.leave()
            self._control = None

    def translate_errors(self) -> AbstractContextManager[None]:
        """Returns a context that turns torch's errors of communication into a `LostWorkerError`."""
        return _NO_CONTEXT if self.count == 1 else self._translating_errors()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            is_transport = isinstance(error, distributed.DistError) or _FROM_GLOO.search(str(error))
            if isinstance(error, RunError) or not is_transport:
                raise
            raise LostWorkerError(
                f"worker {self.rank} lost touch with another: it has died, or was silent for "
                f"{self.timeout:g} s (distributed.timeout); start again with --resume",
                _FROM_GLOO.sub("", str(error)).strip().partition("\n")[0][:300],
            ) from error

    def broadcast(self, value: Any) -> Any:
        """Returns the first worker's `value`."""
        if self.count == 1:
            return value
        # Large tensors are sent from where they lie, or a checkpoint would be copied several times over.
        buffers: list[Any] = []
        pickled = _pickled(value, buffers) if self.rank == 0 else b""
        header = [(pickled, [buffer.nbytes for buffer in buffers])]
        with self.translate_errors():
            distributed.broadcast_object_list(header, 0, self._control)
            pickled, sizes = header[0]
            if self.rank != 0:
                buffers = [bytearray(size) for size in sizes]
            for buffer in buffers:
                distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self._control)
        return value if self.rank == 0 else pickle.loads(pickled, buffers=buffers)

    def gather(self, value: Any) -> list[Any]:
        """Returns every worker's `value`, by rank."""
        if self.count == 1:
            return [value]
        own = _pickled(value)
        gathered = [own] * self.count
        with self.translate_errors():
            distributed.all_gather_object(gathered, own, self._control)
        return list(map(pickle.loads, gathered))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the workers in place, and returns it."""
        if self.count > 1:
            with self.translate_errors():
                distributed.all_reduce(tensor, group=self._control if tensor.is_cpu else None)
        return tensor

    add_up = all_reduce  # This is the name that docs/distributed.md gives to users' hooks.

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites `tensors` on every worker with the first worker's values."""
        if self.count == 1:
            return
        buckets = defaultdict(list)
        sizes: Counter[Any] = Counter()
        for tensor in tensors:
            kind = (tensor.dtype, tensor.device)
            sizes[kind] += tensor.nbytes
            buckets[kind, sizes[kind] // _BUCKET_BYTES].append(tensor)
        with self.translate_errors(), torch.no_grad():
            for bucket in buckets.values():
                flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
                distributed.broadcast(flat.view(torch.uint8), 0, self._control if flat.is_cpu else None)
                for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                    tensor.copy_(part.view(tensor.shape))


def _rebuild_tensor(content: Any, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    return torch.from_numpy(content).view(dtype).reshape(shape).to(device)


class _TensorPickler(pickle.Pickler):
    """Pickles a tensor as its bytes. One from an accelerator arrives on the receiver's own, not on the sender's."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is not Tensor or thing.layout is not torch.strided or thing.is_meta or not thing.numel():
            return NotImplemented
        flat = thing.detach().cpu().resolve_conj().contiguous().as_strided((thing.numel(),), (1,))
        content = flat.view(torch.uint8).numpy()
        return _rebuild_tensor, (content, thing.dtype, tuple(thing.shape), thing.device.type)


def _pickled(value: Any, large: list[memoryview] | None = None) -> bytes:
    """Pickles `value`. If `large` is given, the memory of large tensors is appended to it and left out."""

    def is_in_band(memory: pickle.PickleBuffer) -> bool:
        if large is None or (view := memory.raw()).readonly or view.nbytes < _LARGE_BYTES:
            return True
        large.append(view)
        return False

    buffer = io.BytesIO()
    _TensorPickler(buffer, pickle.HIGHEST_PROTOCOL, buffer_callback=is_in_band).dump(value)
    return buffer.getvalue()
