"""The bookkeeping that follows each step."""

from typing import Any

from torch import Tensor

from trainer.core.errors import UsageError
from trainer.distributed.workers import Workers
from trainer.engines.engine import Engine
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.loss_curve import LossCurveLogger
from trainer.engines.step import Step, Update
from trainer.engines.step_values import StepValues
from trainer.scheduling.state import Counters


class StepRecorder:
    """Keeps up to date what hooks can read of the steps: the counters, losses, batch values and learning rates."""

    def __init__(
        self, step: Step, counters: Counters, losses: EpochLosses, values: StepValues, curve: LossCurveLogger | None
    ) -> None:
        self.counters = counters
        self.losses = losses
        self.values = values
        self._curve = curve
        self._squared_norm: float | Tensor | None = None  # None until an update of this step has had gradients
        self._optimizers = step.optimizers
        self._first_update = step.updates[0]
        self._publishers = {update.name: update.name for update in step.updates}  # the loss behind each `train.<name>`

    def record_gradients(self, squared_norm: float | Tensor) -> None:
        """Adds an update's gradients to those of the step that is under way."""
        self._squared_norm = squared_norm if self._squared_norm is None else self._squared_norm + squared_norm

    def record(self, loss: float | Tensor, samples: int, own_samples: int) -> None:
        """Counts a step that was made phase by phase."""
        self.losses.record(loss, self._squared_norm, own_samples)
        self._squared_norm = None
        self._advance(1, samples, own_samples)

    def most_fused(self, steps: int) -> int:
        """Limits a fused call to the curve's next point if that needs the loss's parts, known only at its end."""
        if self._curve and self.losses.parts:
            return min(steps, max(1, self._curve.next_step - self.counters.step))
        return steps

    def record_fused(
        self, steps: int, samples: int, own_samples: int, batch_size: int, parts: dict[str, Any], engine: Engine
    ) -> None:
        """Counts the steps that `engine` made in one fused call. `parts` are those of the last one's loss."""
        self.counters.has_learnt = True
        self.values.batch = {}
        self.values.fetch = engine.last_batch_value
        self.losses.record_fused(steps, own_samples, batch_size)
        if parts or self._first_update.name:
            self.record_parts(self._first_update, self.losses.at(self.counters.epoch_steps + steps - 1), parts)
        self._advance(steps, samples, own_samples)

    def _advance(self, steps: int, samples: int, own_samples: int) -> None:
        self.counters.count(steps, samples, own_samples)
        for optimizer in self._optimizers:
            if optimizer.factor:
                optimizer.set_step(self.counters.step)
        if self._curve and self.counters.step >= self._curve.next_step:
            self._curve.record()

    def record_parts(self, update: Update, loss: Any, parts: dict[str, Any]) -> None:
        """Publishes the loss, if it has a name, and each of the `parts` that it returned, as `train.<name>`."""
        for name in parts:
            publisher = self._publishers.setdefault(name, update.name)
            if publisher != update.name or name == update.name:
                raise UsageError(f"the losses {publisher} and {update.name} would both publish train.{name}; rename it")
        named_loss = {update.name: loss} if update.name else {}
        self.losses.record_parts(parts | named_loss)

    def synchronise(self) -> None:
        """Reads back the losses that are still on an accelerator, and logs those that belong to the curve."""
        self.losses.synchronise()
        if self._curve:
            self._curve.flush()

    def begin_epoch(self) -> None:
        if not self.counters.mid_epoch:
            self.losses.close_epoch()
        self.counters.begin_epoch()

    def end_epoch(self, workers: Workers) -> None:
        self.synchronise()
        self.losses.update_step_log()
        self.losses.average_over(workers)
        self.counters.end_epoch()
