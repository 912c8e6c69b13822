"""The `fsdp` strategy: when the weights are whole, and how an optimizer's state is saved a tensor at a time."""

import ctypes
import functools
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import LBFGS, Optimizer

from trainer.core.containers import map_nested
from trainer.core.errors import RunError, UsageError
from trainer.core.fingerprints import TensorPart, bit_sums, fingerprint_of_sums
from trainer.distributed.dtensors import full_tensor, is_dtensor, local_tensor, to_dtensor
from trainer.distributed.offloading import keep_on_host
from trainer.distributed.sharded_parameter import ShardedParameter
from trainer.distributed.strategies import Strategy
from trainer.distributed.units import sharded_parameters, units_of
from trainer.distributed.workers import Workers
from trainer.storage.encoding import DeferredTensor

if TYPE_CHECKING:
    from trainer.distributed.shards import Shards

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")


def _return_freed_memory() -> None:
    """Makes glibc give large freed blocks back to the system.

    It would keep those of up to 32 MiB, and a step's many brief ones leave holes that would undo all the saving.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD


class FullySharded(Strategy):
    is_sharded = True

    def __init__(self, workers: Workers, patterns: Sequence[str] | None) -> None:
        super().__init__()
        self.replicas = workers
        self._patterns = patterns
        self._device = torch.device("cpu")
        _return_freed_memory()
        self.shards: Shards | None = None  # during `fit`
        # The coordinator sets these two. The first says whether a hook here may use the weights at any step.
        self.hooks_need_weights: Callable[[], bool] = lambda: False
        # This makes all the workers call `gather_requested`. It is None unless they await the first one's commands.
        self.request_gather: Callable[[int | None], None] | None = None
        self._deferred: list[Tensor] = []  # the sharded tensors of the last `saved_state`
        self._gathered: Tensor | None = None  # the one of those that has just been gathered

    def place(self, network: nn.Module, device: torch.device) -> None:
        self._device = device
        keep_on_host(network, units_of(network, self._patterns), device)

    def _mesh(self) -> Any:
        return DeviceMesh.from_group(distributed.group.WORLD, self._device.type)  # type: ignore[arg-type]

    @contextmanager
    def training(self, network: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        from trainer.distributed.shards import Shards  # FSDP is slow to import.

        if any(isinstance(each, LBFGS) for each in optimizers):
            raise UsageError('LBFGS needs whole parameters, so it cannot run under strategy = "fsdp"; use ddp')
        for optimizer in optimizers:
            self.load_state(network, optimizer, optimizer.state_dict())
        self.shards = Shards(network, self._patterns, self.replicas, self._mesh(), self._request_weights)
        try:
            yield
        finally:
            self.shards = None
            self.hooks_need_weights = lambda: False
            self._deferred = []

    def on_any_rank(self, flags: Any) -> Any:
        found = self.replicas.all_reduce(torch.as_tensor(flags).to(torch.int32, copy=True)) > 0
        return found if isinstance(flags, Tensor) else bool(found)

    def gather(self) -> None:
        if self.shards:
            with self.replicas.translate_errors():
                self.shards.gather()

    def has_sharded_weights(self, network: nn.Module) -> bool:
        """True if that network's weights are sharded over the workers at this moment."""
        return self.shards is not None and any(isinstance(each, ShardedParameter) for each in network.parameters())

    def fingerprint(self, network: nn.Module) -> int:
        if not (self.shards and self.has_sharded_weights(network)):
            return super().fingerprint(network)
        replicated = []
        sharded = []
        for number, tensor in enumerate([*network.parameters(), *network.buffers()]):
            if isinstance(tensor, ShardedParameter):
                whole_shape = self.shards.parts[tensor].shape
                first_row = self.replicas.rank * math.ceil(whole_shape[0] / self.replicas.count)
                offset = first_row * math.prod(whole_shape[1:])
                sharded.append(TensorPart(number, local_tensor(self.shards.parts[tensor]), offset))
            else:
                replicated.append(TensorPart(number, tensor))
        by_worker = self.replicas.gather([sums.cpu() for sums in bit_sums(sharded)])
        return fingerprint_of_sums([*bit_sums(replicated), *(sums for each in by_worker for sums in each)])

    def evaluate_in_lockstep(
        self,
        batches: Iterator[_Batch],
        filler: Callable[[], _Batch],
        work: Callable[[_Batch], _Result],
    ) -> Iterator[tuple[_Batch, _Result]]:
        """Yields each batch with the result of `work`, which runs the network without gathering all its weights.

        The workers fetch each layer together. So one that has no batches left works on a `filler` meanwhile.
        """
        assert self.shards
        while self.on_any_rank((batch := next(batches, None)) is not None):
            with self.replicas.translate_errors():
                result = self.shards.evaluate(functools.partial(work, filler() if batch is None else batch))
            if batch is not None:
                yield batch, result

    def _request_weights(self) -> None:
        """Has all the workers gather the weights, because this one has used a sharded parameter outside a pass."""
        if self.shards is None:
            raise RunError("the run failed while its weights were spread over the workers; use its last checkpoint")
        if self.request_gather is None:
            raise RunError(
                'under strategy = "fsdp", a hook that runs on each worker must name the weights that it uses; '
                'add "network.self" to its reads'
            )
        self.request_gather(None)

    def gather_requested(self, index: int | None) -> None:
        """Gathers the tensor of the last `saved_state` that has this index, or the weights if it is None."""
        if index is None:
            self.gather()
            return
        with self.replicas.translate_errors():
            tensor = full_tensor(self._deferred[index])
        self._gathered = tensor if self.replicas.rank == 0 else None

    def _read_deferred(self, index: int) -> Tensor:
        if self.request_gather is None:
            raise UsageError('under strategy = "fsdp", write a snapshot inside the function that receives it')
        self.request_gather(index)
        tensor = self._gathered
        self._gathered = None
        assert tensor is not None
        return tensor

    def saved_state(self, optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
        """Returns the optimizers' states, with a `DeferredTensor` that gathers it in place of each sharded tensor."""

        def defer(value: Any) -> Any:
            if not is_dtensor(value):
                return value
            self._deferred.append(value)
            return DeferredTensor(
                value.shape, value.dtype, functools.partial(self._read_deferred, len(self._deferred) - 1)
            )

        self._deferred = []
        return [map_nested(each.state_dict(), defer) for each in optimizers]

    def load_state(self, network: nn.Module, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Loads an optimizer's whole state, and keeps only this worker's shard of each tensor."""
        mesh = self._mesh()
        sharded = set(sharded_parameters(network))
        parameters = [p for group in optimizer.param_groups for p in group["params"]]

        def shard(parameter: Tensor, value: Any) -> Any:
            value = self._read_and_broadcast(value) if isinstance(value, DeferredTensor) else value
            if not isinstance(value, Tensor) or is_dtensor(value) or not value.ndim or parameter not in sharded:
                return value
            return to_dtensor(value, mesh, is_sharded=value.shape == parameter.shape)

        state = {n: map_nested(each, functools.partial(shard, parameters[n])) for n, each in saved["state"].items()}
        optimizer.load_state_dict(saved | {"state": state})
        for number, values in state.items():  # Torch has moved them to their parameters, which may be on the host.
            moved = optimizer.state[parameters[number]]
            for key, value in values.items():
                if is_dtensor(value) and value.device != moved[key].device:
                    moved[key] = value

    def _read_and_broadcast(self, value: DeferredTensor) -> Tensor:
        """Reads a tensor from the first worker's file, and returns it on every worker."""
        tensor = value.read() if self.replicas.rank == 0 else torch.empty(value.shape, dtype=value.dtype)
        self.replicas.broadcast_tensors([tensor])
        return tensor
