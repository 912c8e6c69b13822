"""Logs the loss and the rate often enough for a curve, without cutting a run of fused steps short."""

from collections.abc import Sequence
from typing import Any

from trainer.engines.epoch_losses import EpochLosses
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.scheduling.state import Counters
from trainer.storage.metrics import MetricsLog

# Up to which step, and how many steps apart. It depends on nothing else, so a resumed or lengthened run agrees.
_STRIDES = ((20, 1), (100, 5), (500, 20), (2000, 50), (20_000, 100), (200_000, 250))
_WIDEST = 1000
SHORT_EPOCH = 10  # steps, up to which the line at each epoch's end makes the curve


def next_logged(step: int) -> int:
    stride = next((stride for last, stride in _STRIDES if step < last), _WIDEST)
    return step + stride - step % stride


class Curve:
    def __init__(
        self, log: MetricsLog, counters: Counters, losses: EpochLosses, optimizers: Sequence[ScheduledOptimizer]
    ) -> None:
        self._log, self._counters, self._losses = log, counters, losses
        self._rates = {"optimizer.current_lr": optimizers[0]}
        self._rates |= {f"optimizers.{each.name}.current_lr": each for each in optimizers if len(optimizers) > 1}
        self._noted: list[tuple[int, int, dict[str, Any]]] = []  # the step, its place in the epoch, its other values
        self.due = next_logged(counters.step)

    def note(self) -> None:
        """Of the steps that have just been counted."""
        counters = self._counters
        parts = {f"train.{name}": value for name, value in self._losses.parts.items()}
        bases = [(key, each.rates.before_factor()[0], each.factor) for key, each in self._rates.items()]
        while (step := self.due) <= counters.step:
            rates = {key: base * factor(step) if factor else base for key, base, factor in bases}
            self._noted.append((step, counters.epoch_steps - 1 - (counters.step - step), parts | rates))
            self.due = next_logged(step)
        if not self._losses.is_behind:
            self.write()

    def write(self) -> None:
        """Once the losses have come from the device."""
        for step, position, values in self._noted:
            self._log.add(step, self._counters.epoch, {"train.loss": self._losses.at(position)} | values)
        self._noted.clear()
