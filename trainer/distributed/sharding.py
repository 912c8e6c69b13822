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

from trainer.core.containers import replaced
from trainer.core.errors import RunError, UsageError
from trainer.core.fingerprints import TensorPart, bit_sums, fingerprint_of_sums
from trainer.distributed.offloading import keep_on_host
from trainer.distributed.parts import is_spread, own_part, spread, whole
from trainer.distributed.released import Released
from trainer.distributed.strategies import Strategy
from trainer.distributed.units import sharded_parameters, units_of
from trainer.distributed.workers import Workers
from trainer.storage.encoding import Deferred

if TYPE_CHECKING:
    from trainer.distributed.shards import Shards

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")


def _return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB. A step's many brief ones leave holes that would undo all the saving."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD


class FullySharded(Strategy):
    is_sharded = True

    def __init__(self, workers: Workers, patterns: Sequence[str] | None) -> None:
        super().__init__()
        self.replicas, self._patterns = workers, patterns
        self._device = torch.device("cpu")
        _return_freed_memory()
        self.shards: Shards | None = None  # during `fit`
        # Set by `Meetings`: whether a hook on this worker may use the weights at any step; and, while the other
        # workers await the first one's orders, a way to have all call `serve`.
        self.is_watched: Callable[[], bool] = bool
        self.ask: Callable[[int | None], None] | None = None
        self._offered: list[Tensor] = []
        self._served: Tensor | None = None

    def place(self, network: nn.Module, device: torch.device) -> None:
        self._device = device
        keep_on_host(network, units_of(network, self._patterns), device)

    def _mesh(self) -> Any:
        return DeviceMesh.from_group(distributed.group.WORLD, self._device.type)  # type: ignore[arg-type]

    @contextmanager
    def training(self, network: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        from trainer.distributed.shards import Shards  # FSDP is slow to import

        if any(isinstance(each, LBFGS) for each in optimizers):
            raise UsageError('LBFGS needs whole parameters, so it cannot run under strategy = "fsdp"; use ddp')
        for optimizer in optimizers:
            self.load_state(network, optimizer, optimizer.state_dict())
        self.shards = Shards(network, self._patterns, self.replicas, self._mesh(), self._fetch)
        try:
            yield
        finally:
            self.shards, self.is_watched, self._offered = None, bool, []

    def anywhere(self, flags: Any) -> Any:
        found = self.replicas.add_up(torch.as_tensor(flags).to(torch.int32, copy=True)) > 0
        return found if isinstance(flags, Tensor) else bool(found)

    def gather(self) -> None:
        if self.shards:
            with self.replicas.in_touch():
                self.shards.gather()

    def is_spread(self, network: nn.Module) -> bool:
        """Whether that network's weights are spread over the workers at this moment."""
        return self.shards is not None and any(isinstance(each, Released) for each in network.parameters())

    def fingerprint(self, network: nn.Module) -> int:
        if not (self.shards and self.is_spread(network)):
            return super().fingerprint(network)
        replicated = []
        sharded = []
        for number, tensor in enumerate([*network.parameters(), *network.buffers()]):
            if isinstance(tensor, Released):
                whole_shape = self.shards.parts[tensor].shape
                first_row = self.replicas.rank * math.ceil(whole_shape[0] / self.replicas.count)
                offset = first_row * math.prod(whole_shape[1:])
                sharded.append(TensorPart(number, own_part(self.shards.parts[tensor]), offset))
            else:
                replicated.append(TensorPart(number, tensor))
        by_worker = self.replicas.gather([sums.cpu() for sums in bit_sums(sharded)])
        return fingerprint_of_sums([*bit_sums(replicated), *(sums for each in by_worker for sums in each)])

    def in_lockstep(
        self,
        network: nn.Module,
        batches: Iterator[_Batch],
        filler: Callable[[], _Batch],
        work: Callable[[_Batch], _Result],
    ) -> Iterator[tuple[_Batch, _Result]]:
        """Yields each batch with the result of `work`, which runs the network without gathering all its weights.

        The workers fetch each layer together. So one that has no batches left works on a `filler` meanwhile.
        """
        assert self.shards
        self.replicas.copy_from_first(network.buffers())
        while self.anywhere((batch := next(batches, None)) is not None):
            with self.replicas.in_touch():
                result = self.shards.evaluate(functools.partial(work, filler() if batch is None else batch))
            if batch is not None:
                yield batch, result

    def _fetch(self) -> None:
        if self.shards is None:
            raise RunError("the run failed while its weights were spread over the workers; use its last checkpoint")
        if self.ask is None:
            raise RunError(
                'under strategy = "fsdp", a hook that runs on each worker must name the weights that it uses; '
                'add "network.self" to its reads'
            )
        self.ask(None)

    def serve(self, offered: int | None) -> None:
        """Gathers the weights, or one of the tensors that `saved_state` has offered."""
        if offered is None:
            return self.gather()
        with self.replicas.in_touch():
            tensor = whole(self._offered[offered])
        self._served = tensor if self.replicas.rank == 0 else None
        return None

    def _read(self, offered: int) -> Tensor:
        if self.ask is None:
            raise UsageError('under strategy = "fsdp", write a snapshot inside the function that receives it')
        self.ask(offered)
        tensor, self._served = self._served, None
        assert tensor is not None
        return tensor

    def saved_state(self, optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
        def offer(value: Any) -> Any:
            if not is_spread(value):
                return value
            self._offered.append(value)
            return Deferred(value.shape, value.dtype, functools.partial(self._read, len(self._offered) - 1))

        self._offered = []
        return [replaced(state, offer) for state in super().saved_state(optimizers)]

    def load_state(self, network: nn.Module, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        mesh, sharded = self._mesh(), set(sharded_parameters(network))
        parameters = [p for group in optimizer.param_groups for p in group["params"]]

        def own(parameter: Tensor, value: Any) -> Any:
            value = self.fetched(value) if isinstance(value, Deferred) else value
            if not isinstance(value, Tensor) or is_spread(value) or not value.ndim or parameter not in sharded:
                return value
            return spread(value, mesh, is_cut=value.shape == parameter.shape)

        state = {n: replaced(each, functools.partial(own, parameters[n])) for n, each in saved["state"].items()}
        optimizer.load_state_dict(saved | {"state": state})
        for number, values in state.items():  # Torch has moved them to their parameters, which may be on the host.
            moved = optimizer.state[parameters[number]]
            moved |= {k: v for k, v in values.items() if is_spread(v) and v.device != moved[k].device}

    def fetched(self, value: Deferred) -> Tensor:
        """From the first worker's file."""
        tensor = value.read() if self.replicas.rank == 0 else torch.empty(value.shape, dtype=value.dtype)
        self.replicas.copy_from_first([tensor])
        return tensor
