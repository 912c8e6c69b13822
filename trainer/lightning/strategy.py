"""What a module finds as `self.trainer.strategy`: the exchanges between workers, and its own optimizer steps."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.core.errors import TroubleError, UsageError
from trainer.distributed.workers import Workers
from trainer.native.finite import squared_norm, squared_norm_on_device

if TYPE_CHECKING:
    from trainer.networks.objective import SelfSteppingLoss


class _Trainer(Protocol):
    lightning_module: Any

    @property
    def workers(self) -> Workers: ...
    @property
    def step(self) -> int: ...
    def call(self, name: str, *arguments: Any) -> Any: ...
    def clip(self, optimizer: Optimizer) -> None: ...
    def note_removed(self, path: str) -> None: ...


class UnsupportedAttributeError(UsageError, AttributeError):
    """The user's code wants something of Lightning's that we have no counterpart for."""


class StandInStrategy:
    handles_gradient_accumulation = False

    def __init__(self, trainer: _Trainer) -> None:
        self._trainer = trainer
        self._lightning_optimizers: list[Any] = []  # `LightningModule.optimizers` returns these.
        self.optimizer_steps = 0
        self.backward_losses: list[Tensor] = []  # of the step that is under way
        self.loss: SelfSteppingLoss | None = None

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedAttributeError(f"self.trainer.strategy.{name} is not supported; do without it")

    @property
    def lightning_module(self) -> Any:
        return self._trainer.lightning_module

    @property
    def root_device(self) -> torch.device:
        return self.lightning_module.device  # type: ignore[no-any-return]

    def barrier(self, name: str | None = None) -> None:
        self._trainer.workers.gather(None)

    def broadcast(self, value: Any, src: int = 0) -> Any:
        return self._trainer.workers.gather(value)[src]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """As under Lightning, one worker gets its tensor back without a new axis."""
        workers = self._trainer.workers
        if workers.count == 1:
            return tensor
        if sync_grads:
            raise UsageError("all_gather(sync_grads=True) is not supported; use torch.distributed.nn.all_gather")
        return torch.stack(workers.gather(tensor.detach().cpu())).to(tensor.device)

    def reduce(self, value: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._trainer.workers.count == 1 or not isinstance(value, Tensor):
            return value
        reductions = {"mean": torch.mean, "avg": torch.mean, "sum": torch.sum, "max": torch.amax, "min": torch.amin}
        return reductions[str(reduce_op or "sum").lower().rpartition(".")[2]](self.all_gather(value), 0)  # type: ignore[operator]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._trainer.workers.gather(bool(decision))
        return bool(min(decisions) if all else max(decisions))

    def remove_checkpoint(self, path: str) -> None:
        self._trainer.note_removed(str(path))
        if self._trainer.workers.rank == 0:
            with suppress(FileNotFoundError):
                os.remove(path)

    # For a module that runs the backward pass or the optimizers itself.

    def backward(self, loss: Tensor, optimizer: Any, *arguments: Any, **options: Any) -> Tensor:
        self._trainer.call("on_before_backward", loss)
        with torch.autocast(loss.device.type, enabled=False):
            self.lightning_module.backward(loss, *arguments, **options)
        self._trainer.call("on_after_backward")
        self.backward_losses.append(loss.detach().mean())
        return loss.detach()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **options: Any) -> Any:
        def checked_closure() -> Any:
            result = closure()
            self._trainer.call("on_before_optimizer_step", optimizer)
            self._measure_gradients(optimizer)
            if self.lightning_module.automatic_optimization:
                self._trainer.clip(optimizer)
            return result

        result = optimizer.step(closure=checked_closure, **options)
        self.optimizer_steps += 1
        return result

    def _measure_gradients(self, optimizer: Optimizer) -> None:
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        if not (gradients and self.loss):
            return
        device = gradients[0].device
        squares = squared_norm(gradients) if device.type == "cpu" else squared_norm_on_device(gradients, device).item()
        if not math.isfinite(squares):
            step = self._trainer.step + 1
            raise TroubleError(f"a gradient is not finite at step {step}, and was not applied; try a lower lr")
        self.loss.squared_norm = (self.loss.squared_norm or 0.0) + squares
