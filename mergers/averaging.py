"""Weighted means of tensors, which the mergers and the running average share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def can_average(dtype: torch.dtype) -> bool:
    """Returns False for integers and booleans, since counts and masks have no values in between."""
    return dtype.is_floating_point or dtype.is_complex


def at_least_float32(tensor: Tensor) -> Tensor:
    """Returns `tensor` itself if its elements have 32 bits or more, and otherwise a float32 copy."""
    return tensor if tensor.element_size() >= 4 else tensor.float()


def update_mean_(mean: Tensor, tensor: Tensor, share: float) -> None:
    """Moves `mean` in place by the fraction `share` of the way to `tensor`. Equal values stay as they are."""
    tensor = tensor.to(mean)
    if mean.is_cpu and not mean.is_complex() and math.isfinite(mean.sum()):
        mean.lerp_(tensor, share)
    else:
        # `lerp` subtracts its ends, which gives NaN for the infinities of an attention mask.
        weighted_sum = mean * (1 - share) + tensor * share if share != 1 else tensor
        torch.where(mean.isfinite(), mean.lerp(tensor, share), weighted_sum, out=mean)


def weighted_mean(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Returns the weighted mean in at least float32. It reads each tensor once, and never one of weight 0."""
    sign = math.copysign(1, sum(weights))
    nonzero = [i for i, weight in enumerate(weights) if weight]
    # The heaviest comes first, so that no partial sum of the weights is zero.
    first, *rest = sorted(nonzero, key=lambda i: -sign * weights[i])
    start = tensors[first]
    mean = at_least_float32(start)
    if mean is start:
        mean = start.clone()
    del start  # A lazily loaded tensor is freed before the next one is read.
    total = weights[first]
    for i in rest:
        total += weights[i]
        update_mean_(mean, tensors[i], weights[i] / total)
    return mean
