"""A tensor that is spread over the workers is one of torch's `DTensor`s, cut along its first axis."""

from typing import Any

from torch import Tensor


def is_spread(value: Any) -> bool:
    return hasattr(value, "_local_tensor")  # importing the class takes most of a second


def own_part(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_spread(tensor) else tensor  # type: ignore[no-any-return]


def whole(tensor: Any) -> Tensor:
    """All workers must ask for it together."""
    return tensor.detach().full_tensor() if is_spread(tensor) else tensor  # type: ignore[no-any-return]


def own_rows(tensor: Tensor, mesh: Any) -> Tensor:
    """This worker's part of a whole tensor."""
    rows, rank = -(-len(tensor) // mesh.size()), mesh.get_local_rank()
    return tensor.detach()[rank * rows : (rank + 1) * rows]


def spread(tensor: Tensor, mesh: Any, is_cut: bool = True) -> Tensor:
    """Of a whole tensor that every worker has."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    part = (own_rows(tensor, mesh) if is_cut else tensor).to(mesh.device_type, copy=True).contiguous()
    stride = tensor.new_empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(0) if is_cut else Replicate()], shape=tensor.shape, stride=stride)
