"""Turns the outputs of a network that was trained with the `quantile` loss into quantiles that can be relied on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainer.networks.losses import Quantile
from trainer.registry.tree import Registry

_LARGEST_SHIFT = 1e3  # More comes only from intervals of no width, which no shift can mend.


@dataclass(frozen=True)
class Quantiles:
    """`low` and `high` are the ends of the training targets, and `shifts` are in units of a row's interval."""

    levels: Sequence[float]
    low: float | None = None
    high: float | None = None
    shifts: Sequence[float] | None = None

    @classmethod
    def of(cls, registry: Registry) -> "Quantiles | None":
        if not isinstance(loss := registry.get("loss.self"), Quantile):
            return None
        low, high = getattr(registry.get("preprocess.self"), "target_range", None) or (None, None)
        return cls(loss.quantiles, low, high)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Quantiles":
        low, high = (None if state[end] is None else float(state[end]) for end in ("low", "high"))
        return cls(tuple(map(float, state["levels"])), low, high)

    @property
    def names(self) -> list[str]:
        return [f"quantile_{level}" for level in self.levels]

    def apply(self, values: Tensor) -> Tensor:
        """Returns the quantiles on the last axis calibrated, in rising order, and within the targets' bounds."""
        values = values.sort(-1).values
        if self.shifts:
            values = (values + values.new_tensor(self.shifts) * _widths(values)).sort(-1).values
        return values if self.low is None else values.clamp(self.low, self.high)

    def calibrated(self, values: Tensor, targets: Tensor, weights: Tensor, are_later: bool) -> "Quantiles":
        """Returns those for which the right share of some held-out `targets` lies below each of the `values`.

        If the rows `are_later` than the training rows, the side on which they miss is the drift of their time, which
        says nothing of the next. The interval then only widens or narrows.
        """
        values = values.double().sort(-1).values
        errors = (targets[:, None] - values) / _widths(values).clamp(min=1e-30)
        first, last = self.levels[0], self.levels[-1]
        if not are_later:
            shifts = [_quantile(each, weights, level) for level, each in zip(self.levels, errors.T, strict=True)]
        elif first < last:
            margin = _quantile(torch.maximum(-errors[:, 0], errors[:, -1]), weights, last - first)
            shifts = [margin * (2 * (level - first) / (last - first) - 1) for level in self.levels]
        else:
            shifts = [0.0]
        return replace(self, shifts=[each if abs(each) < _LARGEST_SHIFT or first == last else 0.0 for each in shifts])


def _quantile(values: Tensor, weights: Tensor, level: float) -> float:
    values, order = values.sort()
    shares = weights[order].double().cumsum(0) / weights.sum()
    return float(values[min(len(values) - 1, int(torch.searchsorted(shares, level)))])


def _widths(values: Tensor) -> Tensor:
    """Returns each row's interval. A single quantile has none, so it is shifted in the target's own unit."""
    return values[..., -1:] - values[..., :1] if values.shape[-1] > 1 else torch.ones_like(values)
