"""Scores of a classifier's probabilities, whatever the threshold, defined as scikit-learn defines them."""

import math
from typing import Self

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.scorers.labels import Labelled, is_multi_label, labelled
from trainer.scorers.scorer import Summing


def above_each(scores: Tensor, is_positive: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each different score from the highest down, and the weight of the positives and negatives that reach it."""
    levels, place = scores.unique(return_inverse=True)
    sums = [
        torch.zeros(len(levels), dtype=torch.float64).index_add_(0, place, weights.double() * side)
        for side in (is_positive, ~is_positive)
    ]
    return levels.flip(0), sums[0].flip(0).cumsum(0), sums[1].flip(0).cumsum(0)


def roc_area(positives: Tensor, negatives: Tensor) -> Tensor:
    positives, negatives = (torch.cat([each.new_zeros(1), each]) for each in (positives, negatives))
    return torch.trapezoid(positives, negatives) / (positives[-1] * negatives[-1])


def average_precision(positives: Tensor, negatives: Tensor) -> Tensor:
    found = positives.diff(prepend=positives.new_zeros(1))
    return (found * (positives / (positives + negatives)).nan_to_num()).sum() / positives[-1]


class _Ranking(Summing):
    """For more than two classes, or multi-label targets, the mean of each class against the rest."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._batches: list[Labelled] = []

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        self._batches.append(batch := labelled(predictions.cpu(), targets.cpu(), self))
        self._add(**batch.evidence())

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._batches += other._batches

    def _area(self, positives: Tensor, negatives: Tensor) -> Tensor:
        raise NotImplementedError

    def compute(self) -> float:
        def joined(name: str) -> Tensor:
            return torch.cat([getattr(batch, name) for batch in self._batches])

        if not self._batches or not len(labels := joined("labels")):
            return math.nan
        rows, weights = joined("rows"), joined("weights")
        if is_multi_label(self._totals, needs_probabilities=False):
            pairs = list(zip(rows.T, joined("wanted").T, strict=True))
        else:
            if ((rows < 0) | (rows > 1)).any() and not rows.sum(1).allclose(rows.new_ones(()), atol=1e-2):
                rows = rows.double().softmax(1)  # a class's logit ranks samples only beside the other classes'
            pairs = [(rows[:, c], labels == c) for c in ([1] if rows.shape[1] == 2 else labels.unique().tolist())]
        return float(torch.stack([self._area(*above_each(*pair, weights)[1:]) for pair in pairs]).mean())


class RocAuc(_Ranking):
    """The chance that a positive outranks a negative, with ties as halves. NaN if either is absent."""

    def _area(self, positives: Tensor, negatives: Tensor) -> Tensor:
        return roc_area(positives, negatives)


class AveragePrecision(_Ranking):
    """The mean of the precisions at which the positives are found."""

    def _area(self, positives: Tensor, negatives: Tensor) -> Tensor:
        return average_precision(positives, negatives)


class _Proper(Summing):
    """A mean over the rows. With multi-label targets, it is also the mean over the labels."""

    def _errors(self, probabilities: Tensor, truth: Tensor) -> Tensor:
        """For [..., class], of which `truth` has 1 in one place."""
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = labelled(predictions, targets, self)
        rows = batch.rows.double()
        truth = torch.zeros_like(rows).scatter_(1, batch.labels[:, None], 1)
        sums = {"single": self._errors(rows, truth), "count": torch.ones_like(batch.weights)}
        if batch.wanted is not None:
            pairs = (torch.stack([1 - each, each], -1) for each in (rows, batch.wanted.double()))
            sums["multi"] = self._errors(*pairs).mean(1)
        self._add(**{name: (each * batch.weights).sum() for name, each in sums.items()}, **batch.evidence())
        self._add(outside=((rows < 0) | (rows > 1)).sum())

    def compute(self) -> float:
        if not (totals := self._totals):
            return math.nan
        if totals["outside"]:
            raise UsageError(
                'it needs probabilities; if the outputs are logits, give the loss a link such as "softmax"'
            )
        return float(totals["multi" if is_multi_label(totals) else "single"] / totals["count"])


class LogLoss(_Proper):
    """Unlike the loss, it knows nothing of class weights or label smoothing."""

    def _errors(self, probabilities: Tensor, truth: Tensor) -> Tensor:
        return -(probabilities * truth).sum(-1).clamp(min=torch.finfo(torch.float32).eps).log()


class Brier(_Proper):
    """The squared error of the probabilities: the second class's for two, and otherwise the sum over the classes."""

    def _errors(self, probabilities: Tensor, truth: Tensor) -> Tensor:
        return (probabilities - truth).square().sum(-1) / (2 if truth.shape[-1] == 2 else 1)
