"""What a resumed run cannot change, in a form that a checkpoint can hold."""

import functools
import inspect
import sys
import zlib
from collections.abc import Mapping
from types import CodeType
from typing import Any

from loguru import logger
from torch import nn

from trainer.core.names import state_id
from trainer.networks import layers
from trainer.networks.graph import Graph, wiring_of

_PYTHON = sys.implementation.cache_tag  # bytecode can be compared only within one


def short(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "trainer", "builtins")


def _instructions(code: CodeType, own_name: str) -> tuple[Any, ...]:
    constants = [_instructions(c, own_name) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, constants, [name for name in code.co_names if name != own_name]


@functools.lru_cache(maxsize=256)
def _methods(kind: type) -> str:
    """The same for a class and for a copy of it under another name."""
    found: list[Any] = []
    for base in kind.__mro__:
        methods = {name: inspect.unwrap(f) for name, f in vars(base).items() if inspect.isfunction(f)}
        own = [(name, _instructions(f.__code__, base.__name__)) for name, f in methods.items() if name != "__init__"]
        found += [base.__name__] if _is_library(base) else own
    return short(found)


def layer_facts(network: nn.Module) -> dict[str, dict[str, Any]]:
    """Each layer's `kind` and, for a class of the user's, a fingerprint of its `code`."""
    facts = {}
    for name, module in network.named_modules():
        kind: Any = type(module)
        wiring = f" wired as {short(wiring_of(module))}" if isinstance(module, Graph) else ""
        code = None if _is_library(kind) else [_PYTHON, _methods(kind) + wiring]
        facts[f"layers.{name}".rstrip(".")] = {"kind": state_id(module) + wiring, "code": code}
    return facts


def layer_changes(old: Mapping[str, Mapping[str, Any]], new: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A class of the user's may have another name, if its methods are as they were."""
    changes, unsure = [], dict[tuple[str, str], str]()
    ours = {vars(kind).get("state_id") for kind in (Graph, *vars(layers).values()) if isinstance(kind, type)}
    for path, now in new.items():
        was = old.get(path, now)
        if was["kind"] == now["kind"] or (now["code"] and was["code"] == now["code"]):
            continue
        change, name = f"{path} was {was['kind']} and is now {now['kind']}", was["kind"].partition(" ")[0]
        was_users = was["code"] or not (name in ours or hasattr(nn, name))  # format 1 has no fingerprints
        if now["code"] and was_users and not (was["code"] and was["code"][0] == _PYTHON):
            unsure.setdefault((name, now["kind"]), change)
        else:
            changes.append(change)
    for change in () if changes else unsure.values():
        logger.warning(f"{change}; the checkpoint cannot show whether more than its name has changed")
    return changes
