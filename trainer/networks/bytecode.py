"""Reads from a module's bytecode what its forward pass depends on, without running it."""

import dis
import functools
import inspect
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from trainer.core.user_code import is_user_code

PYTHON_TAG = sys.implementation.cache_tag  # Bytecode can be compared only within one version of Python.
_VARIABLE_OPCODES = {*dis.haslocal, *dis.hasfree}
_JUMP_OPCODES = {*dis.hasjrel, *dis.hasjabs}


@dataclass(frozen=True)
class ForwardSummary:
    """What a class's `forward` does, together with the methods and the user's functions that it mentions."""

    # This is a checksum of only the user's own code, so upgrading a library does not change it. Without any, it is "".
    fingerprint: str
    reads: frozenset[str]  # These are the attributes and globals that the code mentions.
    writes: frozenset[str]  # These are the attributes that it assigns.


def checksum(value: object) -> str:
    """Returns the CRC-32 of `repr(value)` in hexadecimal. Checkpoints and model files store such checksums."""
    return f"{zlib.crc32(repr(value).encode()):08x}"


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of `code` and of the functions that are nested in it, without padding."""
    for instruction in dis.get_instructions(code):
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _stable_operand(instruction: dis.Instruction) -> object:
    """Returns an operand in a form that docstrings, line breaks and the names of variables do not change."""
    value = instruction.argval
    if instruction.opcode in _VARIABLE_OPCODES:
        return instruction.arg
    if instruction.opcode in _JUMP_OPCODES or isinstance(value, CodeType):
        return None
    if isinstance(value, str) and instruction.opcode in dis.hasconst and " " in value and "->" not in value:
        return None  # It is the wording of a message. An einsum or einops pattern would have an arrow.
    if isinstance(value, frozenset):
        return sorted(map(repr, value))  # A set's order depends on hashes, which differ between processes.
    return value


def _unwrapped_functions(member: Any) -> list[FunctionType]:
    """Returns the Python function behind a method, a property or a decorator, as a list that is empty without one."""
    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    if not inspect.isfunction(member):
        return []
    function = inspect.unwrap(member)
    return [function] if inspect.isfunction(function) else []


def _methods(kind: type, name: str) -> list[FunctionType]:
    """Returns the method `name` of a class and of each of its bases, since `super()` may reach any of them."""
    bases = (base for base in kind.__mro__ if base is not nn.Module)
    return [function for base in bases for function in _unwrapped_functions(vars(base).get(name))]


@functools.lru_cache(maxsize=512)
def summarize_forward(module_type: type) -> ForwardSummary:
    """Analyses a class's `forward`. The result depends neither on the class's name nor on its unrelated methods."""
    return _summarize(module_type, _methods(module_type, "forward"))


def code_fingerprint(value: Any, *methods: str, constants: tuple[type, ...] = ()) -> str:
    """Returns a checksum of the user's code behind a function, or else behind those of an object's `methods`.

    It includes the plain defaults of their arguments, and the outer variables that they only read, if those are of one
    of the types `constants`. Without any code of the user's, it is "".
    """
    while isinstance(value, functools.partial):
        value = value.func
    owner = type(getattr(value, "__self__", value))
    functions = _unwrapped_functions(value) or [function for name in methods for function in _methods(owner, name)]
    defaults = [each for function in functions if is_user_code(function) for each in function.__defaults__ or ()]
    fingerprint = _summarize(owner, functions).fingerprint
    values = [each for each in defaults if type(each) in (bool, int, float, str)]
    values += [each for each in _outer_values(list(filter(is_user_code, functions))) if type(each) in constants]
    return fingerprint and checksum([fingerprint, values])


def _outer_values(functions: list[FunctionType]) -> Iterator[Any]:
    """Yields the values of the globals and the free variables that the functions read, and that none assigns."""
    code = [(function, each) for function in functions for each in _instructions(function.__code__)]
    assigned = {each.argval for _, each in code if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for function, each in code:
        if each.opname == "LOAD_GLOBAL" and each.argval not in assigned:
            yield function.__globals__.get(each.argval)
        elif each.opname == "LOAD_DEREF" and each.argval not in assigned:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            with suppress(KeyError, ValueError):  # It is a local of the function, or has no value yet.
                yield cells[each.argval].cell_contents


def _summarize(module_type: type, functions: list[FunctionType]) -> ForwardSummary:
    user_class_names = {base.__name__ for base in module_type.__mro__ if is_user_code(base)}
    user_instructions: list[object] = []
    reads: set[str] = set()
    writes: set[str] = set()
    for function in functions:  # The list grows as further functions are found.
        is_user_function = is_user_code(function)
        for instruction in _instructions(function.__code__):
            operand = _stable_operand(instruction)
            callees = []
            if instruction.opname == "STORE_ATTR":
                writes.add(instruction.argval)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                reads.add(instruction.argval)
                callees = _methods(module_type, instruction.argval)
            elif instruction.opname == "LOAD_GLOBAL" and is_user_function:
                reads.add(instruction.argval)
                global_value = function.__globals__.get(instruction.argval)
                callees = list(filter(is_user_code, _unwrapped_functions(global_value)))
                if callees or operand in user_class_names:
                    operand = None  # The user may rename their own functions and classes.
            functions += [callee for callee in callees if callee not in functions]
            if is_user_function:
                user_instructions.append((instruction.opname, operand))
    fingerprint = checksum(user_instructions) if user_instructions else ""
    return ForwardSummary(fingerprint, frozenset(reads), frozenset(writes))
