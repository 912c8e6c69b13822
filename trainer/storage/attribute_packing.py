"""Turns the values that objects keep in attributes into state that a checkpoint can hold, and back.

Unlike `encoding`, it knows the run's own objects by name, and fills in the objects that are there when it unpacks.
"""

import argparse
import contextlib
import inspect
import io
import itertools
import logging
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from trainer.core.errors import UsageError, import_extra
from trainer.core.modules import copy_of
from trainer.core.randomness import GENERATOR_TYPES, get_generator_state, set_generator_state
from trainer.core.user_code import is_user_code
from trainer.storage.encoding import encode
from trainer.storage.environments import is_part_of_environment
from trainer.storage.tensors import weight_differences

SCALARS = frozenset({type(None), bool, int, float, str})
NETWORK = "network.self"
NAMESPACES = (SimpleNamespace, argparse.Namespace)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set, deque, Counter)}
_HANDLE_METHODS = ("close", "acquire", "__exit__", "write", "writerow", "draw")
_MAX_DEPTH = 12


def read_position(value: Any) -> int | None:
    """Returns the place in a file that is open only for reading, or None for anything else."""
    if isinstance(value, io.IOBase) and not value.closed and value.seekable() and not value.writable():
        with contextlib.suppress(OSError):  # A text file does not know it while it is iterated over.
            return value.tell()
    return None


def is_resource(value: Any) -> bool:
    """Returns whether a value is code or a handle, such as a log file or a part of ours, and not state."""
    if read_position(value) is not None:
        return False
    if inspect.isroutine(value) or isinstance(value, type | ModuleType | io.IOBase | logging.Logger):
        return True
    if inspect.isgenerator(value) or is_user_code(type(value)) or is_part_of_environment(value):
        return False
    is_handle = any(callable(getattr(type(value), name, None)) for name in _HANDLE_METHODS)
    return is_handle or (type(value).__module__.startswith("trainer.") and not isinstance(value, nn.Module))


def is_data_frame(value: Any) -> bool:
    return type(value).__name__ == "DataFrame" and type(value).__module__.startswith("pandas")


def has_state_dict(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def count_arguments(value: Any) -> list[int] | None:
    """Returns what makes an `itertools.count` of whole numbers that goes on as this one would. Only its text tells."""
    found = re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(value)) if type(value) is itertools.count else None
    return found and [int(found[1]), int(found[2] or 1)]


def is_scaler(value: Any) -> bool:
    """True for one of scikit-learn's fitted transformers, or an object like it."""
    return callable(getattr(type(value), "inverse_transform", None))


def fields_of(value: Any) -> dict[str, Any]:
    """Returns an object's attributes, those in slots too."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _is_record(kind: type) -> bool:
    """Returns whether a class's objects are nothing but their attributes, and can be made without running code."""
    if kind in NAMESPACES:
        return True
    if issubclass(kind, nn.Module) or hasattr(kind, "__del__") or kind.__new__ is not object.__new__:
        return False
    return is_user_code(kind) or issubclass(kind, Distribution | Transform)


def _name_of(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for each in direct:
        yield each
        yield from _subclasses(each)


class Packer:
    """Packs and unpacks attributes' values.

    `known` are the objects that a run makes and restores by itself, such as its network. They are packed by name.
    """

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # the name of each known object, by its id
        self._classes: dict[tuple[str, ...], type] = {}
        self.register(known)

    def register(self, objects: Mapping[str, Any]) -> None:
        """Adds to the known objects."""
        self._known |= objects
        self.names = {id(value): name for name, value in self._known.items()}

    def pack(self, value: Any, place: str, depth: int = _MAX_DEPTH) -> Any:
        """Returns a scalar as it is, and anything else as a list that starts with a tag. It copies no tensor."""
        if type(value) in SCALARS:
            return value
        if id(value) in self.names:
            return ["known", self.names[id(value)]]
        if not depth:
            raise UsageError(f"{place} is nested too deep to be saved")

        def inner(item: Any) -> Any:
            return item if type(item) in SCALARS else self.pack(item, place, depth - 1)

        if isinstance(value, Tensor):
            encode(value, {}, place)  # This raises for a tensor that cannot be saved.
            return ["tensor", value.detach(), value.is_cpu, value.is_leaf and value.requires_grad]
        if isinstance(value, GENERATOR_TYPES):
            made_by = value.bit_generator if isinstance(value, np.random.Generator) else value
            return ["generator", type(made_by).__name__, get_generator_state(value), str(getattr(value, "device", ""))]
        if (position := read_position(value)) is not None:
            return ["position", position]
        if (arguments := count_arguments(value)) is not None:
            return ["count", arguments]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", _name_of(type(value)), list(map(inner, value))]
        if type(value) in _SEQUENCES.values():
            return ["sequence", type(value).__name__, list(map(inner, value)), getattr(value, "maxlen", None)]
        if isinstance(value, dict):
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            items = [[inner(key), inner(item)] for key, item in value.items()]
            return ["mapping", type(value).__name__, items, factory]
        if isinstance(value, nn.Module):
            network = self._known[NETWORK]
            if type(network) is not type(value) or weight_differences(value.state_dict(), network.state_dict()):
                raise UsageError(f"{place} is a {type(value).__name__} that was made during the run")
            return ["network", value.state_dict(), value.training, [p.requires_grad for p in value.parameters()]]
        if is_data_frame(value):
            return ["frame", inner(value.to_dict("tight")), list(map(str, value.dtypes))]
        if _is_record(type(value)):
            return ["object", _name_of(type(value)), {name: inner(item) for name, item in fields_of(value).items()}]
        encode(value, {}, place)  # This raises for a type that cannot be saved.
        return ["value", value]

    def unpack(self, packed: Any, current: Any = None) -> Any:
        """Returns the value. A `current` container, generator or array is filled in place, as others may share it."""
        if not isinstance(packed, list):
            return packed
        tag, *content = packed
        unpackers: dict[str, Callable[..., Any]] = {
            "known": lambda _, name: self._known[name],
            "value": self._unpack_value,
            "tensor": self._unpack_tensor,
            "generator": self._unpack_generator,
            "position": self._unpack_position,
            "count": lambda _, arguments: itertools.count(*arguments),
            "namedtuple": self._unpack_namedtuple,
            "sequence": self._unpack_sequence,
            "mapping": self._unpack_mapping,
            "network": self._unpack_network,
            "object": self._unpack_object,
            "frame": self._unpack_frame,
        }
        return unpackers[tag](current, *content)

    def _unpack_namedtuple(self, current: Any, name: list[str], items: list[Any]) -> Any:
        return tuple.__new__(self._find_class(name, tuple), map(self.unpack, items))

    def _unpack_position(self, current: Any, position: int) -> Any:
        if read_position(current) is not None:  # Otherwise the user's code opens the file when it needs it.
            current.seek(position)
        return current

    def _unpack_value(self, current: Any, value: Any) -> Any:
        is_array = isinstance(current, np.ndarray) and isinstance(value, np.ndarray) and current.flags.writeable
        if is_array and (current.shape, current.dtype) == (value.shape, value.dtype):
            current[...] = value
            return current
        return value

    def _unpack_tensor(self, current: Any, tensor: Tensor, is_cpu: bool, requires_grad: bool) -> Tensor:
        if isinstance(current, nn.Parameter) and current.shape == tensor.shape:  # An optimizer may hold it.
            current.detach().copy_(tensor)
            return current
        if not is_cpu and (first := next(iter(self._known[NETWORK].parameters()), None)) is not None:
            tensor = tensor.to(current.device if isinstance(current, Tensor) else first.device)
        return tensor.clone().requires_grad_(requires_grad)

    def _unpack_generator(self, current: Any, kind: str, state: Any, device: str) -> Any:
        if not isinstance(current, GENERATOR_TYPES):
            simple = {each.__name__: each for each in (np.random.RandomState, random.Random)}
            if device:
                current = torch.Generator(device)
            elif kind in simple:
                current = simple[kind]()
            else:
                current = np.random.Generator(self._find_class(["", kind], np.random.BitGenerator)())
        set_generator_state(current, state)
        return current

    def _unpack_sequence(self, current: Any, kind: str, items: list[Any], maxlen: int | None) -> Any:
        is_alike = type(current) in (list, tuple) and len(current) == len(items)
        values = list(map(self.unpack, items, current if is_alike else [None] * len(items)))
        if type(current).__name__ == kind and isinstance(current, list | deque | set):
            current.clear()
            if isinstance(current, set):
                current.update(values)
            else:
                current.extend(values)
            return current
        return deque(values, maxlen) if kind == "deque" else _SEQUENCES[kind](values)

    def _unpack_mapping(self, current: Any, kind: str, items: list[list[Any]], factory: str | None) -> Any:
        # Such a class adds only methods to a dict, as that of Lightning's `hparams` does.
        stores_as_dict = isinstance(current, dict) and type(current).__setitem__ is dict.__setitem__
        if type(current).__name__ != kind or not (stores_as_dict or type(current) in _MAPPINGS.values()):
            if factory not in (None, *_FACTORIES):
                raise UsageError("its defaultdict has a function of your own; make it before the run starts")
            current = defaultdict(_FACTORIES[factory]) if factory else _MAPPINGS.get(kind, dict)()
        pairs = [(self.unpack(key), item) for key, item in items]
        values = {key: self.unpack(item, current.get(key)) for key, item in pairs}
        current.clear()
        for key, value in values.items():
            current[key] = value
        return current

    def _unpack_network(
        self, current: Any, weights: dict[str, Any], training: bool, requires_grad: list[bool]
    ) -> nn.Module:
        network: nn.Module = copy_of(self._known[NETWORK])
        network.load_state_dict(weights)
        for parameter, is_trainable in zip(network.parameters(), requires_grad, strict=True):
            parameter.requires_grad_(is_trainable)
        return network.train(training)

    def _unpack_object(self, current: Any, name: list[str], fields: dict[str, Any]) -> Any:
        kind = SimpleNamespace if name == _name_of(SimpleNamespace) else self._find_class(name, object)
        if not _is_record(kind):
            raise UsageError(f"{name[1]} is not a class whose objects can be restored")
        made = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        for field, item in fields.items():
            with contextlib.suppress(AttributeError):  # The class no longer has this slot.
                object.__setattr__(made, field, self.unpack(item))
        return made

    def _unpack_frame(self, current: Any, table: Any, types: list[str]) -> Any:
        frame = import_extra("pandas").DataFrame.from_dict(self.unpack(table), "tight")
        return frame.astype(dict(zip(frame.columns, types, strict=True)))

    def _find_class(self, name: list[str], base: type) -> Any:
        """Finds a class that the program has defined already. Nothing is imported."""
        if (key := tuple(name)) not in self._classes:
            found = [kind for kind in _subclasses(base) if kind.__qualname__ == name[1]]
            if not found:
                raise UsageError(f"it holds a {name[1]}, and the program has no such class")
            self._classes[key] = ([kind for kind in found if kind.__module__ == name[0]] or found)[-1]
        return self._classes[key]
