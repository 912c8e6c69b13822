"""Saves the tensors that a layer, a loss or a hook keeps in plain attributes, and that training leaves alone.

The resuming program makes them anew, and they differ if it draws them at random or if the user has edited them.
A small one of the network or a hook is saved whole and restored. Of any other, a sample shows a difference.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.containers import children_of
from trainer.storage.attribute_packing import fields_of, has_state_dict, is_resource, is_scaler
from trainer.storage.attributes import AttributeTracker
from trainer.storage.encoding import is_dense

_MAX_WHOLE_BYTES = 2**20
_MAX_ITEMS = 256  # A longer list or dict is not searched for tensors.
_SAMPLE_SIZE = 256


def constants_of(owners: Iterable[AttributeTracker], is_known: Callable[[Any], bool]) -> dict[str, Tensor]:
    """Returns the constant tensors by path, except those that `is_known` says are a part of the network."""
    constants: dict[str, Tensor] = {}
    for owner in owners:
        for keys, slot in owner.unchanged():
            constants.update(_tensors_in(owner.path_of(keys), slot.value, is_known))
    return constants


def saved_constants(constants: Mapping[str, Tensor]) -> dict[str, tuple[list[int], Tensor]]:
    """Returns the shape of each constant, and those of its values that a checkpoint holds."""
    return {path: (list(tensor.shape), _values_to_save(path, tensor).clone()) for path, tensor in constants.items()}


def unrestorable_constants(constants: Mapping[str, Tensor], saved: Mapping[str, Any]) -> list[str]:
    """Returns the paths of the constants that differ from the saved ones, and of which only a sample was saved."""
    return [path for path in _differing(constants, saved) if not _is_saved_whole(path, constants[path])]


def restore_constants(constants: Mapping[str, Tensor], saved: Mapping[str, Any]) -> list[str]:
    """Restores the constants that the weights were trained with, and returns the paths of those that differed."""
    paths = [path for path in _differing(constants, saved) if _is_saved_whole(path, constants[path])]
    for path in paths:
        _, values = saved[path]
        constants[path].copy_(values)
    return paths


def _tensors_in(path: str, value: Any, is_known: Callable[[Any], bool], depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors in `value` with their paths. An array is yielded as a tensor that shares its memory."""
    if is_known(value):
        return
    if type(value) is np.ndarray and _can_share_memory(value):
        value = torch.from_numpy(value)
    if type(value) in (Tensor, nn.Parameter) and is_dense(value) and not value.is_meta and not value.is_inference():
        yield path, value.detach()
    elif depth and type(value) in (list, tuple, dict) and len(value) <= _MAX_ITEMS:
        for key, item in children_of(value).items():
            yield from _tensors_in(f"{path}.{key}", item, is_known, depth - 1)
    elif depth and _is_fitted_helper(value):
        yield from _tensors_in(path, fields_of(value), is_known, depth)


def _is_fitted_helper(value: Any) -> bool:
    """True for an object such as a normaliser or a scaler, which is tracked whole."""
    is_helper = has_state_dict(value) or is_scaler(value)
    return is_helper and not isinstance(value, nn.Module | torch.optim.Optimizer) and not is_resource(value)


def _can_share_memory(array: np.ndarray[Any, Any]) -> bool:
    has_torch_dtype = array.dtype.kind in "bif" and array.dtype.isnative and array.itemsize <= 8
    return bool(has_torch_dtype and array.flags.writeable and array.flags.c_contiguous)


def _is_saved_whole(path: str, tensor: Tensor) -> bool:
    return path.startswith(("layers", "hooks")) and tensor.nbytes <= _MAX_WHOLE_BYTES


def _values_to_save(path: str, tensor: Tensor) -> Tensor:
    if _is_saved_whole(path, tensor):
        return tensor
    stride = 1 if tensor.numel() <= 16 * _SAMPLE_SIZE else tensor.numel() // _SAMPLE_SIZE
    return tensor.reshape(-1)[::stride]


def _differing(constants: Mapping[str, Tensor], saved: Mapping[str, Any]) -> Iterator[str]:
    """Yields the path of each constant with other values. One with another shape has been changed on purpose."""
    for path, tensor in constants.items():
        saved_shape, saved_values = saved.get(path, (None, None))
        if saved_shape != list(tensor.shape):
            continue
        values = _values_to_save(path, tensor).cpu()
        if values.shape != saved_values.shape:
            continue
        # Another processor may round a computed table differently.
        if not values.allclose(saved_values.to(values), rtol=1e-4, atol=1e-6, equal_nan=True):
            yield path
