"""Stand-ins for `getattr` and its relatives, since a profiler is not shown the arguments of a built-in function.

A spy shadows the built-in in the globals of a module whose traced code is about to call it, until the trace ends. It
behaves as the built-in does, so another thread may call it meanwhile.
"""

import builtins
import collections
import sys
import threading
from collections.abc import Callable
from typing import Any

Listener = Callable[[Any, str], None]

_current = threading.local()
_lock = threading.Lock()
_users: collections.Counter[tuple[int, str]] = collections.Counter()


def _spy_on(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def spy(*arguments: Any) -> Any:
        if arguments and (listener := getattr(_current, "listener", None)):
            name = arguments[1] if len(arguments) > 1 else "__dict__"
            if issubclass(type(name), str):
                listener(arguments[0], str.__str__(name))
        if not arguments and builtin in (vars, dir):  # These look at their caller's variables.
            variables = sys._getframe(1).f_locals
            return sorted(variables) if builtin is dir else variables if type(variables) is dict else dict(variables)
        return builtin(*arguments)

    return spy


SPIES = {name: _spy_on(getattr(builtins, name)) for name in ("getattr", "hasattr", "setattr", "delattr", "vars", "dir")}
_IDS = frozenset(map(id, SPIES.values()))


def is_spy(value: object) -> bool:
    return id(value) in _IDS


class Spies:
    """The spies of one trace. `listener` is told the object and the attribute before each call on this thread."""

    def __init__(self, listener: Listener) -> None:
        self._placed: dict[tuple[int, str], dict[str, Any]] = {}
        self._outer = getattr(_current, "listener", None)
        _current.listener = listener

    def place(self, table: dict[str, Any], name: str) -> bool:
        """Returns False if the module has something of its own under that name."""
        key = (id(table), name)
        if key not in self._placed:
            with _lock:
                if table.setdefault(name, SPIES[name]) is SPIES[name]:
                    self._placed[key] = table
                    _users[key] += 1
        return key in self._placed

    def remove(self) -> None:
        _current.listener = self._outer
        with _lock:
            for key, table in self._placed.items():
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    if is_spy(table.get(key[1])):
                        del table[key[1]]
        self._placed.clear()
