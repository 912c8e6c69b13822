"""The tensors that a layer or a loss keeps in plain attributes, and that training leaves alone.

The resuming program makes them anew, and they differ if it draws them at random or if the user has edited them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.containers import parts_of
from trainer.storage.attributes import Attributes
from trainer.storage.encoding import is_dense

_MOST_BYTES_KEPT = 2**20
_SAMPLE = 256


def _tensors_in(path: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """An array is yielded as a tensor that shares its memory."""
    if type(value) is np.ndarray and value.dtype.kind in "bif" and value.flags.writeable and value.flags.c_contiguous:
        value = torch.from_numpy(value) if value.dtype.isnative and value.itemsize <= 8 else None
    if type(value) in (Tensor, nn.Parameter) and is_dense(value) and not value.is_meta and not value.is_inference():
        yield path, value.detach()
    elif depth and type(value) in (list, tuple, dict) and len(value) <= _SAMPLE:
        for key, item in parts_of(value).items():
            yield from _tensors_in(f"{path}.{key}", item, depth - 1)


def constants_of(owners: Iterable[Attributes], is_known: Callable[[Any], bool]) -> dict[str, Tensor]:
    """Returns them by path, without those that `is_known` as a part of the network."""
    slots = ((owner.path_of(keys), slot.value) for owner in owners for keys, slot in owner.unchanged())
    return dict(found for path, value in slots if not is_known(value) for found in _tensors_in(path, value))


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: 1 if tensor.numel() <= 16 * _SAMPLE else tensor.numel() // _SAMPLE]


def _is_kept_whole(path: str, tensor: Tensor) -> bool:
    return path.startswith("layers") and tensor.nbytes <= _MOST_BYTES_KEPT


def saved_constants(constants: Mapping[str, Tensor]) -> dict[str, tuple[list[int], Tensor]]:
    """Returns each one's shape and values: all of them for a small tensor of the network's, and else a sample."""
    return {
        path: (list(tensor.shape), (tensor if _is_kept_whole(path, tensor) else _sample(tensor)).clone())
        for path, tensor in constants.items()
    }


def _differing(constants: Mapping[str, Tensor], saved: Mapping[str, Any]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Another processor may round a computed table differently. One of another shape has been changed on purpose."""
    for path, tensor in constants.items():
        shape, values = saved.get(path, (None, None))
        if shape == list(tensor.shape):
            own = (tensor if _is_kept_whole(path, tensor) else _sample(tensor)).cpu()
            if own.shape == values.shape and not own.allclose(values.to(own), 1e-4, 1e-6, equal_nan=True):
                yield path, tensor, values


def changed_constants(constants: Mapping[str, Tensor], saved: Mapping[str, Any]) -> list[str]:
    """Returns the paths of those that differ, and that the checkpoint cannot put back."""
    return [path for path, tensor, _ in _differing(constants, saved) if not _is_kept_whole(path, tensor)]


def restore_constants(constants: Mapping[str, Tensor], saved: Mapping[str, Any]) -> list[str]:
    """Puts back the tensors that the weights were trained with, and returns the paths of those that differed."""
    found = [each for each in _differing(constants, saved) if _is_kept_whole(each[0], each[1])]
    for _, tensor, values in found:
        tensor.copy_(values)
    return [path for path, _, _ in found]
