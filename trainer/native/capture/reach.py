"""Everything in Python that a forward pass can read, found without running it.

A recording stands for the forward pass only while all of that stays the same. So code that can reach something whose
changes would not show, such as a clock, a file or a generator, is refused.
"""

import builtins
import collections
import dis
import enum
import functools
import re
import types
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.native.capture.snapshot import Snapshot, Table, contents
from trainer.native.tensors import UnsupportedError

_VALUES = (
    types.NoneType, bool, int, float, complex, str, bytes, range, slice, types.EllipsisType, enum.Enum, np.generic,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, np.ufunc,
    types.GenericAlias,
)  # fmt: skip
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_BUILT_INS = {
    "abs", "all", "any", "bool", "callable", "dict", "divmod", "enumerate", "filter", "float", "frozenset", "getattr",
    "hasattr", "int", "isinstance", "issubclass", "iter", "len", "list", "map", "max", "min", "next", "object", "pow",
    "range", "reversed", "round", "set", "slice", "sorted", "str", "sum", "super", "tuple", "type", "zip",
}  # fmt: skip
# Libraries whose functions depend on their arguments alone, or go through torch's dispatcher, where they are seen.
_TRUSTED = re.compile(
    r"(torch|torch\._C(\._(nn|linalg|special|fft))?|torch\.(nn|functional|_tensor|_jit_internal|linalg|special)(\..*)?"
    r"|torch\.autograd\.grad_mode|torch\.utils\._contextlib|trainer\.(networks\..*|ops|native\.accelerated)"
    r"|math|_?operator|_?functools|itertools|collections(\.abc)?|typing|abc|types|argparse|numpy)"
)
_IMPURE = re.compile(r"seed|rng|rand|^(get|set)_|^is_.*_enabled$|^(load|save|from[a-z]+$|genfrom|compile|memmap)|cache")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NOT_IN_A_PASS = re.compile(r"__(init|post_init|new|repr|str|[gs]etstate|reduce(_ex)?|init_subclass|deepcopy|copy)__")
_IMPLICIT = {"forward", "__call__", "__getattr__", "__getattribute__"}  # what a call of a module looks up by itself
_CALLS_FORWARD = {"__call__", "_wrapped_call_impl", "_call_impl"}
_CONTAINER_METHODS = {"__getitem__", "__iter__", "__len__"}
_IMMUTABLE_TYPE = 1 << 8  # in a class's `__flags__`
_MOST_THINGS = 200_000


def hook_tables(module: nn.Module, what: str) -> list[dict[Any, Any]]:
    """What must stay as it is for `module` to do only what its class does."""
    hooks = [getattr(module, name) for name in _HOOKS]
    hooks += [getattr(nn.modules.module, "_global" + name) for name in _HOOKS]
    if any(hooks):
        raise UnsupportedError(f"{what} has a forward or backward hook")
    if "forward" in vars(module) or vars(module).get("_compiled_call_impl"):
        raise UnsupportedError(f"{what} has its forward replaced")
    return [vars(module), module._modules, module._parameters, module._buffers, *hooks]


def _is_trusted(library: str | None) -> bool:
    return bool(_TRUSTED.fullmatch(library or ""))


def _is_patch(value: Any) -> bool:
    """Whether something that a trusted class or module holds was put there from outside."""
    if not isinstance(value, types.FunctionType):
        return isinstance(value, list | dict | Tensor | functools.partial)
    return value.__globals__.get("__name__", "").partition(".")[0] not in ("torch", "trainer", "collections", "typing")


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> tuple[list[tuple[int, str, list[str]]], set[str]]:
    """Its uses of globals, each with its line and the attributes that follow it; and all its attributes' names.

    The name of an attribute that it sets begins with "=".
    """
    uses: list[tuple[int, str, list[str]]] = []
    names, follows = set[str](), False
    for each in dis.get_instructions(code):
        line, is_attribute = (
            getattr(each.positions, "lineno", 0),
            each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"),
        )
        if each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"):
            uses.append((line, "", []))
        elif each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            uses.append((line, each.argval, []))
        elif each.opname in ("STORE_ATTR", "DELETE_ATTR"):
            names.add("=" + each.argval)
        elif is_attribute:
            names.add(each.argval)
            uses[-1][2].append(each.argval) if follows else None
        follows = each.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (
            follows and (is_attribute or each.opname == "EXTENDED_ARG")
        )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            uses, names = uses + _read(inner)[0], names | _read(inner)[1]
    return uses, names


def _called_by_forward(kind: Any) -> frozenset[str]:
    """The attributes that a trusted class's forward pass reads, which a subclass may have overridden."""
    names, waiting = set[str](), ["forward"]
    while waiting:
        for base in kind.__mro__[:-1]:
            if isinstance(method := vars(base).get(waiting[-1]), types.FunctionType) and _is_trusted(base.__module__):
                new = _read(method.__code__)[1] - names
                names |= new
                waiting[:0] = new
        waiting.pop()
    return frozenset(names | {"_call_impl", "_wrapped_call_impl"})


class _Watched(dict[str, Any]):
    """Some items of a table that the snapshot has whole."""


class _Empty:
    """An object with nothing but attributes has this size."""


class Reach:
    """It fills `snapshot` as it goes, so that a refusal can be tried again when something has changed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.tensors: dict[Tensor, None] = {}
        self._snapshot = snapshot
        self._names = {"forward"}  # of the attributes that any code reads, of whatever object
        self._reads_any = False
        self._asks_for_any = False  # whether code asks if an attribute exists, by a name that may be computed
        self._classes: dict[type, set[str]] = {}  # of the objects, with the names that are looked up unseen
        self._seen: dict[int, Any] = {}
        self._holders: list[tuple[Any, str, set[str]]] = []  # attribute tables, and the names followed in each

    def explore(self, network: nn.Module) -> None:
        queue = collections.deque[tuple[Any, str]]([(network, "the network")])
        while queue:
            while queue:
                thing, what = queue.popleft()
                if not (isinstance(thing, _VALUES) or id(thing) in self._seen):
                    self._seen[id(thing)] = thing
                    queue.extend(self._inside(thing, what))
                if len(self._seen) + len(queue) > _MOST_THINGS:
                    raise UnsupportedError(f"{what} holds too much to be watched")
            stored = [name[1:] for name in self._names if name[0] == "="]
            for table, what, done in self._holders:
                for name in () if isinstance(table, _Watched) else stored:
                    self._snapshot.item(table, name)
                present = contents(table).keys()
                wanted = {name for name in present if name[:2] != "__"} if self._reads_any else set()
                for name in sorted((wanted | (self._names & present)) - done):
                    done.add(name)
                    value = table[name] if isinstance(table, _Watched) else self._snapshot.item(table, name)
                    queue.append((value, f"{name} of {what}"))
            queue.extend(each for each in self._watch_classes() if id(each[0]) not in self._seen)
        if self._reads_any or self._asks_for_any:
            for table, _, _ in self._holders:
                if not isinstance(table, _Watched):
                    self._snapshot.size(table)

    def _watch_classes(self) -> Iterable[tuple[Any, str]]:
        """Watches each name in every base, since one that lacks it today may hide another's tomorrow.

        Yields what others have put into trusted classes, whose own code is not explored.
        """
        read = {name for name in self._names if name[0] != "="}
        for kind, unseen in self._classes.items():
            for base in (base for base in kind.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE):
                for name in sorted(read | unseen):
                    value = self._snapshot.item(base, name)
                    if not _is_trusted(base.__module__) or name in ("__dict__", "__annotations__"):
                        continue
                    if _is_patch(value):
                        yield value, f"{name} of {base.__name__}"
                    elif isinstance(value, types.FunctionType) and name in unseen - _CALLS_FORWARD:
                        yield from self._library_calls(value)

    def _library_calls(self, method: types.FunctionType) -> Iterable[tuple[Any, str]]:
        """Watches the likes of `F.relu` in a trusted method, and yields those that have been replaced."""
        for _, name, attributes in _read(method.__code__)[0]:
            if attributes and isinstance(module := method.__globals__.get(name), types.ModuleType):
                value = self._snapshot.item(vars(module), attributes[0])
                if isinstance(value, types.FunctionType | functools.partial) and _is_patch(value):
                    yield value, f"{name}.{attributes[0]}"

    def _hold(self, table: Table, what: str) -> None:
        self._holders.append((table, what, set()))

    def _inside(self, thing: Any, what: str) -> Iterable[tuple[Any, str]]:
        kind = type(thing)
        if isinstance(thing, Tensor):
            self.tensors[thing] = None
            self._hold(vars(thing), what)
            self._classes.setdefault(Tensor, set())
            return []
        if isinstance(thing, types.FunctionType):
            return self._function(thing, what)
        if isinstance(thing, type):
            return self._class(thing, what, is_called=True)
        if isinstance(thing, types.ModuleType):
            self._hold(vars(thing), thing.__name__)
            return []
        parts = {
            types.MethodType: ("__func__", "__self__"), functools.partial: ("func", "args", "keywords"),
            property: ("fget",), staticmethod: ("__func__",), classmethod: ("__func__",),
            functools.cached_property: ("func",),
        }.get(kind)  # fmt: skip
        if parts:
            return [(getattr(thing, part), what) for part in parts]
        if kind.__name__ in ("_tuplegetter", "_GenericAlias", "_SpecialGenericAlias") or self._is_pure(thing):
            return []
        found = []
        if isinstance(thing, (dict, *_SEQUENCES)):
            self._snapshot.container(thing)
            found = [(each, f"an item of {what}") for each in (thing.values() if isinstance(thing, dict) else thing)]
            if kind.__module__ in ("builtins", "collections", "torch"):
                return [*found, (getattr(thing, "default_factory", None), what)]
        elif not self._is_made_in_python(kind):
            raise UnsupportedError(f"{what} may differ from call to call")
        return [*found, *self._instance(thing, what), *self._class(kind, what, is_called=False)]

    @staticmethod
    def _is_made_in_python(kind: type) -> bool:
        """So that all of its state is in its `__dict__`."""
        if issubclass(kind, nn.Module) or kind is types.SimpleNamespace:
            return not issubclass(kind, torch.jit.ScriptModule)
        return bool(kind.__dictoffset__) and kind.__basicsize__ <= _Empty.__basicsize__ and not kind.__itemsize__

    @staticmethod
    def _is_pure(thing: Any) -> bool:
        """For a function that is not written in Python."""
        if isinstance(thing, types.MethodDescriptorType | types.WrapperDescriptorType):
            return issubclass(Tensor, thing.__objclass__)
        if not isinstance(thing, types.BuiltinFunctionType) and type(thing).__name__ != "_ArrayFunctionDispatcher":
            return False
        if thing is warnings.warn:  # if its branch is taken, it is heard while recording
            return True
        if thing.__module__ == "builtins":
            return thing.__name__ in _BUILT_INS
        return _is_trusted(thing.__module__) and not _IMPURE.search(thing.__name__)

    def _instance(self, thing: Any, what: str) -> Iterable[tuple[Any, str]]:
        table = getattr(thing, "__dict__", {})
        self._snapshot.container(table)
        self._snapshot.attribute(thing, "__class__")
        if not isinstance(thing, nn.Module):
            self._hold(table, what)
            return []
        for each in (thing._modules, thing._parameters, thing._buffers, *(getattr(thing, name) for name in _HOOKS)):
            self._snapshot.container(each)
        for each in hook_tables(thing, what):
            self._snapshot.container(each)
        if getattr(thing, "use_nested_tensor", False) and not (thing.training or getattr(thing, "mask_check", True)):
            raise UnsupportedError(f"{what} may run on nested tensors, which changes its padded outputs")
        prefix = "layers." if what == "the network" else f"{what}."
        found = [
            (value, prefix + name)
            for part in (thing._modules, thing._parameters, thing._buffers)
            for name, value in part.items()
        ]
        own = _Watched((name, value) for name, value in table.items() if name not in _MODULE_STATE)
        if any(
            _is_trusted(base.__module__) and "forward" in vars(base)
            for base in type(thing).__mro__
            if base is not nn.Module
        ):
            found += [
                (value, f"{name} of {what}") for name, value in own.items() if name[0] != "_"
            ]  # its code is not read
        called = _called_by_forward(type(thing))
        found += [(own[name], f"{name} of {what}") for name in own if name in called and callable(own[name])]
        self._hold(own, what)
        return [*found, (getattr(type(thing), "_wrapped", None) and thing._wrapped, what)]

    def _class(self, kind: type, what: str, is_called: bool) -> Iterable[tuple[Any, str]]:
        if issubclass(kind, BaseException | enum.Enum):
            return []
        if is_called and kind.__module__ == "builtins" and kind.__name__ not in _BUILT_INS:
            raise UnsupportedError(f"{what} may differ from call to call")
        if issubclass(kind, torch.autograd.Function):
            raise UnsupportedError(f"{what} is an autograd function of its own")
        if is_called and (_IMPURE.search(kind.__name__.lower()) and _is_trusted(kind.__module__)):
            raise UnsupportedError(f"{what} may differ from call to call")
        is_made = is_called and not any(isinstance(each, kind) for each in self._seen.values())
        found = []
        called = _called_by_forward(kind) if issubclass(kind, nn.Module) else frozenset()
        if kind not in self._classes:
            self._snapshot.attribute(kind, "__mro__")
            self._classes[kind] = {*_IMPLICIT, *called}
        for base in kind.__mro__:
            table = vars(base)
            if base.__module__ == "builtins" or _is_trusted(base.__module__):
                found += [(table["forward"], what)] if "forward" in table else []
                self._classes[kind].update(table.keys() & _CONTAINER_METHODS)
                continue
            if is_called and not self._is_made_in_python(base) and not issubclass(base, (*_VALUES, tuple, dict)):
                raise UnsupportedError(f"{what} may differ from call to call")
            special = [
                name
                for name, value in table.items()
                if name[:2] == "__"
                and isinstance(value, types.FunctionType)
                and value.__code__.co_filename != "<string>"
                and ((is_made and "init" in name) or not _NOT_IN_A_PASS.fullmatch(name))
            ]
            self._classes[kind].update(special)
            if (key := -id(base)) not in self._seen and not base.__flags__ & _IMMUTABLE_TYPE:
                self._seen[key] = None
                self._hold(base, base.__name__)
            found += [
                (table[name], f"{name} of {base.__name__}") for name in (*sorted(called & table.keys()), *special)
            ]
        return found

    def _function(self, function: types.FunctionType, what: str) -> Iterable[tuple[Any, str]]:
        code, library = function.__code__, function.__globals__.get("__name__", "")
        cells = [
            self._snapshot.cell(cell)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
            if name != "__class__"
        ]
        if _is_trusted(library):
            if _IMPURE.search(function.__name__):
                raise UnsupportedError(f"{what} may differ from call to call")
            return [(each, what) for each in cells if isinstance(each, types.FunctionType)]
        file = Path(code.co_filename).name
        if library.partition(".")[0] in ("torch", "numpy", "random", "logging", "warnings", "os", "loguru"):
            raise UnsupportedError(f"{what} may differ from call to call")
        self._snapshot.attribute(function, "__code__")
        held = (*cells, *(self._snapshot.attribute(function, name) for name in ("__defaults__", "__kwdefaults__")))
        found = [(each, f"a variable of {function.__name__} ({file}, line {code.co_firstlineno})") for each in held]
        self._hold(vars(function), what)
        self._snapshot.container(vars(function))
        uses, names = _read(code)
        self._names |= names
        self._reads_any |= "__dict__" in names
        for line, name, attributes in uses:
            if not name:
                raise UnsupportedError(f"{function.__name__} ({file}, line {line}) imports, or sets a global")
            self._reads_any |= name in ("getattr", "attrgetter") or "attrgetter" in attributes
            self._asks_for_any |= name == "hasattr"
            value = self._snapshot.item(function.__globals__, name)
            value = value if name in function.__globals__ else getattr(builtins, name, None)
            for attribute in attributes:
                if not isinstance(value, types.ModuleType):
                    break
                self._snapshot.item(vars(value), attribute)
                value, name = getattr(value, attribute, None), f"{name}.{attribute}"
            found.append((value, f"{name} ({file}, line {line})"))
        return found


_MODULE_STATE = frozenset(vars(nn.Module()))
