"""What an accelerator can do."""

import functools

import torch
from torch import Tensor


@functools.cache
def widest(device: torch.device) -> torch.dtype:
    """The type to sum in. Apple's MPS has no float64."""
    try:
        return torch.zeros((), dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def for_float64(tensor: Tensor) -> Tensor:
    """On a device that has it: its own, or else the CPU."""
    return tensor if widest(tensor.device) is torch.float64 else tensor.cpu()
