"""Scores of classifiers, defined as scikit-learn defines them."""

import math
from typing import Literal, Self

import torch
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.errors import UsageError
from trainer.scorers.scorer import Scorer, Summing, rows_and_labels

MAX_CONFUSED = 1000


class _PerClass(Summing):
    """By default `average` is "binary" (the second class's score) for two classes, else "macro"."""

    @checked
    def __init__(self, average: Literal["binary", "macro", "micro", "weighted"] | None = None) -> None:
        self.average = average

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        rows, labels = rows_and_labels(predictions, targets, self.class_axis)
        if self.average == "binary" and rows.shape[1] != 2:
            raise UsageError(f'average = "binary" needs 2 classes, not {rows.shape[1]}; use "macro"')
        chosen = rows.argmax(1)
        counted = (labels[chosen == labels], chosen, labels)
        self._add(torch.stack([each.bincount(minlength=rows.shape[1]) for each in counted]))

    def compute(self) -> float:
        if self._total is None:
            return math.nan
        hits, predicted, actual = self._total.double()
        above, below = self._fraction(hits, predicted, actual)
        scores = above / below.clamp(min=1)
        average = self.average or ("binary" if len(hits) == 2 else "macro")
        if average in ("binary", "micro"):
            return float(scores[1] if average == "binary" else above.sum() / below.sum())
        weights = actual if average == "weighted" else predicted + actual > 0
        return float((scores * weights).sum() / weights.sum())


class Precision(_PerClass):
    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return hits, predicted


class Recall(_PerClass):
    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return hits, actual


class F1(_PerClass):
    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * hits, predicted + actual


class ConfusionMatrix(Summing):
    """Counts with a row for each true class and a column for each predicted one."""

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        rows, labels = rows_and_labels(predictions, targets, self.class_axis)
        if (classes := rows.shape[1]) > MAX_CONFUSED:
            raise UsageError(f"a confusion matrix takes up to {MAX_CONFUSED} classes, not {classes}")
        self._add((labels * classes + rows.argmax(1)).bincount(minlength=classes**2).view(classes, classes))

    def compute(self) -> list[list[int]]:
        return [] if self._total is None else self._total.tolist()


class RocAuc(Scorer):
    """For more than two classes, the mean over those present of each against the rest."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._batches: list[tuple[Tensor, Tensor]] = []

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        rows, labels = rows_and_labels(predictions, targets, self.class_axis)
        self._batches.append((rows.cpu(), labels.cpu()))

    def merge(self, other: Self) -> None:
        self._batches += other._batches

    def compute(self) -> float:
        if not self._batches:
            return math.nan
        rows, labels = (torch.cat(parts) for parts in zip(*self._batches, strict=True))
        classes = [1] if rows.shape[1] == 2 else labels.unique().tolist()
        return float(torch.stack([_area(rows[:, c], labels == c) for c in classes]).mean())


def _area(scores: Tensor, is_positive: Tensor) -> Tensor:
    """The chance that a positive outranks a negative, with ties as halves. NaN if either is absent."""
    negatives, positives = scores[~is_positive].sort().values, scores[is_positive].contiguous()
    beaten = sum(torch.searchsorted(negatives, positives, right=right).sum() for right in (False, True))
    return torch.as_tensor(beaten).double() / (2 * len(positives) * len(negatives))
