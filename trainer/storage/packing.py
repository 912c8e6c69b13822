"""Turns the values that objects keep in attributes into state that a checkpoint can hold, and back.

Unlike `encoding`, it knows the run's own objects by name, and fills in the objects that are there when it unpacks.
"""

import contextlib
import inspect
import io
import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from trainer.core.authorship import is_users
from trainer.core.errors import UsageError, import_extra
from trainer.core.modules import copy_of
from trainer.core.randomness import GENERATORS, set_generator_state, state_of_generator
from trainer.storage.encoding import encode
from trainer.storage.tensors import differences

SCALARS = frozenset({type(None), bool, int, float, str})
NETWORK = "network.self"
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set, deque, Counter)}
_OF_HANDLES = ("close", "acquire", "__exit__", "write", "writerow", "draw")  # methods
_MOST_DEPTH = 12


def is_resource(value: Any) -> bool:
    """Whether it is no state at all, but code or a handle such as a file, a progress bar, a plot or a part of ours."""
    if inspect.isroutine(value) or isinstance(value, type | ModuleType | io.IOBase | logging.Logger):
        return True
    if inspect.isgenerator(value) or is_users(type(value)):
        return False
    is_handle = any(callable(getattr(type(value), name, None)) for name in _OF_HANDLES)
    return is_handle or (type(value).__module__.startswith("trainer.") and not isinstance(value, nn.Module))


def is_data_frame(value: Any) -> bool:
    return type(value).__name__ == "DataFrame" and type(value).__module__.startswith("pandas")


def has_state_dict(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def fields_of(value: Any) -> dict[str, Any]:
    """Returns an object's attributes, those in slots too."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _is_record(kind: type) -> bool:
    """Whether an object of this class is nothing but its attributes, so that it can be made without running code."""
    if issubclass(kind, nn.Module) or hasattr(kind, "__del__") or kind.__new__ is not object.__new__:
        return kind is SimpleNamespace
    return is_users(kind) or issubclass(kind, Distribution | Transform)


def _name_of(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for each in direct:
        yield each
        yield from _subclasses(each)


class Packer:
    """`known` are the objects that a run makes and restores by itself, such as its network, by name."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known: dict[str, Any] = {}
        self.names: dict[int, str] = {}
        self._classes: dict[tuple[str, ...], type] = {}
        self.know(known)

    def know(self, objects: Mapping[str, Any]) -> None:
        self._known |= objects
        self.names = {id(value): name for name, value in self._known.items()}

    def pack(self, value: Any, place: str, depth: int = _MOST_DEPTH) -> Any:
        """Returns a scalar as it is, and anything else as a list that starts with its sort. It copies no tensor."""
        if type(value) in SCALARS:
            return value
        if id(value) in self.names:
            return ["known", self.names[id(value)]]
        if not depth:
            raise UsageError(f"{place} is nested too deep to be saved")

        def inner(item: Any) -> Any:
            return item if type(item) in SCALARS else self.pack(item, place, depth - 1)

        if isinstance(value, Tensor):
            encode(value, {}, place)
            return ["tensor", value.detach(), value.is_cpu, value.is_leaf and value.requires_grad]
        if isinstance(value, GENERATORS):
            made_by = value.bit_generator if isinstance(value, np.random.Generator) else value
            return ["generator", type(made_by).__name__, state_of_generator(value), str(getattr(value, "device", ""))]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", _name_of(type(value)), list(map(inner, value))]
        if type(value) in _SEQUENCES.values():
            return ["sequence", type(value).__name__, list(map(inner, value)), getattr(value, "maxlen", None)]
        if isinstance(value, dict):
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return [
                "mapping",
                type(value).__name__,
                [[inner(key), inner(item)] for key, item in value.items()],
                factory,
            ]
        if isinstance(value, nn.Module):
            network = self._known[NETWORK]
            if type(network) is not type(value) or differences(value.state_dict(), network.state_dict()):
                raise UsageError(f"{place} is a {type(value).__name__} that was made during the run")
            return ["network", value.state_dict(), value.training, [p.requires_grad for p in value.parameters()]]
        if is_data_frame(value):
            return ["frame", inner(value.to_dict("tight")), list(map(str, value.dtypes))]
        if _is_record(type(value)):
            return ["object", _name_of(type(value)), {name: inner(item) for name, item in fields_of(value).items()}]
        encode(value, {}, place)
        return ["value", value]

    def unpack(self, packed: Any, present: Any = None) -> Any:
        """Returns the value. A container, generator or array that is `present` is filled, as others may share it."""
        if not isinstance(packed, list):
            return packed
        sort, *content = packed
        makers: dict[str, Callable[..., Any]] = {
            "known": lambda _, name: self._known[name],
            "value": self._value,
            "tensor": self._tensor,
            "generator": self._generator,
            "namedtuple": lambda _, name, items: tuple.__new__(self._class(name, tuple), map(self.unpack, items)),
            "sequence": self._sequence,
            "mapping": self._mapping,
            "network": self._network,
            "object": self._object,
            "frame": self._frame,
        }
        return makers[sort](present, *content)

    def _value(self, present: Any, value: Any) -> Any:
        is_array = isinstance(present, np.ndarray) and isinstance(value, np.ndarray) and present.flags.writeable
        if is_array and (present.shape, present.dtype) == (value.shape, value.dtype):
            present[...] = value
            return present
        return value

    def _tensor(self, present: Any, tensor: Tensor, is_cpu: bool, requires_grad: bool) -> Tensor:
        if isinstance(present, nn.Parameter) and present.shape == tensor.shape:  # an optimizer may hold it
            present.detach().copy_(tensor)
            return present
        if not is_cpu and (first := next(self._known[NETWORK].parameters(), None)) is not None:
            tensor = tensor.to(present.device if isinstance(present, Tensor) else first.device)
        return tensor.clone().requires_grad_(requires_grad)

    def _generator(self, present: Any, kind: str, state: Any, device: str) -> Any:
        if not isinstance(present, GENERATORS):
            simple = {each.__name__: each for each in GENERATORS[2:]}
            if device:
                present = torch.Generator(device)
            elif kind in simple:
                present = simple[kind]()
            else:
                present = np.random.Generator(self._class(["", kind], np.random.BitGenerator)())
        set_generator_state(present, state)
        return present

    def _sequence(self, present: Any, kind: str, items: list[Any], most: int | None) -> Any:
        is_alike = type(present) in (list, tuple) and len(present) == len(items)
        values = list(map(self.unpack, items, present if is_alike else [None] * len(items)))
        if type(present).__name__ == kind and isinstance(present, list | deque | set):
            present.clear()
            present.update(values) if isinstance(present, set) else present.extend(values)
            return present
        return deque(values, most) if kind == "deque" else _SEQUENCES[kind](values)

    def _mapping(self, present: Any, kind: str, items: list[list[Any]], factory: str | None) -> Any:
        if type(present).__name__ != kind or type(present) not in _MAPPINGS.values():
            if factory not in (None, *_FACTORIES):
                raise UsageError("its defaultdict has a function of your own; make it before the run starts")
            present = defaultdict(_FACTORIES[factory]) if factory else _MAPPINGS.get(kind, dict)()
        pairs = [(self.unpack(key), item) for key, item in items]
        values = {key: self.unpack(item, present.get(key)) for key, item in pairs}
        present.clear()
        for key, value in values.items():
            present[key] = value
        return present

    def _network(self, present: Any, weights: dict[str, Any], training: bool, learning: list[bool]) -> nn.Module:
        network: nn.Module = copy_of(self._known[NETWORK])
        network.load_state_dict(weights)
        for parameter, learns in zip(network.parameters(), learning, strict=True):
            parameter.requires_grad_(learns)
        return network.train(training)

    def _object(self, present: Any, name: list[str], fields: dict[str, Any]) -> Any:
        kind = SimpleNamespace if name == _name_of(SimpleNamespace) else self._class(name, object)
        if not _is_record(kind):
            raise UsageError(f"{name[1]} is not a class whose objects can be restored")
        made = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        for field, item in fields.items():
            with contextlib.suppress(AttributeError):  # a slot that the class has lost
                object.__setattr__(made, field, self.unpack(item))
        return made

    def _frame(self, present: Any, table: Any, types: list[str]) -> Any:
        frame = import_extra("pandas").DataFrame.from_dict(self.unpack(table), "tight")
        return frame.astype(dict(zip(frame.columns, types, strict=True)))

    def _class(self, name: list[str], base: type) -> Any:
        """Finds a class that the program has defined already. Nothing is imported."""
        if (key := tuple(name)) not in self._classes:
            found = [kind for kind in _subclasses(base) if kind.__qualname__ == name[1]]
            if not found:
                raise UsageError(f"it holds a {name[1]}, and the program has no such class")
            self._classes[key] = ([kind for kind in found if kind.__module__ == name[0]] or found)[-1]
        return self._classes[key]
