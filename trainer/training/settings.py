"""Reads and writes a run's settings, such as `optimizer.lr` and `layers.dropout.p`, through its registry."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.core.names import canonical_spelling
from trainer.registry.formatting import flatten_config
from trainer.registry.nodes import Entry, is_plain
from trainer.registry.tree import Registry, nodes_of
from trainer.registry.views import set_frozen
from trainer.storage.comparison import are_same
from trainer.storage.metrics import read_metrics

# These are the only settings of torch's layers and of ours that a resumed run may change.
_TUNABLE = ("p", "dropout", "momentum", "eps", "frozen", "training", "inplace", "max_norm", "sparse", "lower", "upper")
_ACTIVATIONS = ("activation", "act", "act_fn", "activation_fn", "nonlinearity")


def settings_of(registry: Registry) -> dict[str, Any]:
    """Returns a copy of each plain setting by its path. `frozen` is given for each parameter, and not for layers."""
    found = registry.select("{layers,optimizer,loss,hooks}.**<setting>")
    for plural in ("optimizers", "losses"):
        for name in list(registry.select(f"{plural}.*"))[1:]:  # The first is there as `optimizer` or `loss`.
            found |= registry.select(f"{name}.**<setting>")
    settings = {}
    for path, value in found.items():
        is_frozen_flag = path.startswith("layers.") and path.endswith(".frozen")
        if is_plain(value) and not is_frozen_flag:
            settings[path] = value
    parameters = registry["network.self"].named_parameters()
    frozen = {f"layers.{name}.frozen": not parameter.requires_grad for name, parameter in parameters}
    return copy.deepcopy(settings) | frozen


def apply_settings(registry: Registry, settings: Mapping[str, Any]) -> None:
    """Writes those of `settings` that differ from the current values, and skips any that cannot be written."""
    current = settings_of(registry)
    parameters = dict(registry["network.self"].named_parameters())
    hooks = registry["hooks"]
    for path, value in settings.items():
        if path in current and are_same(current[path], value):
            continue
        top, _, rest = path.partition(".")
        owner, _, name = rest.rpartition(".")
        if top == "layers" and name == "frozen" and owner in parameters:
            set_frozen(parameters[owner], value)
        elif isinstance(node := nodes_of(registry, path).get(path), Entry):
            if node.write and is_plain(node.get()):  # A function that was given as `when` is not overwritten.
                node.write(value)
        elif top == "hooks" and owner in hooks and is_plain(getattr(hooks[owner], name, None)):
            setattr(hooks[owner], name, value)  # The hook made this attribute while it ran.


def is_fixed(registry: Registry, path: str) -> bool:
    """Returns whether a resumed run must keep a setting: it is read-only, or says what a trained layer computes."""
    owner, _, name = path.rpartition(".")
    layer = registry.get(owner) if path.startswith("layers.") else None
    if isinstance(layer, nn.Module):
        is_library = type(layer).__module__.startswith(("torch.", "trainer."))
        if name in _ACTIVATIONS or (is_library and name not in _TUNABLE):
            return True
    return any(isinstance(node, Entry) and node.write is None for node in nodes_of(registry, path).values())


def overridden_settings(
    registry: Registry, drifted: Mapping[str, Any], new: Mapping[str, Any], repeated: Mapping[str, Any]
) -> list[str]:
    """Returns the paths among `drifted` that an override sets back to their configured values, which `drifted` has.

    A `new` override wins against any change. One that is `repeated` from an earlier command wins against a live
    edit, but not against what hooks have done since, such as halving a learning rate.
    """
    new = by_path(registry, new)
    given = by_path(registry, {**repeated, **new})
    certain = [path for path in drifted if path in new]
    possible = [
        path
        for path, configured in drifted.items()
        if path not in new and any(_may_refer_to(registry, key, given[key], path, configured) for key in given)
    ]
    if not possible:
        return certain
    rows = read_metrics(registry["run.folder"])
    edited_live = {canonical_path(registry, path) for row in rows for path in row.get("run.edited", ())}
    return certain + [path for path in possible if path in edited_live]


def canonical_path(registry: Registry, key: str) -> str:
    """Returns the path that `settings_of` uses for `key`, where the first optimizer is `optimizer`, as is the loss."""
    key = ".".join(map(canonical_spelling, key.replace('"', "").split(".")))
    for singular, plural in (("optimizer", "optimizers"), ("loss", "losses")):
        first = next(iter(registry.select(f"{plural}.*")), None)
        if first and key.startswith(f"{first}."):
            key = singular + key.removeprefix(first)
    return key


def by_path(registry: Registry, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens overrides, whose values may be tables, into one value for each path."""
    found = {}
    for prefix, table in overrides.items():
        for key, value in flatten_config(table, f"{prefix}.").items():
            found[canonical_path(registry, key)] = value
    return found


def _may_refer_to(registry: Registry, key: str, value: Any, path: str, configured: Any) -> bool:
    """Returns whether the override `key = value` may be the source of the setting `path = configured`.

    A config can have another name for a setting, as with a layer's position or an argument of the user's network.
    """
    if key in registry or type(value) is not type(configured) or value != configured:
        return key == path
    key_parts = key.split(".")
    path_parts = path.split(".")
    has_same_ends = key_parts[0] == path_parts[0] and key_parts[-1] == path_parts[-1]
    return has_same_ends or (key_parts[0] in ("network", "layers", "lightning") and path_parts[0] == "layers")
