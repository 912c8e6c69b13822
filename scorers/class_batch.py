"""Brings a classifier's predictions and targets into one layout, which all the scorers of classes use."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.labels import check_labels
from trainer.scorers.scorer import Scorer, row_weights


@dataclass
class ClassBatch:
    """One batch of a classifier, with time steps flattened into rows and without the rows that the loss ignores.

    Targets with a column for each class are one-hot if every row of the whole set has one label, and otherwise
    multi-label. No single batch can tell, so scorers keep the sums for both.
    """

    predictions: Tensor  # [row, class]
    labels: Tensor  # [row]
    weights: Tensor  # [row]
    multi_hot: Tensor | None = None  # [row, class], boolean; set if the targets may be multi-label
    has_one_label: Tensor | None = None  # [row], boolean; set together with `multi_hot`
    is_known: Tensor | None = None  # [row, class], boolean; set together with `multi_hot`
    out_of_range: Tensor | None = None  # the number of labels that are no class; set on an accelerator

    @property
    def predicted_multi_hot(self) -> Tensor:
        """It is false where the target is not known, as `multi_hot` is."""
        predicted = self.predictions > 0.5
        return predicted if self.is_known is None else predicted & self.is_known

    @property
    def label_weights(self) -> Tensor:
        """Returns [row, class]: the weight of each row, or 0 where its target for that class is not known."""
        weights = self.weights[:, None].expand_as(self.predictions)
        return weights if self.is_known is None else weights * self.is_known

    def predicted_classes(self, threshold: float) -> Tensor:
        """Returns the predicted class of each row. `threshold` applies only if there are two classes."""
        if threshold != 0.5 and self.predictions.shape[1] == 2:
            return (self.predictions[:, 1] > threshold).long()
        return self.predictions.argmax(1)

    def bincount(self, bins: Tensor, size: int, mask: Tensor | None = None) -> Tensor:
        """Returns the total weight of the rows in each of `size` bins, counting only those that `mask` selects."""
        weights = self.weights if mask is None else self.weights * mask
        return self.weights.new_zeros(size).index_add_(0, bins, weights)

    def label_checks(self) -> dict[str, Tensor]:
        """Returns the counts that a scorer must sum over its batches, and then pass to `is_multi_label`."""
        if self.has_one_label is not None:
            return {
                "multi_label_rows": (~self.has_one_label).sum(),
                "logits": ((self.predictions < 0) | (self.predictions > 1)).sum(),
            }
        return {} if self.out_of_range is None else {"out_of_range": self.out_of_range}


def is_multi_label(totals: Mapping[str, Tensor], needs_probabilities: bool = True) -> bool:
    """Returns whether the whole set is multi-label, given its summed `label_checks`. Raises if they show a mistake."""
    if totals.get("out_of_range", 0):
        raise UsageError(f"{int(totals['out_of_range'])} labels are out of range; mend them, or widen the last layer")
    is_multi = bool(totals.get("multi_label_rows", 0))
    if is_multi and needs_probabilities and totals["logits"]:
        raise UsageError(
            'multi-label targets need predictions in 0..1; if they are logits, give the loss link = "sigmoid"'
        )
    return is_multi


def as_class_batch(predictions: Tensor, targets: Tensor, scorer: Scorer) -> ClassBatch:
    """Returns a batch as `scorer`'s settings say to read it.

    A single column of predictions is the probability of the second of two classes.
    """
    if not isinstance(targets, Tensor):
        raise UsageError("it needs the targets as one tensor; return them from the loss, as its key targets")
    if predictions.ndim == 1:
        predictions = predictions.unsqueeze(1)
    axis = -1 if scorer.class_axis is None else scorer.class_axis
    width = predictions.shape[axis]
    rows = predictions.movedim(axis, -1).reshape(-1, width)
    weights = row_weights(scorer, len(rows), rows)
    if width > 1 and targets.shape == predictions.shape:
        return _from_target_columns(rows, targets.movedim(axis, -1).reshape(-1, width).double(), weights, scorer)
    if targets.numel() != len(rows):
        raise UsageError(
            f"predictions of shape {tuple(predictions.shape)} do not go with targets of shape "
            f"{tuple(targets.shape)}; if the classes are not on axis {axis}, set class_axis"
        )
    if targets.is_floating_point():
        targets = targets.masked_fill(targets.isnan(), -100)
        if not bool((targets == targets.round()).all()):
            raise UsageError("the targets are not classes; to score numbers, use mae, rmse or r2")
    if width == 1:
        rows = torch.cat([1 - rows, rows], 1)
    return _from_labels(rows, targets.flatten().long(), weights, scorer.ignore_index)


def _from_target_columns(predictions: Tensor, targets: Tensor, weights: Tensor, scorer: Scorer) -> ClassBatch:
    """Returns the batch for targets of [row, class], which may be one-hot, soft or multi-label.

    A target that is NaN, -100 or the `ignore_index` is not known.
    """
    is_known = ~targets.isnan() & (targets != -100)
    if scorer.ignore_index not in (0, 1):
        is_known &= targets != scorer.ignore_index
    targets = targets.masked_fill(~is_known, 0)
    if scorer.link in ("softmax", "exp"):
        kept = targets.any(1)  # A row of zeros adds nothing to the loss.
        return ClassBatch(predictions[kept], targets[kept].argmax(1), weights[kept])
    multi_hot = targets > 0.5
    is_distribution = ((targets.sum(1) - 1).abs() < 1e-2) & (targets >= 0).all(1)
    is_scored = is_known.any(1)
    has_one_label = ((multi_hot.sum(1) == 1) | is_distribution) & is_known.all(1) | ~is_scored
    return ClassBatch(predictions, targets.argmax(1), weights * is_scored, multi_hot, has_one_label, is_known)


def _from_labels(predictions: Tensor, labels: Tensor, weights: Tensor, ignore_index: int) -> ClassBatch:
    classes = predictions.shape[1]
    kept = (labels != ignore_index) & (labels != -100)
    if not labels.is_cpu:
        # To avoid a sync, ignored rows get the weight 0, and labels that are out of range are reported at the end.
        clamped = labels.clamp(0, classes - 1)
        return ClassBatch(predictions, clamped, weights * kept, out_of_range=((clamped != labels) & kept).sum())
    if not bool(kept.all()):
        predictions = predictions[kept]
        labels = labels[kept]
        weights = weights[kept]
    check_labels(labels, classes)
    return ClassBatch(predictions, labels, weights)
