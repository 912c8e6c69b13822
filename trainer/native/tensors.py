"""Tensors as the extension takes them."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class UnsupportedError(Exception):
    """Something that an engine or a kernel cannot run. The message says what."""


def array(tensor: Tensor, what: str) -> NDArray[Any]:
    """The tensor's own memory, flat."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not (is_ordinary and tensor.is_cpu and tensor.dtype is torch.float32):
        raise UnsupportedError(f"{what} is not a plain float32 tensor on the CPU")
    if not tensor.is_contiguous():
        raise UnsupportedError(f"{what} is not contiguous")
    return tensor.detach().numpy().reshape(-1)
