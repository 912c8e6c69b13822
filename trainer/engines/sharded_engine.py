"""The torch engine under `strategy = "fsdp"`, where each worker updates its part of each parameter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication
from torch.overrides import TorchFunctionMode

from trainer.data.batches import Batch
from trainer.data.batching import Batcher
from trainer.distributed.parts import own_part
from trainer.distributed.sharding import FullySharded
from trainer.engines.engine import Terms
from trainer.engines.step import Step, Update
from trainer.engines.torch_engine import TorchEngine
from trainer.networks.results import Result


class ShardedEngine(TorchEngine):
    def __init__(self, step: Step, batcher: Batcher, terms: Terms) -> None:
        super().__init__(step, batcher, terms)
        assert isinstance(step.strategy, FullySharded) and step.strategy.shards
        self._strategy, self._shards = step.strategy, step.strategy.shards
        self._stays_whole = False

    def zero_grad(self) -> None:
        super().zero_grad()
        self._shards.zero_grad()
        self._stays_whole = self._strategy.anywhere(self._strategy.is_watched())
        self._shards.release()
        if self._stays_whole:
            self._shards.gather(self._shards.parts)
        self._strategy.replicas.copy_from_first(self._step.network.buffers())  # as DDP does

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[Result, dict[str, Tensor]]:
        return self._shards.forward(partial(super().forward, update, batch, step, activations))

    def backward(self, loss: Tensor) -> None:
        self._shards.backward(loss)

    def end_backward(self, is_seen: bool) -> None:
        self._shards.end_backward()
        self._strategy.average([parameter for parameter in self._own if parameter not in self._shards.parts])
        if self._strategy.anywhere(is_seen):
            self.show_gradients()

    def show_gradients(self) -> None:
        self._shards.show_gradients()

    def gradients_by_parameter(self, update: Update) -> dict[Tensor, Tensor]:
        """Of each, this worker's part, unless hooks have been shown the whole."""
        parts, learning = self._shards.parts, (p for each in update.optimizers for p in each.parameters())
        found = {p: parts.get(p, p).grad if p.grad is None else p.grad for p in learning}
        return {parameter: own_part(gradient) for parameter, gradient in found.items() if gradient is not None}

    def apply(self, update: Update, loss: Tensor, recompute: Callable[[], Tensor], skip: Tensor | None) -> None:
        shards = self._shards

        def again() -> Tensor:
            with _swapped(update, {part: parameter for parameter, part in shards.parts.items()}):
                value = recompute()
            shards.hand_down()
            return value

        shards.hand_down()
        with _swapped(update, shards.parts), implicit_replication(), _Summed():
            super().apply(update, loss, again, skip)
        shards.zero_grad()  # hooks that come next may want the room
        if self._stays_whole:
            shards.gather(shards.parts)


class _Summed(TorchFunctionMode):
    """Finishes each sum over the workers at once. Torch puts it off, and then cannot change its result in place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_partial = isinstance(result, DTensor) and result.placements[0].is_partial()
        return result.redistribute(placements=[Replicate()]) if is_partial else result


@contextmanager
def _swapped(update: Update, others: Mapping[Any, Any]) -> Iterator[None]:
    """Inside, the optimizers have `others` in place of their parameters."""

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
