"""The tables that say how each of torch's operations is recorded, by its name in `torch.ops.aten`."""

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

# A rule takes the `Storages` and the operation's arguments, with their defaults, and returns its result's ids.
RULES: dict[str, Callable[..., Any]] = {}
# A rewrite takes the arguments and computes the result with simpler operations, which are recorded in their turn.
# It may return `NotImplemented`, to leave the operation to its rule.
REWRITES: dict[str, Callable[..., Any]] = {}
EXACT: set[str] = set()  # the rules that are right for whole numbers and truth values, too


def rule(*names: str, exact: bool = False) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(names, function))
        EXACT.update(names if exact else ())
        return function

    return register


def rewrite(*names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        REWRITES.update(dict.fromkeys(names, function))
        return function

    return register
