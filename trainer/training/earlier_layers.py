"""Compares a network with the layers that a checkpoint of format 1 or 2 lists, which has no other description of it."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from torch import nn

from trainer.core.names import state_id
from trainer.networks import layers
from trainer.networks.description import Difference
from trainer.networks.fingerprints import PYTHON, checksum
from trainer.networks.graph import Graph, wiring_of


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "trainer", "builtins")


def _instructions(code: CodeType, own_name: str) -> tuple[Any, ...]:
    constants = [_instructions(c, own_name) if isinstance(c, CodeType) else c for c in code.co_consts]
    constants = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]  # its order is by hash
    return code.co_code, constants, [name for name in code.co_names if name != own_name]


@functools.lru_cache(maxsize=256)
def _methods(kind: type) -> str:
    """The same for a class and for a copy of it under another name."""
    found: list[Any] = []
    for base in kind.__mro__:
        methods = {name: inspect.unwrap(f) for name, f in vars(base).items() if inspect.isfunction(f)}
        own = [(name, _instructions(f.__code__, base.__name__)) for name, f in methods.items() if name != "__init__"]
        found += [base.__name__] if _is_library(base) else own
    return checksum(found)


def earlier_differences(old: Mapping[str, Mapping[str, Any]], network: nn.Module) -> Iterator[Difference]:
    """A class of the user's may have another name, if its methods are as they were or cannot be compared."""
    ours = {vars(kind).get("state_id") for kind in (Graph, *vars(layers).values()) if isinstance(kind, type)}
    for name, module in network.named_modules():
        if (was := old.get(path := f"layers.{name}".rstrip("."))) is None:
            continue
        for key, function in was.get("functions", {}).items():
            if inspect.isroutine(own := vars(module).get(key)) and (now := getattr(own, "__name__", "")) != function:
                yield Difference("function", path, f"{path}.{key} was {function} and is now {now}")
        wiring = f" wired as {checksum(wiring_of(module))}" if isinstance(module, Graph) else ""
        module_type: Any = type(module)
        kind, code = state_id(module) + wiring, None if _is_library(module_type) else _methods(module_type) + wiring
        is_comparable = code and was["code"] and was["code"][0] == PYTHON
        if is_comparable and was["code"][1] == code:
            continue
        old_name = was["kind"].partition(" ")[0]
        was_users = was["code"] or not (old_name in ours or hasattr(nn, old_name))  # format 1 has no fingerprints
        if was["kind"] == kind:
            if is_comparable:
                yield Difference("code", path, f"the code of {kind} has changed")
        elif is_comparable or not (code and was_users):
            yield Difference("kind", path, f"{path} was {was['kind']} and is now {kind}")
