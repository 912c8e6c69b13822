"""Separates the tensors in a batch or a result from the structure that holds them."""

import copy
import enum
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.containers import children_of, find_nested, instance_attributes, map_nested
from trainer.native.tensors import UnsupportedError, is_plain

_PLAIN = (type(None), int, str, bytes, enum.Enum, type, torch.dtype, torch.device, torch.Size, torch.memory_format)
_DEEPEST = 10
_MOST_ITEMS = 4096  # in one container


def describe(value: Any, tensors: list[Tensor], depth: int = 0) -> Hashable:
    """Returns all there is to know of a value but its tensors' elements, and adds those tensors to `tensors`.

    It raises `UnsupportedError` for an object whose state it cannot see.
    """
    if isinstance(value, Tensor):
        if not is_plain(value) or value.is_conj() or value.is_neg() or value.is_quantized:
            raise UnsupportedError("a tensor that is sparse, of a subclass or not on the CPU")
        if vars(value):
            raise UnsupportedError("a tensor with attributes of its own")
        first = next((place for place, each in enumerate(tensors) if each is value), None)
        tensors.append(value)
        return (value.dtype, value.shape, None if value.is_contiguous() else value.stride(), value.requires_grad, first)
    kind = type(value)
    if isinstance(value, _PLAIN):
        return (kind, value)
    if isinstance(value, float | np.generic):
        return (kind.__name__, repr(value))
    if depth > _DEEPEST or not _shows_its_state(value) or len(children := children_of(value)) > _MOST_ITEMS:
        raise UnsupportedError(f"a {kind.__name__}")
    attributes = () if kind in (tuple, list, dict) else getattr(value, "__dict__", ())  # A mapping may have some too.
    items = [(key, describe(child, tensors, depth + 1)) for key, child in children.items()]
    described: tuple[Any, ...] = (kind, *attributes, *items)
    return described


def _shows_its_state(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return True
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return has_attributes and not callable(value) and not isinstance(value, nn.Module | np.ndarray)


def distinct(tensors: list[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


@dataclass(frozen=True)
class Slot:
    """Stands for the tensor that has this place in a list."""

    place: int


def take_tensors(value: Any, tensors: list[Tensor]) -> Any:
    """Returns a copy of the value with a `Slot` for each tensor, and adds those to `tensors`, each once."""
    places = {id(tensor): place for place, tensor in enumerate(tensors)}

    def replace(each: Any) -> Any:
        if not isinstance(each, Tensor):
            return _own_copy(each, Tensor)
        if id(each) not in places:
            places[id(each)] = len(tensors)
            tensors.append(each)
        return Slot(places[id(each)])

    return map_nested(value, replace)


def hides_tensors(template: Any) -> bool:
    """Returns whether `take_tensors` has left a tensor behind, in an attribute of a list or a mapping."""
    if isinstance(template, list | tuple | Mapping) and [*find_nested(instance_attributes(template), Tensor)]:
        return True
    return not isinstance(template, _PLAIN) and any(map(hides_tensors, children_of(template).values()))


def put_tensors(template: Any, tensor_at: Callable[[int], Tensor]) -> Any:
    """Returns a new value from what `take_tensors` returned."""
    if type(template) is Slot:
        return tensor_at(template.place)
    return map_nested(template, lambda each: tensor_at(each.place) if type(each) is Slot else _own_copy(each, Slot))


def _own_copy(value: Any, replaced: type) -> Any:
    """Copies a list or a dict that `map_nested` would share, since whoever gets it may change it."""
    is_shared = type(value) in (list, dict) and next(find_nested(value, replaced), None) is None
    return copy.deepcopy(value) if is_shared else value
