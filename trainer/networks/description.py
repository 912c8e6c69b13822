"""Describes what a network computes, so that weights are used only in the network that they were trained in.

Weights that fit say little: the number of heads, or an activation, changes no tensor's shape.
"""

import inspect
import re
import sys
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from trainer.core.redaction import redact
from trainer.networks.fingerprints import PYTHON, checksum, forward_of, is_users
from trainer.networks.graph import INPUT, Graph, wiring_of
from trainer.networks.layers import Dense

Description = dict[str, dict[str, Any]]  # each layer's entry, by its path in the registry

_PASSIVE = (nn.Identity, nn.modules.dropout._DropoutNd)  # layers that do nothing to a trained network's values
# Attributes that say how a network is trained or where it runs, and not what it predicts.
_INCIDENTAL = re.compile(
    r"drop|training|momentum|inplace|checkpoint|device|cuda|gpu|batch_?size|verbose|debug|cache|flash|fused|loss"
    r"|sparse|padding_idx|grad|noise|^_?(lr|name|seed)$"
)
_RATES = ("p", "rate", "prob", "probability", "keep_prob")
_MOST_ITEMS = 16
_initial_settings = weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]()


class Difference(NamedTuple):
    """One way in which a layer is not as it was. A `function` is a setting such as `self.act = F.relu`."""

    what: Literal["kind", "wiring", "code", "function", "setting"]
    path: str
    text: str


def _is_simple(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return 0 < len(value) <= _MOST_ITEMS and all(type(item) in (bool, int, float) for item in items)
    is_word = type(value) is str and re.fullmatch(r"[\w.-]{0,40}", value) is not None
    return is_word or value is None or type(value) in (bool, int, float)


def _settings(module: nn.Module) -> dict[str, Any]:
    """Returns the plain attributes and functions that the forward pass reads and leaves alone, as JSON holds them."""
    kind: type = type(module)
    forward = forward_of(kind)
    drops = any("drop" in name.lower() or name == "training" for name in forward.reads)
    found: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name not in forward.reads or name in forward.writes or name == "forward":
            continue
        if _INCIDENTAL.search(name.lower()) or (drops and name.lstrip("_") in _RATES):
            continue
        if inspect.isroutine(value):
            found[name] = f"{getattr(value, '__name__', '').rstrip('_')}()"
        elif isinstance(value, dict) and _is_simple(value):
            found[name] = list(value.values())
        elif _is_simple(value) and (not isinstance(value, str) or redact({name: value}) == {name: value}):
            found[name] = list(value) if isinstance(value, tuple) else value
    return found


def names_function(setting: Any) -> bool:
    return isinstance(setting, str) and setting.endswith("()")


def _wiring(module: nn.Module) -> str | None:
    """Returns a checksum of how a graph's or a sequence's layers are joined, as if the passive ones were not there."""
    if isinstance(module, Graph):
        wires = wiring_of(module)
    elif isinstance(module, nn.Sequential):
        wires = [
            (name, (before,), None) for before, name in zip([INPUT, *module._modules], module._modules, strict=False)
        ]
    else:
        return None
    behind, kept = dict[str, str](), []
    for name, inputs, combine in wires:
        sources = [behind.get(source, source) for source in inputs]
        if isinstance(module._modules[name], _PASSIVE) and len(sources) == 1:
            behind[name] = sources[0]
        else:
            kept.append((name, sources if combine == "concat" else sorted(sources), combine))
    return checksum(sorted(kept))


def _entry(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, _PASSIVE):
        return {"kind": "Identity"}
    kind = getattr(module, "cls_to_become", None) or type_before_parametrizations(module)
    entry: dict[str, Any] = {"kind": vars(kind).get("state_id") or kind.__name__, "settings": _settings(module)}
    package = kind.__module__.partition(".")[0]
    if is_users(kind):
        entry["code"] = [PYTHON, forward_of(kind).fingerprint]
        if not forward_of(kind).fingerprint:  # such as a Sequential with only a constructor of its own
            entry["inherits"] = next(base.__name__ for base in kind.__mro__ if not is_users(base))
    elif package not in ("torch", "trainer"):
        entry["library"] = [package, str(getattr(sys.modules.get(package), "__version__", ""))]
    # A model file rebuilds a Sequential of Linear layers as a Graph of Dense ones, which computes the same.
    elif kind in (nn.Linear, Dense):
        entry = {"kind": "Linear", "settings": {"activation": getattr(module, "activation", "none")}}
    elif kind in (nn.Sequential, Graph):
        entry = {"kind": "Sequential"}
    elif isinstance(module, nn.modules.batchnorm._BatchNorm):
        entry["kind"] = "BatchNorm"  # several workers may have trained it as a SyncBatchNorm
    entry["wiring"] = _wiring(module)
    return {key: value for key, value in entry.items() if value}


def layers_of(network: nn.Module) -> dict[str, nn.Module]:
    """Returns each layer by its path in the registry, without the wrappers of `torch.compile`."""
    modules = network.named_modules(remove_duplicate=False)
    return {f"layers.{name}".replace("._orig_mod", "").rstrip("."): module for name, module in modules}


def remember_initial_settings(network: nn.Module) -> None:
    """Lets later descriptions tell which settings have changed in training, as an annealed temperature does."""
    for module in network.modules():
        if module not in _initial_settings:
            _initial_settings[module] = _settings(module)


def describe_network(network: nn.Module) -> Description:
    """Returns each layer's `kind` and, where it has them, its `settings`, `wiring`, `code`, `inherits` and `library`.

    `initial` has the first value of each setting that has changed in training.
    """
    description = {}
    for path, module in layers_of(network).items():
        description[path] = entry = _entry(module)
        settings = entry.get("settings", {})
        first = settings | _initial_settings.get(module, {})
        if changed := {name: first[name] for name in settings if first[name] != settings[name]}:
            entry["initial"] = changed
    return description


def _is_comparable(was: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Another version of a library may have other classes and attributes for the same computation."""
    old, new = was.get("library"), now.get("library")
    return not (old and new and old[0] == new[0] and old[1] != new[1])


def _layer_differences(path: str, was: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Difference]:
    old, new = was.get("code"), now.get("code")
    is_edited = old and new and old[0] == new[0] and old[1] != new[1]
    may_be_renamed = old and new and not is_edited
    kinds = [{each["kind"], each.get("inherits", each["kind"])} for each in (was, now)]
    if kinds[0].isdisjoint(kinds[1]) and not may_be_renamed:
        yield Difference("kind", path, f"{path} was {was['kind']} and is now {now['kind']}")
        return
    if is_edited:
        yield Difference("code", path, f"the forward code of {now['kind']} has changed")
    if was.get("wiring") and now.get("wiring") and was["wiring"] != now["wiring"]:
        yield Difference("wiring", path, f"the layers in {path} were wired otherwise")
    for name, before in was.get("settings", {}).items():
        value = now.get("settings", {}).get(name, before)
        if value != before and repr(value) != repr(before) and name not in was.get("initial", ()):
            text = f"{path}.{name} was {before} and is now {value}"
            yield Difference("function" if names_function(before) else "setting", path, text)


def network_differences(was: Description, now: Description, only: Collection[str] | None = None) -> list[Difference]:
    """Compares two descriptions, or `only` the layers at some paths.

    A renamed class, another dropout rate and a setting that training has changed make no difference.
    """
    paths = [path for path in was if path in now and (only is None or path in only)]
    compared = (path for path in paths if _is_comparable(was[path], now[path]))
    found = (each for path in compared for each in _layer_differences(path, was[path], now[path]))
    return list({each.text: each for each in found}.values())


def layers_around(description: Description, tensors: Collection[str], among: Collection[str]) -> set[str] | None:
    """Returns the layers that `tensors` belong to, or None if they are all of those `among` which they were chosen.

    A layer without tensors, such as an activation, goes with the layer that is listed before it.
    """

    def owners(paths: Collection[str]) -> set[str]:
        return {path.rsplit(".", depth)[0] for path in paths for depth in range(1, path.count(".") + 1)}

    if not (others := set(among) - set(tensors)):
        return None
    inside, outside, direct = owners(tensors), owners(others), {path.rpartition(".")[0] for path in tensors}
    found, follows = set(), False
    for path in description:
        if path in inside or path in outside:
            follows = path not in outside or (path in direct and path != "layers")
        if follows:
            found.add(path)
    return found


def restore_trained_settings(network: nn.Module, description: Description) -> None:
    """Gives the settings that changed in training the values that the weights were saved with."""
    for path, module in layers_of(network).items():
        for name in description.get(path, {}).get("initial", ()):
            saved, own = description[path]["settings"][name], vars(module).get(name)
            if name not in _settings(module) or names_function(saved):
                continue  # a file can name a function, but not bring it
            if isinstance(own, dict):
                saved = dict(zip(own, saved, strict=False))
            setattr(module, name, tuple(saved) if isinstance(own, tuple) and isinstance(saved, list) else saved)
