"""The torch engine under `strategy = "fsdp"`, where each worker updates its part of each parameter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication
from torch.overrides import TorchFunctionMode

from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.distributed.dtensors import is_dtensor, local_tensor
from trainer.distributed.fsdp import FullySharded
from trainer.engines.engine import EngineOptions
from trainer.engines.step import Step, Update
from trainer.engines.torch_engine import TorchEngine
from trainer.native.finite import squared_norm
from trainer.networks.loss_result import LossResult


class ShardedEngine(TorchEngine):
    def __init__(self, step: Step, batcher: Batcher, options: EngineOptions) -> None:
        super().__init__(step, batcher, options)
        assert isinstance(step.strategy, FullySharded) and step.strategy.shards
        self._strategy = step.strategy
        self._shards = step.strategy.shards
        self._stays_unsharded = False  # whether a hook needs the whole weights during this step

    def zero_grad(self) -> None:
        super().zero_grad()
        self._shards.zero_grad()
        self._stays_unsharded = self._strategy.on_any_rank(self._strategy.hooks_need_weights())
        self._shards.release()
        if self._stays_unsharded:
            self._shards.gather(self._shards.parts)
        self._strategy.replicas.broadcast_tensors(self._step.network.buffers())  # DDP does the same.

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[LossResult, dict[str, Tensor]]:
        return self._shards.forward(partial(super().forward, update, batch, step, activations))

    def backward(self, loss: Tensor) -> None:
        self._shards.backward(loss)

    def end_backward(self, hooks_see_gradients: bool) -> None:
        self._shards.end_backward()
        unsharded = [parameter for parameter in self._network_parameters if parameter not in self._shards.parts]
        self._strategy.average_gradients(unsharded)
        if self._strategy.on_any_rank(hooks_see_gradients):
            self.expose_gradients()

    def expose_gradients(self) -> None:
        self._shards.expose_gradients()

    def gradients_by_parameter(self, update: Update) -> dict[Tensor, Tensor]:
        """Returns this worker's part of each gradient, or the whole of it if that has been exposed to hooks."""
        gradients = {}
        for parameter in update.parameters():
            gradient = parameter.grad
            if gradient is None and parameter in self._shards.parts:
                gradient = self._shards.parts[parameter].grad
            if gradient is not None:
                gradients[parameter] = local_tensor(gradient)
        return gradients

    def squared_gradient_norm(self, update: Update) -> float:
        """Adds up the workers' parts. A gradient that each has whole counts once."""
        replicas = self._step.strategy.replicas
        total = 0.0
        for parameter, gradient in self.gradients_by_parameter(update).items():
            is_whole = parameter.grad is not None and not is_dtensor(parameter.grad)
            total += squared_norm([gradient]) / (replicas.count if is_whole else 1)
        return float(replicas.all_reduce(torch.tensor(total, dtype=torch.float64)))

    def step_optimizers(self, update: Update, loss: Tensor, closure: Callable[[], Tensor], skip: Tensor | None) -> None:
        shards = self._shards

        def sharded_closure() -> Tensor:
            with _parameters_swapped(update, {part: parameter for parameter, part in shards.parts.items()}):
                value = closure()
            shards.shard_for_optimizer()
            return value

        shards.shard_for_optimizer()
        with _parameters_swapped(update, shards.parts), implicit_replication(), _EagerAllReduce():
            super().step_optimizers(update, loss, sharded_closure, skip)
        shards.zero_grad()  # The hooks that run next may need the memory.
        if self._stays_unsharded:
            shards.gather(shards.parts)


class _EagerAllReduce(TorchFunctionMode):
    """Finishes each sum over the workers at once. Torch puts it off, and then cannot change its result in place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_partial = isinstance(result, DTensor) and result.placements[0].is_partial()
        return result.redistribute(placements=[Replicate()]) if is_partial else result


@contextmanager
def _parameters_swapped(update: Update, others: Mapping[Any, Any]) -> Iterator[None]:
    """Gives the optimizers `others` in place of their parameters, while this context lasts."""

    def swap(new: Mapping[Any, Any]) -> None:
        for optimizer in (each.optimizer for each in update.optimizers):
            for group in optimizer.param_groups:
                group["params"][:] = [new.get(parameter, parameter) for parameter in group["params"]]
            state = {new.get(key, key): value for key, value in optimizer.state.items()}
            optimizer.state.clear()
            optimizer.state.update(state)

    swap(others)
    try:
        yield
    finally:
        swap({other: parameter for parameter, other in others.items()})
