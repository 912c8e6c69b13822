"""The numbers behind the page's figures of a classifier or a regression."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.scorers.labels import Labelled
from trainer.scorers.probabilities import above_each, average_precision, roc_area

_MOST_CONFUSED, _MOST_CURVES, _MOST_OUTPUTS = 100, 10, 4
_CURVE_POINTS, _DOTS, _WORST, _BINS = 120, 1000, 20, 10


def _numbers(values: Tensor, digits: int = 5) -> list[float]:
    return [float(f"{each:.{digits}g}") for each in values.nan_to_num(0).tolist()]


def _curve(label: Any, scores: Tensor, is_positive: Tensor, weights: Tensor) -> dict[str, Any] | None:
    thresholds, hits, alarms = above_each(scores, is_positive, weights)
    if not (hits[-1] and alarms[-1]):
        return None
    recall, rate, precision = hits / hits[-1], alarms / alarms[-1], hits / (hits + alarms)
    along = ((recall + rate) * _CURVE_POINTS / 2).floor()  # evenly along the ROC curve, with both ends of a jump
    kept = (along.diff(prepend=along[:1] - 1) > 0) | (along.diff(append=along[-1:] + 2) > 1)
    return {
        "label": str(label),
        "auc": float(roc_area(hits, alarms)),
        "average_precision": float(average_precision(hits, alarms)),
        "share": float(hits[-1] / (hits[-1] + alarms[-1])),
        "thresholds": [None, *_numbers(thresholds[kept])],
        "recall": [0, *_numbers(recall[kept])],
        "false_positives": [0, *_numbers(rate[kept])],
        "precision": [1, *_numbers(precision[kept])],
    }


def _calibration(of: str, chances: Tensor, outcomes: Tensor, weights: Tensor) -> dict[str, Any]:
    """Sums for each tenth, so that folds can be added up."""
    bins = torch.bucketize(chances.double().contiguous(), torch.linspace(0, 1, _BINS + 1, dtype=torch.float64)[1:-1])
    sums = {"weights": weights, "predicted": weights * chances, "observed": weights * outcomes}
    return {"of": of} | {name: _numbers(bins.bincount(each.double(), _BINS), 7) for name, each in sums.items()}


def class_figures(batch: Labelled, labels: Sequence[Any], threshold: float, is_calibrated: bool) -> dict[str, Any]:
    """`batch.wanted` makes it multi-label. Only probabilities can be `is_calibrated`."""
    rows, weights, classes = batch.rows, batch.weights, batch.rows.shape[1]
    found: dict[str, Any] = {"labels": list(map(str, labels))}
    if batch.wanted is not None:
        truth = batch.wanted
        calibration = ("each", rows.flatten(), truth.flatten(), weights.repeat_interleave(classes))
    else:
        truth = batch.labels[:, None] == torch.arange(classes)
        top, chosen = rows.max(1)
        calibration = (
            ("each", rows[:, 1], truth[:, 1], weights)
            if classes == 2
            else ("top", top, chosen == batch.labels, weights)
        )
        if classes <= _MOST_CONFUSED:
            cells = batch.tally(batch.labels * classes + batch.predicted(threshold), classes**2)
            found["confusion"] = cells.view(classes, classes).tolist()
    commonest = truth.sum(0).sort(descending=True, stable=True).indices[:_MOST_CURVES].sort().values.tolist()
    shown = [1] if classes == 2 and batch.wanted is None else commonest
    found["curves"] = [curve for c in shown if (curve := _curve(labels[c], rows[:, c], truth[:, c], weights))]
    return found | {"calibration": _calibration(*calibration)} if is_calibrated else found


def residual_figures(predictions: Tensor, targets: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Of [row, output]. Many outputs are pooled."""
    if predictions.shape[1] > _MOST_OUTPUTS:
        predictions, targets, names = predictions.reshape(-1, 1), targets.reshape(-1, 1), [""]
    found = []
    for name, predicted, actual in zip(names, predictions.T, targets.T, strict=True):
        spread = torch.randperm(len(actual), generator=torch.Generator().manual_seed(0))[:_DOTS]
        kept = torch.cat([spread, (actual - predicted).abs().topk(min(_WORST, len(actual))).indices]).unique()
        points = {"actual": _numbers(actual[kept], 7), "predicted": _numbers(predicted[kept], 7)}
        found.append({"name": name, "count": len(actual)} | points)
    return {"residuals": found}
