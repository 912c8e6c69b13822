"""A run's settings: what the user configured, and what has become of each since."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.core.names import respelt
from trainer.registry.nodes import Entry, is_plain
from trainer.registry.plain import flattened
from trainer.registry.tree import Registry, nodes_of
from trainer.registry.views import set_frozen
from trainer.storage.metrics import read_metrics

_TUNABLE = ("p", "dropout", "momentum", "eps", "frozen", "training", "inplace", "max_norm", "sparse", "lower", "upper")
_ACTIVATIONS = ("activation", "act", "act_fn", "activation_fn", "nonlinearity")


def are_same(one: Any, two: Any) -> bool:
    return bool(one == two or (one != one and two != two))


def settings_of(registry: Registry) -> dict[str, Any]:
    found = registry.select("{layers,optimizer,loss,hooks}.**<setting>")
    for several in ("optimizers", "losses"):
        for name in list(registry.select(f"{several}.*"))[1:]:  # the first is there already
            found |= registry.select(f"{name}.**<setting>")
    kept = {k: v for k, v in found.items() if is_plain(v) and not (k.startswith("layers.") and k.endswith(".frozen"))}
    frozen = {f"layers.{name}.frozen": not p.requires_grad for name, p in registry["network.self"].named_parameters()}
    return copy.deepcopy(kept) | frozen


def is_fixed(registry: Registry, path: str) -> bool:
    """Whether a resumed run must keep a setting: it is read-only, or says what a trained layer computes."""
    owner, _, name = path.rpartition(".")
    if isinstance(layer := registry.get(owner) if path.startswith("layers.") else None, nn.Module):
        is_library = type(layer).__module__.startswith(("torch.", "trainer."))
        if name in _ACTIVATIONS or (is_library and name not in _TUNABLE):
            return True
    return any(isinstance(node, Entry) and node.write is None for node in nodes_of(registry, path).values())


def _first_by_its_alias(registry: Registry, key: str) -> str:
    """`optimizer` and `loss` are the first of `optimizers` and `losses`, and settings go by the short name."""
    key = ".".join(map(respelt, key.replace('"', "").split(".")))
    for one, several in (("optimizer", "optimizers"), ("loss", "losses")):
        for first in list(registry.select(f"{several}.*"))[:1]:
            key = f"{one}{key[len(first) :]}" if key.startswith(f"{first}.") else key
    return key


def settings_to_set_back(
    registry: Registry, drifted: Mapping[str, Any], new: Mapping[str, Any], repeated: Mapping[str, Any]
) -> list[str]:
    """Returns those of the settings that have `drifted` from their configured values which an override names.

    A `new` override holds against any change. One that is `repeated` from an earlier command holds against a live
    edit, and leaves what hooks have done since, such as halving a rate.
    """

    def by_path(overrides: Mapping[str, Any]) -> dict[str, Any]:
        leaves = (pair for key, value in overrides.items() for pair in flattened(value, f"{key}.").items())
        return {_first_by_its_alias(registry, key): value for key, value in leaves}

    def may_name(key: str, value: Any, path: str) -> bool:
        """A config may call a setting otherwise, as with a layer's position or an argument of the user's network."""
        if key in registry or type(value) is not type(drifted[path]) or value != drifted[path]:
            return key == path
        top, own_top = key.partition(".")[0], path.partition(".")[0]
        is_alike = top == own_top and key.rpartition(".")[2] == path.rpartition(".")[2]
        return is_alike or (top in ("network", "layers") and own_top == "layers")

    new, given = by_path(new), by_path({**repeated, **new})
    found = [path for path in drifted if path in new]
    named = [path for path in drifted if path not in new and any(may_name(*pair, path) for pair in given.items())]
    rows = read_metrics(registry["run.folder"]) if named else ()
    edited = {_first_by_its_alias(registry, path) for row in rows for path in row.get("run.edited", ())}
    return found + [path for path in named if path in edited]


def apply_settings(registry: Registry, settings: Mapping[str, Any]) -> None:
    now, parameters, hooks = settings_of(registry), dict(registry["network.self"].named_parameters()), registry["hooks"]
    for path, value in settings.items():
        top, _, rest = path.partition(".")
        owner, _, name = rest.rpartition(".")
        if path in now and are_same(now[path], value):
            continue
        if top == "layers" and name == "frozen" and owner in parameters:
            set_frozen(parameters[owner], value)
        elif isinstance(node := nodes_of(registry, path).get(path), Entry):
            if node.write and is_plain(node.get()):  # not over a function given as `when`
                node.write(value)
        elif top == "hooks" and owner in hooks and is_plain(getattr(hooks[owner], name, None)):
            setattr(hooks[owner], name, value)  # an attribute that it made while running
