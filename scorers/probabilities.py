"""Scores of a classifier's probabilities, whatever the threshold, defined as scikit-learn defines them."""

import math
from typing import Self

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.scorers.class_batch import ClassBatch, as_class_batch, is_multi_label
from trainer.scorers.scorer import SummingScorer


def threshold_counts(scores: Tensor, is_positive: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the distinct scores, highest first, and the true and false positives with each as the threshold."""
    thresholds, bins = scores.unique(return_inverse=True)

    def cumulative_weight(mask: Tensor) -> Tensor:
        sums = torch.zeros(len(thresholds), dtype=torch.float64).index_add_(0, bins, weights.double() * mask)
        return sums.flip(0).cumsum(0)

    return thresholds.flip(0), cumulative_weight(is_positive), cumulative_weight(~is_positive)


def roc_auc(true_positives: Tensor, false_positives: Tensor) -> Tensor:
    """Returns the area under the ROC curve, from the counts that `threshold_counts` gives."""
    y = torch.cat([true_positives.new_zeros(1), true_positives])
    x = torch.cat([false_positives.new_zeros(1), false_positives])
    return torch.trapezoid(y, x) / (y[-1] * x[-1])


def average_precision(true_positives: Tensor, false_positives: Tensor) -> Tensor:
    """Returns the area under the precision-recall curve, from the counts that `threshold_counts` gives."""
    new_positives = true_positives.diff(prepend=true_positives.new_zeros(1))
    precision = (true_positives / (true_positives + false_positives)).nan_to_num()
    return (new_positives * precision).sum() / true_positives[-1]


class _RankingScorer(SummingScorer):
    """Scores how well the predictions rank the rows.

    With more than two classes, or multi-label targets, it averages the scores of each class against the rest.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._batches: list[ClassBatch] = []

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = as_class_batch(predictions.cpu(), targets.cpu(), self)
        self._batches.append(batch)
        self._add(**batch.label_checks())

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._batches += other._batches

    def _area(self, true_positives: Tensor, false_positives: Tensor) -> Tensor:
        raise NotImplementedError

    def compute(self) -> float:
        if not any(len(batch.labels) for batch in self._batches):
            return math.nan
        areas = []
        for scores, is_positive, weights in self._one_against_rest():
            _, true_positives, false_positives = threshold_counts(scores, is_positive, weights)
            areas.append(self._area(true_positives, false_positives))
        return float(torch.stack(areas).mean())

    def _one_against_rest(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Returns, for each class to be scored, each row's prediction, whether it is of that class, and its weight."""

        def concatenated(field: str) -> Tensor:
            return torch.cat([getattr(batch, field) for batch in self._batches])

        rows = concatenated("predictions")
        if is_multi_label(self._totals, needs_probabilities=False):
            return list(zip(rows.T, concatenated("multi_hot").T, concatenated("label_weights").T, strict=True))
        are_logits = ((rows < 0) | (rows > 1)).any() and not rows.sum(1).allclose(rows.new_ones(()), atol=1e-2)
        if are_logits:
            rows = rows.double().softmax(1)  # A class's logit ranks the rows only relative to the other logits.
        labels = concatenated("labels")
        classes = [1] if rows.shape[1] == 2 else labels.unique().tolist()
        return [(rows[:, c], labels == c, concatenated("weights")) for c in classes]


class RocAuc(_RankingScorer):
    """Scores the chance that a positive outranks a negative, with ties as halves. It is NaN if either is absent."""

    def _area(self, true_positives: Tensor, false_positives: Tensor) -> Tensor:
        return roc_auc(true_positives, false_positives)


class AveragePrecision(_RankingScorer):
    """Scores the mean of the precisions at which the positives are found."""

    def _area(self, true_positives: Tensor, false_positives: Tensor) -> Tensor:
        return average_precision(true_positives, false_positives)


def _as_two_classes(probabilities: Tensor) -> Tensor:
    """Returns [..., 2]: the probabilities that each label is absent and that it is present."""
    return torch.stack([1 - probabilities, probabilities], -1)


class _ScoringRule(SummingScorer):
    """Scores the mean error of the probabilities over the rows and, with multi-label targets, over the labels."""

    def _errors(self, probabilities: Tensor, one_hot: Tensor) -> Tensor:
        """Returns the error of each distribution. Both arguments are [..., class]."""
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = as_class_batch(predictions, targets, self)
        rows = batch.predictions.double()
        one_hot = torch.zeros_like(rows).scatter_(1, batch.labels[:, None], 1)
        self._add(
            single=(self._errors(rows, one_hot) * batch.weights).sum(),
            count=batch.weights.sum(),
            **batch.label_checks(),
        )
        if batch.multi_hot is not None:
            errors = self._errors(_as_two_classes(rows), _as_two_classes(batch.multi_hot.double()))
            self._add(multi=(errors * batch.label_weights).sum(), multi_count=batch.label_weights.sum())
        self._add(outside=((rows < 0) | (rows > 1)).sum())

    def compute(self) -> float:
        totals = self._totals
        if not totals:
            return math.nan
        if totals["outside"]:
            raise UsageError(
                'it needs probabilities; if the outputs are logits, give the loss a link such as "softmax"'
            )
        if is_multi_label(totals):
            return float(totals["multi"] / totals["multi_count"])
        return float(totals["single"] / totals["count"])


class LogLoss(_ScoringRule):
    """Scores the cross-entropy. Unlike the loss, it uses neither class weights nor label smoothing."""

    def _errors(self, probabilities: Tensor, one_hot: Tensor) -> Tensor:
        return -(probabilities * one_hot).sum(-1).clamp(min=torch.finfo(torch.float32).eps).log()


class Brier(_ScoringRule):
    """Scores the squared error of the probabilities: the second class's for two classes, else the sum over all."""

    def _errors(self, probabilities: Tensor, one_hot: Tensor) -> Tensor:
        return (probabilities - one_hot).square().sum(-1) / (2 if one_hot.shape[-1] == 2 else 1)
