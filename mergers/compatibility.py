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
from trainer.networks.description import Description, describe_network, layers_owning, network_differences
from trainer.networks.weight_compatibility import (
    Header,
    includes_end_layers,
    input_names,
    mismatch_error,
    name_mismatches,
    output_names,
    saved_description,
)
from trainer.registry.tree import Registry
from trainer.registry.views import unwrap_module
from trainer.storage.encoding import decode
from trainer.storage.headers import header_of, translate_file_errors
from trainer.storage.migrations import config_differences
from trainer.storage.model_lookup import model_file
from trainer.storage.run_config import read_config_tables, run_config_of
from trainer.storage.streaming import StoredModel

_HOW_TO_ALLOW = "give --allow-mismatch (allow_mismatch in Python and in a hook)"
# These keys of a Hugging Face config.json change what a model computes without changing any tensor's shape.
_BEHAVIOUR_KEYS = re.compile(
    r"model_type|(^|_)(act|activation|activation_function|heads?|eps|epsilon)$|rope_|lora_alpha"
)
# Each function gives the centre and the scale in the fitted state of a preprocessor that scales.
_CENTRE_AND_SCALE: dict[str, Callable[[Mapping[str, Tensor]], tuple[Tensor, Tensor]]] = {
    "standardise": lambda state: (state["mean"], state["deviation"]),
    "robust": lambda state: (state["median"], state["scale"]),
    "normalise": lambda state: ((state["low"] + state["high"]) / 2, (state["high"] - state["low"]) / 2),
}
_MAX_SCALE_RATIO = 8  # Scales that were fitted to two samples of the same data may differ by this factor.


def _raise_if_different(name: str, first_name: str, differences: Sequence[str]) -> None:
    if differences:
        subject = f"cannot merge {name}, which was trained otherwise than {first_name}"
        raise mismatch_error(subject, differences, "Merge only the layers that agree", _HOW_TO_ALLOW)


def _layer_differences(
    other: Description, first: Description, merged: Collection[str] | None, parameters: Sequence[str]
) -> list[str]:
    """Returns how two networks differ in the layers around the `merged` tensors, or in all layers if that is None.

    A number that either network changed in training, such as an annealed temperature, is not a difference.
    """
    # `initial` names the settings that changed in training, which the comparison skips. Both networks' are joined here.
    relaxed = {}
    for path, entry in other.items():
        changed = {*entry.get("initial", ()), *first.get(path, {}).get("initial", ())}
        settings = entry.get("settings", {})
        relaxed[path] = {**entry, "initial": [name for name in changed if not isinstance(settings.get(name), str)]}
    only = None if merged is None else layers_owning(first, merged, parameters)
    return [difference.text for difference in network_differences(relaxed, first, only)]


def _is_close(a: Any, b: Any) -> bool:
    """Returns whether two values in preprocessors' states could have been fitted to samples of the same data."""
    if isinstance(a, float) and isinstance(b, float):
        a, b = torch.tensor(a), torch.tensor(b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.shape != b.shape or not a.is_floating_point():
            return a.equal(b)
        return bool((a - b).nan_to_num().norm() <= 0.25 * a.nan_to_num().norm())
    return type(a) is type(b) and (isinstance(a, str) or repr(a) == repr(b))


def _is_fitted_alike(preprocessor: str, a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Returns whether two states of a preprocessor could have been fitted to samples of the same data."""
    if preprocessor not in _CENTRE_AND_SCALE:
        keys = (a.keys() & b.keys()) - {"columns", "fill", "features"}
        return all(_is_close(a[key], b[key]) for key in keys)
    centre_a, scale_a = _CENTRE_AND_SCALE[preprocessor](a)
    centre_b, scale_b = _CENTRE_AND_SCALE[preprocessor](b)
    if centre_a.shape != centre_b.shape or a.get("to") != b.get("to") or a.get("clip") != b.get("clip"):
        return False
    larger = torch.maximum(scale_a, scale_b)
    smaller = torch.minimum(scale_a, scale_b)
    is_constant = (smaller == 0) | (scale_a == 1) | (scale_b == 1)  # A constant column is given the scale 1.
    is_shifted = (centre_a - centre_b).abs() > larger
    is_rescaled = (larger > _MAX_SCALE_RATIO * smaller) & ~is_constant
    return not (is_shifted | is_rescaled).any()


def _preprocessing_steps(header: Header, side: str) -> list[Any]:
    steps = decode(header["preprocess"], {})["steps"]
    return [step for step in steps if step["state"].get("on", "inputs") == side]


def _preprocessing_differences(other: Header, first: Header, side: str) -> Iterator[str]:
    """Yields how two models differ in the preprocessing of one `side`: "inputs" or "targets"."""
    other_steps = _preprocessing_steps(other, side)
    first_steps = _preprocessing_steps(first, side)
    other_names = [step["preprocessor"] for step in other_steps]
    first_names = [step["preprocessor"] for step in first_steps]
    if other_names != first_names:
        yield f"the preprocessing of the {side} was {other_names} and is now {first_names}"
        return
    for name, a, b in zip(other_names, other_steps, first_steps, strict=True):
        has_same_columns = (a["chosen"], a["widths"]) == (b["chosen"], b["widths"])
        if not (has_same_columns and _is_fitted_alike(name, a["state"], b["state"])):
            yield f"{name} was fitted to other values of the {side}, or to other units"


def _data_differences(other: Header, first: Header, merged: Collection[str], parameters: Sequence[str]) -> list[str]:
    """Returns how two models' inputs differ if the first layer is merged, and their targets if the last is."""
    merges_first_layer, merges_last_layer = includes_end_layers(merged, parameters)
    differences = []
    if merges_last_layer:
        differences += name_mismatches(output_names(other), output_names(first))
        if other["link"] != first["link"]:
            differences.append(f"the link was {other['link']} and is now {first['link']}")
        levels = [list(each.get("quantiles", {}).get("levels", ())) for each in (other, first)]
        if levels[0] != levels[1]:
            differences.append(f"the quantiles were {levels[0]} and are now {levels[1]}")
        differences += _preprocessing_differences(other, first, "targets")
    if merges_first_layer:
        columns = name_mismatches(input_names(other), input_names(first))
        differences += columns or _preprocessing_differences(other, first, "inputs")
    return differences


def _read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if the file is missing or malformed."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _vocabulary(folder: Path) -> Any:
    tokenizer = _read_json(folder / "tokenizer.json")
    return (tokenizer.get("model") or {}).get("vocab", {})


def _hugging_face_differences(
    other: Path, first: Path, compare_labels: bool, compare_vocabulary: bool
) -> Iterator[str]:
    """Yields how the configs and the tokenizers in two Hugging Face folders differ."""
    for name in ("config.json", "adapter_config.json"):
        other_config = _read_json(other / name)
        first_config = _read_json(first / name)
        for key, value in other_config.items():
            matters = _BEHAVIOUR_KEYS.search(key) or (key == "id2label" and compare_labels)
            if matters and key in first_config and value != first_config[key]:
                yield f"{key} was {value!s:.80} and is now {first_config[key]!s:.80}"
    if compare_vocabulary:
        other_vocabulary = _vocabulary(other)
        first_vocabulary = _vocabulary(first)
        if other_vocabulary and first_vocabulary and other_vocabulary != first_vocabulary:
            yield "the tokenizers have other vocabularies"


def _check_lora_factors(merged: Collection[str], differs: Callable[[str], bool]) -> None:
    """Raises if both factors of a LoRA adapter are merged, and both differ between the models.

    If the models share one factor, the product is linear in the other, and merging that is sound.
    """
    for factor_a in merged:
        if ".lora_A" not in factor_a and ".lora_embedding_A" not in factor_a:
            continue
        factor_b = factor_a.replace("_A.", "_B.")
        if factor_b in merged and differs(factor_a) and differs(factor_b):
            raise UsageError(
                "cannot merge LoRA adapters, since the mean of their two factors is not the mean of their products. "
                f"Export each with --format hf and merge those folders or, to merge the factors, {_HOW_TO_ALLOW}"
            )


def _parameter_paths(network: nn.Module) -> list[str]:
    return [f"layers.{name}" for name, _ in unwrap_module(network).named_parameters()]


def check_modules(
    first: nn.Module, others: Sequence[Any], bases: Sequence[Any], merged: Collection[str] | None
) -> None:
    """Raises if `others` or `bases` differ from `first` in a way that matters to the tensors at the `merged` paths.

    If `merged` is None, all the layers are compared, and LoRA adapters are not checked.
    """
    description = describe_network(unwrap_module(first))
    parameters = _parameter_paths(first)
    named = [(f"network {number}", other) for number, other in enumerate(others, 2)]
    named += [("the base", base) for base in bases]
    for name, other in named:
        if isinstance(other, nn.Module):
            differences = _layer_differences(describe_network(unwrap_module(other)), description, merged, parameters)
            _raise_if_different(name, "network 1", differences)
    registries = [Registry.of(network) for network in (first, *others) if isinstance(network, nn.Module)]

    def differs(path: str) -> bool:
        return any(not other[path].cpu().equal(registries[0][path].cpu()) for other in registries[1:])

    _check_lora_factors(merged or (), differs)


def _saved_layer_differences(other: Path, first: Path, merged: Collection[str], parameters: Sequence[str]) -> list[str]:
    """Returns how the networks in two files differ. If either lacks a description, the runs' configs are used."""
    other_description = saved_description(other)
    first_description = saved_description(first)
    if other_description and first_description:
        return _layer_differences(other_description, first_description, merged, parameters)
    is_whole = set(parameters) <= set(merged)
    return (
        config_differences(read_config_tables(run_config_of(other)), read_config_tables(run_config_of(first)))
        if is_whole
        else []
    )


def _stored_parameter_paths(model: StoredModel) -> list[str]:
    """Returns the paths of a saved model's parameters, in the order of its layers if the file records that."""
    header = model.header or {}
    layer_positions = {path: position for position, path in enumerate(header.get("tags", ()))}
    buffers = set(header.get("buffers", ()))
    paths = [
        f"layers.{name}"
        for name, stored in model.tensors.items()
        if name not in buffers and stored.dtype.is_floating_point
    ]
    return sorted(paths, key=lambda path: layer_positions.get(path.rpartition(".")[0], -1))


def check_files(
    names: Sequence[str], models: Sequence[StoredModel], base: StoredModel | None, keys: Collection[str]
) -> None:
    """Raises if saved models differ from the first in a way that matters to the tensors that `keys` name.

    A base may have been trained on other data, but it must be the same network.
    """
    first = models[0]
    merged = {f"layers.{key}" for key in keys}
    parameters = _stored_parameter_paths(first)
    merges_head = any(re.search(r"classifier|score", path) for path in merged)
    merges_embeddings = any(re.search(r"embed|wte", path) for path in merged)
    named = list(zip(names[1:], models[1:], strict=True))
    if base:
        named.append(("the base", base))
    for name, other in named:
        file = other.files[0]
        with translate_file_errors(file):
            differences = _saved_layer_differences(file, first.files[0], merged, parameters)
            if first.header and other.header and other is not base:
                differences += _data_differences(other.header, first.header, merged, parameters)
            elif not (first.header or other.header):
                differences += _hugging_face_differences(
                    file.parent,
                    first.files[0].parent,
                    compare_labels=merges_head and other is not base,
                    compare_vocabulary=merges_embeddings,
                )
        _raise_if_different(name, names[0], differences)

    def differs(path: str) -> bool:
        tensor, *others = (model.tensors[path.removeprefix("layers.")].read().float() for model in models)
        return any(not tensor.equal(other) for other in others)

    _check_lora_factors(merged, differs)


def check_against_run(
    registry: Registry, models: Sequence[Path | nn.Module], base: Path | nn.Module | None, merged: Collection[str]
) -> None:
    """Raises if saved `models` differ from a live run in a way that matters to the tensors at the `merged` paths."""
    live = describe_model(registry)
    parameters = _parameter_paths(registry["network.self"])
    for model in (*models, base):
        if not isinstance(model, Path):
            continue
        file = model_file(model)
        header = header_of(file)
        with translate_file_errors(file):
            differences = _layer_differences(saved_description(file), live["network"], merged, parameters)
            if header and model is not base:
                differences += _data_differences(header, live, merged, parameters)
        _raise_if_different(str(model), "this run", differences)
