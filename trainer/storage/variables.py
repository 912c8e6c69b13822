"""Reads from bytecode which variables a user's function depends on, and which attributes a data set changes."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_ADDING = {"append", "appendleft", "extend", "add", "update", "setdefault"}
_READING = ("__getitem__", "__getitems__", "__len__")


class Variables(NamedTuple):
    """Those of enclosing functions and of the module."""

    assigned: frozenset[str]
    read: frozenset[str]  # other than to add to them: a list that is only appended to is a record, and no state


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _instructions(inner)


@functools.lru_cache(maxsize=1024)
def variables_of(code: CodeType) -> Variables:
    pairs = list(itertools.pairwise(_instructions(code)))
    assigned = {each.argval for each, _ in pairs if each.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    loads = ((each, then) for each, then in pairs if each.opname in ("LOAD_DEREF", "LOAD_GLOBAL"))
    read = {each.argval for each, then in loads if not (isinstance(then.argval, str) and then.argval in _ADDING)}
    return Variables(frozenset(assigned), frozenset(read))


@functools.lru_cache(maxsize=256)
def caches_of(dataset: type) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the attributes that reading a sample assigns, and those that it may fill if they are containers."""
    assigned, filled, methods = set[str](), set[str](), list(_READING)
    for name in methods:
        method = inspect.getattr_static(dataset, name, None)
        code = getattr(getattr(method, "fget", method), "__code__", None)
        found = list(_instructions(code)) if code else []
        loaded = {each.argval for each in found if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        assigned |= {each.argval for each in found if each.opname == "STORE_ATTR"}
        if loaded & _ADDING or any(each.opname == "STORE_SUBSCR" for each in found):
            filled |= loaded
        methods += sorted(loaded.difference(methods))
    return frozenset(assigned), frozenset(filled)
