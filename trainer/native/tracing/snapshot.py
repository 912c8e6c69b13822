"""The objects that traced code has had access to, as they were before it could change them.

An object is added before the line that gets hold of it runs. So whatever is not in the snapshot was made by the run.
"""

import collections
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from trainer.native import core
from trainer.native.tracing import objects
from trainer.native.tracing.contents import Contents, is_comparable, item_count
from trainer.native.tracing.guards import Check, Guards, NameSets, differing_names, join
from trainer.native.tracing.lines import identifiers
from trainer.native.tracing.objects import ATOMS, MISSING, Kind
from trainer.native.tracing.spies import is_spy

MAX_OBJECTS = 25_000
MAX_ITEMS = 200_000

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
# Code in these modules sets the attributes anew for each call, so what an earlier call left in them does not matter.
# Nor does it matter which patterns `re` has compiled.
_SCRATCH = {
    "re": frozenset({"_cache", "_cache2"}),
    "stable_baselines3.common.distributions": frozenset({"distribution", "gaussian_actions"}),
    "torch.nn.utils.parametrize": frozenset({"_cache"}),
    "torch.utils.hooks": frozenset({"next_id"}),
}


class TooMuchStateError(Exception):
    """The argument is the path at which a limit was passed."""


class Change(NamedTuple):
    path: str
    owner: int  # This is the id of the object or the table.
    name: str  # This is the attribute, if it is one.
    number: int  # This is how many pieces of state were added before it.


@dataclasses.dataclass(slots=True)
class Namespace:
    """The attributes of an object or a class, or a module's globals. Only those that were named are followed."""

    path: str
    table: dict[str, Any]
    before: dict[str, Any]
    names: set[str] = dataclasses.field(default_factory=set)
    implicit: frozenset[str] = frozenset()
    scratch: frozenset[str] = frozenset()
    slots: dict[str, Check] | None = None  # If the attributes are slots, `table` is only a copy of them.
    has_owner: bool = False  # Globals are not anything's attributes, unless their module was reached.
    is_whole: bool = False  # The code went through all of it, as `vars` lets it.


@dataclasses.dataclass(slots=True)
class Node:
    value: Any
    namespaces: list[Namespace] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class _Code:
    """The known functions that share a code object. A frame does not tell which of them it belongs to."""

    code: types.CodeType
    functions: list[types.FunctionType] = dataclasses.field(default_factory=list)
    has_run: bool = False
    free_variables: set[str] = dataclasses.field(default_factory=set)  # These are the ones that were used.

    def cells(self, name: str) -> list[types.CellType]:
        index = self.code.co_freevars.index(name)
        return [function.__closure__[index] for function in self.functions if function.__closure__]


class Snapshot:
    def __init__(self, refuse: Callable[[Any, str], None], state: "Snapshot | None" = None) -> None:
        """`refuse` hears of values that cannot be compared. A snapshot of arguments leaves classes to `state`."""
        self.nodes: dict[int, Node] = {}
        self._refuse = refuse
        self._state = state
        self._pending: collections.deque[tuple[Any, str]] = collections.deque()
        self._namespaces: dict[int, Namespace] = {}
        self._loose_names: set[str] = set()
        self._classes: dict[int, tuple[Kind, Any, list[Any]]] = {}  # The list holds the descriptors of the slots.
        self._class_names: set[tuple[int, str]] = set()
        self._code: dict[int, _Code] = {}
        self._checks: list[Check] = []
        self._initial = Guards()
        self._subjects: list[tuple[str, int, str] | Namespace] = []  # There is one for each check of `_initial`.
        self._items = 0

    @property
    def size(self) -> int:
        return len(self._subjects)

    def add(self, value: Any, path: str) -> None:
        self._pending.append((value, path))
        self._explore()

    def namespace(self, table: dict[str, Any], path: str) -> Namespace:
        if (space := self._namespaces.get(id(table))) is None:
            space = self._namespaces[id(table)] = Namespace(path, table, dict(dict.items(table)))
            module = space.before.get("__module__", space.before.get("__name__"))
            space.scratch = _SCRATCH.get(module, space.scratch) if type(module) is str else space.scratch
            self._initial.add(Check(path, core.Checks.add_dict, (table,)))
            self._subjects.append(space)
        return space

    def read_name(self, space: Namespace, name: str) -> None:
        if name not in space.names:
            space.names.add(name)
            self._follow(space, (name,))
            self._explore()

    def read_all(self, space: Namespace) -> None:
        self._follow_all(space)
        self._explore()

    def read_class_attribute(self, cls: type, name: str) -> None:
        if (id(cls), name) in self._class_names:
            return
        self._class_names.add((id(cls), name))
        self.add(cls, "")
        for base in objects.mro(cls):
            for space in self.nodes[id(base)].namespaces:
                self.read_name(space, name)
            if name in objects.class_table(base):
                break

    def read_anywhere(self, names: Iterable[str]) -> None:
        """Follows attributes on every object, present and future, because their owner is not known."""
        self._follow_everywhere(names)
        self._explore()

    def read_definition(self, code: types.CodeType) -> None:
        """Follows the code and the defaults of the functions that have this code."""
        entry = self._entry(code)
        if not entry.has_run:
            entry.has_run = True
            for function in entry.functions:
                self._follow_definition(function)
            self._explore()

    def read_free_variable(self, code: types.CodeType, name: str) -> None:
        entry = self._entry(code)
        if name not in entry.free_variables:
            entry.free_variables.add(name)
            self._pending.extend((cell, name) for cell in entry.cells(name))
            self._explore()

    def has_function(self, code: types.CodeType) -> bool:
        return bool(self._entry(code).functions)

    def cells(self, code: types.CodeType, name: str) -> list[types.CellType]:
        return self._entry(code).cells(name)

    def watch_setting(self, getter: Callable[[], Any], path: str) -> None:
        self._watch(getter, Check(path, core.Checks.add_call, (getter, ())))

    def changes(self) -> Iterator[Change]:
        """What differs from when it was added."""
        for number in self._initial.failures():
            subject = self._subjects[number]
            if not isinstance(subject, Namespace):
                yield Change(*subject, number)
                continue
            for name in differing_names(subject.before, dict(dict.items(subject.table))):
                if not _is_bookkeeping(subject, name):
                    yield Change(join(subject.path, str(name)).rstrip("."), id(subject.table), name, number)

    def attributes_read(self) -> Iterator[tuple[Any, str, Any]]:
        """Yields each attribute that the code may have read, as its owner, its name and its first value."""
        for node in self.nodes.values():
            for space in node.namespaces:
                for name, value in space.before.items():
                    if space.is_whole or name in space.names or name in self._loose_names:
                        yield node.value, name, value

    def guards(self) -> Guards:
        guards = Guards()
        for space in self._namespaces.values():
            names: NameSets = (space.names, space.implicit, self._loose_names) if space.has_owner else (space.names,)
            if space.scratch:
                names = tuple(group - space.scratch for group in names)
            if space.slots is not None:
                for name, check in space.slots.items():
                    if space.is_whole or any(name in group for group in names):
                        guards.add(check)
            elif space.is_whole or space.has_owner or space.names:
                guards.add_namespace(space.path, space.table, None if space.is_whole else names)
        for check in self._checks:
            guards.add(check)
        return guards

    def _entry(self, code: types.CodeType) -> _Code:
        return self._code.get(id(code)) or self._code.setdefault(id(code), _Code(code))

    def _watch(self, value: Any, check: Check) -> None:
        self._initial.add(check)
        self._subjects.append((check.path, id(value), ""))
        self._checks.append(check)

    def _take(self, value: Any, contents: Contents) -> None:
        for check in contents.checks:
            self._watch(value, check)
        self._pending.extend(contents.parts)

    def _follow(self, space: Namespace, names: Iterable[str]) -> None:
        # What the run has put there since is either known already or the run's own.
        for name in names:
            value = space.before.get(name)
            if type(value) not in ATOMS and name not in space.scratch and not is_spy(value):
                self._pending.append((value, join(space.path, str(name))))

    def _follow_all(self, space: Namespace) -> None:
        if not space.is_whole:
            space.is_whole = True
            self._follow(space, [name for name in space.before if name != "__builtins__"])

    def _follow_everywhere(self, names: Iterable[str]) -> None:
        if new := set(names) - self._loose_names:
            self._loose_names |= new
            for space in self._namespaces.values():
                if space.has_owner:
                    self._follow(space, space.before.keys() & new)

    def _follow_definition(self, function: types.FunctionType) -> None:
        contents = Contents(function, "")
        contents.add_definition()
        self._take(function, contents)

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
        if self._state and issubclass(cls, type | types.ModuleType):
            return self._state.add(value, path)
        kind, base, slots = self._describe(cls)
        node = self.nodes[id(value)] = Node(value)
        if kind is Kind.CLASS:
            return self._visit_class(node)
        self._items += item_count(value, kind, base)
        if self._items > MAX_ITEMS:
            raise TooMuchStateError(path)
        self._visit_attributes(node, path, slots)
        if not is_comparable(value, kind, base):
            self._refuse(value, path)
        elif kind is Kind.FUNCTION:
            self._visit_function(value)
        elif cls is dict and path.endswith("."):
            node.namespaces.append(space := self.namespace(value, path))
            self._follow_all(space)
        elif kind is not Kind.PLAIN:
            contents = Contents(value, path.rstrip("."))
            contents.add_by_kind(kind, base)
            self._take(value, contents)
        if kind is Kind.GETTER:
            self._follow_everywhere(identifiers(tuple(gc.get_referents(value))))
        elif cls is functools.partial and type(value.func) is types.BuiltinFunctionType:
            self._refuse(value.func, path)  # No profiler would see the call.
        if len(self.nodes) + len(self._pending) > MAX_OBJECTS:
            raise TooMuchStateError(path)

    def _describe(self, cls: type) -> tuple[Kind, Any, list[Any]]:
        if id(cls) not in self._classes:
            tables = [objects.class_table(base) for base in objects.mro(cls)]
            members = [member for table in tables if "__slots__" in table for member in table.values()]
            slots = [member for member in members if type(member) is types.MemberDescriptorType]
            self._classes[id(cls)] = (*objects.classify(cls), slots)
            self._pending.append((cls, ""))
        return self._classes[id(cls)]

    def _visit_attributes(self, node: Node, path: str, slots: list[Any]) -> None:
        value, cls = node.value, type(node.value)
        table = objects.own_table(value)
        if (cls is types.FunctionType or cls is collections.OrderedDict) and table is not None and not table:
            # Few of these ever get an attribute, and a network has many of them.
            return node.namespaces.append(self.namespace(table, path))
        if table is not None:
            space = self.namespace(table, path)
            space.scratch = _SCRATCH.get(objects.class_module(cls), space.scratch)
            self._own(node, space, frozenset({"__getattr__"} if cls is types.ModuleType else ()))
        if table is not None or objects.is_mutable(cls):
            self._watch(value, Check(path, core.Checks.add_object, (value,)))
        if slots:
            values = {slot.__name__: objects.read_slot(slot, value) for slot in slots}
            space = self._namespaces[id(values)] = Namespace(path, values, values)
            space.slots = {}
            for slot in slots:
                check = Check(join(path, slot.__name__), core.Checks.add_attribute, (slot, value))
                space.slots[slot.__name__] = check
                self._initial.add(check)
                self._subjects.append((check.path, id(values), slot.__name__))
            self._own(node, space, frozenset())

    def _own(self, node: Node, space: Namespace, implicit: frozenset[str]) -> None:
        node.namespaces.append(space)
        space.has_owner = True
        space.implicit = implicit
        self._follow(space, space.before.keys() & self._loose_names)
        self._follow(space, space.before.keys() & implicit)

    def _visit_class(self, node: Node) -> None:
        cls = node.value
        path = objects.class_name(cls)
        self._pending.extend((base, "") for base in objects.mro(cls)[1:])
        if objects.is_mutable(cls):
            self._own(node, self.namespace(objects.class_table(cls), path), _IMPLICIT)
            self._watch(cls, Check(path, core.Checks.add_attribute, (type.__dict__["__mro__"], cls)))

    def _visit_function(self, function: types.FunctionType) -> None:
        entry = self._entry(function.__code__)
        entry.functions.append(function)
        if entry.has_run:
            self._follow_definition(function)
        cells = zip(function.__closure__ or (), entry.code.co_freevars, strict=True)
        self._pending.extend((cell, name) for cell, name in cells if name in entry.free_variables)


def _is_bookkeeping(space: Namespace, name: str) -> bool:
    """Whether a changed entry is one that Python or the trace itself keeps."""
    if name in space.scratch or name in ("__warningregistry__", "__slotnames__"):
        return True
    now = dict.get(space.table, name)
    if name not in space.before and "__spec__" in space.before and type(now) is types.ModuleType:
        return True  # An import puts a submodule into its package.
    return is_spy(now) or is_spy(space.before.get(name))
