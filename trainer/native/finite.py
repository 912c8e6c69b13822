"""Measures tensors, and says whether they hold only finite numbers, quickly enough to ask at every step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.native import MISSING, core
from trainer.native.tensors import is_dense, is_plain

_LARGEST_SQUARE = 1e300  # Many of these can be added without an overflow.


def stored(tensor: Tensor) -> Tensor:
    """The numbers that a tensor keeps, which for a sparse one are not all of them."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def count_non_finite(tensor: Tensor) -> int:
    if not (tensor.is_floating_point() or tensor.is_complex()) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return 0
    values = stored(tensor.detach())
    values = values.float() if values.element_size() == 1 else values
    return 0 if math.isfinite(abs(values.sum())) else int((~values.isfinite()).sum())  # a sum can overflow


def squared_norm(tensors: Sequence[Tensor]) -> float:
    """Returns the sum of all the squares, which is finite only if every value is."""
    if MISSING:
        return sum(map(_squares_by_torch, tensors))
    total, others = core.squared_norm(tensors, Tensor, torch.float32, torch.strided, torch.get_num_threads())
    if not others:
        return total
    flat = [each.as_strided((each.numel(),), (1,)) if is_plain(each) and is_dense(each) else each for each in others]
    more, others = core.squared_norm(flat, Tensor, torch.float32, torch.strided, torch.get_num_threads())
    return total + more + sum(map(_squares_by_torch, others))


def _squares_by_torch(tensor: Tensor) -> float:
    values = stored(tensor.detach().coalesce() if tensor.is_sparse else tensor.detach())
    values = values.float() if values.element_size() < 4 else values
    norm = float(torch.linalg.vector_norm(values))
    if math.isinf(norm) and not count_non_finite(values):  # The squares have overflowed.
        return min(float(values.cpu().abs().double().square().sum()), _LARGEST_SQUARE)
    return norm * norm


def squared_norm_on_device(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns the sum of all the squares, and does not wait for the device."""
    values = [each for each in map(stored, tensors) if each.numel()]
    return torch.stack(torch._foreach_norm(values)).float().square().sum() if values else torch.zeros((), device=device)


def largest(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The largest magnitude in each, or NaN. It does not wait for the device."""
    values = [each if each.numel() else each.new_zeros(1) for each in map(stored, tensors)]
    return torch.stack(torch._foreach_norm(values, math.inf)) if values else torch.zeros(0, device=device)
