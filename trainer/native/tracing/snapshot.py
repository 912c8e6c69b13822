"""The objects that traced code has had access to, as they were before it could change them.

An object is added before the line that gets hold of it runs. So whatever is not in the snapshot was made by the run.
"""

import collections
import contextvars
import dataclasses
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from trainer.native import core
from trainer.native.tracing import objects
from trainer.native.tracing.guards import Check, Guards, differing_names, join
from trainer.native.tracing.lines import identifiers
from trainer.native.tracing.objects import ATOMS, MISSING, Kind
from trainer.native.tracing.spies import is_spy

MAX_OBJECTS = 50_000
MAX_ITEMS = 200_000
MAX_ARRAY_BYTES = 1 << 16

_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_SPECIAL_METHODS = (
    "call new init getattr getattribute setattr delattr get set delete getitem setitem delitem missing contains iter "
    "next reversed len bool int float index neg pos abs invert eq ne lt le gt ge hash str repr format enter exit "
    "instancecheck subclasscheck class_getitem torch_function torch_dispatch array match_args round"
)
# The interpreter, or torch's C++, looks these up in a class although no line names them.
_IMPLICIT = frozenset(
    {f"__{name}__" for name in _SPECIAL_METHODS.split()}
    | {f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")}
    | {"forward", "backward", "setup_context", "keys"}
)
# Each call of these libraries overwrites the attribute before it reads it, so a stale value does no harm.
_SCRATCH = {"stable_baselines3.common.distributions": frozenset({"distribution", "gaussian_actions"})}
_TENSOR_ATTRIBUTES = ("shape", "dtype", "requires_grad")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__")


class TooMuchStateError(Exception):
    """The argument is the path at which a limit was passed."""


@dataclasses.dataclass(slots=True)
class Namespace:
    """The attributes of an object or a class, or a module's globals. Only those that were named are followed."""

    path: str
    table: dict[str, Any]
    before: dict[str, Any]
    names: set[str] = dataclasses.field(default_factory=set)
    implicit: frozenset[str] = frozenset()
    scratch: frozenset[str] = frozenset()
    has_owner: bool = False  # Globals are not anything's attributes, unless their module was reached.
    is_whole: bool = False  # The code went through all of it, as `vars` lets it.


@dataclasses.dataclass(slots=True)
class Node:
    value: Any
    path: str
    namespace: Namespace | None = None


class Snapshot:
    def __init__(self, refuse: Callable[[Any, str], None], state: "Snapshot | None" = None) -> None:
        """`refuse` hears of values that cannot be compared. A snapshot of arguments leaves their code to `state`."""
        self.nodes: dict[int, Node] = {}
        self._refuse = refuse
        self._state = state or self
        self._pending: collections.deque[tuple[Any, str]] = collections.deque()
        self._namespaces: dict[int, Namespace] = {}
        self._loose_names: set[str] = set()
        self._classes: dict[int, tuple[Kind, Any, list[Any]]] = {}  # The list holds the descriptors of the slots.
        self._class_names: set[tuple[int, str]] = set()
        self._functions: dict[int, list[Node]] = {}  # They are listed under the id of their code.
        self._running: dict[int, types.CodeType] = {}
        self._checks: list[Check] = []
        self._initial = Guards()
        self._subjects: list[tuple[int, str] | Namespace] = []  # There is one for each check of `_initial`.
        self._items = 0

    def add(self, value: Any, path: str) -> None:
        self._pending.append((value, path))
        self._explore()

    def namespace(self, table: dict[str, Any], path: str) -> Namespace:
        if (space := self._namespaces.get(id(table))) is None:
            space = self._namespaces[id(table)] = Namespace(path, table, dict.copy(table))
            self._initial.add(Check(path, core.Checks.add_dict, (table,)))
            self._subjects.append(space)
        return space

    def read_name(self, space: Namespace, name: str) -> None:
        if name not in space.names:
            space.names.add(name)
            self._follow(space, (name,))
            self._explore()

    def read_all(self, space: Namespace) -> None:
        if not space.is_whole:
            space.is_whole = True
            self._follow(space, [name for name in space.before if name != "__builtins__"])
            self._explore()

    def read_class_attribute(self, cls: type, name: str) -> None:
        if (id(cls), name) in self._class_names:
            return
        self._class_names.add((id(cls), name))
        self.add(cls, "")
        for base in objects.mro(cls):
            if space := self.nodes[id(base)].namespace:
                self.read_name(space, name)
            if name in objects.class_table(base):
                break

    def read_anywhere(self, names: Iterable[str]) -> None:
        """Follows attributes on every object, present and future, because their owner is not known."""
        if new := set(names) - self._loose_names:
            self._loose_names |= new
            for space in self._namespaces.values():
                if space.has_owner:
                    self._follow(space, space.before.keys() & new)
            self._explore()

    def run(self, code: types.CodeType) -> None:
        """Follows the defaults and the closures of the functions that have this code."""
        self._running[id(code)] = code
        for node in self._functions.get(id(code), ()):
            self._open_function(node)
        self._explore()

    def has_function(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def cells(self, code: types.CodeType, name: str) -> list[types.CellType]:
        return [node.value.__closure__[code.co_freevars.index(name)] for node in self._functions.get(id(code), ())]

    def watch_setting(self, getter: Callable[[], Any], path: str) -> None:
        self._check(Node(getter, path), core.Checks.add_call, getter, ())

    def changes(self) -> Iterator[tuple[str, int, str]]:
        """What differs from when it was added: its path, the id of its object or table, and the attribute, if any."""
        for failure in self._initial.failures():
            subject = self._subjects[failure]
            if not isinstance(subject, Namespace):
                yield subject[1].rstrip("."), subject[0], ""
                continue
            for name in differing_names(subject.before, subject.table):
                if not _is_bookkeeping(subject, name):
                    yield join(subject.path, str(name)).rstrip("."), id(subject.table), name

    def guards(self) -> Guards:
        guards = Guards()
        for space in self._namespaces.values():
            if space.is_whole:
                guards.add(Check(space.path or "a global", core.Checks.add_dict, (space.table,)))
            elif space.has_owner:
                loose = self._loose_names - space.scratch if space.scratch else self._loose_names
                guards.add_namespace(space.path, space.table, (space.names - space.scratch, space.implicit, loose))
            elif space.names:
                guards.add_namespace(space.path, space.table, (space.names,))
        for check in self._checks:
            guards.add(check)
        return guards

    def _check(self, node: Node, add: Callable[..., None], *arguments: Any, is_guard: bool = True) -> None:
        check = Check(node.path, add, arguments)
        self._initial.add(check)
        self._subjects.append((id(node.value), node.path))
        if is_guard:
            self._checks.append(check)

    def _follow(self, space: Namespace, names: Iterable[str]) -> None:
        # What the run has put there since is either known already or the run's own.
        for name in names:
            value = space.before.get(name)
            if type(value) not in ATOMS and name not in space.scratch and not is_spy(value):
                self._pending.append((value, join(space.path, str(name))))

    def _explore(self) -> None:
        if not self._pending:
            return
        with torch._C.DisableTorchFunction():
            while self._pending:
                value, path = self._pending.popleft()
                if id(value) not in self.nodes and type(value) not in ATOMS and value is not MISSING:
                    self._visit(value, path)

    def _visit(self, value: Any, path: str) -> None:
        cls = type(value)
        if self._state is not self and issubclass(cls, type | types.ModuleType):
            return self._state.add(value, path)
        if len(self.nodes) >= MAX_OBJECTS:
            raise TooMuchStateError(path)
        kind, base, slots = self._describe(cls)
        node = self.nodes[id(value)] = Node(value, path)
        if kind is Kind.CLASS:
            return self._visit_class(node)
        if (table := objects.own_table(value)) is not None:
            self._own(node, table)
        if kind is not Kind.FUNCTION and (table is not None or objects.is_mutable(cls)):
            self._check(node, core.Checks.add_object, value)
        for slot in slots:
            self._visit_attribute(Node(value, join(path, slot.__name__)), slot)
        self._visit_contents(node, kind, base)

    def _describe(self, cls: type) -> tuple[Kind, Any, list[Any]]:
        if id(cls) not in self._classes:
            tables = [objects.class_table(base) for base in objects.mro(cls)]
            members = [member for table in tables if "__slots__" in table for member in table.values()]
            slots = [member for member in members if type(member) is types.MemberDescriptorType]
            self._classes[id(cls)] = (*objects.classify(cls), slots)
            self._pending.append((cls, ""))
        return self._classes[id(cls)]

    def _own(self, node: Node, table: dict[str, Any], implicit: frozenset[str] = frozenset()) -> None:
        space = node.namespace = self.namespace(table, node.path)
        space.has_owner = bool(table) or type(node.value) is not types.FunctionType
        space.implicit = implicit
        space.scratch = _SCRATCH.get(objects.class_module(type(node.value)), space.scratch)
        if type(node.value) is types.ModuleType:
            space.implicit = frozenset({"__getattr__"})
        self._follow(space, space.before.keys() & self._loose_names)
        self._follow(space, space.before.keys() & space.implicit)

    def _visit_class(self, node: Node) -> None:
        node.path = objects.class_name(node.value)
        self._pending.extend((base, "") for base in objects.mro(node.value)[1:])
        if objects.is_mutable(node.value):
            self._own(node, objects.class_table(node.value), _IMPLICIT)
            self._check(node, core.Checks.add_attribute, type.__dict__["__mro__"], node.value)

    def _visit_attribute(self, node: Node, descriptor: Any) -> None:
        self._check(node, core.Checks.add_attribute, descriptor, node.value)
        self._pending.append((objects.read_slot(descriptor, node.value), node.path))

    def _visit_contents(self, node: Node, kind: Kind, base: Any) -> None:
        value = node.value
        match kind:
            case Kind.DICT if value is not sys.modules:
                self._visit_dict(node)
            case Kind.COLLECTION:
                self._count(node, base.__len__(value))
                self._check(node, core.Checks.add_items, base.__iter__, value)
                self._visit_items(node, enumerate(base.__iter__(value)))
            case Kind.HOLDER if base in (tuple, frozenset):
                self._count(node, base.__len__(value))
                self._visit_items(node, enumerate(base.__iter__(value)))
            case Kind.HOLDER:
                table = node.namespace and node.namespace.table
                self._pending.extend((part, node.path) for part in gc.get_referents(value) if part is not table)
                if base is functools.partial and type(value.func) is types.BuiltinFunctionType:
                    self._refuse(value.func, node.path)
            case Kind.GETTER:
                self._pending.extend((part, node.path) for part in gc.get_referents(value))
                self.read_anywhere(identifiers((*gc.get_referents(value),)))
            case Kind.FUNCTION:
                self._state._add_function(node, is_argument=self._state is not self)
            case Kind.BUILTIN if type(value.__self__) is not types.ModuleType:
                self._pending.append((value.__self__, node.path))
            case Kind.CELL:
                self._visit_attribute(node, types.CellType.cell_contents)
            case Kind.WEAK_REFERENCE:
                self._visit_result(node, weakref.ref.__call__, value)
            case Kind.CONTEXT_VARIABLE:
                self._visit_result(node, contextvars.ContextVar.get, value)
            case Kind.THREAD_LOCAL:
                self._check(node, core.Checks.add_call, base.__getattribute__, (value, "__dict__"))
            case Kind.TENSOR:
                self._visit_tensor(node)
            case Kind.ARRAY | Kind.BUFFER:
                self._visit_array(node, base)
            case Kind.GENERATOR:
                # A run that leaves a generator as it was has drawn nothing, so others may go on drawing.
                self._check(node, core.Checks.add_call, objects.generator_state, (value,), is_guard=False)
            case Kind.OPAQUE:
                self._refuse(value, node.path)

    def _count(self, node: Node, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise TooMuchStateError(node.path)

    def _visit_items(self, node: Node, items: Iterable[tuple[Any, Any]]) -> None:
        for key, item in items:
            if type(item) in ATOMS:
                continue
            if node.path.endswith(".") and type(key) is str:
                self._pending.append((item, join(node.path, key)))
            else:
                self._pending.append((item, f"{node.path}[{repr(key) if type(key) in ATOMS else '...'}]"))

    def _visit_dict(self, node: Node) -> None:
        table = node.value
        self._count(node, dict.__len__(table))
        self._check(node, core.Checks.add_dict, table)
        self._visit_items(node, dict.items(table))
        keys = [key for key in dict.keys(table) if type(key) not in ATOMS]
        self._pending.extend((key, node.path) for key in keys)
        if issubclass(type(table), collections.OrderedDict) and dict.__len__(table) > 1 and not keys:
            self._check(node, core.Checks.add_items, collections.OrderedDict.__iter__, table)
        if issubclass(type(table), collections.defaultdict):
            self._visit_attribute(node, collections.defaultdict.default_factory)

    def _visit_result(self, node: Node, function: Callable[[Any], Any], argument: Any) -> None:
        self._check(node, core.Checks.add_call, function, (argument,))
        try:
            self._pending.append((function(argument), node.path))
        except LookupError:  # A context variable may have no value.
            return

    def _visit_tensor(self, node: Node) -> None:
        members = vars(torch._C.TensorBase)
        for name in ("data_ptr", "stride"):
            self._check(node, core.Checks.add_call, members[name], (node.value,))
        for name in _TENSOR_ATTRIBUTES:
            self._check(node, core.Checks.add_attribute, members[name], node.value)
        for name in _TENSOR_HOOKS:
            self._visit_attribute(Node(node.value, join(node.path, name)), members[name])

    def _visit_array(self, node: Node, base: Any) -> None:
        view = np.ndarray.view(node.value, np.ndarray) if base is np.ndarray else np.array(memoryview(node.value))
        if view.dtype.hasobject or (view.nbytes > MAX_ARRAY_BYTES and self._state is self):
            return self._refuse(node.value, node.path)
        self._check(node, core.Checks.add_call, getattr(base, "tobytes", bytes), (node.value,))
        if base is np.ndarray:
            self._check(node, core.Checks.add_attribute, np.ndarray.shape, node.value)
            self._check(node, core.Checks.add_attribute, np.ndarray.dtype, node.value)

    def _add_function(self, node: Node, is_argument: bool) -> None:
        # A function among the arguments stays unknown, so that calling it is refused.
        if not is_argument:
            code = node.value.__code__
            self._functions.setdefault(id(code), []).append(node)
            if id(code) in self._running:
                self._open_function(node)

    def _open_function(self, node: Node) -> None:
        function = node.value
        for name in _FUNCTION_ATTRIBUTES:
            path = f"{function.__name__}.{name}"
            self._visit_attribute(Node(function, path), vars(types.FunctionType)[name])
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        self._pending.extend(cells)


def _is_bookkeeping(space: Namespace, name: str) -> bool:
    """Whether a changed entry is one that Python or the trace itself keeps."""
    if name in space.scratch or name in ("__warningregistry__", "__slotnames__"):
        return True
    now = space.table.get(name)
    if name not in space.before and "__spec__" in space.table and type(now) is types.ModuleType:
        return True  # An import puts a submodule into its package.
    return is_spy(now) or is_spy(space.before.get(name))
