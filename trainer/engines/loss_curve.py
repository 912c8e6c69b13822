"""Logs the loss and the learning rate often enough to plot them, without cutting a run of fused steps short."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.logged_steps import next_logged_step
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.scheduling.state import Counters
from trainer.storage.metrics import MetricsLog


class _Point(NamedTuple):
    step: int
    position: int  # of the step in its epoch
    values: dict[str, Any]  # all but the loss, which may still be on an accelerator


class LossCurveLogger:
    def __init__(
        self, log: MetricsLog, counters: Counters, losses: EpochLosses, optimizers: Sequence[ScheduledOptimizer]
    ) -> None:
        self._log = log
        self._counters = counters
        self._losses = losses
        self._optimizers = {"optimizer.current_lr": optimizers[0]}  # by the key that their rate is logged under
        if len(optimizers) > 1:
            self._optimizers |= {f"optimizers.{each.name}.current_lr": each for each in optimizers}
        self._pending: list[_Point] = []
        self.next_step = next_logged_step(counters.step)

    def record(self) -> None:
        """Adds a point for each step that is due among those that have just been counted."""
        counters = self._counters
        parts = {f"train.{name}": value for name, value in self._losses.parts.items()}
        while (step := self.next_step) <= counters.step:
            rates = {key: optimizer.lr_at(step) for key, optimizer in self._optimizers.items()}
            position = counters.epoch_steps - 1 - (counters.step - step)
            self._pending.append(_Point(step, position, parts | rates))
            self.next_step = next_logged_step(step)
        if not self._losses.has_pending:
            self.flush()

    def flush(self) -> None:
        """Writes the pending points to the log. Their losses must have been read back from the device."""
        for step, position, values in self._pending:
            measured = {f"train.{name}": each for name, each in self._losses.measures(step, position).items()}
            self._log.add(step, self._counters.epoch, {"train.loss": self._losses.at(position)} | measured | values)
        self._pending.clear()
