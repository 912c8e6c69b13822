"""What each line of a function reads and writes, according to its bytecode."""

import dataclasses
import dis
import functools
import re
import types
from typing import Any, NamedTuple

# These take the name of an attribute as a string, and no spy can stand in for them.
_BY_STRING = frozenset({"__getattribute__", "attrgetter", "methodcaller", "getattr_static"})
# These call a function from C, which no profiler sees.
_CALLERS = frozenset({"map", "filter", "partial", "iter", "starmap", "reduce", "sorted", "defaultdict", "vectorize"})
_MUTATORS = frozenset(
    {"append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear", "add", "update"}
    | {"setdefault", "discard", "sort", "reverse", "set", "setattr", "delattr"}
)
_ATTRIBUTE_READS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_ATTRIBUTE_WRITES = frozenset({"STORE_ATTR", "DELETE_ATTR"})
_SUBSCRIPTS = frozenset({"BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR"})
_WRITES = re.compile(r"(STORE|DELETE)_(ATTR|SUBSCR|SLICE|GLOBAL|DEREF)")
_LOCAL_READS = re.compile(r"LOAD_(FAST.*|DEREF|CLASSDEREF|FROM_DICT_OR_DEREF)")
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_FAST = re.compile(r"(?:LOAD|STORE)_FAST")
_KINDS = {
    name: "local" if _LOCAL_READS.fullmatch(name) else "write" if _WRITES.fullmatch(name) else "" for name in dis.opname
}


class Chain(NamedTuple):
    """An expression such as `self.config.scale`: a variable and the attributes that follow it."""

    variable: str
    attributes: tuple[str, ...]


@dataclasses.dataclass(slots=True)
class Line:
    locals: list[Chain] = dataclasses.field(default_factory=list)
    globals: list[Chain] = dataclasses.field(default_factory=list)
    # These are attributes of a value that is not known before the line runs, as in `layers[0].scale`.
    loose_names: set[str] = dataclasses.field(default_factory=set)
    variables: set[str] = dataclasses.field(default_factory=set)  # These are the locals that the line loads.
    free_variables: set[str] = dataclasses.field(default_factory=set)
    assigned: set[str] = dataclasses.field(default_factory=set)  # These are the locals that the line assigns.
    written: set[str] = dataclasses.field(default_factory=set)  # These are the attributes and globals that it assigns.
    strings: set[str] = dataclasses.field(default_factory=set)
    imports: list[tuple[str, int, tuple[str, ...]]] = dataclasses.field(default_factory=list)  # module, level, names
    writes: bool = False  # It may change something other than a local.
    names_by_string: bool = False  # It reads an attribute whose name is among its constants and variables.
    hides_name: bool = False  # It reads an attribute whose name cannot be known before it runs.
    passes_functions: bool = False


class _Instruction(NamedTuple):
    name: str
    value: Any
    line: int
    is_jump_target: bool


_END = _Instruction("", None, 0, True)


def identifiers(value: object) -> list[str]:
    """The attribute names that a string such as "encoder.scale", or a tuple of them, may stand for."""
    if type(value) is str:
        return [value, *_IDENTIFIER.findall(value)] if len(value) < 200 else []
    if type(value) is tuple:
        return [name for item in value[:100] for name in identifiers(item)]
    return []


def can_read_locals(code: types.CodeType) -> bool:
    """Before Python 3.13, reading a frame's locals would update the dict that its own `locals()` returned."""
    return not {"locals", "vars", "exec"}.intersection(code.co_names)


def _instructions(code: types.CodeType) -> list[_Instruction]:
    found: list[_Instruction] = []
    line = code.co_firstlineno
    is_target = False
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        line = (instruction.positions and instruction.positions.lineno) or line
        is_target = is_target or instruction.is_jump_target
        if name in ("EXTENDED_ARG", "NOP", "PUSH_NULL"):
            continue
        if name in _ATTRIBUTE_READS and not is_target and found[-1][:2] == ("COPY", 1):
            is_target = found.pop().is_jump_target  # This is how `a.b += 1` begins.
        if type(value) is tuple and "FAST" in name:  # Python 3.13 joins two instructions on locals into one.
            first, second = _FAST.findall(name)
            found += [_Instruction(first, value[0], line, is_target), _Instruction(second, value[1], line, False)]
        elif name == "BINARY_OP" and instruction.argrepr == "[]":  # This is how Python 3.14 writes a subscript.
            found.append(_Instruction("BINARY_SUBSCR", None, line, is_target))
        else:
            found.append(_Instruction(name, value, line, is_target))
        is_target = False
    return [*found, _END, _END, _END, _END]


def _is_known(instruction: _Instruction, line: Line) -> bool:
    """Whether an instruction loads a value that can be seen before its line runs."""
    is_variable = _KINDS.get(instruction.name) == "local" and instruction.value not in line.assigned
    return is_variable or instruction.name in ("LOAD_CONST", "LOAD_SMALL_INT")


def _has_known_arguments(code: list[_Instruction], at: int, line: Line) -> bool:
    """Whether the instructions from `at` on call a function with nothing but constants and variables."""
    end = at
    while _is_known(code[end], line) and not code[end].is_jump_target:
        end += 1
    return code[end].name in ("PRECALL", "CALL") and code[end].value == end - at


def _key_in_dict(code: list[_Instruction], start: int, at: int, line: Line) -> _Instruction | None:
    """The instruction that loads the only key which is asked of the `__dict__` at `at`, if there is such a key."""
    first, second = code[at + 1 : at + 3]
    if first.name == "CONTAINS_OP" and start < at and not code[start].is_jump_target:
        key = code[start - 1]
    elif second.name in _SUBSCRIPTS and not second.is_jump_target:
        key = first
    elif first.name in _ATTRIBUTE_READS and first.value == "get" and _has_known_arguments(code, at + 2, line):
        key = second
    else:
        return None
    return key if _is_known(key, line) and type(key.value) is str else None


def _attributes(code: list[_Instruction], start: int, at: int, line: Line) -> tuple[tuple[str, ...], int]:
    """The run of attributes that begins at `at`, in an expression that begins at `start`, and where it ends."""
    names: list[str] = []
    while code[at].name in _ATTRIBUTE_READS or code[at].name in _ATTRIBUTE_WRITES:
        if code[at].is_jump_target and at > start:
            break
        if code[at].value == "__dict__" and (key := _key_in_dict(code, start, at, line)):
            if key.name == "LOAD_CONST":
                names.append(key.value)
            else:
                line.names_by_string = True
            return tuple(names), at + 1 + (code[at + 1].value == "get")
        names.append(code[at].value)
        at += 1
        if code[at - 1].name in _ATTRIBUTE_WRITES:
            line.written.add(names[-1])
            break
    return tuple(names), at


def _add_chain(line: Line, root: _Instruction, attributes: tuple[str, ...], has_locals: bool) -> None:
    if root.name == "LOAD_GLOBAL":
        line.globals.append(Chain(root.value, attributes))
    elif root.name in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
        line.globals.append(Chain(root.value, attributes))
        line.loose_names.update(attributes)
    elif root.value in line.assigned or not has_locals:
        line.loose_names.update(attributes)
    else:
        line.variables.add(root.value)
        if attributes:
            line.locals.append(Chain(root.value, attributes))


@functools.lru_cache(maxsize=8192)
def lines_of(function: types.CodeType) -> dict[int, Line]:
    code = _instructions(function)
    has_locals = can_read_locals(function)
    lines = {number: Line() for number in {instruction.line for instruction in code}}
    at = 0
    while code[at] is not _END:
        name, value, number, _ = instruction = code[at]
        line = lines[number]
        kind = _KINDS.get(name)
        start, at = at, at + 1
        names: tuple[str, ...] = ()
        if kind == "local" or name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names, at = _attributes(code, start, at, line)
            _add_chain(line, instruction, names, has_locals)
            names = names if kind else (value, *names)
        elif name in _ATTRIBUTE_READS or name in _ATTRIBUTE_WRITES:
            names, at = _attributes(code, start, start, line)
            line.loose_names.update(names)
        elif name == "LOAD_SUPER_ATTR":
            names = (value,)
            line.loose_names.add(value)
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            line.globals.append(Chain(value, ()))
            line.written.add(value)
        elif name in ("STORE_FAST", "STORE_DEREF"):
            line.assigned.add(value)
        elif name == "LOAD_CONST":
            line.strings.update(identifiers(value))
        elif name == "MATCH_CLASS":
            line.loose_names.update(code[start - 1].value)
            line.hides_name |= value > 0
        elif name == "IMPORT_NAME":
            line.imports.append((value, code[start - 2].value, code[start - 1].value or ()))
        if ("DEREF" in name or kind == "local" or name == "LOAD_CLOSURE") and value in function.co_freevars:
            line.free_variables.add(value)
        if not _BY_STRING.isdisjoint(names):
            line.names_by_string = True
            line.hides_name |= not (has_locals and _has_known_arguments(code, at, line))
        line.writes |= kind == "write" or bool(line.written) or not _MUTATORS.isdisjoint(names)
        line.passes_functions |= not _CALLERS.isdisjoint(names)
    return lines
