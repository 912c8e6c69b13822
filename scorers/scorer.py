"""The class that users subclass, and what the built-in scorers share."""

from typing import Any, Self

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.native.ops import check_labels


class Scorer:
    """Accumulates a score over the batches of a validation run.

    `compute` gives a number, a tensor, or a dict of them: `{"": a, "top3": b}` is published as
    `<name>` and `<name>_top3`.
    """

    raw = False  # whether it gets the network's own output, and not that after the loss's link
    class_axis: int | None = None  # by default the loss's, or the last when used alone

    def reset(self) -> None:
        raise NotImplementedError

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        raise NotImplementedError

    def compute(self) -> Any:
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Takes in another worker's batches. Needed only with several workers."""
        raise NotImplementedError


class Summing(Scorer):
    """A scorer whose state is a sum over batches."""

    _total: Tensor | None = None

    def reset(self) -> None:
        self._total = None

    def _add(self, amount: Tensor | None) -> None:
        if amount is not None:
            self._total = amount if self._total is None else self._total + amount.to(self._total.device)

    def merge(self, other: Self) -> None:
        self._add(other._total)


def rows_and_labels(predictions: Tensor, targets: Tensor, class_axis: int | None) -> tuple[Tensor, Tensor]:
    """Scores [row, class] and labels [row], with time steps flattened and any label -100 left out.

    One column is the probability of the second of two classes.
    """
    predictions = predictions.unsqueeze(1) if predictions.ndim == 1 else predictions
    axis = -1 if class_axis is None else class_axis
    width = predictions.shape[axis]
    rows = predictions.movedim(axis, -1).reshape(-1, width)
    if width > 1 and targets.shape == predictions.shape:
        targets = targets.to(torch.float64).argmax(axis)
    if targets.numel() != len(rows):
        raise UsageError(
            f"predictions of shape {tuple(predictions.shape)} do not go with targets of shape "
            f"{tuple(targets.shape)}; if the classes are not on axis {axis}, set class_axis"
        )
    if targets.is_floating_point() and not bool((targets == targets.round()).all()):
        raise UsageError("the targets are not classes; to score numbers, use mae, rmse or r2")
    rows, labels = rows if width > 1 else torch.cat([1 - rows, rows], 1), targets.flatten().long()
    check_labels(labels, rows.shape[1])
    return (rows, labels) if bool((kept := labels >= 0).all()) else (rows[kept], labels[kept])
