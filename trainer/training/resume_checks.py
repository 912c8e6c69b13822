"""Checks that a checkpoint is of the run that is to resume from it.

Some differences are always refused, such as another seed. Others are mismatches, which `accept_changes` can accept.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from trainer.core.errors import UsageError
from trainer.core.names import listed, normalize_name, state_id
from trainer.core.user_code import is_user_code
from trainer.models.files import describe_model
from trainer.networks.description import Difference, describe_network, layers_by_path, network_differences
from trainer.registry.tree import Registry
from trainer.storage.checkpoints import CheckpointData
from trainer.storage.comparison import compare, without_folders
from trainer.storage.encoding import decode
from trainer.storage.tensors import weight_differences
from trainer.training.configuration import Configuration
from trainer.training.legacy_layers import legacy_layer_differences
from trainer.training.settings import is_fixed


class Mismatch(NamedTuple):
    """A way in which a resumed run would differ from an unbroken one, which the user may have meant."""

    name: str  # the value of `accept_changes` that accepts it
    text: str


def check_same_run(
    checkpoint: CheckpointData, network: nn.Module, registry: Registry, configuration: Configuration
) -> None:
    """Raises if the run differs from the checkpoint's in its weights' shapes, layers, facts or fixed settings."""
    found = weight_differences(checkpoint.weights, network.state_dict())
    found += [each.text for each in _layer_differences(checkpoint, network) if each.what not in ("code", "tensor")]
    saved_facts = _saved_facts(checkpoint, registry)
    fact_changes = compare(saved_facts, configuration.facts(), shared_only=True, normalize=without_folders)
    found += [change.describe() for change in fact_changes]
    found += _renamed_data(checkpoint.header, describe_model(registry))
    found += [edit.describe() for edit in configuration.edits_since(checkpoint.state) if is_fixed(registry, edit.key)]
    if found:
        raise UsageError(
            f"cannot resume: {listed(found, 3)}. Undo that, or start a new run; "
            'the initialiser type = "saved" starts one from these weights'
        )


def check_accepted(mismatches: Iterable[Mismatch], configuration: Configuration) -> None:
    """Raises if `accept_changes` does not cover all the mismatches."""
    refused = [each for each in mismatches if not configuration.is_accepted(each.name)]
    if not refused:
        return
    names = list(dict.fromkeys(each.name for each in refused))
    texts = list(dict.fromkeys(each.text for each in refused))
    value = json.dumps(names if len(names) > 1 else names[0])
    raise UsageError(
        f"cannot resume as an unbroken run would go on: {listed(texts, 3)}. "
        f"If that is meant, set accept_changes = {value} under [run], with --set or as the Trainer's argument"
    )


def check_data_accepted(configuration: Configuration, difference: str) -> None:
    """Raises unless the training data may differ from the checkpoint's."""
    check_accepted([Mismatch("data.train", difference)], configuration)


def code_mismatches(checkpoint: CheckpointData, network: nn.Module) -> Iterator[Mismatch]:
    """Yields a mismatch for each layer whose forward code has been edited."""
    for difference in _layer_differences(checkpoint, network):
        if difference.what == "code":
            yield Mismatch("code", difference.text)


def user_class_names(network: nn.Module) -> list[str]:
    """Returns the names of the user's own classes among the layers."""
    classes = {type(module) for module in network.modules()}
    return sorted({each.__name__ for each in classes if is_user_code(each)})


def _saved_facts(checkpoint: CheckpointData, registry: Registry) -> dict[str, Any]:
    """Returns the checkpoint's facts. A data set's digest of an older format becomes the current one, if it matches."""
    facts = dict(checkpoint.state["facts"])
    for path, data in registry.select("data.*.self").items():
        name = path.removesuffix(".self")
        if data.old_digest and facts.get(name) == data.old_digest:
            facts[name] = data.digest
    return facts


def _layer_differences(checkpoint: CheckpointData, network: nn.Module) -> list[Difference]:
    """Returns how the layers differ from the saved ones, apart from settings, which are compared in the registry."""
    if "network" in checkpoint.header:
        found = network_differences(checkpoint.header["network"], describe_network(network))
    else:
        found = list(legacy_layer_differences(checkpoint.state["layers"], network))
    layers = layers_by_path(network)

    def replaces_saved_class(path: str) -> bool:
        # A new class that takes an old one's `state_id` declares that it stands for it, whatever its code.
        if path not in layers:
            return False
        name = type(layers[path]).__name__
        return name != state_id(layers[path]) and name not in checkpoint.state["classes"]

    found = [each for each in found if each.what != "setting"]
    return [each for each in found if each.what != "code" or not replaces_saved_class(each.path)]


def _data_names(header: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the names of a model's labels, targets, columns and categories, by the word for each in messages."""
    schema = decode(header["preprocess"], {})["schema"] or {"columns": [], "targets": []}
    names = {
        "label": header["labels"] or [],
        "target": schema["targets"],
        "column": [column["name"] for column in schema["columns"]],
    }
    for column in schema["columns"]:
        names[f"category of {normalize_name(column['name'])}"] = column["categories"] or []
    # A saved header has been through JSON, so a fresh one must go through it too.
    return {kind: [str(name) for name in json.loads(json.dumps(items))] for kind, items in names.items()}


def _renamed_data(saved_header: Mapping[str, Any], header: Mapping[str, Any]) -> list[str]:
    """Describes each label, column or category that has another name. The same numbers then mean other data."""
    saved_names = _data_names(saved_header)
    found = []
    for kind, names in _data_names(header).items():
        normalize = normalize_name if kind in ("column", "target") else str.casefold
        for before, after in zip(saved_names.get(kind, ()), names, strict=False):
            # A category that the model does not use is stored as "".
            if before and after and normalize(before) != normalize(after):
                found.append(f"the {kind} {before!r} is now {after!r}")
    return found
