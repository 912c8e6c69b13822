"""Tries a copy of a torch scheduler, to see whether it was written for epochs and not for steps."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, OneCycleLR

from trainer import fork_rng

_MAX_STEPS = 4000  # A schedule that counts epochs is over long before this.
_NEGLIGIBLE_SHARE = 0.02  # A rate below this share of the peak has all but ended learning.


def per_step_symptom(
    scheduler: LRScheduler, rates: Sequence[tuple[float, float]], done: int, total: int, per_epoch: int
) -> str | None:
    """Says what would go wrong if `scheduler` were stepped after each batch, or returns None if nothing would.

    `rates` has each group's present and initial rate, and `done` of the run's `total` steps have been made.
    """
    epochs = math.ceil(total / max(1, per_epoch))
    if per_epoch < 2 or epochs < 2 or done >= total:
        return None
    for each in _with_nested(scheduler):
        if isinstance(each, OneCycleLR) and each.total_steps < total:
            return f"would be over after {each.total_steps:,} of them"
        if isinstance(each, CosineAnnealingLR) and 2 * each.T_max < total and each.T_max**2 <= epochs * total:
            return f"would reach its lowest rate after {each.T_max:,} of them, and then rise and fall again"
    future = _future_rates(scheduler, rates, min(total - done, max(_MAX_STEPS, 4 * epochs)))
    if not future:
        return None
    # The initial rate stands for a peak that is past. It may be none, since LambdaLR often multiplies a rate of 1.
    peak = max(*future, sum(initial for _, initial in rates) if done else 0.0)
    middle = max(0, (len(future) - done) // 2)
    if max(future[middle:]) < _NEGLIGIBLE_SHARE * peak:
        return f"would bring the rate down to {future[middle] / peak:.2g} of its peak by step {done + middle + 1:,}"
    if done < epochs and len(set(future[epochs - done :])) == 1 and future[-1] <= peak / 2:
        return f"would make its last change to the rate within the first {epochs:,} of them"
    return None


def _with_nested(scheduler: LRScheduler) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _with_nested(inner)


def _future_rates(scheduler: LRScheduler, rates: Sequence[tuple[float, float]], steps: int) -> list[float]:
    """Returns the sum of the groups' rates in each of the next steps, or [] if the scheduler cannot be copied."""
    optimizer = copy.copy(scheduler.optimizer)
    groups = [group | {"lr": rate} for group, (rate, _) in zip(optimizer.param_groups, rates, strict=False)]
    optimizer.param_groups = groups
    try:
        clone = copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})
    except (TypeError, RuntimeError):  # A user's scheduler may hold a lock, a file or a result of autograd.
        return []
    future = []
    with fork_rng(), warnings.catch_warnings(action="ignore"):  # Torch would warn that no optimizer has stepped.
        for _ in range(steps):
            future.append(sum(float(group["lr"]) for group in groups))
            clone.step()
    return future
