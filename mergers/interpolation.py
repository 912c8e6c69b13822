"""Mergers that interpolate between networks: the plain mean, the weighted mean and slerp."""

import math
from collections.abc import Sequence

from torch import Tensor

from trainer.core.arguments import Proportion, checked, validated
from trainer.core.devices import to_float64_device
from trainer.mergers.averaging import weighted_mean
from trainer.mergers.merger import Merger

_CHUNK_SIZE = 1 << 20  # elements that are converted to float64 at a time


def weight_problems(weights: Sequence[float], count: int, normalized: bool = True) -> list[str]:
    """Returns what is wrong with `weights` for `count` networks. `normalized` weights are divided by their sum."""
    problems = []
    if len(weights) != count:
        problems.append(f"there are {len(weights)} weights for {count} networks")
    if not all(map(math.isfinite, weights)):
        problems.append(f"the weights {list(weights)} are not all finite")
    elif normalized and abs(math.fsum(weights)) <= 1e-12 * math.fsum(map(abs, weights)):
        problems.append(f"the weights {list(weights)} sum to zero")
    return problems


class AverageMerger(Merger):
    """Takes the mean of each element."""

    is_elementwise = True
    reads_in_turn = True

    def shares(self, count: int) -> Sequence[float]:
        return [1.0] * count

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        return weighted_mean(tensors, self.shares(len(tensors)))


class WeightedMerger(AverageMerger):
    """Takes a weighted mean, with a weight for each network, as in `WeightedMerger(3, 8)` or `weights=[3, 8]`."""

    def __init__(self, *each: float, weights: Sequence[float] = ()) -> None:
        self.weights: list[float] = validated("weights", [*each, *weights], list[float])

    def shares(self, count: int) -> Sequence[float]:
        return self.weights

    def problems(self, count: int) -> list[str]:
        return weight_problems(self.weights, count)


def _dot(a: Tensor, b: Tensor) -> float:
    """Returns the dot product of the flattened tensors in float64, without a float64 copy of either whole tensor."""
    chunks = zip(a.flatten().split(_CHUNK_SIZE), b.flatten().split(_CHUNK_SIZE), strict=True)
    return sum(float(to_float64_device(x).double() @ to_float64_device(y).double()) for x, y in chunks)


class SlerpMerger(Merger):
    """Interpolates along the arc between two networks' tensors, by the fraction `t` (Shoemake, 1985)."""

    @checked
    def __init__(self, t: Proportion = 0.5) -> None:
        self.t = t

    def problems(self, count: int) -> list[str]:
        return [] if count == 2 else [f"slerp merges two networks, not {count}"]

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        a, b = tensors
        squared_norms = _dot(a, a) * _dot(b, b)
        cosine = _dot(a, b) / math.sqrt(squared_norms) if squared_norms else 1.0
        if not abs(cosine) < 0.9995 or self.t in (0, 1):  # There is no arc between parallel vectors.
            return weighted_mean(tensors, [1 - self.t, self.t])
        angle = math.acos(cosine)
        weight_a = math.sin((1 - self.t) * angle) / math.sin(angle)
        weight_b = math.sin(self.t * angle) / math.sin(angle)
        return (a * weight_a).add_(b, alpha=weight_b)
