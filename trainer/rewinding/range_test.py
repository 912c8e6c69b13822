"""Tries ever higher learning rates for a step each, and then takes those steps back."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.core.errors import TroubleError, UsageError
from trainer.registry.tree import Registry
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.training.length import RunLength
from trainer.training.scratch_runs import check_repeatable, scratch_run
from trainer.training.session import Session

_SMOOTHED_SHARE = 0.04  # of the steps, on each side of a point
_BLOW_UP = 4  # times the first loss, at which the test ends
_SAFETY = 10  # The loss lags behind the rate, so the best one is well below that of the lowest loss.
_LINES = 24
_BAR_WIDTH = 50


@dataclass(frozen=True)
class RateCurve:
    """The smoothed loss at each rate that was tried. Printing it draws the curve."""

    rates: list[float]
    losses: list[float]
    suggestion: float | None  # None if the loss did not fall at any rate

    def __str__(self) -> str:
        lines = [f"{'rate':>8}  {'loss':>9}"]
        low = min(self.losses, default=0.0)
        high = (
            low + 1.5 * (self.losses[0] - low)
            if self.losses and self.losses[0] > low
            else max(self.losses, default=0.0)
        )
        places = sorted(set(np.linspace(0, len(self.rates) - 1, min(_LINES, len(self.rates))).round().astype(int)))
        near = self.suggestion and min(
            places, key=lambda each: abs(math.log(self.rates[each] / (self.suggestion or 1)))
        )
        for place in places:
            loss = self.losses[place]
            bar = "#" * (1 + round(_BAR_WIDTH * min(1, (loss - low) / (high - low or 1))))
            mark = "  <- near the suggestion" if self.suggestion and place == near else ""
            lines.append(f"{self.rates[place]:8.1e}  {loss:9.4g}  {bar}{mark}")
        if self.suggestion is None:
            return "\n".join(
                [*lines, "The loss did not fall by more than its noise; try more steps, or check the data."]
            )
        return "\n".join([*lines, f"Suggested: lr = {self.suggestion:.2g}, a tenth of the rate with the lowest loss."])


def find_lr(session: Session, lowest: float, highest: float, steps: int) -> RateCurve:
    """The rates are the first optimizer's. Other optimizers and groups keep their ratios to it."""
    if not lowest < highest:
        raise UsageError(f"the lowest rate, {lowest:g}, must be below the highest, {highest:g}")
    check_repeatable(session, "a range test", _is_part_of_training)
    rates = np.geomspace(lowest, highest, steps).tolist()
    optimizers = session.step.optimizers
    bases = [each.rates.base() for each in optimizers]
    ratios = [base / bases[0] if bases[0] else 1.0 for base in bases]
    losses: list[float] = []

    def next_rate(registry: Registry) -> None:
        if registry["run.step"]:
            losses.append(float(np.mean(session.workers.gather(registry["train.loss"]))))
            if min(losses[-3:]) > losses[0] + (_BLOW_UP - 1) * abs(losses[0]):
                registry["run.stop_reason"] = "the loss has blown up"
        set_rate(registry)

    def set_rate(registry: Registry) -> None:
        for optimizer, ratio in zip(optimizers, ratios, strict=True):
            optimizer.factor = None
            optimizer.rates.set_factor(1.0)
            for group in range(len(optimizer.optimizer.param_groups)):
                optimizer.rates.set_scheduled(group, None)
            optimizer.rates.set_base(ratio * rates[min(registry["run.step"], steps - 1)])

    with scratch_run(session, _is_part_of_training, needs_all=True) as scratch:
        if scratch.hooks.names():  # One of them may set a rate, as a warm-up does.
            scratch.hooks.add(set_rate, "range_test_rate", every="1 step", phase="gradients", priority=99)
        scratch.hooks.add(next_rate, "range_test", every=("start", "1 step"), scope="together", reads="train.loss")
        with suppress(TroubleError), scratch.training(RunLength(steps, math.inf), steps, None):
            pass
        if not losses:
            raise UsageError("the first step's loss or gradient is not finite at any rate; check the data and the loss")
    return _curve_of(rates[: len(losses)], np.array(losses), max(1, round(_SMOOTHED_SHARE * steps)))


def _is_part_of_training(hook: ScheduledHook) -> bool:
    """Returns whether it runs inside a step, as an augmentation does, or prepares an epoch, as by collecting data."""
    options = hook.options
    prepares_epoch = [each.unit for each in options.every] == ["epoch start"]
    needs_scores = any(key.startswith("scores.") for key in options.reads)
    return options.phase != "update" or (prepares_epoch and not needs_scores)


def _curve_of(rates: list[float], losses: NDArray[np.float64], reach: int) -> RateCurve:
    smoothed = np.array([np.median(losses[max(0, place - reach) : place + reach + 1]) for place in range(len(losses))])
    best = int(smoothed.argmin())
    start = losses[: 2 * reach + 1]
    noise = (
        np.median(np.abs(np.diff(losses[max(0, best - 2 * reach) : best + 2 * reach + 2]))) if len(losses) > 1 else 0
    )
    has_fallen = smoothed[best] < np.median(start) - 1.5 * max(start.std(), noise)
    return RateCurve(rates, smoothed.tolist(), float(f"{rates[best] / _SAFETY:.2g}") if has_fallen else None)
