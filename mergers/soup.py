"""The greedy soup of Wortsman et al., 2022."""

from collections.abc import Callable, Sequence
from typing import Literal

from torch import nn

from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.mergers.basic import AverageMerger
from trainer.mergers.mismatches import check_modules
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
    scores = {i: value for i, network in enumerate(networks) if (value := float(score(network))) == value}
    if not scores:
        raise UsageError("every network scores NaN")
    first, *rest = sorted(scores, key=scores.__getitem__, reverse=mode == "max")
    soup, kept, best = copy_of(networks[first]), [first], BestValue(mode, scores[first])
    for position in rest:
        trial = copy_of(networks[position])  # the mean of an adapter's factors is welcome if it scores better
        AverageMerger().add_entry("layers.**").merge(trial, *(networks[i] for i in kept), allow_mismatch=True)
        if best.update(float(score(trial))):
            soup = trial
            kept.append(position)
    return soup, kept
