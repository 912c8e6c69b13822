"""Reads a classifier's predictions and targets."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.native.ops import check_labels
from trainer.scorers.scorer import Scorer, weights_for


@dataclass
class Labelled:
    """One batch, with time steps flattened and without what the loss ignores.

    Targets with a column for each class are one-hot if every row of the whole set has one label, and otherwise
    multi-label. No batch can tell, so scorers keep the sums for both.
    """

    rows: Tensor  # [row, class]
    labels: Tensor  # [row]
    weights: Tensor  # [row]
    wanted: Tensor | None = None  # [row, class], true or false, if the targets may be multi-label
    is_single: Tensor | None = None  # [row]
    strays: Tensor | None = None  # how many labels are no class

    @property
    def chosen(self) -> Tensor:
        return self.rows > 0.5

    def predicted(self, threshold: float) -> Tensor:
        is_cut = threshold != 0.5 and self.rows.shape[1] == 2
        return (self.rows[:, 1] > threshold).long() if is_cut else self.rows.argmax(1)

    def tally(self, cells: Tensor, size: int, among: Tensor | None = None) -> Tensor:
        """The weight of the rows in each cell, which is their number if they have no weights."""
        return self.weights.new_zeros(size).index_add_(
            0, cells, self.weights if among is None else self.weights * among
        )

    def evidence(self) -> dict[str, Tensor]:
        """To be summed for `is_multi_label`."""
        if self.is_single is None:
            return {} if self.strays is None else {"strays": self.strays}
        return {"several": (~self.is_single).sum(), "logits": ((self.rows < 0) | (self.rows > 1)).sum()}


def is_multi_label(totals: Mapping[str, Tensor], needs_probabilities: bool = True) -> bool:
    if totals.get("strays", 0):
        raise UsageError(f"{int(totals['strays'])} labels are out of range; mend them, or widen the last layer")
    if (is_multi := bool(totals.get("several", 0))) and needs_probabilities and totals["logits"]:
        raise UsageError(
            'multi-label targets need predictions in 0..1; if they are logits, give the loss link = "sigmoid"'
        )
    return is_multi


def labelled(predictions: Tensor, targets: Tensor, scorer: Scorer) -> Labelled:
    """One column of predictions is the probability of the second of two classes."""
    if not isinstance(targets, Tensor):
        raise UsageError("it needs the targets as one tensor; return them from the loss, as its key targets")
    predictions = predictions.unsqueeze(1) if predictions.ndim == 1 else predictions
    axis = -1 if scorer.class_axis is None else scorer.class_axis
    width = predictions.shape[axis]
    rows = predictions.movedim(axis, -1).reshape(-1, width)
    weights = weights_for(scorer, len(rows), rows)
    if width > 1 and targets.shape == predictions.shape:
        shares = targets.movedim(axis, -1).reshape(-1, width).double()
        if scorer.link in ("softmax", "exp"):  # a row of zeros adds nothing to the loss
            return Labelled(rows[kept := shares.any(1)], shares[kept].argmax(1), weights[kept])
        wanted = shares > 0.5
        is_single = (wanted.sum(1) == 1) | (((shares.sum(1) - 1).abs() < 1e-2) & (shares >= 0).all(1))
        return Labelled(rows, shares.argmax(1), weights, wanted, is_single)
    if targets.numel() != len(rows):
        raise UsageError(
            f"predictions of shape {tuple(predictions.shape)} do not go with targets of shape "
            f"{tuple(targets.shape)}; if the classes are not on axis {axis}, set class_axis"
        )
    if targets.is_floating_point() and not bool((targets == targets.round()).all()):
        raise UsageError("the targets are not classes; to score numbers, use mae, rmse or r2")
    rows, labels = rows if width > 1 else torch.cat([1 - rows, rows], 1), targets.flatten().long()
    kept = (labels != scorer.ignore_index) & (labels != -100)
    if (
        not labels.is_cpu
    ):  # nothing waits for the device: ignored rows weigh nothing, and strays are reported at the end
        inside = labels.clamp(0, rows.shape[1] - 1)
        return Labelled(rows, inside, weights * kept, strays=((inside != labels) & kept).sum())
    if not bool(kept.all()):
        rows, labels, weights = rows[kept], labels[kept], weights[kept]
    check_labels(labels, rows.shape[1])
    return Labelled(rows, labels, weights)
