"""What hooks have published under `shared` and `scores`, as a checkpoint holds it."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from trainer.core.containers import inside, map_tensors
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.registry.nodes import Entry, Table
from trainer.registry.tree import OPEN, Registry, nodes_of
from trainer.storage.encoding import SavedModule
from trainer.storage.tensors import differences

Published = tuple[tuple[str, ...], Any]  # a list of keys, since a dict's own may hold dots


def _roots(registry: Registry) -> dict[str, Any]:
    return {top: node.items for top in OPEN if isinstance(node := nodes_of(registry, top)[top], Table)}


def _leaves(table: dict[str, Any], keys: tuple[str, ...]) -> Iterator[Published]:
    for key, value in table.items():
        if type(value) is dict and value and all(isinstance(inner, str) for inner in value):
            yield from _leaves(value, (*keys, key))
        else:
            yield (*keys, key), value.get() if isinstance(value, Entry) else value


def published(registry: Registry) -> list[Published]:
    return [leaf for top, table in _roots(registry).items() for leaf in _leaves(table, (top,))]


def on_accelerator(values: list[Published]) -> list[str]:
    plain = ((keys, value) for keys, value in values if not isinstance(value, nn.Module))
    return [".".join(keys) for keys, value in plain if any(not each.is_cpu for each in inside(value, Tensor))]


def republish(registry: Registry, saved: list[Published], network: nn.Module, on_device: Collection[str]) -> None:
    """A module is filled in where a hook's setup has made one, and is else taken to be like `network`.

    The paths `on_device` held tensors that were on the accelerator.
    """
    roots = _roots(registry)
    roots["scores"].clear()
    for (*parents, key), value in saved:
        table = roots
        for parent in parents:
            table = table.setdefault(parent, {})
        now = table.get(key)
        if isinstance(value, SavedModule):
            module = now if isinstance(now, nn.Module) else copy_of(network)
            if differences(value.weights, module.state_dict()):
                path = ".".join([*parents, key])
                raise UsageError(f"cannot resume {path}: it is not like the network, so make it in your hook's setup")
            module.load_state_dict(value.weights)
            value = module
        elif isinstance(value, Tensor) and isinstance(now, Tensor):
            value = value.to(now.device)
        elif ".".join([*parents, key]) in on_device and (first := next(network.parameters(), None)) is not None:
            value = map_tensors(lambda tensor: tensor.to(first.device), value)
        if not isinstance(now, Entry):
            table[key] = value
        elif now.write:
            now.write(value)
