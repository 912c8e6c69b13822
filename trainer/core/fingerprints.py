"""Tells whether tensors have changed, without keeping a copy of them or moving them off their device.

A fingerprint is made from the elements' bits, so it sees a write through `.data`, which `Tensor._version` does not.
It is a sum of those bits, read as integers, with each multiplied by a pseudo-random number for its position. So changes
do not cancel, as two sign flips or two swapped elements would in a plain sum. The sum is exact, so it is the same on
every device, and the sums of a tensor's shards add up to the whole's. Checkpoints store it to tell whether their
scores are current, so a run that stored another kind is validated once more when it is resumed.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2**18  # integers that are weighted at once, which bounds the temporary memory
_ODD = 0x5851F42D4C957F2D  # an arbitrary odd number that fits an int64
_INTEGER_TYPES = {1: torch.uint8, 2: torch.int16}  # by element size; any wider element is read as int32s


class TensorPart(NamedTuple):
    """One of the tensors that a fingerprint covers, or a shard of it."""

    number: int  # which of the tensors it is
    values: Tensor
    offset: int = 0  # the flat index of its first element in the whole tensor


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """Returns a number below 2**63 that changes when any element does. It waits for the tensors' devices."""
    return fingerprint_of_sums(bit_sums(TensorPart(number, each) for number, each in enumerate(tensors)))


def bit_sums(parts: Iterable[TensorPart]) -> list[Tensor]:
    """Returns the weighted sum of the parts on each device, without waiting for any device."""
    on_cpu = 0
    on_devices: dict[torch.device, list[Tensor]] = defaultdict(list)
    for part in parts:
        for block, start, factor in _blocks(part):
            if isinstance(block, np.ndarray):
                on_cpu += int(block.dot(_cpu_weights()[start : start + len(block)])) * factor
            else:
                weighted = block.to(torch.int64).mul_(_weights(block.device)[start : start + len(block)])
                on_devices[block.device].append(weighted.sum().mul_(factor))
    return [torch.tensor(on_cpu % 2**63, device="cpu"), *(torch.stack(each).sum() for each in on_devices.values())]


def fingerprint_of_sums(sums: Iterable[Tensor]) -> int:
    """Returns the fingerprint of all the parts that these `bit_sums` cover, which may be from several workers."""
    return sum(map(int, sums)) % 2**63


def plain_sums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns the unweighted sum of each tensor's bits, without waiting for any device.

    It takes a quarter of the time, for a check in every step, but does not see swaps or pairs of sign flips.
    """
    return [each.sum(dtype=each.dtype) for each in map(_as_integers, tensors)]


def _as_integers(tensor: Tensor) -> Tensor:
    """Returns the tensor's bits as integers of at most 32 bits."""
    values = tensor.detach()
    if values.layout is not torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    values = values.resolve_conj().resolve_neg()
    if values.element_size() > 4:  # Viewing one element as several needs a stride of 1.
        values = values.flatten()
        if values.stride() != (1,):
            values = values.clone(memory_format=torch.contiguous_format)
    return values.view(_INTEGER_TYPES.get(values.element_size(), torch.int32))


def _blocks(part: TensorPart) -> Iterator[tuple[Any, int, int]]:
    """Yields the part's bits as integers, cut where the whole tensor's blocks end.

    With each block come its start in the table of weights, and a factor that sets it apart from all other blocks.
    """
    if not part.values.numel() or part.values.is_meta:
        return
    integers: Any = _as_integers(part.values).flatten()
    first = part.offset * part.values.element_size() // integers.element_size()
    if integers.is_cpu and type(integers) is Tensor:
        # NumPy's calls cost much less than torch's. After `numpy()`, the user could no longer resize the tensor.
        integers = np.from_dlpack(integers)
    done = 0
    while done < len(integers):
        block_number, start = divmod(first + done, _BLOCK)
        block = integers[done : done + _BLOCK - start]
        yield block, start, _block_factor(part.number, block_number)
        done += len(block)


@functools.lru_cache(maxsize=4096)
def _block_factor(tensor_number: int, block_number: int) -> int:
    return pow(_ODD, tensor_number * 2**20 + block_number, 2**63)


@functools.cache
def _cpu_weights() -> np.ndarray[Any, Any]:
    return _weights(torch.device("cpu")).numpy()


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Returns an odd pseudo-random int64 for each position in a block. It draws from no generator."""
    weights = torch.arange(1, _BLOCK + 1, dtype=torch.int64, device=device)
    for _ in range(3):
        weights *= _ODD
        weights ^= weights >> 29
    return weights | 1
