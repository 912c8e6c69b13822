"""Refuses a merge of tensors that have the same names and shapes, but not the same meaning."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.models.files import describe_model
from trainer.networks.description import Description, describe_network, layers_around, network_differences
from trainer.networks.mismatches import (
    Header,
    input_names,
    mismatch,
    name_mismatches,
    output_names,
    saved_description,
    touches_ends,
)
from trainer.registry.tree import Registry
from trainer.registry.views import unwrapped
from trainer.storage.architecture import config_behind, tables_in
from trainer.storage.encoding import decode
from trainer.storage.finding import model_file
from trainer.storage.headers import header_of, reading
from trainer.storage.migrations import config_differences
from trainer.storage.streaming import StoredModel

_SETTING = "give --allow-mismatch (allow_mismatch in Python and in a hook)"
# The keys of a Hugging Face config.json that change what a model computes, and no tensor's shape.
_COMPUTES = re.compile(r"model_type|(^|_)(act|activation|activation_function|heads?|eps|epsilon)$|rope_|lora_alpha")
# For each preprocessor that scales: its state's centre, and the scale against which that is judged.
_SCALES: dict[str, Callable[[Mapping[str, Tensor]], tuple[Tensor, Tensor]]] = {
    "standardise": lambda state: (state["mean"], state["deviation"]),
    "robust": lambda state: (state["median"], state["scale"]),
    "normalise": lambda state: ((state["low"] + state["high"]) / 2, (state["high"] - state["low"]) / 2),
}
_MOST_RATIO = 8  # between two scales that may be of two samples of the same data


def _refuse(name: str, first: str, found: Sequence[str]) -> None:
    if found:
        subject = f"cannot merge {name}, which was trained otherwise than {first}"
        raise mismatch(subject, found, "Merge only the layers that agree", _SETTING)


def _layers(was: Description, now: Description, merged: Collection[str] | None, among: Sequence[str]) -> list[str]:
    """A number that either network changed in training, such as an annealed temperature, makes no difference."""

    def settled(path: str, entry: Mapping[str, Any]) -> dict[str, Any]:
        changed = {*entry.get("initial", ()), *now.get(path, {}).get("initial", ())}
        return {
            **entry,
            "initial": [name for name in changed if not isinstance(entry.get("settings", {}).get(name), str)],
        }

    only = None if merged is None else layers_around(now, merged, among)
    was = {path: settled(path, entry) for path, entry in was.items()}
    return [each.text for each in network_differences(was, now, only)]


def _is_near(one: Any, two: Any) -> bool:
    """Whether two fitted states may be of two samples of the same data."""
    if isinstance(one, float) and isinstance(two, float):
        one, two = torch.tensor(one), torch.tensor(two)
    if isinstance(one, Tensor) and isinstance(two, Tensor):
        if one.shape != two.shape or not one.is_floating_point():
            return one.equal(two)
        return bool((one - two).nan_to_num().norm() <= 0.25 * one.nan_to_num().norm())
    return type(one) is type(two) and (isinstance(one, str) or repr(one) == repr(two))


def _is_fitted_alike(name: str, one: Mapping[str, Any], two: Mapping[str, Any]) -> bool:
    if name not in _SCALES:
        return all(_is_near(one[key], two[key]) for key in one.keys() & two.keys() - {"columns", "fill", "features"})
    (centre, scale), (other_centre, other_scale) = _SCALES[name](one), _SCALES[name](two)
    if centre.shape != other_centre.shape or one.get("to") != two.get("to") or one.get("clip") != two.get("clip"):
        return False
    wide, narrow = torch.maximum(scale, other_scale), torch.minimum(scale, other_scale)
    is_constant = (narrow == 0) | (scale == 1) | (other_scale == 1)  # a column without spread gets the scale 1
    has_moved = (centre - other_centre).abs() > wide
    return not (has_moved | ((wide > _MOST_RATIO * narrow) & ~is_constant)).any()


def _preprocessing(was: Header, now: Header, side: str) -> Iterator[str]:
    """Compares the steps on the "inputs" or on the "targets"."""
    old, new = (
        [step for step in decode(each["preprocess"], {})["steps"] if step["state"].get("on", "inputs") == side]
        for each in (was, now)
    )
    kinds = [[step["preprocessor"] for step in steps] for steps in (old, new)]
    if kinds[0] != kinds[1]:
        yield f"the preprocessing of the {side} was {kinds[0]} and is now {kinds[1]}"
        return
    for name, one, two in zip(kinds[0], old, new, strict=True):
        is_same_form = (one["chosen"], one["widths"]) == (two["chosen"], two["widths"])
        if not (is_same_form and _is_fitted_alike(name, one["state"], two["state"])):
            yield f"{name} was fitted to other values of the {side}, or to other units"


def _data(was: Header, now: Header, merged: Collection[str], among: Sequence[str]) -> list[str]:
    """Inputs matter if the first layer is merged, and labels if the last is."""
    has_first, has_last = touches_ends(merged, among)
    found = []
    if has_last:
        found += name_mismatches(output_names(was), output_names(now))
        found += [f"the link was {was['link']} and is now {now['link']}"] * (was["link"] != now["link"])
        found += _preprocessing(was, now, "targets")
    if has_first:
        found += name_mismatches(input_names(was), input_names(now)) or _preprocessing(was, now, "inputs")
    return found


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _pretrained(was: Path, now: Path, has_labels: bool, has_tokens: bool) -> Iterator[str]:
    """Compares two Hugging Face folders."""
    for name in ("config.json", "adapter_config.json"):
        old, new = _json(was / name), _json(now / name)
        for key in (key for key in old if key in new and old[key] != new[key]):
            if _COMPUTES.search(key) or (key == "id2label" and has_labels):
                yield f"{key} was {old[key]!s:.80} and is now {new[key]!s:.80}"
    old, new = (
        (_json(each / "tokenizer.json").get("model") or {}).get("vocab", {}) if has_tokens else {}
        for each in (was, now)
    )
    if old and new and old != new:
        yield "the tokenizers have other vocabularies"


def _check_adapters(merged: Collection[str], differs: Callable[[str], bool]) -> None:
    """If all the adapters share one of their two factors, their product is linear in the other."""
    for first in (path for path in merged if ".lora_A" in path or ".lora_embedding_A" in path):
        if (second := first.replace("_A.", "_B.")) in merged and differs(first) and differs(second):
            raise UsageError(
                "cannot merge LoRA adapters, since the mean of their two factors is not the mean of their products. "
                f"Export each with --format hf and merge those folders or, to merge the factors, {_SETTING}"
            )


def _parameters(network: nn.Module) -> list[str]:
    return [f"layers.{name}" for name, _ in unwrapped(network).named_parameters()]


def check_modules(
    first: nn.Module, others: Sequence[Any], bases: Sequence[Any], merged: Collection[str] | None
) -> None:
    """`merged` has the paths of the tensors to merge. Without it, only the networks' layers are compared."""
    own, among = describe_network(unwrapped(first)), _parameters(first)
    named = [(f"network {number}", other) for number, other in enumerate(others, 2)] + [("the base", b) for b in bases]
    for name, other in named:
        if isinstance(other, nn.Module):
            _refuse(name, "network 1", _layers(describe_network(unwrapped(other)), own, merged, among))
    registries = [Registry.of(each) for each in (first, *others) if isinstance(each, nn.Module)]
    _check_adapters(
        merged or (), lambda path: any(not each[path].cpu().equal(registries[0][path].cpu()) for each in registries[1:])
    )


def _saved_layers(file: Path, first: Path, merged: Collection[str], among: Sequence[str]) -> list[str]:
    was, now = saved_description(file), saved_description(first)
    if was and now:
        return _layers(was, now, merged, among)
    is_whole = set(among) <= set(merged)
    return config_differences(tables_in(config_behind(file)), tables_in(config_behind(first))) if is_whole else []


def _parameters_in(model: StoredModel) -> list[str]:
    """Returns their paths in the order of the layers, if the file knows that."""
    header = model.header or {}
    places = {path: place for place, path in enumerate(header.get("tags", ()))}
    buffers = set(header.get("buffers", ()))
    paths = [
        f"layers.{name}" for name, each in model.tensors.items() if name not in buffers and each.dtype.is_floating_point
    ]
    return sorted(paths, key=lambda path: places.get(path.rpartition(".")[0], -1))


def check_files(
    names: Sequence[str], models: Sequence[StoredModel], base: StoredModel | None, keys: Collection[str]
) -> None:
    """`keys` name the tensors to merge. A base may have been trained on other data, but not in another network."""
    first, merged = models[0], {f"layers.{key}" for key in keys}
    among = _parameters_in(first)
    has_head = any(re.search(r"classifier|score", path) for path in merged)
    has_tokens = any(re.search(r"embed|wte", path) for path in merged)
    for name, other in [*zip(names[1:], models[1:], strict=True), *([("the base", base)] if base else [])]:
        file = other.files[0]
        with reading(file):
            found = _saved_layers(file, first.files[0], merged, among)
            if first.header and other.header and other is not base:
                found += _data(other.header, first.header, merged, among)
            elif not (first.header or other.header):
                found += _pretrained(file.parent, first.files[0].parent, has_head and other is not base, has_tokens)
        _refuse(name, names[0], found)

    def differs(path: str) -> bool:
        own, *others = (model.tensors[path.removeprefix("layers.")].read().float() for model in models)
        return any(not own.equal(other) for other in others)

    _check_adapters(merged, differs)


def check_against_run(
    registry: Registry, models: Sequence[Path | nn.Module], base: Path | nn.Module | None, merged: Collection[str]
) -> None:
    """Refuses saved `models` that were trained otherwise than a live run, where it matters to the `merged` paths."""
    live, among = describe_model(registry), _parameters(registry["network.self"])
    for model in (each for each in (*models, base) if isinstance(each, Path)):
        header = header_of(file := model_file(model))
        with reading(file):
            found = _layers(saved_description(file), live["network"], merged, among)
            found += _data(header, live, merged, among) if header and model is not base else []
        _refuse(str(model), "this run", found)
