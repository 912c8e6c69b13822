"""The share of rows that are right."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.core.arguments import Count, Share, checked
from trainer.core.errors import UsageError
from trainer.scorers.labels import is_multi_label, labelled
from trainer.scorers.scorer import Summing, weights_for


class Accuracy(Summing):
    """For each k in `top`, the share of rows whose class is among the k highest predictions.

    With multi-label targets, it is the share of rows that have all their labels right.

    >>> scorer = Accuracy(top=(1, 2))
    >>> scorer.update(torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]), torch.tensor([1, 2]))
    >>> scorer.compute()
    {'': 0.5, 'top2': 1.0}
    """

    @checked
    def __init__(self, top: Count | Sequence[Count] = 1) -> None:
        self.top = (top,) if isinstance(top, int) else tuple(top)
        if not self.top:
            raise UsageError("top is empty; give at least one k, such as 1")

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = labelled(predictions, targets, self)
        rows, labels = batch.rows, batch.labels
        if batch.wanted is not None:
            self._add(exact=((batch.chosen == batch.wanted).all(1) * batch.weights).sum())
        own = rows.gather(1, labels[:, None])
        # Of equal predictions the first wins, as in argmax. A NaN is never right.
        is_earlier = torch.arange(rows.shape[1], device=rows.device) < labels[:, None]
        ranks = (~(rows <= own) | ((rows == own) & is_earlier)).sum(1)
        if self.threshold != 0.5 and rows.shape[1] == 2:
            ranks = (batch.predicted(self.threshold) != labels).long()
        hits = [(((ranks < k) & ~own[:, 0].isnan()) * batch.weights).sum() for k in self.top]
        self._add(counts=torch.stack([*hits, batch.weights.sum()]), **batch.evidence())

    def compute(self) -> float | dict[str, float]:
        *hits, count = self._totals["counts"].tolist() if self._totals else [0] * (len(self.top) + 1)
        if is_multi_label(self._totals):
            if self.top != (1,):
                raise UsageError("top needs one label for each row, and the targets are multi-label; leave it out")
            hits = [self._totals["exact"].item()]
        shares = [hit / count if count else math.nan for hit in hits]
        if self.top == (1,):
            return shares[0]
        return {"" if k == 1 else f"top{k}": share for k, share in zip(self.top, shares, strict=True)}


class BinaryAccuracy(Summing):
    """Right is below `lower` for a target of 0, or above `upper` for a 1. Between them is wrong."""

    @checked
    def __init__(self, lower: Share = 0.5, upper: Share = 0.5) -> None:
        if lower > upper:
            raise UsageError(f"lower = {lower} is above upper = {upper}")
        self.lower, self.upper = lower, upper

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        width = predictions.shape[self.class_axis or -1] if predictions.ndim > 1 else 1
        if width != 1:
            raise UsageError(f"binary_accuracy needs predictions 1 column wide, not {width}; use accuracy")
        values, targets = predictions.flatten(), targets.flatten()
        weights = weights_for(self, len(values), values)
        if len(values) == len(targets):
            kept = (targets != self.ignore_index) & (targets != -100)
            values, targets, weights = values[kept], targets[kept], weights[kept]
        if len(strays := values[(values < 0) | (values > 1)]):
            raise UsageError(
                f"binary_accuracy needs predictions in 0..1, not {float(strays[0]):.4g}; "
                'if they are logits, give the loss link = "sigmoid"'
            )
        if len(targets) != len(values) or not bool(((targets == 0) | (targets == 1)).all()):
            raise UsageError("binary_accuracy needs a target of 0 or 1 for each prediction")
        right = torch.where(targets == 0, values < self.lower, values > self.upper)
        if self.lower == self.upper == 0.5 != self.threshold:
            right = (values > self.threshold) == (targets == 1)
        self._add(right=(right * weights).sum(), count=weights.sum())

    def compute(self) -> float:
        return float(self._totals["right"].double() / self._totals["count"]) if self._totals else math.nan
