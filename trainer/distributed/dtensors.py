"""Converts between plain tensors and torch's `DTensor`s, which are sharded over the workers along their first axis."""

import math
from typing import Any

from torch import Tensor


def is_dtensor(value: Any) -> bool:
    return hasattr(value, "_local_tensor")  # Importing the class takes most of a second.


def local_tensor(tensor: Any) -> Tensor:
    """Returns this worker's shard of a `DTensor`, or a plain tensor as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def full_tensor(tensor: Any) -> Tensor:
    """Gathers a `DTensor`, or returns a plain tensor as it is. All the workers must call this together."""
    return tensor.detach().full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def local_rows(tensor: Tensor, mesh: Any) -> Tensor:
    """Returns the rows of a plain tensor that belong in this worker's shard."""
    rows = math.ceil(len(tensor) / mesh.size())
    rank = mesh.get_local_rank()
    return tensor.detach()[rank * rows : (rank + 1) * rows]


def to_dtensor(tensor: Tensor, mesh: Any, is_sharded: bool = True) -> Tensor:
    """Returns a sharded or replicated `DTensor` with the values of a plain tensor that every worker has."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local = local_rows(tensor, mesh) if is_sharded else tensor
    local = local.to(mesh.device_type, copy=True).contiguous()
    placement = Shard(0) if is_sharded else Replicate()
    stride = tensor.new_empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [placement], shape=tensor.shape, stride=stride)
