"""A batch, and how the forms that data sets yield are read as inputs and targets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.core.errors import UsageError

TARGET_KEYS = ("targets", "target", "labels", "label", "y")


@dataclass(slots=True)
class Batch:
    inputs: Any
    targets: Any
    rows: int  # 0 for a filler, which only keeps a worker in step with the others


def split_batch(raw: Any, whole: bool) -> tuple[Any, Any]:
    """Inputs and targets. With `whole`, the inputs are all of `raw`, for a `BatchLoss`."""
    if isinstance(raw, Mapping):
        key = next((key for key in TARGET_KEYS if key in raw), None)
        rest = {name: value for name, value in raw.items() if name != key}
        inputs, targets = (next(iter(rest.values())) if len(rest) == 1 else rest), raw.get(key)
    elif isinstance(raw, tuple | list) and len(raw) > 1:
        inputs, targets = raw[0] if len(raw) == 2 else tuple(raw[:-1]), raw[-1]
    else:
        inputs, targets = raw, None
    if targets is None and not whole:
        raise UsageError(
            f"a batch is a {type(raw).__name__} without targets; yield (inputs, targets), or a dict "
            f"with one of the keys {', '.join(TARGET_KEYS)}, or use a BatchLoss"
        )
    return raw if whole else inputs, targets


def as_batch(raw: Any, whole: bool, device: torch.device, dtype: torch.dtype) -> Batch:
    raw = dict(raw) if isinstance(raw, Mapping) else raw
    raw = tree_map_only(np.ndarray, torch.as_tensor, raw)
    raw = tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.dtype is torch.float64 else tensor, raw)
    if device.type != "cpu":
        raw = tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), raw)
    inputs, targets = split_batch(raw, whole)
    sized = [leaf for leaf in tree_leaves([targets, inputs]) if isinstance(leaf, Tensor) and leaf.ndim]
    return Batch(inputs, targets, len(sized[0]) if sized else 1)
