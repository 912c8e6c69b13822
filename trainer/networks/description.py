"""Describes what a network computes, so that weights are used only in the network that they were trained in.

Matching shapes are not enough: the number of heads, or an activation, changes no tensor's shape.
"""

import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from trainer.core.log import logger
from trainer.core.modules import is_derived_weight
from trainer.core.redaction import redact
from trainer.core.user_code import is_user_code
from trainer.networks.bytecode import PYTHON_TAG, checksum, summarize_forward
from trainer.networks.graph import INPUT, Graph, wiring_of
from trainer.networks.layers import Dense
from trainer.storage.encoding import is_dense

Description = dict[str, dict[str, Any]]  # It maps each layer's path in the registry to its entry.

# These layers return their input unchanged in evaluation mode.
_PASS_THROUGH_LAYERS = (nn.Identity, nn.modules.dropout._DropoutNd)
# These attributes say how a network is trained or where it runs, and not what it predicts.
_TRAINING_ONLY_NAMES = re.compile(
    r"drop|training|momentum|inplace|checkpoint|device|cuda|gpu|batch_?size|verbose|debug|cache|flash|fused|loss"
    r"|sparse|padding_idx|grad|noise|^_?(lr|name|seed)$"
)
_DROPOUT_RATE_NAMES = ("p", "rate", "prob", "probability", "keep_prob")
_MAX_ITEMS = 16
_SKETCHED_VALUES = 2**14
_initial_settings = weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]()
_last_settings = weakref.WeakKeyDictionary[nn.Module, dict[str, Any] | None]()  # None while the module is trained


class Difference(NamedTuple):
    """One way in which a layer is not as it was. A `function` is a setting such as `self.act = F.relu`."""

    what: Literal["kind", "wiring", "code", "function", "setting", "tensor"]
    path: str
    text: str


def _is_simple(value: Any) -> bool:
    """Returns whether `value` is None, a number, a short word or a short collection of numbers."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return 0 < len(value) <= _MAX_ITEMS and all(type(item) in (bool, int, float) for item in items)
    is_word = type(value) is str and re.fullmatch(r"[\w.-]{0,40}", value) is not None
    return is_word or value is None or type(value) in (bool, int, float)


def _settings(module: nn.Module) -> dict[str, Any]:
    """Returns the plain attributes and functions that the forward pass reads and leaves alone, as JSON holds them."""
    module_type: type = type(module)
    forward = summarize_forward(module_type)
    may_use_dropout = any("drop" in name.lower() or name == "training" for name in forward.reads)
    found: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name not in forward.reads or name in forward.writes or name == "forward":
            continue
        if _TRAINING_ONLY_NAMES.search(name.lower()) or (may_use_dropout and name.lstrip("_") in _DROPOUT_RATE_NAMES):
            continue
        if inspect.isroutine(value):
            found[name] = f"{getattr(value, '__name__', '').rstrip('_')}()"
        elif isinstance(value, dict) and _is_simple(value):
            found[name] = list(value.values())
        elif _is_simple(value) and (not isinstance(value, str) or redact({name: value}) == {name: value}):
            found[name] = list(value) if isinstance(value, tuple) else value
    return found


def _unsaved_tensors(module: nn.Module) -> dict[str, list[Any]]:
    """Returns the shape and a sketch of each tensor or array that `forward` reads, and that the `state_dict` lacks."""
    module_type: type = type(module)
    forward = summarize_forward(module_type)
    held: dict[str, Any] = vars(module) | {
        name: module._buffers.get(name) for name in module._non_persistent_buffers_set
    }
    found = {}
    for name in sorted(held.keys() & forward.reads - forward.writes):
        is_derived = is_derived_weight(module, name)
        tensor = held[name]
        if type(tensor) is np.ndarray and tensor.dtype.kind in "biuf":
            tensor = torch.from_numpy(tensor.astype(np.float64))
        is_plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.is_meta
        if is_plain and not (is_derived or tensor.is_complex() or _TRAINING_ONLY_NAMES.search(name.lower())):
            found[name] = [list(tensor.shape), *_sketch(tensor)]
    return found


def _sketch(tensor: Tensor) -> list[float]:
    """Returns the norm and two projections of some of the values, which other rounding barely moves."""
    values = tensor.detach().reshape(-1)[:: 1 + tensor.numel() // _SKETCHED_VALUES].cpu().double().nan_to_num(7, 8, -9)
    places = torch.arange(1, len(values) + 1, dtype=torch.float64).square()
    return [float(values.norm()), float(values @ places.sin()), float(values @ places.cos())]


def names_function(setting: Any) -> bool:
    """Returns whether a described setting stands for a function, which is stored as its name, such as "relu()"."""
    return isinstance(setting, str) and setting.endswith("()")


def _wiring_checksum(module: nn.Module) -> str | None:
    """Returns a checksum of how a `Graph` or a `Sequential` connects its layers, ignoring pass-through layers."""
    if isinstance(module, Graph):
        wires = wiring_of(module)
    elif isinstance(module, nn.Sequential):
        wires = [(name, (previous,), None) for previous, name in itertools.pairwise([INPUT, *module._modules])]
    else:
        return None
    skipped: dict[str, str] = {}  # This maps each pass-through layer to the source of its input.
    connections = []
    for name, inputs, combine in wires:
        sources = [skipped.get(source, source) for source in inputs]
        if isinstance(module._modules[name], _PASS_THROUGH_LAYERS) and len(sources) == 1:
            skipped[name] = sources[0]
        else:
            connections.append((name, sources if combine == "concat" else sorted(sources), combine))
    return checksum(sorted(connections))


def _describe_layer(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, _PASS_THROUGH_LAYERS):
        return {"kind": "Identity"}
    # A lazy layer is described as the class that it turns into.
    kind = getattr(module, "cls_to_become", None) or type_before_parametrizations(module)
    entry: dict[str, Any] = {"kind": vars(kind).get("state_id") or kind.__name__, "settings": _settings(module)}
    package = kind.__module__.partition(".")[0]
    if is_user_code(kind):
        fingerprint = summarize_forward(kind).fingerprint
        entry["code"] = [PYTHON_TAG, fingerprint]
        entry["tensors"] = _unsaved_tensors(module)
        if not fingerprint:  # It inherits `forward`, as a Sequential with only a constructor of its own does.
            entry["inherits"] = next(base.__name__ for base in kind.__mro__ if not is_user_code(base))
    elif package not in ("torch", "trainer"):
        entry["library"] = [package, str(getattr(sys.modules.get(package), "__version__", ""))]
    # A model file rebuilds a Sequential of Linear layers as a Graph of Dense ones, which computes the same.
    elif kind in (nn.Linear, Dense):
        entry = {"kind": "Linear", "settings": {"activation": getattr(module, "activation", "none")}}
    elif kind in (nn.Sequential, Graph):
        entry = {"kind": "Sequential"}
    elif isinstance(module, nn.modules.batchnorm._BatchNorm):
        entry["kind"] = "BatchNorm"  # Several workers may have trained it as a SyncBatchNorm.
    entry["wiring"] = _wiring_checksum(module)
    return {key: value for key, value in entry.items() if value}


def layers_by_path(network: nn.Module) -> dict[str, nn.Module]:
    """Returns each layer by its path in the registry, without the wrappers of `torch.compile`."""
    modules = network.named_modules(remove_duplicate=False)
    return {f"layers.{name}".replace("._orig_mod", "").rstrip("."): module for name, module in modules}


def remember_initial_settings(network: nn.Module) -> None:
    """Lets later descriptions tell which settings have changed in training, as an annealed temperature does."""
    for module in network.modules():
        if module not in _initial_settings:
            _initial_settings[module] = _settings(module)


@contextmanager
def settings_in_training(network: nn.Module) -> Iterator[None]:
    """Lets a later load tell the settings that training has left from those that the program has made since."""
    _last_settings.update(dict.fromkeys(network.modules()))
    try:
        yield
    finally:
        _last_settings.update({module: _settings(module) for module in network.modules()})


def describe_network(network: nn.Module) -> Description:
    """Returns each layer's `kind`, and any `settings`, `tensors`, `wiring`, `code`, `inherits` and `library`.

    `initial` has the first value of each setting that has changed in training.
    """
    description = {}
    for path, module in layers_by_path(network).items():
        entry = _describe_layer(module)
        settings = entry.get("settings", {})
        initial = settings | _initial_settings.get(module, {})
        changed = {name: initial[name] for name in settings if initial[name] != settings[name]}
        if changed:
            entry["initial"] = changed
        description[path] = entry
    return description


def _is_comparable(was: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Returns False for layers from two versions of one library, whose classes and attributes may differ harmlessly."""
    return not _is_other_version(was.get("library"), now.get("library"))


def _is_other_version(old: Sequence[str] | None, new: Sequence[str] | None) -> bool:
    """Returns whether two pairs of a source and a version, such as a package's, differ only in the version."""
    return bool(old and new and old[0] == new[0] and old[1] != new[1])


def _layer_differences(path: str, was: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Difference]:
    # `code` is the version of Python and a fingerprint, which means nothing in another version.
    is_edited = _is_other_version(was.get("code"), now.get("code"))
    may_be_renamed = was.get("code") and now.get("code") and not is_edited
    old_kinds = {was["kind"], was.get("inherits", was["kind"])}
    new_kinds = {now["kind"], now.get("inherits", now["kind"])}
    if old_kinds.isdisjoint(new_kinds) and not may_be_renamed:
        yield Difference("kind", path, f"{path} was {was['kind']} and is now {now['kind']}")
        return
    if is_edited:
        yield Difference("code", path, f"the forward code of {now['kind']} has changed")
    if was.get("wiring") and now.get("wiring") and was["wiring"] != now["wiring"]:
        yield Difference("wiring", path, f"the layers in {path} were wired otherwise")
    for name, before in was.get("settings", {}).items():
        value = now.get("settings", {}).get(name, before)
        has_changed = value != before and repr(value) != repr(before)  # NaN is unequal to itself.
        if has_changed and name not in was.get("initial", ()):
            text = f"{path}.{name} was {before} and is now {value}"
            yield Difference("function" if names_function(before) else "setting", path, text)
    for name, (shape, norm, *projections) in was.get("tensors", {}).items():
        new_shape, *sketch = now.get("tensors", {}).get(name, [None])
        pairs = zip((norm, *projections), sketch, strict=False)
        if new_shape == shape and any(abs(old - new) > 0.01 * norm + 1e-6 for old, new in pairs):
            text = f"{path}.{name} has other values than in training (make it a buffer, so that it is saved)"
            yield Difference("tensor", path, text)


def network_differences(was: Description, now: Description, only: Collection[str] | None = None) -> list[Difference]:
    """Compares two descriptions, or `only` the layers at some paths.

    A renamed class, another dropout rate and a setting that training has changed make no difference.
    """
    by_text = {}  # All layers of an edited class give the same text, which is reported once.
    for path in was:
        is_chosen = path in now and (only is None or path in only)
        if is_chosen and _is_comparable(was[path], now[path]):
            for difference in _layer_differences(path, was[path], now[path]):
                by_text[difference.text] = difference
    return list(by_text.values())


def layers_owning(description: Description, tensors: Collection[str], among: Collection[str]) -> set[str] | None:
    """Returns the layers that `tensors` belong to, or None if they are all of those `among` which they were chosen.

    A layer without tensors, such as an activation, goes with the layer that is listed before it.
    """
    other_tensors = set(among) - set(tensors)
    if not other_tensors:
        return None
    chosen_ancestors = _ancestors(tensors)
    other_ancestors = _ancestors(other_tensors)
    direct_owners = {path.rpartition(".")[0] for path in tensors} - {"layers"}
    found = set()
    is_chosen = False
    for path in description:
        has_tensors = path in chosen_ancestors or path in other_ancestors
        if has_tensors:
            is_chosen = path not in other_ancestors or path in direct_owners
        if is_chosen:
            found.add(path)
    return found


def _ancestors(paths: Collection[str]) -> set[str]:
    """Returns every proper prefix of the dotted paths, such as "a" and "a.b" for "a.b.c"."""
    return {path.rsplit(".", depth)[0] for path in paths for depth in range(1, path.count(".") + 1)}


def restore_trained_settings(network: nn.Module, description: Description) -> None:
    """Gives the settings that changed in training the values that the weights were saved with.

    One that the program has set for itself, such as a way of decoding, stays.
    """
    for path, module in layers_by_path(network).items():
        for name, initial in description.get(path, {}).get("initial", {}).items():
            saved = description[path]["settings"][name]
            now = _settings(module)
            if name not in now or names_function(saved):
                continue  # A file holds only the name of a function, so that cannot be restored.
            last = _last_settings.setdefault(module, {})
            if last is not None:
                if now[name] not in (initial, last.get(name, initial), saved):
                    logger.info(f"{path}.{name} stays {now[name]!r}; the weights were saved with {saved!r}")
                    continue
                last[name] = saved
            # JSON holds a dict's values, or a tuple, as a list.
            current = vars(module).get(name)
            if isinstance(current, dict):
                saved = dict(zip(current, saved, strict=False))
            elif isinstance(current, tuple) and isinstance(saved, list):
                saved = tuple(saved)
            setattr(module, name, saved)
