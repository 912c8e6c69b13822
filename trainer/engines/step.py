"""What one training step consists of. `stepper.py` and `updater.py` carry it out."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer.distributed.strategies import Strategy
from trainer.networks.objective import Objective, inspecting
from trainer.optim.optimizer import ScheduledOptimizer

_AUTOCAST_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class PrecisionPolicy:
    name: str
    device: torch.device

    def autocast(self) -> torch.autocast:
        dtype = _AUTOCAST_DTYPES.get(self.name, torch.bfloat16)
        return torch.autocast(self.device.type, dtype, enabled=self.name in _AUTOCAST_DTYPES)


@dataclass(frozen=True)
class Update:
    """One forward and backward pass over the step's batches, and the optimizers that use its gradients."""

    objective: Objective
    optimizers: tuple[ScheduledOptimizer, ...]
    name: str = ""  # the name of its loss, if the user gave it one

    def parameters(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in optimizer.parameters()]

    def due_at(self, step: int, epoch: int) -> "Update":
        """Returns this update with only the optimizers that are due after so many finished steps and epochs."""
        due = tuple(
            each for each in self.optimizers if (step + 1) % each.period == 0 and each.phase.includes(step, epoch)
        )
        return self if len(due) == len(self.optimizers) else Update(self.objective, due, self.name)


@dataclass(frozen=True)
class Step:
    """The description of a training step, whose `updates` are made in order on the same batches."""

    network: nn.Module
    updates: tuple[Update, ...]
    precision: PrecisionPolicy
    strategy: Strategy
    compile: bool

    @property
    def optimizers(self) -> list[ScheduledOptimizer]:
        return [optimizer for update in self.updates for optimizer in update.optimizers]

    def inspecting(self) -> AbstractContextManager[None]:
        """Returns the context for passes that only look at the network and the losses."""
        return inspecting(self.network, [update.objective for update in self.updates])
