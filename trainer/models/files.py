"""Saves and loads a model file, which holds the weights, the layers, the fitted preprocessing and the labels."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, get_args

import torch
from torch import Tensor, nn

from trainer.core.devices import resolve_device
from trainer.core.errors import RunError, UsageError, error_context
from trainer.core.modules import copy_of
from trainer.core.names import listed
from trainer.core.paths import local_path
from trainer.core.redaction import redact
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.models.ensemble import Ensemble
from trainer.models.lightning_export import describe_lightning
from trainer.models.model import Model
from trainer.models.quantiles import Quantiles
from trainer.networks.description import describe_network, restore_trained_settings
from trainer.networks.graph import Graph, specs_of
from trainer.networks.objective import Link
from trainer.networks.predicted_output import output_of
from trainer.networks.weight_compatibility import MAX_LAYERS, build_meta_graph, mismatch_error, network_mismatches
from trainer.registry.tree import Registry
from trainer.registry.views import unwrap_module
from trainer.storage.encoding import decode, encode
from trainer.storage.experiments import folds_of, quantile_shifts_of
from trainer.storage.headers import FORMAT, KEY, header_of, translate_file_errors
from trainer.storage.model_lookup import model_file
from trainer.storage.remote import fetched_path
from trainer.storage.tensors import fill_weights, read_tensors, weight_differences, write_tensors

_MAX_SAMPLE_ELEMENTS = 2**28  # This limits any layer's output for one sample.


def describe_model(registry: Registry) -> dict[str, Any]:
    """Returns the header of a model file: all that `load_model` needs apart from the weights."""
    network = unwrap_module(registry["network.self"])
    if isinstance(network, Graph):
        shape, _ = next(iter(network.shapes.values()))
    else:
        shape = registry.get("data.train.shape")
    pipeline = registry.get("preprocess.self") or Pipeline()
    layer_paths = [f"layers.{name}" for name, _ in network.named_modules() if name]
    specs = specs_of(network) if shape is not None else None
    return {
        "format": FORMAT,
        "seed": registry.get("run.seed"),
        "step": registry.get("run.step", 0),
        "layers": specs if specs is not None and len(specs) <= MAX_LAYERS else None,
        "network": describe_network(network),
        "input_shape": shape,
        "input_range": encode(registry.get("data.train.range"), None, "range"),
        "preprocess": encode(pipeline.state_dict(), None, "preprocess"),
        "labels": registry.get("data.train.labels"),
        "link": registry.get("loss.link", "none"),
        "class_axis": registry.get("loss.class_axis", -1),
        "split": getattr(registry.get("data.train.self"), "split_digest", None),
        "threshold": registry.get("run.threshold"),
        "tags": {path: sorted(registry.tags(path) - {"frozen"}) for path in layer_paths},
        "buffers": [name for name, _ in network.named_buffers()],
        **({"output": output} if (output := output_of(registry)) is not None else {}),
        **describe_lightning(network),
        **({"quantiles": vars(quantiles)} if (quantiles := Quantiles.of(registry)) else {}),
    }


def frozen_names(network: nn.Module) -> list[str]:
    return [name for name, p in network.named_parameters(remove_duplicate=False) if not p.requires_grad]


def _without_private_settings(preprocess: Any, config: Any) -> Any:
    """Returns encoded preprocessing without the paths and secrets in the state of the user's own preprocessors.

    Such a preprocessor is given anew to `load_model`, and then keeps its own values of what the file leaves out.
    """

    def is_private(name: str, value: Any) -> bool:
        if isinstance(value, PurePath):
            return True
        return isinstance(value, str) and redact({name: value}, config) != {name: value}

    state = decode(preprocess, {})
    for step in state["steps"]:
        if step["preprocessor"].startswith("custom:"):
            step["state"] = {name: value for name, value in step["state"].items() if not is_private(name, value)}
    return encode(state, None, "preprocess")


def save_model(
    registry: Registry, path: Path | str, weights: Mapping[str, Tensor] | None = None, for_sharing: bool = False
) -> None:
    """Writes a run's network, or other `weights` for it, as a file that `load_model` reads.

    `for_sharing` leaves out the passwords, keys and paths among the attributes of your own preprocessors.
    """
    network = unwrap_module(registry["network.self"])
    path = local_path(path, "path")
    if weights is None:
        weights = network.state_dict()
    find_non_finite = registry.get("run.find_non_finite")
    if find_non_finite and not registry["run.failure"] and (fault := find_non_finite(weights)):
        raise RunError(f"{path.name} was not written, because {fault}")
    header = describe_model(registry)
    if for_sharing:
        header["preprocess"] = _without_private_settings(header["preprocess"], registry.get("run.config"))
        header.pop("lightning", None)  # Hyperparameters may be paths and passwords.
    write_tensors(path, weights, {KEY: json.dumps(header)}, frozen_names(network))


def _load_checked_weights(network: nn.Module, file: Path, weights: Mapping[str, Tensor], allow_mismatch: bool) -> None:
    """Copies `weights` into the network, after checking that it is the one that `file` describes."""
    own = network.state_dict()
    fits = not weight_differences({**own, **weights}, own)  # If they do not fit, `fill_weights` gives the better error.
    if fits and not allow_mismatch and (found := network_mismatches(file, network)):
        raise mismatch_error("it was trained in another network", found, "Build that one", "set allow_mismatch=True")
    fill_weights(network, weights)
    with translate_file_errors(file):
        restore_trained_settings(network, (header_of(file) or {}).get("network", {}))


def load_weights(network: nn.Module, path: Path | str, allow_mismatch: bool = False) -> None:
    """Fills `network` from a model file, a checkpoint or a run folder, or changes nothing if it fails.

    It refuses a network that computes something other than the one that was trained, unless `allow_mismatch`.
    """
    if not isinstance(network, nn.Module):
        raise UsageError(f"network = {network!r:.80} should be an instance of an nn.Module, and comes before the path")
    file = model_file(fetched_path(path, "path", is_model=True))
    weights = read_tensors(file)
    with error_context(str(path)):
        _load_checked_weights(unwrap_module(network), file, weights, allow_mismatch)


def load_model(
    path: Path | str,
    network: nn.Module | None = None,
    preprocess: Sequence[Preprocessor] = (),
    allow_mismatch: bool = False,
    device: str | torch.device | None = None,
) -> Model:
    """Opens a model file, a checkpoint or a run folder. A folder of folds gives an `Ensemble`. It never runs code.

    So a network or preprocessors of your own classes must be given, and are filled in as by `load_weights`.
    The model predicts on `device`, or else where the network is.
    """
    model = _load(path, network, preprocess, allow_mismatch)
    if device is not None:
        model.network.to(resolve_device(device, model.network))
    return model


def _load(
    path: Path | str, network: nn.Module | None, preprocess: Sequence[Preprocessor], allow_mismatch: bool
) -> Model:
    if network is not None and not isinstance(network, nn.Module):
        raise UsageError(f"network = {network!r} should be an instance of an nn.Module")
    path = fetched_path(path, "path", is_model=True)
    if folds := folds_of(path):
        members = [_load(fold, copy_of(network), copy.deepcopy(preprocess), allow_mismatch) for fold in folds]
        return ensemble_of_folds(members, path)
    file = model_file(path)
    header = header_of(file)
    weights = read_tensors(file)
    with translate_file_errors(file), error_context(str(file)):
        if network is None:
            network = _rebuild_network(header, weights)
        else:
            _load_checked_weights(unwrap_module(network), file, weights, allow_mismatch)
        network.eval()
        if header is None:
            return Model(network, Pipeline())
        pipeline = Pipeline.from_state(decode(header["preprocess"], {}), preprocess)
        shape = header["input_shape"] and tuple(header["input_shape"])
        if header["link"] not in get_args(Link):
            raise ValueError(f"its link is {header['link']!r}")
        return Model(
            network=network,
            preprocess=pipeline,
            labels=header["labels"],
            link=header["link"],
            class_axis=int(header["class_axis"]),
            input_shape=shape,
            input_range=decode(header["input_range"], {}),
            threshold=None if header.get("threshold") is None else float(header["threshold"]),
            quantiles=Quantiles.from_state(header["quantiles"]) if "quantiles" in header else None,
            output=int(header["output"]) if "output" in header else None,
        )


def ensemble_of_folds(members: Sequence[Model], folder: Path) -> Ensemble:
    """Returns the models of a folder of folds as one, with the calibration that the folds' held-out rows gave."""
    for member in members:
        if member.quantiles:
            member.quantiles = replace(member.quantiles, shifts=quantile_shifts_of(folder))
    return Ensemble(members)


def _rebuild_network(header: dict[str, Any] | None, weights: dict[str, Tensor]) -> nn.Module:
    """Builds the network that a file's header lists, and gives it the file's weights."""
    if header is None:
        raise UsageError(
            "another program wrote it, so its network is not known; give a config whose [network] makes that very "
            "network, with no adapter around it (--config), or in Python network=..."
        )
    if header["layers"] is None:
        raise UsageError("its network is your own code; give its config (--config), or in Python network=...")
    # Nothing is allocated until the sizes that the header claims have been compared with the tensors'.
    graph = build_meta_graph(header, len(weights))
    if found := weight_differences(weights, graph.state_dict()):
        raise ValueError(listed(found, 2))
    if max(math.prod(each) for pair in graph.shapes.values() for each in pair) > _MAX_SAMPLE_ELEMENTS:
        raise ValueError(f"it claims samples of over {_MAX_SAMPLE_ELEMENTS:,} elements")
    graph.load_state_dict(weights, assign=True)
    return graph
