"""Finds and replaces the tensors inside whatever holds them, and leaves each container the kind that it was."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trainer.core.devices import upload

_PLAIN = (str, bytes, int, float, type(None), Tensor, np.ndarray, np.generic, type, nn.Module)
HALVES = (torch.float16, torch.bfloat16)
_MOST_DEPTH = 12  # an object may point at its owner, or at a whole data set


def attributes(value: Any) -> dict[str, Any]:
    """Of a dataclass, or any other object that is neither a value nor a function."""
    if isinstance(value, _PLAIN) or callable(value):
        return {}
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def parts_of(value: Any) -> dict[Any, Any]:
    """What `value` holds, by key, position or attribute."""
    if isinstance(value, Mapping):
        return dict(value.items())
    return dict(enumerate(value)) if isinstance(value, list | tuple) else attributes(value)


def inside(value: Any, kinds: Any, depth: int = _MOST_DEPTH, seen: set[int] | None = None) -> Iterator[Any]:
    """Each thing of one of `kinds`, in order."""
    if isinstance(value, kinds):
        yield value
    elif depth and not isinstance(value, _PLAIN) and id(value) not in (seen := set() if seen is None else seen):
        seen.add(id(value))
        for part in parts_of(value).values():
            yield from inside(part, kinds, depth - 1, seen)


def main_output(output: Any) -> Tensor | None:
    """Of a layer that returns several tensors, its `logits` or else the first."""
    logits = logits_of(output)
    return next(inside(output if logits is None else logits, Tensor), None)


def logits_of(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def is_collection(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) or not pytree.tree_is_leaf(value)


def replaced(value: Any, function: Callable[[Any], Any], parents: tuple[int, ...] = ()) -> Any:
    """`function` is offered everything from the outside in, and what it returns unchanged is opened.

    It returns `NotImplemented` to leave a thing closed. A container in which nothing changes is not copied.
    """
    if (new := function(value)) is not value:
        return value if new is NotImplemented else new
    if isinstance(value, _PLAIN) or id(value) in parents or len(parents) > _MOST_DEPTH:
        return value
    parts, parents = parts_of(value), (*parents, id(value))
    changes = {key: new for key, old in parts.items() if (new := replaced(old, function, parents)) is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        items = (parts | changes).values()
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)(parts | changes)  # type: ignore[call-arg]
    twin = copy.copy(value)
    for name, table in attributes(value).items() if isinstance(value, Mapping) else ():
        if type(table) is dict:  # a mapping of the user's own, whose copy still shares its items
            object.__setattr__(twin, name, dict(table))
    for key, new in changes.items():
        if isinstance(twin, MutableMapping | list):
            twin[key] = new
        else:
            (object.__setattr__ if dataclasses.is_dataclass(twin) else setattr)(twin, key, new)
    return twin


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return replaced(value, lambda each: function(each) if isinstance(each, Tensor) else each)


def on_device(value: Any, device: Any) -> Any:
    """An object with a `to` of its own knows best what should move."""

    def move(each: Any) -> Any:
        if isinstance(each, Tensor):
            moved = upload(each, device)
        elif not isinstance(each, _PLAIN) and callable(getattr(type(each), "to", None)):
            moved = each.to(device)
        else:
            return each
        return NotImplemented if moved is None or moved is each else moved

    return replaced(value, move)
