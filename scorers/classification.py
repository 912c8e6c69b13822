"""Scores of classifiers, defined as scikit-learn defines them."""

import math
from typing import Literal, Self

import torch
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.errors import UsageError
from trainer.scorers.labels import Labelled, is_multi_label, labelled
from trainer.scorers.scorer import Summing

MAX_CONFUSED = 1000


class _PerClass(Summing):
    """By default `average` is "binary" (the second class's score) for two classes, else "macro"."""

    @checked
    def __init__(self, average: Literal["binary", "macro", "micro", "weighted", "samples"] | None = None) -> None:
        self.average = average

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = labelled(predictions, targets, self)
        classes, chosen = batch.rows.shape[1], batch.rows.argmax(1)
        if self.average == "binary" and classes != 2:
            raise UsageError(f'average = "binary" needs 2 classes, not {classes}; use "macro"')
        counted = (batch.labels[chosen == batch.labels], chosen, batch.labels)
        self._add(single=torch.stack([each.bincount(minlength=classes) for each in counted]))
        if batch.wanted is not None:
            cells = torch.stack([batch.chosen & batch.wanted, batch.chosen, batch.wanted])
            above, below = self._fraction(*cells.sum(2).double())
            self._add(multi=cells.sum(1), by_row=(above / below.clamp(min=1)).sum(), **batch.evidence())

    def compute(self) -> float:
        totals = self._totals
        if not totals or not (rows := int(totals["single"][2].sum())):
            return math.nan
        is_multi = is_multi_label(totals)
        hits, predicted, actual = totals["multi" if is_multi else "single"].double()
        above, below = self._fraction(hits, predicted, actual)
        scores = above / below.clamp(min=1)
        average = self.average or ("binary" if len(hits) == 2 and not is_multi else "macro")
        if average == "binary":
            if is_multi:
                raise UsageError('average = "binary" needs one label for each row; for multi-label, use "macro"')
            return float(scores[1])
        if average == "samples" and is_multi:
            return float(totals["by_row"] / rows)
        if average in ("micro", "samples"):
            return float(above.sum() / below.sum().clamp(min=1))
        weights = actual if average == "weighted" else (predicted + actual > 0) | is_multi
        return float((scores * weights).sum() / weights.sum().clamp(min=1))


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
        batch = labelled(predictions, targets, self)
        if (classes := batch.rows.shape[1]) > MAX_CONFUSED:
            raise UsageError(f"a confusion matrix takes up to {MAX_CONFUSED} classes, not {classes}")
        if "counts" not in self._totals:
            self._add(counts=batch.labels.new_zeros(classes, classes))
        cells = batch.labels * classes + batch.rows.argmax(1)
        self._totals["counts"].view(-1).index_add_(0, cells, torch.ones_like(cells))
        self._add(**batch.evidence())

    def compute(self) -> list[list[int]]:
        if is_multi_label(self._totals, needs_probabilities=False):
            raise UsageError("a confusion matrix needs one label for each row; for multi-label targets, use f1")
        return self._totals["counts"].tolist() if self._totals else []


class RocAuc(Summing):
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

    def compute(self) -> float:
        def joined(name: str) -> Tensor:
            return torch.cat([getattr(batch, name) for batch in self._batches])

        if not self._batches or not len(labels := joined("labels")):
            return math.nan
        rows = joined("rows")
        if is_multi_label(self._totals, needs_probabilities=False):
            areas = list(map(_area, rows.T, joined("wanted").T))
        else:
            if ((rows < 0) | (rows > 1)).any() and not rows.sum(1).allclose(rows.new_ones(()), atol=1e-2):
                rows = rows.double().softmax(1)  # a class's logit ranks samples only beside the other classes'
            areas = [_area(rows[:, c], labels == c) for c in ([1] if rows.shape[1] == 2 else labels.unique().tolist())]
        return float(torch.stack(areas).mean())


def _area(scores: Tensor, is_positive: Tensor) -> Tensor:
    """The chance that a positive outranks a negative, with ties as halves. NaN if either is absent."""
    negatives, positives = scores[~is_positive].sort().values, scores[is_positive].contiguous()
    beaten = sum(torch.searchsorted(negatives, positives, right=right).sum() for right in (False, True))
    return torch.as_tensor(beaten).double() / (2 * len(positives) * len(negatives))
