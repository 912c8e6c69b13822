"""Learning-rate schedules. Each is a pure function from the step to a factor on the base rate.

So they have no state to save, and the native engine can work out the rates of many steps before one call. Torch's
schedulers have state and must be stepped, so they run as a hook, `TorchSchedule`. Both kinds act only through
`LearningRates`, which is what writes to the optimizer.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainer.core.arguments import NonNegative, Proportion, checked
from trainer.core.errors import UsageError
from trainer.scheduling.intervals import Interval, interval

Factor = Callable[[int], float]  # takes the number of finished steps
_NEEDS_LENGTH = "this schedule needs the run's length; give steps, or epochs of data that has a length"
_LATE_STEP = 10**9  # A function may use the total only after its warm-up.


def _parse_length(text: str) -> Interval:
    length = interval(text)
    if length.unit == "seconds":
        raise UsageError(f"a schedule is counted in steps or epochs, not {text!r}")
    return length


def _in_steps(length: Interval, per_epoch: int | None) -> int:
    if length.unit != "epochs":
        return int(length.size)
    if per_epoch is None:
        raise UsageError(f"the data has no length, so give the schedule {length.text!r} in steps")
    return int(length.size) * (per_epoch or 1)


class Schedule:
    """A constant rate after a linear `warmup`. A subclass overrides `factor`."""

    needs_total = False

    def __init__(self, warmup: str = "0 steps") -> None:
        self._warmup = _parse_length(warmup)

    def factor(self, step: int, total: int) -> float:
        """Returns the factor after `step` of `total` steps are finished. Neither number counts the warm-up."""
        return 1.0

    def for_length(self, total: int | None, per_epoch: int | None, shift: int) -> Factor:
        """Returns the whole schedule, with its warm-up, for a run of `total` steps with `per_epoch` in an epoch.

        What is counted in epochs is `shift` steps ahead, if earlier epochs had another number of steps.
        """
        if total is None and self.needs_total:
            raise UsageError(_NEEDS_LENGTH)
        warmup = _in_steps(self._warmup, per_epoch)
        factor = self.factor
        start = -shift if self._warmup.unit == "epochs" else 0
        end = start + warmup
        rest = max(1, (total or 0) - end)
        return lambda step: (step - start + 1) / warmup if start <= step < end else factor(step - end, rest)


class Warmup(Schedule):
    """The constant schedule, with `warmup` as a required argument."""

    def __init__(self, warmup: str) -> None:
        super().__init__(warmup)


class StepDecay(Schedule):
    """Multiplies the rate by `gamma` after `every` so many steps or epochs."""

    @checked
    def __init__(self, every: str, gamma: NonNegative = 0.1, warmup: str = "0 steps") -> None:
        super().__init__(warmup)
        self._every = _parse_length(every)
        self._gamma = gamma

    def for_length(self, total: int | None, per_epoch: int | None, shift: int) -> Factor:
        period = max(1, _in_steps(self._every, per_epoch))
        warmup_factor = super().for_length(total, per_epoch, shift)
        start = -shift if self._every.unit == "epochs" else 0
        return lambda step: warmup_factor(step) * self._gamma ** (max(0, step - start) // period)


def _cosine_anneal(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1.0))) / 2


class Cosine(Schedule):
    """Half a cosine wave from the base rate down to `floor` times it."""

    needs_total = True

    @checked
    def __init__(self, warmup: str = "0 steps", floor: Proportion = 0.0) -> None:
        super().__init__(warmup)
        self._floor = floor

    def factor(self, step: int, total: int) -> float:
        return _cosine_anneal(1.0, self._floor, step / total)


class OneCycle(Schedule):
    """Rises from `start` times the base rate to it over the share `rise`, then falls to `end`."""

    needs_total = True

    @checked
    def __init__(self, rise: Proportion = 0.3, start: Proportion = 0.04, end: Proportion = 4e-6) -> None:
        super().__init__()
        self._rise = rise
        self._start = start
        self._end = end

    def factor(self, step: int, total: int) -> float:
        peak = self._rise * total - 1
        if step < peak:
            return _cosine_anneal(self._start, 1.0, step / peak)
        return _cosine_anneal(1.0, self._end, (step - peak) / max(total - 1 - peak, 1e-9))


class FunctionSchedule(Schedule):
    """A schedule that the user gives as a function of `(step, total)`. The total is None if it is not known."""

    def __init__(self, function: Callable[[int, int], float]) -> None:
        super().__init__()
        self._function = function

    def for_length(self, total: int | None, per_epoch: int | None, shift: int) -> Factor:
        function: Any = self._function
        for step in (0, _LATE_STEP) if total is None else ():
            try:
                with suppress(LookupError, ArithmeticError, ValueError):  # It may have no value for so late a step.
                    function(step, None)
            except TypeError as error:
                raise UsageError(_NEEDS_LENGTH) from error
        given = None if total is None else max(1, total)
        return lambda step: float(function(step, given))
