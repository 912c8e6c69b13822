"""Logs the loss and the learning rate often enough to plot them, without cutting a run of fused steps short."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.engines.epoch_losses import EpochLosses
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.scheduling.state import Counters
from trainer.storage.metrics import MetricsLog

# Each pair is a last step, and how many steps apart the points are up to it. The spacing depends on nothing else,
# so a resumed or lengthened run logs the same steps.
_STRIDES = ((20, 1), (100, 5), (500, 20), (2000, 50), (20_000, 100), (200_000, 250))
_MAX_STRIDE = 1000
SHORT_EPOCH = 10  # With epochs of at most this many steps, the line that is logged at each one's end is enough.


def _next_logged_step(step: int) -> int:
    stride = next((stride for last, stride in _STRIDES if step < last), _MAX_STRIDE)
    return step + stride - step % stride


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
        self.next_step = _next_logged_step(counters.step)

    def record(self) -> None:
        """Adds a point for each step that is due among those that have just been counted."""
        counters = self._counters
        parts = {f"train.{name}": value for name, value in self._losses.parts.items()}
        while (step := self.next_step) <= counters.step:
            rates = {key: optimizer.lr_at(step) for key, optimizer in self._optimizers.items()}
            position = counters.epoch_steps - 1 - (counters.step - step)
            self._pending.append(_Point(step, position, parts | rates))
            self.next_step = _next_logged_step(step)
        if not self._losses.has_pending:
            self.flush()

    def flush(self) -> None:
        """Writes the pending points to the log. Their losses must have been read back from the device."""
        for step, position, values in self._pending:
            self._log.add(step, self._counters.epoch, {"train.loss": self._losses.at(position)} | values)
        self._pending.clear()
