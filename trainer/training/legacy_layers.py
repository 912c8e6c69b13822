"""Compares a network with the list of layers in a checkpoint of format 1 or 2, which has no other description of it.

This would be in `storage/migrations.py`, but it needs the live network, and `storage` lies below `networks`.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from torch import nn

from trainer.core.names import state_id
from trainer.networks import layers
from trainer.networks.bytecode import PYTHON_TAG, checksum
from trainer.networks.description import Difference
from trainer.networks.graph import Graph, wiring_of


def legacy_layer_differences(saved: Mapping[str, Mapping[str, Any]], network: nn.Module) -> Iterator[Difference]:
    """Yields each way in which a layer differs from the `saved` one at its path."""
    for name, module in network.named_modules():
        path = f"layers.{name}".rstrip(".")
        if (entry := saved.get(path)) is not None:
            yield from _function_differences(path, entry, module)
            yield from _class_differences(path, entry, module)


def _function_differences(path: str, saved: Mapping[str, Any], module: nn.Module) -> Iterator[Difference]:
    """Compares attributes such as `self.act = F.relu` by the function's name."""
    for key, saved_name in saved.get("functions", {}).items():
        function = vars(module).get(key)
        name = getattr(function, "__name__", "") if inspect.isroutine(function) else saved_name
        if name != saved_name:
            yield Difference("function", path, f"{path}.{key} was {saved_name} and is now {name}")


def _class_differences(path: str, saved: Mapping[str, Any], module: nn.Module) -> Iterator[Difference]:
    """Compares the class. A user's class may have been renamed, if its methods are the same or cannot be compared."""
    wiring = f" wired as {checksum(wiring_of(module))}" if isinstance(module, Graph) else ""
    module_type: Any = type(module)
    kind = state_id(module) + wiring
    code = None if _is_library(module_type) else _methods_checksum(module_type) + wiring
    is_comparable = code and saved["code"] and saved["code"][0] == PYTHON_TAG  # Bytecode differs between Pythons.
    if is_comparable and saved["code"][1] == code:
        return
    # Format 1 has no checksums of code, so there only the name tells whose class it was.
    was_users = saved["code"] or not _is_library_name(saved["kind"].partition(" ")[0])
    if saved["kind"] == kind:
        if is_comparable:
            yield Difference("code", path, f"the code of {kind} has changed")
    elif is_comparable or not (code and was_users):
        yield Difference("kind", path, f"{path} was {saved['kind']} and is now {kind}")


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "trainer", "builtins")


def _is_library_name(name: str) -> bool:
    our_classes = [each for each in (Graph, *vars(layers).values()) if isinstance(each, type)]
    return hasattr(nn, name) or any(vars(each).get("state_id") == name for each in our_classes)


def _bytecode(code: CodeType, class_name: str) -> tuple[Any, ...]:
    """Returns the instructions, constants and names of a method, without the name of its class."""
    constants: list[Any] = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_bytecode(constant, class_name))
        elif isinstance(constant, frozenset):  # Its own order depends on the process's hash seed.
            constants.append(sorted(map(repr, constant)))
        else:
            constants.append(constant)
    return code.co_code, constants, [name for name in code.co_names if name != class_name]


@functools.lru_cache(maxsize=256)
def _methods_checksum(kind: type) -> str:
    """Returns the checksum that format 2 stored of a class's methods. A copy under another name has the same one."""
    found: list[Any] = []
    for base in kind.__mro__:
        if _is_library(base):
            found.append(base.__name__)
            continue
        for name, method in vars(base).items():
            if inspect.isfunction(method) and name != "__init__":
                found.append((name, _bytecode(inspect.unwrap(method).__code__, base.__name__)))
    return checksum(found)
