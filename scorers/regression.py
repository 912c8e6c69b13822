"""Scores of predicted numbers. With several outputs, each is the mean of the outputs' scores."""

import math
from typing import Self

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.scorers.scorer import Scorer, row_weights


class RegressionScorer(Scorer):
    """Accumulates, for each output, the weighted sums from which the scores of a regression follow."""

    # The rows are: count, absolute error, squared error, the targets' mean, and their squares about that mean.
    _sums: Tensor | None = None  # [5, output]

    def reset(self) -> None:
        self._sums = None

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        if predictions.squeeze().shape != targets.squeeze().shape:
            raise UsageError(
                f"predictions of shape {tuple(predictions.shape)} do not go with targets of {tuple(targets.shape)}"
            )
        width = predictions.shape[-1] if predictions.ndim in (2, 3) else 1  # A picture's columns are no outputs.
        actual = targets.reshape(-1, width).double()
        errors = predictions.reshape(-1, width).double() - actual
        weights = row_weights(self, len(actual), actual)[:, None]
        count = weights.sum().double().expand(width)
        absolute = (weights * errors.abs()).sum(0)
        squared = (weights * errors.square()).sum(0)
        mean = (weights * actual).sum(0) / torch.where(count == 0, 1, count)
        total_squares = (weights * (actual - mean).square()).sum(0)
        self._add(torch.stack([count, absolute, squared, mean, total_squares]))

    def merge(self, other: Self) -> None:
        if other._sums is not None:
            self._add(other._sums)

    def _add(self, new: Tensor) -> None:
        """Pools `new` with the sums so far. Raw sums of squares would lose the digits of large targets."""
        if self._sums is None:
            self._sums = new
            return
        new = new.to(self._sums.device)
        old_count, _, _, old_mean, _ = self._sums
        new_count, _, _, new_mean, _ = new
        count, absolute, squared, _, total_squares = new + self._sums
        shift = new_mean - old_mean
        share = (new_count / count).nan_to_num()
        mean = old_mean + shift * share
        total_squares = total_squares + shift.square() * old_count * share
        self._sums = torch.stack([count, absolute, squared, mean, total_squares])

    def compute(self) -> float:
        if self._sums is None:
            return math.nan
        count, absolute, squared, _, total_squares = self._sums
        return float(self._scores(count, absolute, squared, total_squares).mean())

    def _scores(self, count: Tensor, absolute: Tensor, squared: Tensor, total_squares: Tensor) -> Tensor:
        """Returns the score of each output."""
        raise NotImplementedError


class MAE(RegressionScorer):
    """Scores the mean absolute error."""

    def _scores(self, count: Tensor, absolute: Tensor, squared: Tensor, total_squares: Tensor) -> Tensor:
        return absolute / count


class RMSE(RegressionScorer):
    """Scores the root of the mean squared error."""

    def _scores(self, count: Tensor, absolute: Tensor, squared: Tensor, total_squares: Tensor) -> Tensor:
        return (squared / count).sqrt()


class R2(RegressionScorer):
    """Scores the coefficient of determination. For constant targets it is 1 if they are met exactly, and else 0."""

    def _scores(self, count: Tensor, absolute: Tensor, squared: Tensor, total_squares: Tensor) -> Tensor:
        return torch.where(total_squares > 0, 1 - squared / total_squares, (squared == 0).double())
