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
from trainer.core.launchers import rank_and_count
from trainer.distributed import joining

_ALONE = nullcontext()
_BUCKET_BYTES = 2**25  # small tensors travel together, in a copy of about this size
_LARGE_BYTES = 2**16
_FROM_GLOO = re.compile(r"\[[^\]]*gloo/[\w/]+\.\w+:\d+\]")  # its errors are plain ones, which name their source file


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
        self._control: Any = None

    @classmethod
    def joined(cls, timeout: float, address: str | None = None) -> "Workers":
        """Those of the process group, which is started if torchrun or srun has started several."""
        if distributed.is_available() and not distributed.is_initialized():
            rank, count = rank_and_count()
            if count > 1:
                with cls(rank, count, timeout).in_touch():
                    joining.join(address, rank, count, timeout)
        if not (distributed.is_available() and distributed.is_initialized()):
            return cls()
        workers = cls(distributed.get_rank(), distributed.get_world_size(), timeout)
        with workers.in_touch():
            workers._control = joining.control_group(timeout) if workers.count > 1 else None
        return workers

    def alone(self) -> "Workers":
        """This worker without the others."""
        return Workers()

    def leave(self) -> None:
        """Ends the process group, for a program that has no more use for it."""
        if self.count > 1 and distributed.is_initialized():
            joining.leave()
            self._control = None

    def in_touch(self) -> AbstractContextManager[None]:
        return _ALONE if self.count == 1 else self._watching()

    @contextmanager
    def _watching(self) -> Iterator[None]:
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
        """The first worker's `value`."""
        if self.count == 1:
            return value
        large: list[Any] = []  # sent from where they lie, or a checkpoint would be copied several times over
        box = [(_packed(value, large), [each.nbytes for each in large]) if self.rank == 0 else (b"", [])]
        with self.in_touch():
            distributed.broadcast_object_list(box, 0, self._control)
            for each in (large := large or [bytearray(size) for size in box[0][1]]):
                distributed.broadcast(torch.frombuffer(each, dtype=torch.uint8), 0, self._control)
        return value if self.rank == 0 else pickle.loads(box[0][0], buffers=large)

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, by rank."""
        if self.count == 1:
            return [value]
        boxes = [own := _packed(value)] * self.count
        with self.in_touch():
            distributed.all_gather_object(boxes, own, self._control)
        return list(map(pickle.loads, boxes))

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sums over the workers, in place."""
        if self.count > 1:
            with self.in_touch():
                distributed.all_reduce(tensor, group=self._control if tensor.is_cpu else None)
        return tensor

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        buckets, sizes = defaultdict(list), Counter[Any]()
        for tensor in tensors if self.count > 1 else ():
            sizes[kind := (tensor.dtype, tensor.device)] += tensor.nbytes
            buckets[kind, sizes[kind] // _BUCKET_BYTES].append(tensor)
        with self.in_touch(), torch.no_grad():
            for alike in buckets.values():
                flat = torch.cat([tensor.reshape(-1) for tensor in alike])
                distributed.broadcast(flat.view(torch.uint8), 0, self._control if flat.is_cpu else None)
                for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                    tensor.copy_(part.view(tensor.shape))


def _unpacked(content: Any, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    return torch.from_numpy(content).view(dtype).reshape(shape).to(device)


class _Packer(pickle.Pickler):
    """A tensor goes as its bytes. One on an accelerator arrives on the receiver's own, and not on the sender's."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is not Tensor or thing.layout is not torch.strided or thing.is_meta or not thing.numel():
            return NotImplemented
        flat = thing.detach().cpu().resolve_conj().contiguous().as_strided((thing.numel(),), (1,))
        content = flat.view(torch.uint8).numpy()
        return _unpacked, (content, thing.dtype, tuple(thing.shape), thing.device.type)


def _packed(value: Any, large: list[memoryview] | None = None) -> bytes:
    """With `large`, the memory of large tensors is put there instead."""

    def stays(memory: pickle.PickleBuffer) -> bool:
        if large is None or (view := memory.raw()).readonly or view.nbytes < _LARGE_BYTES:
            return True
        large.append(view)
        return False

    _Packer(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback=stays).dump(value)
    return buffer.getvalue()
