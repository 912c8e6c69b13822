"""Checks that Python state is still what it was."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainer.native import core
from trainer.native.tracing.objects import MISSING, VALUE_TYPES

NameSets = tuple[set[str] | frozenset[str], ...]

_ROOT = re.compile(r"the [\w ]+\.?")


@dataclasses.dataclass(slots=True)
class Check:
    """One piece of state. `add` is the method of `core.Checks` that takes `arguments` and remembers the state."""

    path: str
    add: Callable[..., None]
    arguments: tuple[Any, ...]


def join(path: str, name: str) -> str:
    """The path of an attribute, as a user would write it. A root's own path is a phrase, which is left out."""
    if name in ("_modules", "_parameters", "_buffers"):
        return f"{path}."  # The dot marks a dict whose keys a user knows as attributes.
    return name if not path or _ROOT.fullmatch(path) else f"{path.rstrip('.')}.{name}"


def differing_names(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for name in {**before, **now}:
        if not core.same_value(before.get(name, MISSING), now.get(name, MISSING), VALUE_TYPES):
            yield name


def _named(table: dict[str, Any], names: NameSets | None) -> dict[str, Any]:
    if names is None:
        return dict.copy(table)
    return {name: dict.get(table, name) for group in names for name in dict.keys(table) & group}


class Guards:
    """The state that a traced run read, as it was when each part was added."""

    def __init__(self) -> None:
        self._checks = core.Checks(VALUE_TYPES)
        self._paths: list[str] = []
        self._namespaces: dict[int, tuple[dict[str, Any], NameSets | None, dict[str, Any]]] = {}

    def __len__(self) -> int:
        return len(self._paths)

    def add(self, check: Check) -> None:
        check.add(self._checks, *check.arguments)
        self._paths.append(check.path)

    def add_namespace(self, path: str, table: dict[str, Any], names: NameSets | None) -> None:
        """Guards some attributes, present or absent, in a table whose others may change. None stands for all."""
        self._namespaces[len(self)] = (table, names, _named(table, names))
        if names is None:
            self.add(Check(path, core.Checks.add_dict, (table,)))
        else:
            self.add(Check(path, core.Checks.add_namespace, (table, names)))

    def changed(self) -> str | None:
        """The name of something that differs now, or None."""
        with torch._C.DisableTorchFunction():
            failure = self._checks.first_failure(0)
        if failure < 0:
            return None
        path = self._paths[failure]
        if failure in self._namespaces:
            table, names, before = self._namespaces[failure]
            path = join(path, min(map(str, differing_names(before, _named(table, names))), default=""))
        return path.rstrip(".") or "the order of some attributes"

    def failures(self) -> Iterator[int]:
        """The numbers of the checks that fail, counted in the order in which they were added."""
        failure = -1
        while (failure := self._checks.first_failure(failure + 1)) >= 0:
            yield failure
