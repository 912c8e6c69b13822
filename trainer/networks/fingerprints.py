"""Reads from a module's bytecode what its forward pass depends on, without running it."""

import dis
import functools
import inspect
import os
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

from torch import nn

PYTHON = sys.implementation.cache_tag  # bytecode can be compared only within one version of Python
_LOCAL_NAMES = {*dis.haslocal, *dis.hasfree}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


@dataclass(frozen=True)
class Forward:
    """A class's `forward`, together with the methods and the user's functions that it mentions."""

    fingerprint: str  # of the user's own code among those, so a library's upgrade does not change it; or empty
    reads: frozenset[str]  # the attributes and globals that it mentions
    writes: frozenset[str]  # the attributes that it assigns


def checksum(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def is_users(thing: Any) -> bool:
    """Whether a class or a function is neither Python's, nor ours, nor that of an installed library."""
    name = getattr(thing, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if name.partition(".")[0] in ("torch", "trainer", "builtins") or file.startswith(os.path.dirname(os.__file__)):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _operand(instruction: dis.Instruction) -> object:
    """Returns an operand in a form that docstrings, line breaks and the names of variables do not change."""
    value = instruction.argval
    if instruction.opcode in _LOCAL_NAMES:
        return instruction.arg
    if instruction.opcode in _JUMPS or isinstance(value, CodeType):
        return None
    if isinstance(value, str) and instruction.opcode in dis.hasconst and " " in value and "->" not in value:
        return None  # the wording of a message; an einsum or einops pattern has an arrow
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value  # a set's order is by hash


def _functions_in(member: Any) -> list[FunctionType]:
    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    return [found] if inspect.isfunction(member) and inspect.isfunction(found := inspect.unwrap(member)) else []


def _methods(kind: type, name: str) -> list[FunctionType]:
    """Returns those of each base class too, which `super()` may reach."""
    bases = (base for base in kind.__mro__ if base is not nn.Module)
    return [function for base in bases for function in _functions_in(vars(base).get(name))]


@functools.lru_cache(maxsize=512)
def forward_of(kind: type) -> Forward:
    """The result is the same for a renamed class, and whatever other methods it has."""
    own_names = {base.__name__ for base in kind.__mro__ if is_users(base)}
    functions, steps = _methods(kind, "forward"), list[object]()
    reads, writes = set[str](), set[str]()
    for function in functions:  # the list grows as further functions are met
        is_own = is_users(function)
        for instruction in _instructions(function.__code__):
            operand, met = _operand(instruction), []
            if instruction.opname == "STORE_ATTR":
                writes.add(instruction.argval)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                reads.add(instruction.argval)
                met = _methods(kind, instruction.argval)
            elif instruction.opname == "LOAD_GLOBAL" and is_own:
                reads.add(instruction.argval)
                met = list(filter(is_users, _functions_in(function.__globals__.get(instruction.argval))))
                operand = None if met or operand in own_names else operand
            functions += [each for each in met if each not in functions]
            if is_own:
                steps.append((instruction.opname, operand))
    return Forward(checksum(steps) if steps else "", frozenset(reads), frozenset(writes))
