"""The numbers behind the page's figures of a classifier or a regression."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.scorers.class_batch import ClassBatch
from trainer.scorers.probabilities import average_precision, roc_auc, threshold_counts

_MAX_CONFUSION_CLASSES = 100
_MAX_CURVES = 10
_MAX_RESIDUAL_PLOTS = 4
_CURVE_POINTS = 120
_RANDOM_RESIDUALS = 1000
_WORST_RESIDUALS = 20
_CALIBRATION_BINS = 10


def _rounded(values: Tensor, digits: int = 5) -> list[float]:
    """Returns `values` to `digits` significant digits, which keeps the JSON short. NaN becomes 0."""
    return [float(f"{value:.{digits}g}") for value in values.nan_to_num(0).tolist()]


def _curve(label: Any, scores: Tensor, is_positive: Tensor, weights: Tensor) -> dict[str, Any] | None:
    """Returns one class's ROC and precision-recall curves, or None if it has no positives or no negatives."""
    thresholds, true_positives, false_positives = threshold_counts(scores, is_positive, weights)
    positives = true_positives[-1]
    negatives = false_positives[-1]
    if not (positives and negatives):
        return None
    recall = true_positives / positives
    false_positive_rate = false_positives / negatives
    precision = true_positives / (true_positives + false_positives)
    # Points are kept at even distances along the ROC curve, and at both ends of each jump.
    segment = ((recall + false_positive_rate) * _CURVE_POINTS / 2).floor()
    starts_segment = segment.diff(prepend=segment[:1] - 1) > 0
    precedes_jump = segment.diff(append=segment[-1:] + 2) > 1
    kept = starts_segment | precedes_jump
    return {
        "label": str(label),
        "auc": float(roc_auc(true_positives, false_positives)),
        "average_precision": float(average_precision(true_positives, false_positives)),
        "share": float(positives / (positives + negatives)),
        "thresholds": [None, *_rounded(thresholds[kept])],
        "recall": [0, *_rounded(recall[kept])],
        "false_positives": [0, *_rounded(false_positive_rate[kept])],
        "precision": [1, *_rounded(precision[kept])],
    }


def _calibration(batch: ClassBatch) -> dict[str, Any]:
    """Returns a reliability diagram. Each bin holds sums and not means, so that folds can be added up."""
    classes = batch.predictions.shape[1]
    weights = batch.weights
    if batch.multi_hot is not None:
        kind = "each"
        probabilities = batch.predictions.flatten()
        outcomes = batch.multi_hot.flatten()
        weights = batch.label_weights.flatten()
    elif classes == 2:
        kind = "each"
        probabilities = batch.predictions[:, 1]
        outcomes = batch.labels == 1
    else:
        kind = "top"
        probabilities, predicted = batch.predictions.max(1)
        outcomes = predicted == batch.labels
    edges = torch.linspace(0, 1, _CALIBRATION_BINS + 1, dtype=torch.float64)[1:-1]
    bins = torch.bucketize(probabilities.double().contiguous(), edges)

    def sums(values: Tensor) -> list[float]:
        return _rounded(bins.bincount(values.double(), _CALIBRATION_BINS), 7)

    return {
        "of": kind,
        "weights": sums(weights),
        "predicted": sums(weights * probabilities),
        "observed": sums(weights * outcomes),
    }


def class_figures(
    batch: ClassBatch, labels: Sequence[Any], threshold: float, are_probabilities: bool
) -> dict[str, Any]:
    """Returns a classifier's confusion matrix, curves and, if its predictions are probabilities, calibration.

    The batch counts as multi-label if its `multi_hot` is set, and then has no confusion matrix.
    """
    classes = batch.predictions.shape[1]
    figures: dict[str, Any] = {"labels": list(map(str, labels))}
    if batch.multi_hot is not None:
        is_positive = batch.multi_hot
    else:
        is_positive = batch.labels[:, None] == torch.arange(classes)
        if classes <= _MAX_CONFUSION_CLASSES:
            cells = batch.bincount(batch.labels * classes + batch.predicted_classes(threshold), classes**2)
            figures["confusion"] = cells.view(classes, classes).tolist()
    if classes == 2 and batch.multi_hot is None:
        plotted = [1]
    else:
        by_frequency = is_positive.sum(0).sort(descending=True, stable=True).indices
        plotted = sorted(by_frequency[:_MAX_CURVES].tolist())
    curves = [_curve(labels[c], batch.predictions[:, c], is_positive[:, c], batch.label_weights[:, c]) for c in plotted]
    figures["curves"] = [curve for curve in curves if curve]
    if are_probabilities:
        figures["calibration"] = _calibration(batch)
    return figures


def residual_figures(predictions: Tensor, targets: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Returns a scatter plot for each output of [row, output], or one pooled plot if there are many outputs."""
    if predictions.shape[1] > _MAX_RESIDUAL_PLOTS:
        predictions = predictions.reshape(-1, 1)
        targets = targets.reshape(-1, 1)
        names = [""]
    plots = []
    for name, predicted, actual in zip(names, predictions.T, targets.T, strict=True):
        random_rows = torch.randperm(len(actual), generator=torch.Generator().manual_seed(0))[:_RANDOM_RESIDUALS]
        worst_rows = (actual - predicted).abs().topk(min(_WORST_RESIDUALS, len(actual))).indices
        kept = torch.cat([random_rows, worst_rows]).unique()
        points = {"actual": _rounded(actual[kept], 7), "predicted": _rounded(predicted[kept], 7)}
        plots.append({"name": name, "count": len(actual)} | points)
    return {"residuals": plots}
