"""Saves the state that a user's hook, loss or layer keeps in plain attributes.

It notes each attribute when the run starts, and a checkpoint holds those that have changed since. So an attribute
that the run leaves alone is as the resuming program makes it.
"""

import functools
import inspect
import io
import itertools
import operator
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from types import CellType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainer.core.authorship import is_users
from trainer.core.containers import inside
from trainer.core.errors import UsageError, at
from trainer.core.randomness import GENERATORS, state_of_generator
from trainer.storage.encoding import is_dense
from trainer.storage.packing import SCALARS, Packer, fields_of, has_state_dict, is_data_frame, is_resource
from trainer.storage.variables import caches_of, variables_of

Keys = tuple[str | int, ...]  # the way from the owner to an attribute
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_MOST_OPENED = 256  # items of a list or dict of objects, which are then followed one by one
_MOST_BYTES_READ = 2**22  # of a tensor, to tell whether it has changed
_MOST_DEPTH = 40
_MUTABLE = (Tensor, np.ndarray, list, dict, set, deque, Iterator, *GENERATORS)
_ABSENT = object()


class Slot(NamedTuple):
    """A place that holds a value. `put` is None in a tuple."""

    value: Any
    put: Callable[[Any], None] | None


def _bytes_mark(value: Tensor | np.ndarray[Any, Any]) -> Any:
    """A large tensor is known by its count of writes, and by a sample of its values for those that are not counted."""
    if isinstance(value, np.ndarray):
        is_read = value.dtype.kind != "O" and not isinstance(value, np.memmap)
        return value.shape, is_read and zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if not is_dense(value) or type(value) not in (Tensor, nn.Parameter) or value.is_meta or value.is_inference():
        return id(value)
    stride = 1 if value.nbytes <= _MOST_BYTES_READ else value.numel() // 4096
    sample = value.detach().reshape(-1)[::stride].cpu().resolve_conj().contiguous().reshape(-1)
    total = zlib.crc32(sample.view(torch.uint8).numpy().data) if sample.numel() else 0
    return tuple(value.shape), total, stride > 1 and (id(value), value._version)


def _iterator_mark(iterator: Iterator[Any]) -> Any:
    """Few iterators tell how far they have come. Any other that has begun is taken to move on all the time."""
    if inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) != inspect.GEN_SUSPENDED:
        return inspect.getgeneratorstate(iterator)
    if isinstance(iterator, itertools.count | itertools.repeat):
        return repr(iterator)
    is_counted = type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__")
    return operator.length_hint(iterator) if is_counted else object()


def _item_slots(table: Any, keys: Any) -> dict[Any, Slot]:
    put = None if isinstance(table, tuple) else table.__setitem__
    return {key: Slot(table[key], put and functools.partial(put, key)) for key in keys}


class Attributes:
    """The attributes of one `owner`, and of the user's objects that it holds.

    Those of a function are the variables that it uses. `is_elsewhere(keys, value)` marks attributes that are saved in
    another way. With `only_small`, nothing but numbers, text and generators counts.
    """

    def __init__(
        self,
        owner: Any,
        name: str,
        packer: Packer,
        is_elsewhere: Callable[[Keys, Any], bool] = lambda keys, value: False,
        only_small: bool = False,
    ) -> None:
        self._owner, self._name, self._packer = owner, name, packer
        self._is_elsewhere, self._only_small = is_elsewhere, only_small
        self._package = type(owner).__module__.partition(".")[0]
        self._opened: dict[Keys, tuple[Any, Any]] = {}
        self._marks: dict[Keys, Any] = {}
        self._first: dict[Keys, Any] = {}  # packed, for the values that are cheap to keep
        for keys, slot in self.leaves(is_first=True):
            self._marks[keys] = self._mark(slot.value)
            if self._is_small(slot.value):
                self._first[keys] = packer.pack(slot.value, name)

    def path_of(self, keys: Keys) -> str:
        return ".".join([self._name, *(str(key) for key in keys if key != "_function")])

    def marks(self) -> dict[Keys, Any]:
        """Returns a small value for each attribute, which differs once the attribute has changed."""
        return {keys: self._mark(slot.value) for keys, slot in self.leaves()}

    def changed(self) -> set[Keys]:
        """Returns the attributes that are not as they were when the run started."""
        return {keys for keys, slot in self.leaves() if self._has_changed(keys, slot.value)}

    def remove(self, keys: Keys) -> None:
        """Deletes an object's attribute."""
        holder = slot.value if keys[:-1] and (slot := self.find(keys[:-1])) else self._owner
        if not inspect.isroutine(holder):
            getattr(holder, "__dict__", {}).pop(keys[-1], None)

    def unchanged(self) -> Iterator[tuple[Keys, Slot]]:
        """Yields the attributes that are as they were when the run started."""
        return ((keys, slot) for keys, slot in self.leaves() if not self._has_changed(keys, slot.value))

    def state_dict(self) -> dict[str, Any]:
        """Returns the attributes that have `changed`, and the paths of those that cannot be saved, as `lost`."""
        changed, lost = [], []
        for keys, slot in self.leaves():
            if not self._has_changed(keys, slot.value):
                continue
            if is_resource(slot.value):
                lost += [self.path_of(keys)] * self._is_other_function(keys, slot.value)
                continue
            try:
                changed.append([list(keys), self._pack(keys, slot.value)])
            except UsageError:
                if self._is_state(keys, slot.value):
                    lost.append(self.path_of(keys))
        return {"changed": changed, "lost": lost}

    def load_state_dict(self, state: Mapping[str, Any], is_left: Callable[[str], bool] = lambda path: False) -> None:
        """An attribute whose path `is_left` keeps the value that it has."""
        saved = {tuple(keys): packed for keys, packed in state["changed"]}
        since = {keys for keys, slot in self.leaves() if keys in self._first and self._has_changed(keys, slot.value)}
        for keys, packed in ({keys: self._first[keys] for keys in since} | saved).items():
            if not is_left(self.path_of(keys)) and (slot := self.find(keys)) is not None:
                with at(f"cannot resume {self.path_of(keys)}"):
                    self._unpack(packed, slot)

    def _pack(self, keys: Keys, value: Any) -> Any:
        if keys in self._marks and has_state_dict(value) and not isinstance(value, nn.Module):
            return ["state_dict", self._packer.pack(value.state_dict(), self.path_of(keys))]
        return self._packer.pack(value, self.path_of(keys))

    def _unpack(self, packed: Any, slot: Slot) -> None:
        if isinstance(packed, list) and packed[0] == "state_dict":
            if not has_state_dict(slot.value):
                raise UsageError("it had a state_dict, and has none now")
            slot.value.load_state_dict(self._packer.unpack(packed[1]))
        elif (value := self._packer.unpack(packed, slot.value)) is not slot.value:
            if slot.put:
                slot.put(value)
            elif isinstance(slot.value, Tensor) and slot.value.shape == getattr(value, "shape", None):
                slot.value.detach().copy_(value)
            else:
                raise UsageError("it is in a tuple beside objects; keep it in an attribute of its own")

    def _is_state(self, keys: Keys, value: Any) -> bool:
        """What a library's layer makes for itself while it runs is taken to be a cache, unless it holds numbers."""
        holder = self._opened.get(keys[:-1], (type(self._owner),))[0]
        if isinstance(holder, type) and not is_users(holder) and issubclass(holder, nn.Module):
            return any(True for _ in inside(value, (Tensor, np.ndarray)))
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        return not all(item is None or is_resource(item) or hasattr(item, "hooks_dict_ref") for item in items)

    def _is_other_function(self, keys: Keys, value: Any) -> bool:
        was = self._opened.get(keys, self._marks.get(keys))
        is_function = inspect.isroutine(value) or isinstance(value, type)
        return is_function and isinstance(was, tuple) and was[0] == "function" and was != self._mark(value)

    def _has_changed(self, keys: Keys, value: Any) -> bool:
        return bool(self._marks.get(keys, _ABSENT) != self._mark(value))

    def _is_small(self, value: Any) -> bool:
        is_container = type(value) in (list, dict, set, deque) and len(value) <= _MOST_OPENED
        items = value.values() if type(value) is dict else value if is_container else [value]
        return SCALARS.issuperset(map(type, itertools.chain(items, value if type(value) is dict else ())))

    # Walking from the owner to its attributes.

    def leaves(self, is_first: bool = False) -> Iterator[tuple[Keys, Slot]]:
        """Yields each attribute that is saved whole. An object is opened if one of its kind was there at the start."""
        seen: set[int] = set()

        def walk(keys: Keys, slot: Slot) -> Iterator[tuple[Keys, Slot]]:
            value = slot.value
            slots = self._slots(value, is_owner=not keys) if len(keys) < _MOST_DEPTH else None
            shape = (type(value), list(slots or ()) if type(value) in (list, tuple, dict) else None)
            shape = self._mark(value) if inspect.isroutine(value) else shape
            if slots is not None and is_first:
                self._opened[keys] = shape
            if slots is None or self._opened.get(keys) != shape:
                if keys and (not self._only_small or type(value) in SCALARS or isinstance(value, GENERATORS)):
                    yield keys, slot
            elif id(value) not in seen:
                seen.add(id(value))
                for key, inner in slots.items():
                    if not self._is_elsewhere((*keys, key), inner.value):
                        yield from walk((*keys, key), inner)

        return walk((), Slot(self._owner, None))

    def find(self, keys: Keys) -> Slot | None:
        """Returns the slot at `keys`, which may be an attribute that is not there yet, or None if it has no holder."""
        holder = self._owner
        for depth, key in enumerate(keys):
            if (slots := self._slots(holder, is_owner=not depth)) is None:
                return None
            if depth == len(keys) - 1:
                is_object = isinstance(key, str) and hasattr(holder, "__dict__") and not inspect.isroutine(holder)
                if isinstance(holder, nn.Module) and key in holder._buffers:
                    return _item_slots(holder._buffers, [key])[key]
                return slots.get(key) or (
                    Slot(None, functools.partial(setattr, holder, str(key))) if is_object else None
                )
            if key not in slots:
                return None
            holder = slots[key].value
        return None

    def _slots(self, value: Any, is_owner: bool = False) -> dict[Any, Slot] | None:
        """Returns the parts of an object that is followed attribute by attribute, or None for any other value."""
        if type(value) in SCALARS or (id(value) in self._packer.names and not is_owner):
            return None
        if type(value) in (list, tuple, dict):
            keys = list(value) if type(value) is dict else range(len(value))
            is_short = len(keys) <= _MOST_OPENED and all(type(key) in (str, int) for key in keys)
            return _item_slots(value, keys) if is_short and any(self._is_object(value[key]) for key in keys) else None
        if isinstance(value, functools.partial):
            return {"function": Slot(value.func, None), **_item_slots(value.keywords, value.keywords)}
        if inspect.ismethod(value):
            return {"self": Slot(value.__self__, None)}
        if inspect.isfunction(value):
            return self._variable_slots(value) if is_users(value) else None
        if isinstance(value, nn.Module):
            return self._module_slots(value)
        if not (is_owner or self._is_object(value)) or (has_state_dict(value) and not is_owner):
            return None
        fields = fields_of(value)
        if isinstance(value, Dataset):  # What reading a sample stores is a cache, or a handle that is opened late.
            kind: type = type(value)
            assigned, filled = caches_of(kind)
            is_kept = {name: type(item) in SCALARS or isinstance(item, GENERATORS) for name, item in fields.items()}
            fields = {
                k: v
                for k, v in fields.items()
                if k not in assigned and (k not in filled or is_kept[k] or self._is_object(v))
            }
        return {name: Slot(item, functools.partial(object.__setattr__, value, name)) for name, item in fields.items()}

    def _is_object(self, value: Any) -> bool:
        """Whether it is a module, a function, or an object of a class that belongs with the owner's."""
        kind = type(value)
        if kind in SCALARS or isinstance(value, Tensor | tuple | dict | list | type) or id(value) in self._packer.names:
            return False
        if isinstance(value, nn.Module | SimpleNamespace | functools.partial) or inspect.isroutine(value):
            return True
        is_of_package = kind.__module__.partition(".")[0] == self._package not in ("torch", "trainer", "builtins")
        return (is_users(kind) or is_of_package) and bool(fields_of(value))

    def _variable_slots(self, function: Any) -> dict[str, Slot]:
        """Returns the variables outside a function that it assigns, and those that it reads and that can change."""
        assigned, read = variables_of(function.__code__)

        def is_state(name: str, value: Any) -> bool:
            is_mutable = isinstance(value, _MUTABLE) or has_state_dict(value) or self._is_object(value)
            return name in assigned or (name in read and is_mutable and not isinstance(value, io.IOBase))

        cells: dict[str, CellType] = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        module, slots = function.__globals__, _item_slots(vars(function), list(vars(function)))
        names = sorted(((assigned | read) & module.keys()).difference(cells, function.__code__.co_cellvars))
        slots |= _item_slots(module, [name for name in names if is_state(name, module[name])])
        for name, cell in cells.items():
            with suppress(ValueError):  # a variable that has no value yet
                if is_state(name, cell.cell_contents):
                    slots[name] = Slot(cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
        return slots

    def _module_slots(self, module: nn.Module) -> dict[str, Slot]:
        own = vars(module)
        names = [name for name in own if name not in _MODULE_FIELDS and name != "forward"]
        if type(module).__module__.startswith(("torch.", "trainer.")):  # only what the user has put on it
            names = [name for name in names if name[0] != "_"]
        derived = {name for name in names if any(name + end in module._parameters for end in ("_orig", "_g"))}
        slots = _item_slots(own, [name for name in names if name not in derived])
        for table in (module._buffers, module._parameters, module._modules):
            slots |= _item_slots(table, [name for name in table if id(table[name]) not in self._packer.names])
        return slots

    def _mark(self, value: Any, depth: int = 6) -> Any:
        """Returns something that is equal for equal values, and small."""
        if type(value) in SCALARS:
            return repr(value)  # NaN equals itself, and 1 does not equal True
        if id(value) in self._packer.names or not depth:
            return self._packer.names.get(id(value))
        if isinstance(value, Tensor | np.ndarray):
            return _bytes_mark(value)
        if isinstance(value, GENERATORS):
            return self._mark(state_of_generator(value), depth)
        if isinstance(value, dict | list | tuple | deque | Set):
            items = itertools.chain(value, value.values()) if isinstance(value, dict) else value
            marks = (item if type(item) in SCALARS else self._mark(item, depth - 1) for item in items)
            return type(value), len(value), hash(tuple(marks))
        if inspect.isroutine(value) or isinstance(value, type):
            return "function", getattr(value, "__qualname__", None)
        if is_resource(value):
            return None
        if has_state_dict(value):
            return type(value), self._mark(value.state_dict(), depth - 1)
        if isinstance(value, Iterator):
            return _iterator_mark(value)
        if self._is_object(value):
            return type(value), self._mark(fields_of(value), depth - 1)
        if isinstance(value, np.generic | bytes | complex | os.PathLike):
            return repr(value)
        if is_data_frame(value):
            return type(value), value.shape, zlib.crc32(value.to_csv().encode()) if value.size < 10**6 else id(value)
        return type(value), tuple(map(_bytes_mark, inside(value, (Tensor, np.ndarray), 2)))
