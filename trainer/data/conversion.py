"""Converts the user's arrays to tensors of the type that the network takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.data.input_spec import InputSpec


def is_array(value: Any) -> bool:
    """True for a tensor, a NumPy array, or a pandas or Polars series or frame."""
    return isinstance(value, Tensor | np.ndarray) or hasattr(value, "to_numpy")


def is_frame(value: Any) -> bool:
    """True for a pandas or Polars data frame. Neither library is imported to find out."""
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def as_tensor(values: np.ndarray[Any, Any]) -> Tensor:
    """Returns the array as a tensor, which shares its memory where torch can."""
    is_wide_unsigned = values.dtype.kind == "u" and values.dtype.itemsize > 1  # torch has few operations for these.
    dtype = np.dtype(np.int64) if is_wide_unsigned else values.dtype.newbyteorder("=")
    values = np.require(values, dtype, ["C", "W"])
    if any(stride < 0 for stride in values.strides):
        values = values.copy()
    return torch.from_numpy(values)


def numeric_tensor(values: Any) -> Tensor:
    """Returns an array or a tensor as a detached tensor, and raises if it does not hold numbers."""
    if isinstance(values, Tensor):
        return values.detach()
    if values.dtype.kind not in "biuf":
        raise UsageError(f"an array holds {values.dtype}, not numbers; turn labels into class numbers")
    return as_tensor(values)


def to_network_dtype(values: Any, spec: InputSpec, is_input: bool) -> Tensor:
    """Returns a tensor of the type that the network takes. The user's own integer tensors stay as they are."""
    tensor = numeric_tensor(values)
    if tensor.dtype is torch.float64 or (tensor.is_floating_point() and not isinstance(values, Tensor)):
        return tensor.to(spec.dtype)
    if is_input and not isinstance(values, Tensor):
        return tensor.long() if spec.integers else tensor.to(spec.dtype)
    return tensor
