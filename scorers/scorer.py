"""The class that users subclass, and what the built-in scorers share."""

import functools
from typing import Any, Self

import torch
from torch import Tensor


class RunThreshold(float):
    """The run's threshold, as opposed to one that a scorer has set for itself."""


class Scorer:
    """Accumulates a score over the batches of a validation run.

    `compute` gives a number, a tensor, or a dict of them: `{"": a, "top3": b}` is published as
    `<name>` and `<name>_top3`.
    """

    raw = False  # whether it gets the network's own output, and not that after the loss's link
    class_axis: int | None = None  # by default the loss's, or the last when used alone
    ignore_index = -100  # the label that the loss leaves out, filled in from it
    link = "none"  # what the predictions have been through, filled in from the loss
    sample_weights: Tensor | None = None  # of the rows that `update` is given, if they have any
    threshold: float = RunThreshold(0.5)  # above which the second of two classes is predicted

    def reset(self) -> None:
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        raise NotImplementedError

    def compute(self) -> Any:
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Takes in another worker's batches. Needed only with several workers."""
        raise NotImplementedError


def weights_for(scorer: Scorer, rows: int, like: Tensor) -> Tensor:
    """A weight for each of `rows`, of which a sample may have several. Without weights, integers."""
    if (weights := scorer.sample_weights) is None:
        return torch.ones(rows, dtype=torch.int64, device=like.device)
    return weights.to(like.device, torch.float64).repeat_interleave(rows // max(1, len(weights)))


class Summing(Scorer):
    """A scorer whose state is some sums over batches."""

    def reset(self) -> None:
        vars(self).pop("_totals", None)

    @functools.cached_property
    def _totals(self) -> dict[str, Tensor]:
        return {}

    def _add(self, **amounts: Tensor) -> None:
        for name, amount in amounts.items():
            old = self._totals.get(name)
            self._totals[name] = amount if old is None else old + amount.to(old.device)

    def merge(self, other: Self) -> None:
        self._add(**other._totals)
