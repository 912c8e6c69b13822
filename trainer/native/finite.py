"""Whether tensors hold only finite numbers, quickly enough to ask at every step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.native import MISSING, core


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


def all_finite(tensors: Sequence[Tensor]) -> bool:
    if MISSING:
        return not any(map(count_non_finite, tensors))
    others = core.all_finite(tensors, Tensor, torch.float32, torch.strided, torch.get_num_threads())
    return others is not None and not any(map(count_non_finite, others))


def largest(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The largest magnitude in each, or NaN. It does not wait for the device."""
    values = [each if each.numel() else each.new_zeros(1) for each in map(stored, tensors)]
    return torch.stack(torch._foreach_norm(values, math.inf)) if values else torch.zeros(0, device=device)
