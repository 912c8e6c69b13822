"""Finds where saved weights were trained for another network, other labels or other columns than they are put to."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.core import catalogue
from trainer.core.errors import UsageError
from trainer.core.names import listed, squashed
from trainer.networks.description import (
    Description,
    describe_network,
    layers_around,
    names_function,
    network_differences,
)
from trainer.networks.graph import Graph
from trainer.storage.encoding import decode
from trainer.storage.headers import header_of, places_of, reading

Header = Mapping[str, Any]  # what a model file says of itself
MAX_LAYERS = 10_000


def mismatch(subject: str, found: Sequence[str], remedy: str, setting: str) -> UsageError:
    return UsageError(f"{subject}: {listed(found, 4)}. {remedy} or, if this is meant, {setting}")


def outline_of(header: Header, tensor_count: int) -> Graph:
    """Builds the layers that a file lists, with no memory for their weights."""
    specs = header["layers"]
    if len(specs) > MAX_LAYERS or not all(catalogue.is_built_in("layers", spec["type"]) for spec in specs):
        raise ValueError("it lists layers that are not built in, or too many")
    if any(spec.get("layers", 0) > tensor_count for spec in specs):
        raise ValueError("it claims more recurrent layers than it has tensors")
    with torch.device("meta"):
        return Graph(specs, header["input_shape"])


def saved_description(file: Path) -> Description:
    """Is empty for another program's file, and for a network of the user's own in a file of format 1 or 2."""
    header = header_of(file) or {}
    with reading(file):
        if "network" not in header and header.get("layers"):
            return describe_network(outline_of(header, len(places_of(file))))
        return dict(header.get("network", {}))


def network_mismatches(file: Path, network: nn.Module, tensors: Collection[str] | None = None) -> list[str]:
    """Says how `network` is not the one in `file`: anywhere, or around the `tensors` that are taken from there."""
    was, now, only = saved_description(file), describe_network(network), None
    if tensors is not None:
        every = {f"layers.{name}" for name, _ in network.named_parameters()}
        only = layers_around(now, tensors, every)
    with reading(file):
        for entry in was.values():  # loading restores the settings that training changed, but cannot restore a function
            entry["initial"] = [
                name for name in entry.get("initial", ()) if not names_function(entry["settings"][name])
            ]
        return [each.text for each in network_differences(was, now, only)]


def _schema(header: Header) -> dict[str, Any]:
    return decode(header["preprocess"], {})["schema"] or {"columns": [], "targets": []}


def _texts(names: Sequence[Any] | None) -> list[str]:
    return list(map(str, json.loads(json.dumps(names or []))))  # as they come back from a file


def output_names(header: Header) -> dict[str, list[str]]:
    """Returns what each of the network's outputs stands for. The name of a column of labels says nothing more."""
    if header["labels"]:
        return {"the labels": _texts(header["labels"])}
    return {"the targets": [squashed(name) for name in _schema(header)["targets"]]}


def input_names(header: Header) -> dict[str, list[str]]:
    """Returns what each of the network's inputs, and each code among them, stands for."""
    columns = _schema(header)["columns"]
    categories = {f"the categories of {squashed(each['name'])}": _texts(each["categories"]) for each in columns}
    return {"the columns": [squashed(each["name"]) for each in columns]} | categories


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
            first = next((i for i, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), 0)
            start, gap = (first, "…, ") if first > 3 else (0, "")
            found.append(
                f"{what} were [{gap}{listed(before[start:], 4)}] and are now [{gap}{listed(after[start:], 4)}]"
            )
    return found


def touches_ends(tensors: Collection[str], among: Sequence[str]) -> tuple[bool, bool]:
    """Returns whether `tensors` has any of the first layer's, and any of the last layer's, of those `among`."""
    layers = {path.rpartition(".")[0] for path in tensors}
    ends = [path.rpartition(".")[0] in layers for path in (*among[:1], *among[-1:])]
    return (ends[0], ends[1]) if ends else (False, False)
