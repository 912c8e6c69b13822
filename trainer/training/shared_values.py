"""Saves and restores the values that hooks have written under `shared` and `scores` in the registry."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from trainer.core.containers import find_nested, map_tensors
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.registry.nodes import DictBranch, Entry
from trainer.registry.tree import OPEN_NAMESPACES, Registry, nodes_of
from trainer.storage.encoding import SavedModule
from trainer.storage.tensors import weight_differences

# The way to a value is a tuple of keys and not a dotted path, since a dict's own keys may hold dots.
SharedValue = tuple[tuple[str, ...], Any]


def shared_values(registry: Registry) -> list[SharedValue]:
    """Returns each value under `shared` and `scores`, with the keys that lead to it."""
    return [leaf for top, table in _roots(registry).items() for leaf in _leaves(table, (top,))]


def paths_on_accelerator(values: list[SharedValue]) -> list[str]:
    """Returns the paths of the values, other than modules, that hold a tensor which is not on the CPU."""
    return [
        ".".join(keys)
        for keys, value in values
        if not isinstance(value, nn.Module) and any(not tensor.is_cpu for tensor in find_nested(value, Tensor))
    ]


def restore_shared_values(
    registry: Registry, saved: list[SharedValue], network: nn.Module, on_accelerator: Collection[str]
) -> None:
    """Writes saved values back into the registry. Those at the paths `on_accelerator` go to the network's device."""
    roots = _roots(registry)
    roots["scores"].clear()
    for keys, value in saved:
        *parents, key = keys
        path = ".".join(keys)
        table = roots
        for parent in parents:
            table = table.setdefault(parent, {})
        current = table.get(key)
        if isinstance(value, SavedModule):
            value = _loaded_module(path, value, current, network)
        elif isinstance(value, Tensor) and isinstance(current, Tensor):
            value = value.to(current.device)
        elif path in on_accelerator:
            value = _on_device_of(network, value)
        if not isinstance(current, Entry):
            table[key] = value
        elif current.write:
            current.write(value)


def drop_other_shared_values(registry: Registry, saved: list[SharedValue]) -> None:
    """Removes each value under `shared` that is not among the `saved` ones."""
    kept = {keys[:length] for keys, _ in saved for length in range(2, len(keys) + 1)}

    def drop_from(table: dict[str, Any], keys: tuple[str, ...]) -> None:
        for key, value in list(table.items()):
            if (*keys, key) not in kept and not isinstance(value, Entry):
                del table[key]
            elif type(value) is dict:
                drop_from(value, (*keys, key))

    drop_from(_roots(registry)["shared"], ("shared",))


def _loaded_module(path: str, saved: SavedModule, current: Any, network: nn.Module) -> nn.Module:
    """Loads the weights into the module that a hook's `setup` has made, or else into a copy of the network."""
    module = current if isinstance(current, nn.Module) else copy_of(network)
    if weight_differences(saved.weights, module.state_dict()):
        raise UsageError(f"cannot resume {path}: it is not like the network, so make it in your hook's setup")
    module.load_state_dict(saved.weights)
    return module


def _on_device_of(network: nn.Module, value: Any) -> Any:
    parameter = next(iter(network.parameters()), None)
    if parameter is None:
        return value
    return map_tensors(lambda tensor: tensor.to(parameter.device), value)


def _roots(registry: Registry) -> dict[str, Any]:
    """Returns the registry's own dicts for `shared` and `scores`, and not copies."""
    nodes = {top: nodes_of(registry, top)[top] for top in OPEN_NAMESPACES}
    return {top: node.items for top, node in nodes.items() if isinstance(node, DictBranch)}


def _leaves(table: dict[str, Any], keys: tuple[str, ...]) -> Iterator[SharedValue]:
    for key, value in table.items():
        if type(value) is dict and value and all(isinstance(inner, str) for inner in value):
            yield from _leaves(value, (*keys, key))
        else:
            yield (*keys, key), value.get() if isinstance(value, Entry) else value
