"""Scores of classifiers, defined as scikit-learn defines them."""

import math
from typing import Literal

import torch
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.errors import UsageError
from trainer.scorers.labels import is_multi_label, labelled
from trainer.scorers.scorer import Summing

MAX_CONFUSED = 1000


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return above / torch.where(below == 0, 1, below)


class _PerClass(Summing):
    """By default `average` is "binary" (the second class's score) for two classes, else "macro"."""

    @checked
    def __init__(self, average: Literal["binary", "macro", "micro", "weighted", "samples"] | None = None) -> None:
        self.average = average

    def _fraction(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = labelled(predictions, targets, self)
        classes, chosen = batch.rows.shape[1], batch.predicted(self.threshold)
        if self.average == "binary" and classes != 2:
            raise UsageError(f'average = "binary" needs 2 classes, not {classes}; use "macro"')
        counted = ((batch.labels, chosen == batch.labels), (chosen, None), (batch.labels, None))
        self._add(single=torch.stack([batch.tally(cells, classes, among) for cells, among in counted]))
        if batch.wanted is not None:
            cells = torch.stack([batch.chosen & batch.wanted, batch.chosen, batch.wanted])
            above, below = self._fraction(*cells.sum(2).double())
            by_row = (_ratio(above, below) * batch.weights).sum()
            self._add(multi=(cells * batch.weights[:, None]).sum(1), by_row=by_row)
        self._add(**batch.evidence())

    def compute(self) -> float:
        totals = self._totals
        if not totals or not (rows := totals["single"][2].sum().item()):
            return math.nan
        is_multi = is_multi_label(totals)
        hits, predicted, actual = totals["multi" if is_multi else "single"].double()
        above, below = self._fraction(hits, predicted, actual)
        scores = _ratio(above, below)
        average = self.average or ("binary" if len(hits) == 2 and not is_multi else "macro")
        if average == "binary":
            if is_multi:
                raise UsageError('average = "binary" needs one label for each row; for multi-label, use "macro"')
            return float(scores[1])
        if average == "samples" and is_multi:
            return float(totals["by_row"] / rows)
        if average in ("micro", "samples"):
            return float(_ratio(above.sum(), below.sum()))
        weights = actual if average == "weighted" else (predicted + actual > 0) | is_multi
        return float(_ratio((scores * weights).sum(), weights.sum()))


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
            self._add(counts=batch.weights.new_zeros(classes, classes))
        cells = batch.labels * classes + batch.predicted(self.threshold)
        self._totals["counts"].view(-1).index_add_(0, cells, batch.weights)
        self._add(**batch.evidence())

    def compute(self) -> list[list[int]]:
        if is_multi_label(self._totals, needs_probabilities=False):
            raise UsageError("a confusion matrix needs one label for each row; for multi-label targets, use f1")
        return self._totals["counts"].tolist() if self._totals else []
