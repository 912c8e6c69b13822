"""What an object holds apart from its attributes: the checks that cover it, and the objects that it leads to."""

import collections
import contextlib
import contextvars
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from trainer.native import core
from trainer.native.tracing import objects
from trainer.native.tracing.guards import Check, join
from trainer.native.tracing.objects import ATOMS, Kind

MAX_ARRAY_BYTES = 1 << 16

_TENSOR = vars(torch._C.TensorBase)
_FUNCTION = vars(types.FunctionType)


def item_count(value: Any, kind: Kind, base: Any) -> int:
    return base.__len__(value) if kind in (Kind.DICT, Kind.COLLECTION, Kind.FROZEN) else 0


def is_comparable(value: Any, kind: Kind, base: Any) -> bool:
    if kind is Kind.ARRAY:
        plain = np.ndarray.view(value, np.ndarray)
        return not plain.dtype.hasobject and plain.nbytes <= MAX_ARRAY_BYTES
    if kind is Kind.BUFFER:
        return bool(base.__len__(value) <= MAX_ARRAY_BYTES)
    return kind is not Kind.OPAQUE


class Contents:
    def __init__(self, value: Any, path: str) -> None:
        self.checks: list[Check] = []
        self.parts: list[tuple[Any, str]] = []  # Each is an object and its path.
        self._value = value
        self._path = path

    def add_by_kind(self, kind: Kind, base: Any) -> None:
        value = self._value
        match kind:
            case Kind.DICT if value is not sys.modules:
                self._add_dict()
            case Kind.COLLECTION:
                self._check(core.Checks.add_items, base.__iter__, value)
                self._add_items(enumerate(base.__iter__(value)))
            case Kind.FROZEN:
                self._add_items(enumerate(base.__iter__(value)))
            case Kind.HOLDER | Kind.GETTER:
                self._add_referents()
            case Kind.BUILTIN if type(value.__self__) is not types.ModuleType:
                self.parts.append((value.__self__, self._path))
            case Kind.CELL:
                self._add_attribute(types.CellType.cell_contents, self._path)
            case Kind.WEAK_REFERENCE:
                self._add_result(weakref.ref.__call__)
            case Kind.CONTEXT_VARIABLE:
                self._add_result(contextvars.ContextVar.get)
            case Kind.THREAD_LOCAL:
                self._check(core.Checks.add_call, base.__getattribute__, (value, "__dict__"))
            case Kind.TENSOR:
                self._add_tensor()
            case Kind.ARRAY:
                self._check(core.Checks.add_call, np.ndarray.tobytes, (value,))
                self._check(core.Checks.add_attribute, np.ndarray.shape, value)
                self._check(core.Checks.add_attribute, np.ndarray.dtype, value)
            case Kind.BUFFER:
                self._check(core.Checks.add_call, bytes, (value,))
            case Kind.GENERATOR:
                self._check(core.Checks.add_call, objects.generator_state, (value,))

    def add_definition(self) -> None:
        """Adds the code and the defaults of a function, which matter only once it runs."""
        name = self._value.__qualname__
        self._add_attribute(_FUNCTION["__code__"], f"the code of {name}")
        self._add_attribute(_FUNCTION["__defaults__"], f"{name}.__defaults__")
        self._add_attribute(_FUNCTION["__kwdefaults__"], f"{name}.__kwdefaults__")

    def _check(self, add: Callable[..., None], *arguments: Any) -> None:
        self.checks.append(Check(self._path, add, arguments))

    def _add_attribute(self, descriptor: Any, path: str) -> None:
        self.checks.append(Check(path, core.Checks.add_attribute, (descriptor, self._value)))
        self.parts.append((objects.read_slot(descriptor, self._value), path))

    def _add_result(self, function: Callable[[Any], Any]) -> None:
        self._check(core.Checks.add_call, function, (self._value,))
        with contextlib.suppress(LookupError):  # A context variable may have no value.
            self.parts.append((function(self._value), self._path))

    def _add_referents(self) -> None:
        table = objects.own_table(self._value)
        # The caches behind `Optional[int]` and its like grow with every import, and never change a result.
        if not table or table.get("__module__") != "typing":
            self.parts += [(part, self._path) for part in gc.get_referents(self._value) if part is not table]

    def _add_items(self, items: Iterable[tuple[Any, Any]]) -> None:
        for key, item in items:
            if type(item) not in ATOMS:
                self.parts.append((item, f"{self._path}[{repr(key) if type(key) in ATOMS else '...'}]"))

    def _add_dict(self) -> None:
        table = self._value
        self._check(core.Checks.add_dict, table)
        self._add_items(dict.items(table))
        keys = [(key, self._path) for key in dict.keys(table) if type(key) not in ATOMS]
        self.parts += keys
        # An OrderedDict keeps its own order. Going through it hashes the keys, which for other keys may run any code.
        if issubclass(type(table), collections.OrderedDict) and dict.__len__(table) > 1 and not keys:
            self._check(core.Checks.add_items, collections.OrderedDict.__iter__, table)
        if issubclass(type(table), collections.defaultdict):
            self._add_attribute(vars(collections.defaultdict)["default_factory"], self._path)

    def _add_tensor(self) -> None:
        for name in ("data_ptr", "stride"):
            self._check(core.Checks.add_call, _TENSOR[name], (self._value,))
        for name in ("shape", "dtype", "requires_grad"):
            self._check(core.Checks.add_attribute, _TENSOR[name], self._value)
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            self._add_attribute(_TENSOR[name], join(self._path, name))
