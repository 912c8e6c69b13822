"""The length of a run, which its learning-rate schedules depend on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainer.data.batching.batchers import Batcher
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.scheduling.state import Counters


@dataclass(frozen=True)
class RunLength:
    """The totals at which a run ends, whichever comes first. A limit that was not given is infinite."""

    steps: float
    epochs: float

    @classmethod
    def from_list(cls, limits: Sequence[int | None]) -> "RunLength":
        steps, epochs = (math.inf if each is None else each for each in limits)
        return cls(steps, epochs)

    def as_list(self) -> list[int | None]:
        """Returns the limits as the journal has them."""
        return [None if each == math.inf else int(each) for each in (self.steps, self.epochs)]

    def apply(self, counters: Counters, batcher: Batcher, optimizers: Iterable[ScheduledOptimizer]) -> None:
        """Writes the totals into the counters, and moves each schedule to the current step of a run this long."""
        steps_per_epoch = batcher.steps_after(0)
        total_steps = self.steps
        if steps_per_epoch is not None and self.epochs < math.inf:
            total_steps = min(total_steps, self._step_at_last_epoch_end(counters, batcher, steps_per_epoch))
        counters.total_steps = int(total_steps) if total_steps < math.inf else None
        counters.total_epochs = int(self.epochs) if self.epochs < math.inf else None
        if counters.step and steps_per_epoch and counters.steps_per_epoch not in (None, steps_per_epoch):
            finished = (counters.epoch + 1) * steps_per_epoch - _steps_left_in_epoch(counters, batcher, steps_per_epoch)
            counters.step_shift = finished - counters.step
        counters.steps_per_epoch = steps_per_epoch
        for optimizer in optimizers:
            optimizer.set_length(counters.total_steps, steps_per_epoch, counters.step_shift)
            optimizer.set_step(counters.step)

    def _step_at_last_epoch_end(self, counters: Counters, batcher: Batcher, steps_per_epoch: int) -> float:
        left_in_epoch = _steps_left_in_epoch(counters, batcher, steps_per_epoch)
        later_epochs = self.epochs - counters.epoch - 1
        return counters.step + max(0, left_in_epoch + later_epochs * steps_per_epoch - counters.drops)

    def find_problem(self, counters: Counters, resume: bool) -> str | None:
        """Returns a message if the run is past this length or, unless it resumes, has reached it already."""
        if counters.step > self.steps or counters.epochs > self.epochs:
            return (
                f"the run is already at step {counters.step:,} and epoch {counters.epoch:,}, past the length given; "
                "epochs and steps are totals, so raise them"
            )
        if resume or not counters.step:
            return None
        if counters.step == self.steps:
            doubled = f"steps={2 * self.steps:.0f}"
        elif counters.epochs == self.epochs:
            doubled = f"epochs={2 * self.epochs:.0f}"
        else:
            return None
        return f"the run has that length already; epochs and steps are totals, so for as much again, fit({doubled})"


def _steps_left_in_epoch(counters: Counters, batcher: Batcher, steps_per_epoch: int) -> int:
    left = batcher.steps_after(counters.epoch_samples) if counters.mid_epoch else steps_per_epoch
    return steps_per_epoch - counters.epoch_steps if left is None else left
