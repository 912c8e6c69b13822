"""Learning-rate schedules: each gives the factor on the base rate for a step."""

import math
from collections.abc import Callable

from trainer.core.arguments import NonNegative, Share, checked
from trainer.core.errors import UsageError
from trainer.scheduling.intervals import Interval, interval

Factor = Callable[[int], float]  # of the number of finished steps


def _length(text: str) -> Interval:
    length = interval(text)
    if length.unit == "seconds":
        raise UsageError(f"a schedule is counted in steps or epochs, not {text!r}")
    return length


def _steps(length: Interval, per_epoch: int | None) -> int:
    if length.unit == "epochs" and per_epoch is None:
        raise UsageError(f"the data has no length, so give the schedule {length.text!r} in steps")
    return int(length.size) * (per_epoch or 1 if length.unit == "epochs" else 1)


class Schedule:
    """A constant rate after a linear `warmup`. A subclass overrides `factor`."""

    needs_total = False

    def __init__(self, warmup: str = "0 steps") -> None:
        self._warmup = _length(warmup)

    def factor(self, step: int, total: int) -> float:
        """For the update after `step` others, of `total`. Both leave out the warm-up."""
        return 1.0

    def bound(self, total: int | None, per_epoch: int | None) -> Factor:
        if total is None and self.needs_total:
            raise UsageError("this schedule needs the run's length; give steps, not epochs")
        warmup, factor = _steps(self._warmup, per_epoch), self.factor
        rest = max(1, (total or 0) - warmup)
        return lambda step: (step + 1) / warmup if step < warmup else factor(step - warmup, rest)


class Warmup(Schedule):
    def __init__(self, warmup: str) -> None:
        super().__init__(warmup)


class Step(Schedule):
    """Multiplies the rate by `gamma` after `every` so many steps or epochs."""

    @checked
    def __init__(self, every: str, gamma: NonNegative = 0.1, warmup: str = "0 steps") -> None:
        super().__init__(warmup)
        self._every, self._gamma = _length(every), gamma

    def bound(self, total: int | None, per_epoch: int | None) -> Factor:
        period, warming = max(1, _steps(self._every, per_epoch)), super().bound(total, per_epoch)
        return lambda step: warming(step) * self._gamma ** (step // period)


def _ease(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1.0))) / 2


class Cosine(Schedule):
    """Half a cosine wave from the base rate down to `floor` times it."""

    needs_total = True

    @checked
    def __init__(self, warmup: str = "0 steps", floor: Share = 0.0) -> None:
        super().__init__(warmup)
        self._floor = floor

    def factor(self, step: int, total: int) -> float:
        return _ease(1.0, self._floor, step / total)


class OneCycle(Schedule):
    """Rises from `start` times the base rate to it over the share `rise`, then falls to `end`."""

    needs_total = True

    @checked
    def __init__(self, rise: Share = 0.3, start: Share = 0.04, end: Share = 4e-6) -> None:
        super().__init__()
        self._rise, self._start, self._end = rise, start, end

    def factor(self, step: int, total: int) -> float:
        peak = self._rise * total - 1
        if step < peak:
            return _ease(self._start, 1.0, step / peak)
        return _ease(1.0, self._end, (step - peak) / max(total - 1 - peak, 1e-9))


class FunctionSchedule(Schedule):
    needs_total = True

    def __init__(self, function: Callable[[int, int], float]) -> None:
        super().__init__()
        self._function = function

    def factor(self, step: int, total: int) -> float:
        return float(self._function(step, total))
