"""The one averaging core, behind the mergers, the running averages and the workers' rounds."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def is_blendable(dtype: torch.dtype) -> bool:
    """Counts and masks have no value in between."""
    return dtype.is_floating_point or dtype.is_complex


def widened(tensor: Tensor) -> Tensor:
    """In at least float32. It is the same tensor if that is wide enough."""
    return tensor if tensor.element_size() >= 4 else tensor.float()


def fold(mean: Tensor, tensor: Tensor, share: float) -> None:
    """Moves a running `mean` the `share` of the way to `tensor`. Equal values stay as they are."""
    tensor = tensor.to(mean)
    if mean.is_cpu and not mean.is_complex() and math.isfinite(mean.sum()):
        mean.lerp_(tensor, share)
    else:  # the difference of two infinities, as in an attention mask, is NaN
        plain = mean * (1 - share) + tensor * share if share != 1 else tensor
        torch.where(mean.isfinite(), mean.lerp(tensor, share), plain, out=mean)


def weighted_mean(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Looks at each tensor once, and never at one of weight 0."""
    sign = math.copysign(1, sum(weights))
    # Heaviest first, so that no partial sum of the weights is zero.
    first, *rest = sorted((i for i, w in enumerate(weights) if w), key=lambda i: -sign * weights[i])
    start = tensors[first]
    mean, total = start.clone() if widened(start) is start else widened(start), weights[first]
    del start
    for i in rest:
        total += weights[i]
        fold(mean, tensors[i], weights[i] / total)
    return mean
