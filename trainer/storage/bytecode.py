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
    """The names of the variables of enclosing functions and of the module that a function uses.

    Their attributes are listed too, as in `config.rate`, since the variable may be another module.
    """

    assigned: frozenset[str]
    read: frozenset[str]
    added_to: frozenset[str]  # those that it only calls a method such as `append` or `update` of


class ReadingEffects(NamedTuple):
    assigned: frozenset[str]
    counted: frozenset[str]  # those of them that are counted up or down
    filled: frozenset[str]  # those that may get items, if they are containers


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of a function, and then those of the functions defined in it."""
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def variables_of(code: CodeType) -> Variables:
    assigned = set()
    read: set[str] = set()
    added_to: set[str] = set()
    name = ""  # of the variable or attribute that the last instruction has loaded
    is_updated = False  # whether the next attribute is the target of a statement such as `config.count += 1`
    for instruction, following in itertools.pairwise(_instructions(code)):
        operation = instruction.opname
        if operation in ("STORE_DEREF", "STORE_GLOBAL", "LOAD_DEREF", "LOAD_GLOBAL"):
            name = instruction.argval
        elif name and operation in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            name = f"{name}.{instruction.argval}"
        else:
            is_updated = operation == "COPY"
            name = name if is_updated else ""
            continue
        if operation.startswith("STORE") or (is_updated and "." in name):
            assigned.add(name)
            name = ""
        else:
            is_added_to = isinstance(following.argval, str) and following.argval in _ADDING_METHODS
            (added_to if is_added_to else read).add(name)
        is_updated = False
    return Variables(frozenset(assigned), frozenset(read | added_to), frozenset(added_to - read))


@functools.lru_cache(maxsize=256)
def caches_of(dataset: type) -> ReadingEffects:
    """Returns what reading a sample does to a data set's attributes."""
    counted: set[str] = set()
    assigned: set[str] = set()
    filled: set[str] = set()
    methods = list(_READING_METHODS)
    for name in methods:  # The list grows by each attribute that is loaded, since that may be a further method.
        method = inspect.getattr_static(dataset, name, None)
        code = getattr(getattr(method, "fget", method), "__code__", None)
        instructions = list(_instructions(code)) if code else []
        loaded = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        assigned |= {each.argval for each in instructions if each.opname == "STORE_ATTR"}
        operations = (each for each in instructions if each.opname != "SWAP")
        pairs = itertools.pairwise(operations)
        counted |= {two.argval for one, two in pairs if one.argrepr in ("+=", "-=") and two.opname == "STORE_ATTR"}
        if loaded & _ADDING_METHODS or any(each.opname == "STORE_SUBSCR" for each in instructions):
            filled |= loaded
        methods += sorted(loaded.difference(methods))
    return ReadingEffects(frozenset(assigned), frozenset(counted), frozenset(filled))
