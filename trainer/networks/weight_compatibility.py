"""Checks that saved weights were trained for the network, the labels and the columns that they are used with."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.core import catalogue
from trainer.core.errors import UsageError
from trainer.core.names import listed, normalize_name
from trainer.networks.description import (
    Description,
    describe_network,
    layers_owning,
    names_function,
    network_differences,
)
from trainer.networks.graph import Graph
from trainer.storage.encoding import decode
from trainer.storage.headers import header_of, tensor_locations, translate_file_errors

Header = Mapping[str, Any]  # This is the metadata of a model file.
MAX_LAYERS = 10_000


def mismatch_error(subject: str, found: Sequence[str], remedy: str, setting: str) -> UsageError:
    """Returns the error that lists the differences `found`, with a remedy and the `setting` that accepts them."""
    return UsageError(f"{subject}: {listed(found, 4)}. {remedy} or, if this is meant, {setting}")


def build_meta_graph(header: Header, tensor_count: int) -> Graph:
    """Builds the layers that a file lists on the meta device, where their weights take no memory."""
    specs = header["layers"]
    if len(specs) > MAX_LAYERS or not all(catalogue.is_built_in("layers", spec["type"]) for spec in specs):
        raise ValueError("it lists layers that are not built in, or too many")
    if any(spec.get("layers", 0) > tensor_count for spec in specs):
        raise ValueError("it claims more recurrent layers than it has tensors")
    with torch.device("meta"):
        return Graph(specs, header["input_shape"])


def saved_description(file: Path) -> Description:
    """Returns the description of the network in a file.

    It is empty for another program's file. Formats 1 and 2 store none, so it is derived from their list of layers, and
    is empty for a network of the user's own.
    """
    header = header_of(file) or {}
    with translate_file_errors(file):
        if "network" not in header and header.get("layers"):
            return describe_network(build_meta_graph(header, len(tensor_locations(file))))
        return dict(header.get("network", {}))


def network_mismatches(file: Path, network: nn.Module, tensors: Collection[str] | None = None) -> list[str]:
    """Lists how `network` differs from the one in `file`: anywhere, or only in the layers that `tensors` belong to."""
    saved = saved_description(file)
    current = describe_network(network)
    only = None
    if tensors is not None:
        parameters = {f"layers.{name}" for name, _ in network.named_parameters()}
        only = layers_owning(current, tensors, parameters)
    with translate_file_errors(file):
        # Loading restores the settings that training changed, so they may differ. It cannot restore a function.
        for entry in saved.values():
            changed = entry.get("initial", ())
            entry["initial"] = [name for name in changed if not names_function(entry["settings"][name])]
        return [difference.text for difference in network_differences(saved, current, only)]


def _schema(header: Header) -> dict[str, Any]:
    return decode(header["preprocess"], {})["schema"] or {"columns": [], "targets": []}


def _as_stored_strings(names: Sequence[Any] | None) -> list[str]:
    """Returns the names as text, after the round trip through JSON that those from a file have made."""
    return list(map(str, json.loads(json.dumps(names or []))))


def output_names(header: Header) -> dict[str, list[str]]:
    """Returns what each of the network's outputs stands for. The name of a column of labels says nothing more."""
    if header["labels"]:
        return {"the labels": _as_stored_strings(header["labels"])}
    return {"the targets": [normalize_name(name) for name in _schema(header)["targets"]]}


def input_names(header: Header) -> dict[str, list[str]]:
    """Returns what each of the network's inputs, and each code among them, stands for."""
    columns = _schema(header)["columns"]
    categories = {
        f"the categories of {normalize_name(each['name'])}": _as_stored_strings(each["categories"]) for each in columns
    }
    return {"the columns": [normalize_name(each["name"]) for each in columns]} | categories


def name_mismatches(was: Mapping[str, list[str]], now: Mapping[str, list[str]], only_moved: bool = False) -> list[str]:
    """Compares two results of `output_names` or of `input_names`.

    With `only_moved`, new names are fine, as in fine-tuning for a new task, and an old name in a new place is not.
    """
    found = []
    for what, before in was.items():
        after = now.get(what) or before
        places = {name: place for place, name in enumerate(before)}
        has_moved = any(places.get(name, place) != place for place, name in enumerate(after))
        if before and (has_moved if only_moved else before != after):
            pairs = enumerate(zip(before, after, strict=False))
            first_change = next((place for place, (old, new) in pairs if old != new), 0)
            found.append(f"{what} were {_excerpt(before, first_change)} and are now {_excerpt(after, first_change)}")
    return found


def _excerpt(names: list[str], position: int) -> str:
    """Formats four of the names, including the one at `position`."""
    if position < 4:
        return f"[{listed(names, 4)}]"
    return f"[…, {listed(names[position:], 4)}]"


def includes_end_layers(tensors: Collection[str], among: Sequence[str]) -> tuple[bool, bool]:
    """Returns whether `tensors` include one from the first layer, and one from the last layer, of those `among`."""
    if not among:
        return False, False
    layers = {path.rpartition(".")[0] for path in tensors}
    first_layer = among[0].rpartition(".")[0]
    last_layer = among[-1].rpartition(".")[0]
    return first_layer in layers, last_layer in layers
