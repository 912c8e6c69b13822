"""What a resumed run cannot change, in a form that a checkpoint can hold."""

import functools
import inspect
import json
import re
import sys
import zlib
from collections import deque
from collections.abc import Mapping
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer.core.log import logger
from trainer.core.names import listed, squashed, state_id
from trainer.networks import layers
from trainer.networks.graph import Graph, wiring_of
from trainer.registry.nodes import is_plain
from trainer.scheduling.hook import RESERVED, Hook
from trainer.storage.encoding import decode

_PYTHON = sys.implementation.cache_tag  # bytecode can be compared only within one


def short(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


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
    return short(found)


def layer_facts(network: nn.Module) -> dict[str, dict[str, Any]]:
    """Each layer's `kind` and, for a class of the user's, a fingerprint of its `code`."""
    facts: dict[str, dict[str, Any]] = {}
    for name, module in network.named_modules():
        kind: Any = type(module)
        wiring = f" wired as {short(wiring_of(module))}" if isinstance(module, Graph) else ""
        code = None if _is_library(kind) else [_PYTHON, _methods(kind) + wiring]
        facts[f"layers.{name}".rstrip(".")] = {"kind": state_id(module) + wiring, "code": code}
        functions = {key: getattr(f, "__name__", "") for key, f in vars(module).items() if inspect.isroutine(f)}
        facts[f"layers.{name}".rstrip(".")]["functions"] = {
            k: f for k, f in functions.items() if k[0] != "_" and k != "forward"
        }
    return facts


def layer_changes(old: Mapping[str, Mapping[str, Any]], new: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A class of the user's may have another name, if its methods are as they were."""
    changes, unsure, edited = [], dict[tuple[str, str], str](), set[str]()
    ours = {vars(kind).get("state_id") for kind in (Graph, *vars(layers).values()) if isinstance(kind, type)}
    for path, now in new.items():
        was = old.get(path, now)
        for key, function in was.get("functions", {}).items():
            if now["functions"].get(key, function) != function:
                changes.append(f"{path}.{key} was {function} and is now {now['functions'][key]}")
        if (
            was["kind"] == now["kind"]
            and was["code"]
            and now["code"]
            and was["code"][0] == _PYTHON
            and was["code"] != now["code"]
        ):
            edited.add(now["kind"])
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
    if edited and not changes:
        logger.warning(
            f"the code of {listed(sorted(edited))} has changed since the checkpoint; the run goes on with it"
        )
    return changes


def name_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Between two models' descriptions. The same numbers under other names are other data."""

    def names(header: Mapping[str, Any]) -> dict[str, list[str]]:
        schema = decode(header["preprocess"], {})["schema"] or {"columns": [], "targets": []}
        found = {"label": header["labels"] or [], "target": schema["targets"]}
        found["column"] = [column["name"] for column in schema["columns"]]
        found |= {f"category of {squashed(c['name'])}": c["categories"] or [] for c in schema["columns"]}
        return {what: list(map(str, json.loads(json.dumps(items)))) for what, items in found.items()}

    before = names(old)
    return [
        f"the {what} {was!r} is now {now!r}"
        for what, items in names(new).items()
        for was, now in zip(before.get(what, ()), items, strict=False)
        if was and now  # a category that the model does not use is stored as ""
        if (was.casefold() != now.casefold() if what not in ("column", "target") else squashed(was) != squashed(now))
    ]


def without_folders(fact: Any) -> Any:
    """A project may have moved."""
    return re.sub(r'"/[^"]*/', '"', fact) if isinstance(fact, str) else fact


def attribute_marks(hook: Hook) -> dict[str, Any]:
    """Of a user's hook that saves no state: for each attribute that is no setting, a sign of whether it has changed."""
    if _is_library(type(hook)) or type(hook).state_dict is not Hook.state_dict:
        return {}

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return id(value), getattr(value, "_version", None) or (value.nbytes < 2**16 and short(value.tolist()))
        if is_plain(value):
            return short(value)
        items = value.values() if isinstance(value, dict) else value
        return id(value), len(value), len(value) <= 1000 and [short(v) if is_plain(v) else id(v) for v in items]

    kept = {name: value for name, value in vars(hook).items() if name not in (*RESERVED, "_overrides")}
    kinds = (Tensor, np.ndarray, list, dict, set, deque, int, float)
    return {n: mark(v) for n, v in kept.items() if isinstance(v, kinds) and (n[0] == "_" or not is_plain(v))}
