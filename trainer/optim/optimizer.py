"""A torch optimizer as part of a run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainer.core.errors import UsageError
from trainer.core.names import counted
from trainer.optim.clipping import clip_gradients
from trainer.optim.closures import reads_loss, step_with_closure
from trainer.optim.fused_skip import can_skip_on_device, fused_with_skip
from trainer.optim.phases import Phase
from trainer.optim.schedules import Factor, Schedule
from trainer.optim.state import parameters_of
from trainer.registry.learning_rates import LearningRates
from trainer.registry.nodes import Entry
from trainer.registry.optimizers import Clipping, optimizer_entries
from trainer.scheduling.intervals import interval


class ScheduledOptimizer:
    """The user's `optimizer`, with its rates, its schedule and its clipping."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule | None = None, name: str = "default") -> None:
        self.name = name
        self.optimizer = optimizer
        self.period = 1  # It is stepped once in this many steps.
        self.phase = Phase()
        self.rates = LearningRates(optimizer)
        self.clipping = Clipping()
        self.schedule = schedule
        self.factor: Factor | None = None  # the schedule, once the run's length is known

    def entries(self) -> dict[str, Any]:
        every = Entry(lambda: counted(self.period, "step"), self.set_every, str, lambda: ("setting",))
        return {"every": every} | self.phase.entries() | optimizer_entries(self.optimizer, self.rates, self.clipping)

    def set_every(self, text: str) -> None:
        size, unit, _ = interval(text, events=True)
        if unit != "steps":
            raise UsageError(f'every = {text!r}: an optimizer\'s is counted in steps, such as "5 steps"')
        self.period = int(size)

    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    def set_length(self, total_steps: int | None, steps_per_epoch: int | None, shift: int) -> None:
        self.factor = self.schedule.for_length(total_steps, steps_per_epoch, shift) if self.schedule else None

    def set_step(self, step: int) -> None:
        """Sets the learning rates for the update that follows `step` finished steps."""
        self.rates.set_factor(self.factor(step) if self.factor else 1.0)

    def lr_at(self, step: int) -> float:
        """Returns the first group's learning rate after `step` finished steps, without setting it."""
        rate = self.rates.before_factor()[0]
        return rate * self.factor(step) if self.factor else rate

    def step(self, loss: Tensor, closure: Callable[[], Tensor], skip: Tensor | None) -> None:
        """Clips the gradients of `loss`, and updates the weights. `closure` computes both again, as for LBFGS.

        A true `skip` cancels the update if the optimizer `can_skip_on_device`. Otherwise it must be false or None.
        """
        if self.clipping:
            clip_gradients(self.parameters(), self.clipping)
        if skip is not None and can_skip_on_device(self.optimizer):
            with fused_with_skip(self.optimizer, skip):
                self._step(loss, closure)
        else:
            self._step(loss, closure)

    def _step(self, loss: Tensor, closure: Callable[[], Tensor]) -> None:
        if not reads_loss(self.optimizer):
            self.optimizer.step()
            return

        def clipping_closure() -> Tensor:
            new_loss = closure()
            if self.clipping:
                clip_gradients(self.parameters(), self.clipping)
            return new_loss

        step_with_closure(self.optimizer, self.parameters(), loss, clipping_closure)
