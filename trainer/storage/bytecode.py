"""Reads from bytecode which variables a user's function depends on, and which attributes a data set changes."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_ADDING_METHODS = {"append", "appendleft", "extend", "add", "update", "setdefault"}
_READING_METHODS = ("__getitem__", "__getitems__", "__len__")


class Variables(NamedTuple):
    """The names of the variables of enclosing functions and of the module that a function uses."""

    assigned: frozenset[str]
    read: frozenset[str]  # A list that is only appended to is a record and not state, so that is no read.


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of a function, and then those of the functions defined in it."""
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def variables_of(code: CodeType) -> Variables:
    assigned = set()
    read = set()
    for instruction, following in itertools.pairwise(_instructions(code)):
        if instruction.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            assigned.add(instruction.argval)
        elif instruction.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
            is_added_to = isinstance(following.argval, str) and following.argval in _ADDING_METHODS
            if not is_added_to:
                read.add(instruction.argval)
    return Variables(frozenset(assigned), frozenset(read))


@functools.lru_cache(maxsize=256)
def caches_of(dataset: type) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the attributes that reading a sample assigns, and those that it may fill if they are containers."""
    assigned: set[str] = set()
    filled: set[str] = set()
    methods = list(_READING_METHODS)
    for name in methods:  # The list grows by each attribute that is loaded, since that may be a further method.
        method = inspect.getattr_static(dataset, name, None)
        code = getattr(getattr(method, "fget", method), "__code__", None)
        instructions = list(_instructions(code)) if code else []
        loaded = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        assigned |= {each.argval for each in instructions if each.opname == "STORE_ATTR"}
        if loaded & _ADDING_METHODS or any(each.opname == "STORE_SUBSCR" for each in instructions):
            filled |= loaded
        methods += sorted(loaded.difference(methods))
    return frozenset(assigned), frozenset(filled)
