"""The greedy soup of Wortsman et al., 2022."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from torch import nn

from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.mergers.compatibility import check_modules
from trainer.mergers.interpolation import AverageMerger
from trainer.scheduling.best_value import BestValue


def greedy_soup(
    networks: Sequence[nn.Module], score: Callable[[nn.Module], float], mode: Literal["max", "min"] = "max"
) -> tuple[nn.Module, list[int]]:
    """Starts from the best network, and averages each next best in only if `score` improves.

    Returns a new network and the positions of those in it. None of `networks` is changed.
    """
    if mode not in ("max", "min") or not networks:
        raise UsageError('a soup needs at least one network, and mode "max" or "min"')
    check_modules(networks[0], networks[1:], [], None)
    scores = [float(score(network)) for network in networks]
    candidates = [position for position, value in enumerate(scores) if not math.isnan(value)]
    if not candidates:
        raise UsageError("every network scores NaN")
    first, *rest = sorted(candidates, key=lambda position: scores[position], reverse=mode == "max")
    soup = copy_of(networks[first])
    kept = [first]
    best = BestValue(mode, scores[first])
    for position in rest:
        trial = copy_of(networks[position])
        # Mismatches are allowed, because even a mean of LoRA factors is welcome if it scores better.
        AverageMerger().add_entry("layers.**").merge(trial, *(networks[i] for i in kept), allow_mismatch=True)
        if best.update(float(score(trial))):
            soup = trial
            kept.append(position)
    return soup, kept
