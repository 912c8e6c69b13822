"""Turns each line that is about to run into additions to the snapshots."""

import functools
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from trainer.native.tracing import calls, objects
from trainer.native.tracing.guards import join
from trainer.native.tracing.lines import Line, can_read_locals, identifiers
from trainer.native.tracing.objects import ATOMS, MISSING
from trainer.native.tracing.snapshot import Snapshot
from trainer.native.tracing.spies import SPIES, Spies

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORKS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, np))


@functools.cache
def is_library(file: str) -> bool:
    """Whether a file belongs to Python, torch or numpy, whose lines would tell a user nothing."""
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return is_standard or file.startswith(_FRAMEWORKS)


def place(frame: types.FrameType | None) -> str:
    """The innermost traced line that is the user's, as " (model.py, line 12)", or else the innermost traced line."""
    found = ""
    while frame:
        if frame.f_trace and not (is_library(file := frame.f_code.co_filename) and found):
            found = f" ({os.path.basename(file)}, line {frame.f_lineno})"
            if not is_library(file):
                break
        frame = frame.f_back
    return found


class Reads:
    def __init__(self, roots: Mapping[str, Any], arguments: Any) -> None:
        self.impurity: str | None = None
        self.frame: types.FrameType | None = None  # This is the frame whose line is being looked at.
        self.state = Snapshot(self._refuse_value)
        self.arguments = Snapshot(self._refuse_argument, self.state)
        self.has_opaque_arguments = False
        self.handles_torch_generator = False  # whether it has saved, restored or seeded one
        self.spies: Spies | None = None
        self._roots = {**roots, "the class of tensors": torch.Tensor}
        self._given = arguments
        # These are the last lines that may have written to each owner's id and attribute. 0 stands for any owner.
        self._places: dict[tuple[int, str], str] = {}
        self._growth = [(0, "")]  # These are the sizes of the state after the lines that added to it.
        self._seen: set[int] = set()  # These are the ids of lines that have run.
        self._new_layers: set[int] = set()
        self._settings: set[int] = set()
        self._judged: dict[int, object] = {}  # These are the C functions of modules that have been looked at.

    def start(self) -> None:
        for name, root in self._roots.items():
            self.state.add(root, f"the {name.removeprefix('the ')}")
        self.arguments.add(self._given, "the batch")
        self.call(torch.get_default_dtype)  # type: ignore[arg-type]  # torch's C++ reads it unseen.

    def close(self) -> None:
        """Lets go of everything at once, without waiting for the garbage collector."""
        for part in (self.state, self.arguments, self):
            vars(part).clear()

    def refuse(self, clause: str) -> None:
        self.impurity = self.impurity or clause + place(self.frame)

    def side_effect(self) -> str | None:
        for path, owner, name, number in self.state.changes():
            written = (self._places.get(key) for key in ((owner, name), (0, name), (owner, "")))
            reached = (where for size, where in self._growth if size > number)
            return f"it changes {path}{next(filter(None, written), None) or next(reached, '')}"
        return None

    def line(self, frame: types.FrameType, line: Line, variables: Mapping[str, Any]) -> None:
        if id(line) not in self._seen:
            self._seen.add(id(line))
            self.anywhere(line.loose_names)
            for name in line.written & line.loose_names:
                self._places[0, name] = place(frame)
            if line.hides_name:
                self.refuse("it reads an attribute whose name cannot be followed")
        for name in line.free_variables:
            self.state.read_free_variable(frame.f_code, name)
        for variable, attributes in line.locals:
            self._chain(variables.get(variable), attributes, line)
        for variable, attributes in line.globals:
            self._chain(self._global(frame, variable, line), attributes, line)
        for module, level, names in line.imports:
            self._import(frame, module, level, names)
        if line.names_by_string:
            self._names_by_string(frame, line, variables)
        if line.writes:
            self._note_variables(frame, line, variables)
        if self.state.size > self._growth[-1][0]:
            self._growth.append((self.state.size, place(frame)))

    def attribute(self, owner: Any, name: str) -> None:
        """Records that an attribute is read or written. The owner may be a temporary, of which only the class lasts."""
        cls = type(owner)
        self.state.read_class_attribute(cls, name)
        if issubclass(cls, type):
            self.state.read_class_attribute(owner, name)
        elif issubclass(cls, types.ModuleType) and id(owner) not in self.state.nodes:
            self.state.add(owner, (objects.own_table(owner) or {}).get("__name__", ""))
        elif issubclass(cls, torch.nn.Module) and id(owner) not in self.state.nodes:
            self._unknown_layer(owner)
        if owner is sys and name == "modules":  # It is too large to follow, and code looks for its own module there.
            for module in ("__main__", self.frame and self.frame.f_globals.get("__name__")):
                self.state.add(sys.modules.get(str(module)), str(module))
        for snapshot in (self.state, self.arguments):
            if node := snapshot.nodes.get(id(owner)):
                for space in node.namespaces:
                    if name == "__dict__":
                        snapshot.read_all(space)
                    elif name not in space.names:
                        snapshot.read_name(space, name)

    def anywhere(self, names: Iterable[str]) -> None:
        if "__dict__" in names and not (self.frame and is_library(self.frame.f_code.co_filename)):
            self.refuse("it goes through the __dict__ of an object that is not in a variable")
        self.state.read_anywhere(names)
        self.arguments.read_anywhere(names)

    def call(self, function: types.BuiltinFunctionType) -> None:
        """Looks at a function written in C that is about to be called."""
        if id(function) in self._judged:
            return
        name = function.__name__
        if function.__module__ is not None and name not in SPIES:
            self._judged[id(function)] = function
        if name in ("__reduce_ex__", "__reduce__", "__getstate__"):  # This is how `copy` reads an object.
            self.attribute(function.__self__, "__dict__")
        elif name in SPIES and function.__module__ == "builtins" and self.frame:
            # It was called under another name, so the attribute may be any string at hand.
            code = self.frame.f_code
            variables = self.frame.f_locals if can_read_locals(code) else {}
            self.anywhere(set(identifiers(code.co_consts) + identifiers(tuple(variables.values()))))
        if impure := calls.impure_name(function):
            self.refuse(f"it calls {impure}")
            self.handles_torch_generator |= impure.startswith("torch.") and ("state" in impure or "seed" in impure)
        elif (getter := calls.getter_of(function)) and id(getter) not in self._settings:
            self._settings.add(id(getter))
            self.state.watch_setting(getter, f"torch's setting {getter.__name__.partition('get_')[2] or name}")

    def _refuse_value(self, value: Any, path: str) -> None:
        if type(value) is types.BuiltinFunctionType:
            self.call(value)
        elif "cython_function" in objects.class_name(type(value)):
            self.refuse(f"it calls {path}")
        else:
            self.refuse(f"it uses {path}, whose state ({objects.class_name(type(value))}) cannot be compared")

    def _refuse_argument(self, value: Any, path: str) -> None:
        if type(value) is types.BuiltinFunctionType:
            self.call(value)
        else:
            self.has_opaque_arguments = True

    def _unknown_layer(self, layer: torch.nn.Module) -> None:
        """Adds a layer that ignored code has handed over. One that the run makes is first seen while it is empty."""
        if "_modules" not in (objects.own_table(layer) or ()):
            self._new_layers.add(id(layer))
        elif id(layer) not in self._new_layers and id(layer) not in self.arguments.nodes:
            self.state.add(layer, objects.class_name(type(layer)))

    def _global(self, frame: types.FrameType, name: str, line: Line) -> Any:
        table = frame.f_globals
        if name in SPIES and self.spies and self.spies.place(table, name):
            return None
        space = self.state.namespace(table, "")
        self.state.read_name(space, name)
        if name in line.written:
            self._places[id(table), name] = place(frame)
        if name in table:
            return table[name]
        if name == "globals":
            self.state.read_all(space)
        self.state.read_name(self.state.namespace(frame.f_builtins, ""), name)
        return frame.f_builtins.get(name)

    def _chain(self, value: Any, attributes: tuple[str, ...], line: Line) -> None:
        needs_end = line.writes or line.passes_functions
        remaining = len(attributes)
        for name in attributes:
            if value is MISSING:
                return self.anywhere(attributes[-remaining:])
            if type(value) in ATOMS:
                return
            self.attribute(value, name)
            remaining -= 1
            if line.writes and not remaining:
                self._note_write(value, name if name in line.written else "")
            if not remaining and not needs_end:
                return
            value = objects.peek(value, name)
        if line.writes:
            self._note_write(value, "")
        if line.passes_functions and type(value) is types.BuiltinFunctionType:
            self.call(value)

    def _import(self, frame: types.FrameType, module: str, level: int, names: tuple[str, ...]) -> None:
        if level:
            module = importlib.util.resolve_name("." * level + module, frame.f_globals.get("__package__"))
        if found := sys.modules.get(module):
            self.state.add(found, module)
            for name in names:
                self.attribute(found, name)

    def _names_by_string(self, frame: types.FrameType, line: Line, variables: Mapping[str, Any]) -> None:
        values = [variables.get(name) for name in line.variables]
        names = line.strings.union(identifiers(tuple(values)))
        code = frame.f_code
        if code.co_name in ("__getattribute__", "__getattr__", "__setattr__") and code.co_argcount:
            for owner in (variables.get(code.co_varnames[0]), *values):
                for name in names - {"__dict__"}:
                    self.attribute(owner, name)
        else:
            self.anywhere(names - {"__dict__"})

    def _note_variables(self, frame: types.FrameType, line: Line, variables: Mapping[str, Any]) -> None:
        for name in line.variables:
            self._note_write(variables.get(name), "")
        for name in line.assigned & line.free_variables:
            for cell in self.state.cells(frame.f_code, name):
                self._note_write(cell, "")

    def _note_write(self, owner: Any, name: str) -> None:
        """Remembers this line, in case the owner or its attribute turns out to have changed."""
        if node := self.state.nodes.get(id(owner)):
            here = place(self.frame)
            # Storing the batch looks like no change if the previous call had the same objects.
            for space in node.namespaces:
                if id(space.before.get(name)) in self.arguments.nodes:
                    self.refuse(f"it changes {join(space.path, name)}")
            for subject in (owner, *(space.table for space in node.namespaces)):
                self._places[id(subject), name] = self._places[id(subject), ""] = here
