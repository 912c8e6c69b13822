"""Scores of predicted numbers. With several outputs, each is the mean of the outputs' scores."""

import math
from typing import Self

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.scorers.scorer import Scorer, weights_for


class _Errors(Scorer):
    _sums: Tensor | None = None  # [count, |error|, error², mean, spread][output]

    def reset(self) -> None:
        self._sums = None

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        if predictions.squeeze().shape != targets.squeeze().shape:
            raise UsageError(
                f"predictions of shape {tuple(predictions.shape)} do not go with targets of {tuple(targets.shape)}"
            )
        width = predictions.shape[-1] if predictions.ndim > 1 else 1
        actual = targets.reshape(-1, width).double()
        errors, weights = (
            predictions.reshape(-1, width).double() - actual,
            weights_for(self, len(actual), actual)[:, None],
        )
        count = weights.sum().double().expand(width)
        mean = (weights * actual).sum(0) / torch.where(count == 0, 1, count)
        sums = [(weights * each).sum(0) for each in (errors.abs(), errors.square(), (actual - mean).square())]
        self._add(torch.stack([count, *sums[:2], mean, sums[2]]))

    def merge(self, other: Self) -> None:
        if other._sums is not None:
            self._add(other._sums)

    def _add(self, new: Tensor) -> None:
        """Means and spreads are pooled, because raw sums of squares lose large targets' digits."""
        old = self._sums
        if old is not None:
            new = new.to(old.device)
            shift, share = new[3] - old[3], (new[0] / (old[0] + new[0])).nan_to_num()
            new = new + old
            new[3], new[4] = old[3] + shift * share, new[4] + shift.square() * old[0] * share
        self._sums = new

    def compute(self) -> float:
        return math.nan if self._sums is None else float(self._scores(*self._sums[[0, 1, 2, 4]]).mean())

    def _scores(self, count: Tensor, absolute: Tensor, squared: Tensor, spread: Tensor) -> Tensor:
        raise NotImplementedError


class MAE(_Errors):
    def _scores(self, count: Tensor, absolute: Tensor, squared: Tensor, spread: Tensor) -> Tensor:
        return absolute / count


class RMSE(_Errors):
    def _scores(self, count: Tensor, absolute: Tensor, squared: Tensor, spread: Tensor) -> Tensor:
        return (squared / count).sqrt()


class R2(_Errors):
    def _scores(self, count: Tensor, absolute: Tensor, squared: Tensor, spread: Tensor) -> Tensor:
        return torch.where(spread > 0, 1 - squared / spread, (squared == 0).double())
