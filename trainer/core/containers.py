"""Finds and replaces tensors in nested containers and objects, keeping the type of each container.

torch's pytree does not open classes that are not registered with it, and users' batches are often of such classes.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trainer.core.devices import upload

_LEAF_TYPES = (str, bytes, int, float, type(None), Tensor, np.ndarray, np.generic, type, nn.Module)
HALF_DTYPES = (torch.float16, torch.bfloat16)
_MAX_DEPTH = 12  # An object may point at its owner, or at a whole data set.


def instance_attributes(value: Any) -> dict[str, Any]:
    """Returns an object's slots and instance variables by name. Plain values and callables have none."""
    if isinstance(value, _LEAF_TYPES) or callable(value):
        return {}
    slots = {}
    for base in type(value).__mro__:
        for name in vars(base).get("__slots__", ()):
            if not name.startswith("__") and hasattr(value, name):
                slots[name] = getattr(value, name)
    return slots | getattr(value, "__dict__", {})


def children_of(value: Any) -> dict[Any, Any]:
    """Returns what `value` directly holds, by key, by position or by attribute name."""
    if isinstance(value, Mapping):
        return dict(value.items())
    return dict(enumerate(value)) if isinstance(value, list | tuple) else instance_attributes(value)


def find_nested(value: Any, types: Any, depth: int = _MAX_DEPTH, seen: set[int] | None = None) -> Iterator[Any]:
    """Yields, in order, each instance of `types` that is nested at most `depth` levels deep in `value`."""
    if isinstance(value, types):
        yield value
        return
    if not depth or isinstance(value, _LEAF_TYPES):
        return
    if seen is None:
        seen = set()
    if id(value) not in seen:
        seen.add(id(value))
        for child in children_of(value).values():
            yield from find_nested(child, types, depth - 1, seen)


def main_output(output: Any) -> Tensor | None:
    """Returns the tensor that stands for a layer's output: its `logits` if it has them, or else the first tensor."""
    logits = _logits_of(output)
    return next(find_nested(output if logits is None else logits, Tensor), None)


def _logits_of(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def is_collection(value: Any) -> bool:
    """Returns whether `value` is a mapping, a list, a tuple or another container that torch's pytree knows."""
    return isinstance(value, Mapping | list | tuple) or not pytree.tree_is_leaf(value)


def map_nested(value: Any, function: Callable[[Any], Any], parents: tuple[int, ...] = ()) -> Any:
    """Applies `function` to `value` and, if that returns it unchanged, recursively to everything that it holds.

    `function` returns `NotImplemented` to keep an object without looking into it. A container in which nothing changes
    is not copied. `parents` has the ids of the enclosing containers, which breaks cycles.
    """
    new = function(value)
    if new is NotImplemented:
        return value
    if new is not value:
        return new
    if isinstance(value, _LEAF_TYPES) or id(value) in parents or len(parents) > _MAX_DEPTH:
        return value
    children = children_of(value)
    parents = (*parents, id(value))
    changes = {}
    for key, child in children.items():
        new = map_nested(child, function, parents)
        if new is not child:
            changes[key] = new
    return _copy_with_changes(value, children, changes) if changes else value


def _copy_with_changes(container: Any, children: dict[Any, Any], changes: dict[Any, Any]) -> Any:
    """Returns a shallow copy of `container`, of the same type, in which `changes` take the place of some `children`."""
    if isinstance(container, tuple):
        items = (children | changes).values()
        return getattr(container, "_make", type(container))(items)  # A named tuple's constructor may check its items.
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return type(container)(children | changes)  # type: ignore[call-arg]
    result = copy.copy(container)
    if isinstance(container, Mapping):
        # A user's own mapping keeps its items in a dict, which a shallow copy still shares with the original.
        for name, attribute in instance_attributes(container).items():
            if type(attribute) is dict:
                object.__setattr__(result, name, dict(attribute))
    for key, new in changes.items():
        if isinstance(result, MutableMapping | list):
            result[key] = new
        elif dataclasses.is_dataclass(result):
            object.__setattr__(result, key, new)  # The dataclass may be frozen.
        else:
            setattr(result, key, new)
    return result


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Returns `value` with `function` applied to each tensor that is nested in it."""
    return map_nested(value, lambda each: function(each) if isinstance(each, Tensor) else each)


def move_to_device(value: Any, device: Any) -> Any:
    """Returns `value` with its tensors on `device`. An object that has its own `to` method is moved by that."""

    def move(each: Any) -> Any:
        if isinstance(each, Tensor):
            moved = upload(each, device)
        elif not isinstance(each, _LEAF_TYPES) and callable(getattr(type(each), "to", None)):
            moved = each.to(device)
        else:
            return each
        return NotImplemented if moved is None or moved is each else moved

    return map_nested(value, move)
