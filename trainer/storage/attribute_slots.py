"""Finds the places in which a user's object or function holds values: its attributes, items and outer variables."""

import functools
import inspect
import io
import itertools
import math
import weakref
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from trainer.core.fingerprints import fingerprint
from trainer.core.modules import is_derived_weight
from trainer.core.randomness import GENERATOR_TYPES
from trainer.core.user_code import is_user_code, is_user_module
from trainer.storage.attribute_packing import (
    NAMESPACES,
    SCALARS,
    Packer,
    fields_of,
    has_state_dict,
    is_scaler,
    read_position,
)
from trainer.storage.bytecode import caches_of, variables_of
from trainer.storage.encoding import is_dense
from trainer.storage.environments import has_hidden_state, is_part_of_environment

MAX_ITEMS = 256  # A list or dict of objects is followed item by item only up to this length.
_MODEST_BYTES = 2**26
_MODEST_ITEMS = 2**21
_SAMPLED_VALUES = 2**16
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_PLAIN_CONTAINERS = (list, tuple, deque, set, dict, defaultdict, OrderedDict, Counter)
_MUTABLE = (Tensor, np.ndarray, list, dict, set, deque, Iterator, *GENERATOR_TYPES)
# By their ids, these are the data sets whose samples depend on what their caches hold, which are therefore state.
DATASETS_WITH_MEMORY = weakref.WeakValueDictionary[int, Any]()


class AttributeSlot(NamedTuple):
    """A place that holds a value. `assign` is None if the place cannot be written, as in a tuple."""

    value: Any
    assign: Callable[[Any], None] | None


def item_slots(container: Any, keys: Any) -> dict[Any, AttributeSlot]:
    """Returns a slot for each of `keys` in a dict, a list or a tuple."""
    if isinstance(container, tuple):
        return {key: AttributeSlot(container[key], None) for key in keys}
    return {key: AttributeSlot(container[key], functools.partial(container.__setitem__, key)) for key in keys}


def is_small_state(value: Any) -> bool:
    """Returns whether a value is a scalar, a random generator, or a file that is being read, whose state is a place."""
    return type(value) in SCALARS or isinstance(value, GENERATOR_TYPES) or read_position(value) is not None


def is_plain_data(value: Any) -> bool:
    """Returns whether a value is a scalar, a generator, an array or one of Python's containers, of any size."""
    return _is_plain_container(value) or is_array(value) or is_modest(value)


def _is_plain_container(value: Any) -> bool:
    return type(value) in _PLAIN_CONTAINERS or (isinstance(value, dict) and is_user_code(type(value)))


def is_large_data(value: Any) -> bool:
    """Returns whether a value is plain data that is too large to read in each epoch. Iterators are no data."""
    if not is_plain_data(value) or is_modest(value):
        return False
    return is_array(value) or not isinstance(next(iter(value.values() if isinstance(value, dict) else value)), Iterator)


def is_array(value: Any) -> bool:
    return type(value) is np.ndarray or (type(value) is Tensor and is_dense(value) and not value.is_meta)


def sample_of(value: Any, most_items: int = 4096) -> Any:
    """Returns something small that changes if a large array or container is shuffled, refilled or resized."""
    if isinstance(value, Tensor):
        return tuple(value.shape), fingerprint([value.detach().take(_places(value.numel()).to(value.device))])
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.flat[_places(value.size).numpy()].tobytes())
    items = value.values() if isinstance(value, dict) else value
    return len(value), hash(tuple(map(_mark_of, itertools.islice(items, 0, None, 1 + len(value) // most_items))))


def _mark_of(item: Any, is_record: bool = True) -> Any:
    """Returns what stands for an item in a sample. A record's fields count, since they can be edited in place."""
    if type(item) in SCALARS:
        return repr(item)
    if is_record and type(item) in (dict, list) and len(item) <= 64:
        return id(item), *(_mark_of(each, False) for each in (item.values() if type(item) is dict else item))
    return id(item)


def _places(count: int) -> Tensor:
    """The stride is odd, so that it meets more than one column of most tables."""
    return torch.arange(0, count, count // _SAMPLED_VALUES | 1)


def is_modest(value: Any) -> bool:
    """Returns whether a value is a scalar, a generator, or plain data that is small enough to check in each epoch."""
    return _share_of_modest_size(value) <= 1


def _share_of_modest_size(value: Any, depth: int = 4) -> float:
    """A container is judged by its first item, unless it is short."""
    if is_small_state(value) or isinstance(value, np.generic):
        return 1 / _MODEST_ITEMS
    if type(value) in (Tensor, np.ndarray) and getattr(value, "layout", torch.strided) is torch.strided:
        return max(float(value.nbytes) / _MODEST_BYTES, 1 / MAX_ITEMS**2)
    if not (depth and _is_plain_container(value)):
        return math.inf
    items = value.values() if isinstance(value, dict) else value
    if len(items) <= MAX_ITEMS:
        return sum(_share_of_modest_size(item, depth - 1) for item in items)
    return len(items) * _share_of_modest_size(next(iter(items)), depth - 1)


def variable_slot(function: Any, name: str) -> AttributeSlot | None:
    """Returns an outer variable of a function, whatever it holds now."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        return AttributeSlot(None, functools.partial(setattr, cells[name], "cell_contents"))
    return _global_slot(_scope_of(function, name), name) if name in variables_of(function.__code__).read else None


def _scope_of(function: Any, name: str) -> dict[str, Any]:
    """Returns a dict that has the first part of a dotted name: the function's globals, or else a copy of one cell."""
    first = name.partition(".")[0]
    code = function.__code__
    if first in code.co_freevars:
        with suppress(ValueError):  # The variable has no value yet.
            return {first: function.__closure__[code.co_freevars.index(first)].cell_contents}
    return {} if first in (*code.co_freevars, *code.co_cellvars) else function.__globals__


def _global_slot(scope: dict[str, Any], name: str) -> AttributeSlot | None:
    """Returns a global variable. A dotted name must lead to it through modules of the user's."""
    *modules, last = name.split(".")
    for each in modules:
        module = scope.get(each)
        if not (isinstance(module, ModuleType) and is_user_module(module.__name__, vars(module).get("__file__") or "")):
            return None
        scope = vars(module)
    return AttributeSlot(scope.get(last), functools.partial(scope.__setitem__, last))


def _plain_key(key: Any) -> Any:
    """Returns a NumPy integer or string, as labels often are, as the Python value that finds the same item."""
    return key.item() if isinstance(key, np.integer | np.str_) else key


def _class_slots(kind: type) -> dict[str, AttributeSlot]:
    """Returns what a class's objects share: its own numbers and generators, and some globals that its methods use.

    Flags and handles in such places usually say what this process has set up, so they are left alone.
    """

    def is_state(value: Any, is_assigned: bool = True) -> bool:
        is_number = is_assigned and type(value) in (int, float)
        return is_number or isinstance(value, GENERATOR_TYPES) or is_part_of_environment(value)

    slots = {}
    for owner, used_globals in _user_classes(kind):
        for name, value in vars(owner).items():
            if not name.startswith("__") and is_state(value):
                slots[f"__class__.{name}"] = AttributeSlot(value, functools.partial(setattr, owner, name))
        for name, (module, is_assigned) in used_globals.items():
            if (slot := _global_slot(module, name)) and is_state(slot.value, is_assigned):
                slots[f"__globals__.{name}"] = slot
    return slots


class _UsedGlobal(NamedTuple):
    module: dict[str, Any]
    is_assigned: bool


@functools.lru_cache(maxsize=256)
def _user_classes(kind: type) -> list[tuple[type, dict[str, _UsedGlobal]]]:
    """Returns the user's classes among a class's bases, the nearest last, with the globals that may be their state."""
    found = []
    for owner in filter(is_user_code, reversed(kind.__mro__)):
        methods = (inspect.unwrap(each) for each in vars(owner).values() if inspect.isroutine(each))
        functions = [each for each in methods if inspect.isfunction(each)]
        names = {
            name: _UsedGlobal(each.__globals__, False)
            for each in functions
            for name in sorted(variables_of(each.__code__).read)
            if each.__name__ != "__init__" and _may_be_variable(each.__globals__, name)
        }
        for each in functions:
            names |= dict.fromkeys(sorted(variables_of(each.__code__).assigned), _UsedGlobal(each.__globals__, True))
        found.append((owner, names))
    return found


def _may_be_variable(module: dict[str, Any], name: str) -> bool:
    slot = _global_slot(module, name) if name.partition(".")[0] in module else None
    return slot is not None and not (callable(slot.value) or isinstance(slot.value, ModuleType))


class SlotFinder:
    """Decides which of the values that one `owner` holds are tracked part by part, and finds their parts."""

    def __init__(self, owner: Any, packer: Packer) -> None:
        self._package = type(owner).__module__.partition(".")[0]
        self._packer = packer

    def slots_in(self, value: Any, is_owner: bool = False) -> dict[Any, AttributeSlot] | None:
        """Returns the parts of a value that is tracked part by part, or None for one that is saved whole."""
        if type(value) in SCALARS or (self.is_known(value) and not is_owner):
            return None
        if type(value) in (list, tuple) or type(value) is dict or (isinstance(value, dict) and not is_owner):
            return self._container_slots(value)
        if isinstance(value, functools.partial):
            return {"function": AttributeSlot(value.func, None), **item_slots(value.keywords, value.keywords)}
        if inspect.ismethod(value):
            return {"self": AttributeSlot(value.__self__, None)}
        if inspect.isfunction(value):
            return self._function_slots(value) if is_user_code(value) else None
        if isinstance(value, nn.Module):
            return self._module_slots(value) | _class_slots(type(value))
        if type(value) is TensorDataset:
            return item_slots(tuple(value.tensors), range(len(value.tensors)))
        if not is_owner and (not self.is_object(value) or has_state_dict(value)):
            return None
        fields = self._dataset_fields(value) if isinstance(value, Dataset) else fields_of(value)
        slots = {
            name: AttributeSlot(item, functools.partial(object.__setattr__, value, name))
            for name, item in fields.items()
        }
        return slots | _class_slots(type(value))

    def is_object(self, value: Any) -> bool:
        """Returns whether a value is a module, a function, an environment, or of the user's or the owner's package."""
        kind = type(value)
        if kind in SCALARS or isinstance(value, Tensor | tuple | dict | list | type) or self.is_known(value):
            return False
        if isinstance(value, (nn.Module, functools.partial, *NAMESPACES)) or inspect.isroutine(value):
            return True
        if is_part_of_environment(value):
            return not has_hidden_state(value)
        package = kind.__module__.partition(".")[0]
        is_of_owners_package = package == self._package and package not in ("torch", "trainer", "builtins")
        return (is_user_code(kind) or is_of_owners_package) and bool(fields_of(value))

    def is_known(self, value: Any) -> bool:
        """Returns whether the run saves this very object by itself, as it does the network's layers."""
        return id(value) in self._packer.names

    def _container_slots(self, container: Any) -> dict[Any, AttributeSlot] | None:
        if len(container) > MAX_ITEMS:
            return None
        keys = range(len(container)) if not isinstance(container, dict) else list(map(_plain_key, container))
        if any(type(key) not in (str, int) for key in keys):
            return None
        return item_slots(container, keys) if any(self._holds_object(container[key]) for key in keys) else None

    def _holds_object(self, item: Any) -> bool:
        """Returns whether an item is an object, or holds one itself, as a record of a loss's term or a stack does."""
        if type(item) in (dict, list, tuple) and len(item) <= MAX_ITEMS:
            return any(map(self.is_object, item.values() if type(item) is dict else item))
        return self.is_object(item)

    def _dataset_fields(self, dataset: Any) -> dict[str, Any]:
        """Returns a data set's fields, except those that reading a sample fills: caches, and handles opened late."""
        kind: type = type(dataset)
        assigned, counted, filled = caches_of(kind)
        fields = fields_of(dataset)
        caches = {
            name
            for name in filled & fields.keys()
            if not (is_small_state(fields[name]) or self.is_object(fields[name]))
        }
        if id(dataset) in DATASETS_WITH_MEMORY:
            caches = {name for name in caches if not isinstance(fields[name], dict)}
        numbers = {name for name in assigned if type(fields.get(name)) in (bool, int, float)}
        # Beside a cache, a number may only say what the cache holds. A counter is state in any case.
        state = numbers & counted if caches or assigned - numbers else numbers
        return {name: value for name, value in fields.items() if name not in caches | (assigned - state)}

    def _function_slots(self, function: Any) -> dict[str, AttributeSlot]:
        """Returns a function's attributes, the outer variables that it assigns, and mutable ones and defaults."""
        code = function.__code__
        assigned, read, added_to = variables_of(code)

        def is_mutable(value: Any) -> bool:
            has_parts = (
                has_state_dict(value) or is_scaler(value) or self.is_object(value) or is_part_of_environment(value)
            )
            return (has_parts or isinstance(value, _MUTABLE)) and not isinstance(value, io.IOBase)

        def is_state(name: str, value: Any) -> bool:
            is_record = name in added_to and isinstance(value, list | dict | set | deque)
            return name in assigned or (name in read and is_mutable(value) and not is_record)

        slots = item_slots(vars(function), list(vars(function)))
        arguments = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            if is_mutable(value):  # It is restored in place.
                slots[name] = AttributeSlot(value, None)
        cells: dict[str, CellType] = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        module = function.__globals__
        global_names = ((assigned | read) & module.keys()).difference(cells, code.co_cellvars)
        slots |= item_slots(module, [name for name in sorted(global_names) if is_state(name, module[name])])
        for name in sorted(each for each in assigned | read if "." in each):
            if (slot := _global_slot(_scope_of(function, name), name)) and is_state(name, slot.value):
                slots[name] = slot
        for name, cell in cells.items():
            with suppress(ValueError):  # The variable has no value yet.
                if is_state(name, cell.cell_contents):
                    slots[name] = AttributeSlot(cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
        return slots

    def _module_slots(self, module: nn.Module) -> dict[str, AttributeSlot]:
        fields = vars(module)
        names = [name for name in fields if name not in _MODULE_FIELDS and name != "forward"]
        if type(module).__module__.startswith(("torch.", "trainer.")):  # Its private fields are not the user's.
            names = [name for name in names if name[0] != "_"]
        slots = item_slots(fields, [name for name in names if not is_derived_weight(module, name)])
        for table in (module._buffers, module._parameters, module._modules):
            slots |= item_slots(table, [name for name in table if not self.is_known(table[name])])
        for name, parameter in module._parameters.items():
            if type(parameter) is nn.Parameter:  # A binary network keeps its real weights in an attribute of these.
                slots[f"{name}.__dict__"] = AttributeSlot(vars(parameter), None)
        return slots
