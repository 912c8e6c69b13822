"""Mergers that need no base model."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.core.arguments import Share, checked, validated
from trainer.core.devices import for_float64
from trainer.mergers.averaging import weighted_mean
from trainer.mergers.merger import Merger


def weight_problems(weights: Sequence[float], count: int, are_shares: bool = True) -> list[str]:
    found = [] if len(weights) == count else [f"there are {len(weights)} weights for {count} networks"]
    if not all(map(math.isfinite, weights)):
        return [*found, f"the weights {list(weights)} are not all finite"]
    if are_shares and abs(math.fsum(weights)) <= 1e-12 * math.fsum(map(abs, weights)):
        found.append(f"the weights {list(weights)} sum to zero")
    return found


class AverageMerger(Merger):
    is_elementwise = reads_in_turn = True

    def shares(self, count: int) -> Sequence[float]:
        return [1.0] * count

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        return weighted_mean(tensors, self.shares(len(tensors)))


class WeightedMerger(AverageMerger):
    """The mean by a weight for each network, as `WeightedMerger(3, 8)` or `weights=[3, 8]`."""

    def __init__(self, *each: float, weights: Sequence[float] = ()) -> None:
        self.weights: list[float] = validated("weights", [*each, *weights], list[float])

    def shares(self, count: int) -> Sequence[float]:
        return self.weights

    def problems(self, count: int) -> list[str]:
        return weight_problems(self.weights, count)


class MaxMerger(Merger):
    """The largest value of each element."""

    is_elementwise = reads_in_turn = True

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        return functools.reduce(torch.maximum, tensors)


class SlerpMerger(Merger):
    """The share `t` of the way along the arc between two networks' tensors (Shoemake, 1985)."""

    @checked
    def __init__(self, t: Share = 0.5) -> None:
        self.t = t

    def problems(self, count: int) -> list[str]:
        return [] if count == 2 else [f"slerp merges two networks, not {count}"]

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        a, b = tensors
        pairs = list(zip(a.flatten().split(1 << 20), b.flatten().split(1 << 20), strict=True))
        aa, ab, bb = (
            sum(float(for_float64(p[i]).double() @ for_float64(p[j]).double()) for p in pairs)
            for i, j in ((0, 0), (0, 1), (1, 1))
        )
        cosine = ab / math.sqrt(aa * bb) if aa * bb else 1.0
        if not abs(cosine) < 0.9995 or self.t in (0, 1):  # along one line there is no arc
            return weighted_mean(tensors, [1 - self.t, self.t])
        angle = math.acos(cosine)
        near, far = (math.sin(share * angle) / math.sin(angle) for share in (1 - self.t, self.t))
        return (a * near).add_(b, alpha=far)
