"""Tries a copy of a torch scheduler, to see whether it was written for epochs and not for steps."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, OneCycleLR

from trainer import fork_rng

_MOST_STEPS = 4000  # A schedule that counts epochs is over long before this.
_NO_LEARNING = 0.02  # A rate below this share of the peak has all but ended learning.


def sign_of_epochs(
    scheduler: LRScheduler, rates: Sequence[tuple[float, float]], done: int, total: int, per_epoch: int
) -> str | None:
    """Says what would go wrong if `scheduler` were stepped after each batch, or returns None if nothing would.

    `rates` has each group's present and initial rate, and `done` of the run's `total` steps are made.
    """
    epochs = math.ceil(total / max(1, per_epoch))
    if per_epoch < 2 or epochs < 2 or done >= total:
        return None
    for each in _with_inner(scheduler):
        if isinstance(each, OneCycleLR) and each.total_steps < total:
            return f"would be over after {each.total_steps:,} of them"
        if isinstance(each, CosineAnnealingLR) and 2 * each.T_max < total and each.T_max**2 <= epochs * total:
            return f"would reach its lowest rate after {each.T_max:,} of them, and then rise and fall again"
    coming = _coming_rates(scheduler, rates, min(total - done, max(_MOST_STEPS, 4 * epochs)))
    if not coming:
        return None
    peak = max(*coming, sum(initial for _, initial in rates))
    middle = max(0, (len(coming) - done) // 2)
    if max(coming[middle:]) < _NO_LEARNING * peak:
        return f"would bring the rate down to {coming[middle] / peak:.2g} of its peak by step {done + middle + 1:,}"
    if done < epochs and len(set(coming[epochs - done :])) == 1 and coming[-1] <= peak / 2:
        return f"would make its last change to the rate within the first {epochs:,} of them"
    return None


def _with_inner(scheduler: LRScheduler) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _with_inner(inner)


def _coming_rates(scheduler: LRScheduler, rates: Sequence[tuple[float, float]], steps: int) -> list[float]:
    """The sum of the groups' rates in each of the next steps. It is empty if the scheduler cannot be copied."""
    optimizer = copy.copy(scheduler.optimizer)
    groups = [group | {"lr": rate} for group, (rate, _) in zip(optimizer.param_groups, rates, strict=False)]
    optimizer.param_groups = groups
    try:
        twin = copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})
    except (TypeError, RuntimeError):  # a user's scheduler may hold a lock, a file or a result of autograd
        return []
    coming = []
    with fork_rng(), warnings.catch_warnings(action="ignore"):  # torch would miss the optimizer's steps
        for _ in range(steps):
            coming.append(sum(float(group["lr"]) for group in groups))
            twin.step()
    return coming
