"""Where each kind of object keeps its state, and how to look at it without running any code of the user's."""

import _thread
import array
import collections
import contextvars
import datetime
import decimal
import enum
import functools
import gc
import operator
import random
import re
import types
import weakref
from typing import Any

import numpy as np
import torch

from trainer.native import core

MISSING: Any = object()
_NUMPY_SCALARS = tuple({kind for kind in np.sctypeDict.values() if kind not in (np.void, np.object_)})
# Two of these that are equal are as good as one object.
VALUE_TYPES = (int, str, bytes, complex, range, torch.device, *_NUMPY_SCALARS)
ATOMS = frozenset({*VALUE_TYPES, float, bool, type(None), type(...), torch.dtype, torch.layout, torch.memory_format})

_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_IMMUTABLE_TYPE = 1 << 8  # This is Py_TPFLAGS_IMMUTABLETYPE.
_mro = type.__dict__["__mro__"].__get__
_flags = type.__dict__["__flags__"].__get__
_class_dict = type.__dict__["__dict__"].__get__


class Kind(enum.Enum):
    PLAIN = enum.auto()  # It has no state beyond its `__dict__` and its slots.
    HOLDER = enum.auto()  # It refers to other objects, and always to the same ones.
    FROZEN = enum.auto()  # It is a tuple or a frozenset.
    GETTER = enum.auto()  # It holds the names of attributes.
    DICT = enum.auto()
    COLLECTION = enum.auto()
    BUFFER = enum.auto()
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    BUILTIN = enum.auto()
    CELL = enum.auto()
    WEAK_REFERENCE = enum.auto()
    CONTEXT_VARIABLE = enum.auto()
    THREAD_LOCAL = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()  # It generates random numbers.
    OPAQUE = enum.auto()  # It may have state that cannot be compared.


_PLAIN = (
    *(object, BaseException, types.ModuleType, types.SimpleNamespace, types.CodeType, type(NotImplemented)),
    *(types.GenericAlias, types.UnionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
    *(re.Pattern, decimal.Decimal, datetime.date, datetime.timedelta, datetime.tzinfo),
    *(_thread.LockType, _thread.RLock, np.dtype, np.ufunc, np.number, type(np.sum)),
    *ATOMS,
)
_HOLDERS: tuple[Any, ...] = (
    *(slice, property, staticmethod, classmethod, types.MethodType, types.MethodWrapperType),
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    *(functools.partial, type(functools.cache(len)), operator.itemgetter),
)
_KINDS: dict[Any, Kind] = {
    **dict.fromkeys(_PLAIN, Kind.PLAIN),
    **dict.fromkeys(_HOLDERS, Kind.HOLDER),
    **dict.fromkeys((operator.attrgetter, operator.methodcaller), Kind.GETTER),
    **dict.fromkeys((tuple, frozenset), Kind.FROZEN),
    **dict.fromkeys((list, set, collections.deque), Kind.COLLECTION),
    **dict.fromkeys((bytearray, array.array), Kind.BUFFER),
    **dict.fromkeys((random.Random.__mro__[1], np.random.RandomState, np.random.Generator), Kind.GENERATOR),
    dict: Kind.DICT,
    type: Kind.CLASS,
    types.FunctionType: Kind.FUNCTION,
    types.BuiltinFunctionType: Kind.BUILTIN,
    types.CellType: Kind.CELL,
    weakref.ref: Kind.WEAK_REFERENCE,
    contextvars.ContextVar: Kind.CONTEXT_VARIABLE,
    _thread._local: Kind.THREAD_LOCAL,
    torch._C.TensorBase: Kind.TENSOR,
    np.ndarray: Kind.ARRAY,
    # TorchScript keeps a module's attributes in C++.
    **dict.fromkeys((torch._C.ScriptObject, torch._C.ScriptMethod), Kind.OPAQUE),
}
_KIND_BY_ID = {id(cls): kind for cls, kind in _KINDS.items()}  # Hashing a class could run its metaclass's code.
_STATELESS_MODULES = ("torch", "pybind11_builtins", "typing", "_typing", "_abc")
_STATELESS_CLASSES = ("_tuplegetter", "instancemethod", "PyCapsule", "_lru_list_elem")


def mro(cls: type) -> tuple[type, ...]:
    return _mro(cls)  # type: ignore[no-any-return]


def is_mutable(cls: type) -> bool:
    return not _flags(cls) & _IMMUTABLE_TYPE


def class_table(cls: type) -> dict[str, Any]:
    """The dict behind a class's read-only `__dict__`."""
    return gc.get_referents(_class_dict(cls))[0]  # type: ignore[no-any-return]


def class_name(cls: type) -> str:
    return type.__dict__["__name__"].__get__(cls)  # type: ignore[no-any-return]


def class_module(cls: type) -> str:
    try:
        module = type.__dict__["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def _is_written_in_c(cls: type) -> bool:
    if not is_mutable(cls):
        return True
    for value in class_table(cls).values():
        if issubclass(type(value), _C_METHODS) and value.__objclass__ is cls:
            return True
        if type(value) is types.BuiltinFunctionType and value.__self__ is cls:
            return True
    return False


def classify(cls: type) -> tuple[Kind, Any]:
    """The kind of a class's instances, and the base class that decides it."""
    bases = mro(cls)[:-1]
    for base in bases:
        if kind := _KIND_BY_ID.get(id(base)):
            return kind, base
    for base in filter(_is_written_in_c, bases):
        package = class_module(cls if class_module(base) == "pybind11_builtins" else base).partition(".")[0]
        if package not in _STATELESS_MODULES and class_name(base) not in _STATELESS_CLASSES:
            return Kind.OPAQUE, base
    return Kind.PLAIN, object


def own_table(value: object) -> dict[str, Any] | None:
    """The dict that holds an instance's attributes, on this thread."""
    if issubclass(type(value), _thread._local):
        return _thread._local.__getattribute__(value, "__dict__")  # type: ignore[arg-type, no-any-return]
    return core.instance_dict(value)


def generator_state(generator: Any) -> object:
    if issubclass(type(generator), np.random.RandomState):
        return _frozen(np.random.RandomState.get_state(generator, legacy=False))
    if issubclass(type(generator), np.random.Generator):
        return _frozen(generator.bit_generator.state)
    return random.Random.__mro__[1].getstate(generator)  # type: ignore[attr-defined]


def _frozen(state: Any) -> object:
    if isinstance(state, dict):
        return tuple(map(_frozen, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def class_attribute(cls: type, name: str) -> Any:
    for base in _mro(cls):
        if name in (table := _class_dict(base)):
            return table[name]
    return MISSING


def read_slot(slot: Any, owner: object) -> Any:
    try:
        return slot.__get__(owner)
    except (AttributeError, TypeError, ValueError):
        return MISSING


def peek(owner: Any, name: str) -> Any:
    """What `getattr` would give, or MISSING where only running code could tell."""
    cls = type(owner)
    if cls is types.ModuleType:
        return owner.__dict__.get(name, MISSING)
    if name == "__class__":
        return cls
    if type(class_attribute(cls, "__getattribute__")) is not types.WrapperDescriptorType:
        return MISSING
    shared = class_attribute(cls, name)
    if type(shared) is types.MemberDescriptorType:
        return read_slot(shared, owner)
    if shared is not MISSING and class_attribute(type(shared), "__set__") is not MISSING:
        return MISSING
    if issubclass(cls, type):
        shared = class_attribute(owner, name)
    elif name in (table := own_table(owner) or {}):
        return table[name]
    elif shared is MISSING and class_attribute(cls, "__getattr__") is torch.nn.Module.__getattr__:
        for group in ("_parameters", "_buffers", "_modules"):
            if issubclass(type(members := table.get(group, MISSING)), dict) and dict.__contains__(members, name):
                return dict.get(members, name)
    return shared if class_attribute(type(shared), "__get__") is MISSING else MISSING
