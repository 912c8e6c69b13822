"""The `Scorer` base class, and what the built-in scorers share."""

import functools
from typing import Any, Self

import torch
from torch import Tensor


class RunThreshold(float):
    """A threshold that comes from the run, as opposed to one that a scorer has set for itself."""


class Scorer:
    """Accumulates a score over the batches of a validation run.

    `compute` gives a number, a tensor, or a dict of them: `{"": a, "top3": b}` is published as
    `<name>` and `<name>_top3`.
    """

    raw = False  # If true, it gets the network's own output, before the loss's link (such as softmax) is applied.
    class_axis: int | None = None  # By default it is the loss's, or the last axis if the scorer is used alone.
    ignore_index = -100  # the label that the loss leaves out, filled in from it
    link = "none"  # the function that turned outputs into predictions, filled in from the loss
    sample_weights: Tensor | None = None  # the weights of the rows that `update` is given, if they have any
    threshold: float = RunThreshold(0.5)  # The second of two classes is predicted above this probability.

    def reset(self) -> None:
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        raise NotImplementedError

    def compute(self) -> Any:
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Adds what another worker's scorer has accumulated. It is needed only with several workers."""
        raise NotImplementedError


def row_weights(scorer: Scorer, rows: int, like: Tensor) -> Tensor:
    """Returns a weight for each row; a sample may span several rows. Without sample weights they are int64 ones."""
    weights = scorer.sample_weights
    if weights is None:
        return torch.ones(rows, dtype=torch.int64, device=like.device)
    return weights.to(like.device, torch.float64).repeat_interleave(rows // max(1, len(weights)))


class SummingScorer(Scorer):
    """A scorer whose state is a set of named sums over the batches."""

    def reset(self) -> None:
        vars(self).pop("_totals", None)

    @functools.cached_property
    def _totals(self) -> dict[str, Tensor]:
        """Returns the sums. They are created on first use, so that a subclass need not call `__init__`."""
        return {}

    def _add(self, **amounts: Tensor) -> None:
        for name, amount in amounts.items():
            old = self._totals.get(name)
            self._totals[name] = amount if old is None else old + amount.to(old.device)

    def merge(self, other: Self) -> None:
        self._add(**other._totals)
