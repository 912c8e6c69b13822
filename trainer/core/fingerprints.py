"""A quick way to tell whether tensors have changed."""

from collections.abc import Iterable

import torch
from torch import Tensor

MODULUS = 2**32
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """Returns the sum of the elements' bits, which sees a write through `.data` where a version counter would not.

    The sum is exact, so the fingerprints of a tensor's parts add up to that of the whole, modulo `MODULUS`.
    """
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in map(Tensor.detach, tensors):
        values = tensor if tensor.layout is torch.strided else tensor.to_sparse_coo().coalesce().values()
        if values.numel() and not values.is_meta and (kind := _INTEGERS.get(values.element_size())):
            bits = (values.reshape(-1) if values.element_size() == 8 else values).resolve_conj().view(kind)
            sums.setdefault(bits.device, []).append(bits.sum(dtype=torch.int32))
    return sum(int(torch.stack(each).sum()) for each in sums.values()) % MODULUS
