"""A torch optimizer as part of a run."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainer.core.errors import UsageError
from trainer.core.names import counted
from trainer.optim.schedules import Factor, Schedule
from trainer.optim.skipping import can_skip, fused
from trainer.optim.stepping import clip, step
from trainer.registry.nodes import Entry
from trainer.registry.optimizers import Clipping, optimizer_entries
from trainer.registry.rates import LearningRates
from trainer.scheduling.intervals import interval


class ScheduledOptimizer:
    """The user's `optimizer`, with its rates, its schedule and its clipping."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule | None = None, name: str = "default") -> None:
        self.name, self.period = name, 1  # it is stepped once in `period` steps
        self.optimizer, self._schedule = optimizer, schedule
        self.rates, self.clipping = LearningRates(optimizer), Clipping()
        self.factor: Factor | None = None  # the schedule, once the run's length is known

    def entries(self) -> dict[str, Any]:
        every = Entry(lambda: counted(self.period, "step"), self.set_every, str, lambda: ("setting",))
        return {"every": every} | optimizer_entries(self.optimizer, self.rates, self.clipping)

    def set_every(self, text: str) -> None:
        size, unit, _ = interval(text, events=True)
        if unit != "steps":
            raise UsageError(f'every = {text!r}: an optimizer\'s is counted in steps, such as "5 steps"')
        self.period = int(size)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def set_length(self, total_steps: int | None, steps_per_epoch: int | None) -> None:
        self.factor = self._schedule.bound(total_steps, steps_per_epoch) if self._schedule else None

    def move_to(self, step: int) -> None:
        """Puts the rates for the update after `step` in force."""
        self.rates.set_factor(self.factor(step) if self.factor else 1.0)

    def step(self, loss: Tensor, recompute: Callable[[], Tensor], skip: Tensor | None) -> None:
        """Clips the gradients of `loss`, and updates. An optimizer such as LBFGS has them made again.

        On an accelerator, `skip` calls the update off if the optimizer `can_skip`. Otherwise it is known to be false.
        """

        def clipped(value: Tensor) -> Tensor:
            if self.clipping:
                clip(self.parameters(), self.clipping)
            return value

        with fused(self.optimizer, skip) if skip is not None and can_skip(self.optimizer) else nullcontext():
            step(self.optimizer, self.parameters, clipped(loss), lambda: clipped(recompute()))
