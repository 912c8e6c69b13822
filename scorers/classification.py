"""Scores of classifiers, defined as scikit-learn defines them."""

import math
from typing import Literal

import torch
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.errors import UsageError
from trainer.scorers.class_batch import as_class_batch, is_multi_label
from trainer.scorers.scorer import SummingScorer

_MAX_CONFUSION_CLASSES = 1000


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divides, and treats a denominator of 0 as 1, so that 0 / 0 scores 0."""
    return numerator / torch.where(denominator == 0, 1, denominator)


class _PerClassScorer(SummingScorer):
    """Scores each class by a fraction of its counts, and averages those scores.

    By default `average` is "binary" (the second class's score) for two classes, and otherwise "macro".
    """

    @checked
    def __init__(self, average: Literal["binary", "macro", "micro", "weighted", "samples"] | None = None) -> None:
        self.average = average

    def _fraction(self, true_positives: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the numerator and the denominator of the score."""
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = as_class_batch(predictions, targets, self)
        classes = batch.predictions.shape[1]
        if self.average == "binary" and classes != 2:
            raise UsageError(f'average = "binary" needs 2 classes, not {classes}; use "macro"')
        predicted = batch.predicted_classes(self.threshold)
        # Both "single" and "multi" hold [true positives, predicted, actual][class].
        counts = [
            batch.bincount(batch.labels, classes, mask=predicted == batch.labels),
            batch.bincount(predicted, classes),
            batch.bincount(batch.labels, classes),
        ]
        self._add(single=torch.stack(counts))
        if batch.multi_hot is not None:
            predicted = batch.predicted_multi_hot
            masks = torch.stack([predicted & batch.multi_hot, predicted, batch.multi_hot])
            row_scores = _divide(*self._fraction(*masks.sum(2).double()))
            self._add(multi=(masks * batch.weights[:, None]).sum(1), by_row=(row_scores * batch.weights).sum())
        self._add(**batch.label_checks())

    def compute(self) -> float:
        totals = self._totals
        rows = totals["single"][2].sum().item() if totals else 0
        if not rows:
            return math.nan
        is_multi = is_multi_label(totals)
        true_positives, predicted, actual = totals["multi" if is_multi else "single"].double()
        numerator, denominator = self._fraction(true_positives, predicted, actual)
        scores = _divide(numerator, denominator)
        average = self.average or ("binary" if len(true_positives) == 2 and not is_multi else "macro")
        if average == "binary":
            if is_multi:
                raise UsageError('average = "binary" needs one label for each row; for multi-label, use "macro"')
            return float(scores[1])
        if average == "samples" and is_multi:
            return float(totals["by_row"] / rows)
        if average in ("micro", "samples"):
            return float(_divide(numerator.sum(), denominator.sum()))
        # The macro average leaves out a class that never occurs and is never predicted, unless it is multi-label.
        weights = actual if average == "weighted" else (predicted + actual > 0) | is_multi
        return float(_divide((scores * weights).sum(), weights.sum()))


class Precision(_PerClassScorer):
    """Scores the fraction of the rows predicted as a class that belong to it."""

    def _fraction(self, true_positives: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return true_positives, predicted


class Recall(_PerClassScorer):
    """Scores the fraction of a class's rows that are predicted as that class."""

    def _fraction(self, true_positives: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return true_positives, actual


class F1(_PerClassScorer):
    """Scores the harmonic mean of precision and recall."""

    def _fraction(self, true_positives: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * true_positives, predicted + actual


class ConfusionMatrix(SummingScorer):
    """Counts the predictions in a matrix, with a row for each true class and a column for each predicted one."""

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = as_class_batch(predictions, targets, self)
        classes = batch.predictions.shape[1]
        if classes > _MAX_CONFUSION_CLASSES:
            raise UsageError(f"a confusion matrix takes up to {_MAX_CONFUSION_CLASSES} classes, not {classes}")
        if "counts" not in self._totals:
            self._add(counts=batch.weights.new_zeros(classes, classes))
        cells = batch.labels * classes + batch.predicted_classes(self.threshold)
        self._totals["counts"].view(-1).index_add_(0, cells, batch.weights)
        self._add(**batch.label_checks())

    def compute(self) -> list[list[int]]:
        if is_multi_label(self._totals, needs_probabilities=False):
            raise UsageError("a confusion matrix needs one label for each row; for multi-label targets, use f1")
        return self._totals["counts"].tolist() if self._totals else []
