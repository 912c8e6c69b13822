"""A trained model as one file: weights, layers, fitted preprocessing and labels."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core import catalogue
from trainer.core.errors import RunError, UsageError, at
from trainer.core.modules import copy_of
from trainer.core.names import listed
from trainer.data.pipeline import Pipeline
from trainer.data.preprocessors import Preprocessor
from trainer.models.ensemble import Ensemble
from trainer.models.model import Model
from trainer.networks.graph import Graph, specs_of
from trainer.registry.tree import Registry
from trainer.registry.views import unwrapped
from trainer.storage.encoding import decode, encode
from trainer.storage.experiments import folds_of
from trainer.storage.finding import model_file
from trainer.storage.headers import FORMAT, KEY, header_of, reading
from trainer.storage.tensors import differences, fill_weights, read_tensors, read_weights, write_tensors

MAX_LAYERS = 10_000
MAX_SAMPLE = 2**28  # elements of any layer's output for one sample


def describe_model(registry: Registry) -> dict[str, Any]:
    network = unwrapped(registry["network.self"])
    shape = next(iter(network.shapes.values()))[0] if isinstance(network, Graph) else registry.get("data.train.shape")
    pipeline = registry.get("preprocess.self") or Pipeline()
    layers = {f"layers.{name}": module for name, module in network.named_modules() if name}
    specs = specs_of(network) if shape is not None else None
    return {
        "format": FORMAT,
        "seed": registry.get("run.seed"),
        "step": registry.get("run.step", 0),
        "layers": specs if specs is not None and len(specs) <= MAX_LAYERS else None,
        "input_shape": shape,
        "input_range": encode(registry.get("data.train.range"), None, "range"),
        "preprocess": encode(pipeline.state_dict(), None, "preprocess"),
        "labels": registry.get("data.train.labels"),
        "link": registry.get("loss.link", "none"),
        "class_axis": registry.get("loss.class_axis", -1),
        "split": getattr(registry.get("data.train.self"), "split_digest", None),
        "threshold": registry.get("run.threshold"),
        "tags": {path: sorted(registry.tags(path) - {"frozen"}) for path in layers},
        "buffers": [name for name, _ in network.named_buffers()],
    }


def frozen_names(network: nn.Module) -> list[str]:
    return [name for name, p in network.named_parameters(remove_duplicate=False) if not p.requires_grad]


def save_model(registry: Registry, path: Path | str, weights: Mapping[str, Tensor] | None = None) -> None:
    """Writes a run's network, or other `weights` for it, as a file that `load_model` reads."""
    network = unwrapped(registry["network.self"])
    weights = network.state_dict() if weights is None else weights
    if (check := registry.get("run.find_non_finite")) and not registry["run.failure"] and (fault := check(weights)):
        raise RunError(f"{Path(path).name} was not written, because {fault}")
    write_tensors(Path(path), weights, {KEY: json.dumps(describe_model(registry))}, frozen_names(network))


def load_weights(network: nn.Module, path: Path | str) -> None:
    """Fills `network` from a model file, a checkpoint or a run folder, all or nothing."""
    if not isinstance(network, nn.Module):
        raise UsageError(f"network = {network!r:.80} should be an instance of an nn.Module, and comes before the path")
    weights = read_weights(path)
    with at(str(path)):
        fill_weights(unwrapped(network), weights)


def load_model(path: Path | str, network: nn.Module | None = None, preprocess: Sequence[Preprocessor] = ()) -> Model:
    """Opens a model file, a checkpoint or a run folder. A folder of folds gives an `Ensemble`. It never runs code.

    So a network or preprocessors of your own classes must be given, and are filled in.
    """
    if network is not None and not isinstance(network, nn.Module):
        raise UsageError(f"network = {network!r} should be an instance of an nn.Module")
    if folds := folds_of(Path(path)):
        return Ensemble(
            [
                load_model(fold, None if network is None else copy_of(network), copy.deepcopy(preprocess))
                for fold in folds
            ]
        )
    file = model_file(Path(path))
    header, weights = header_of(file), read_tensors(file)
    with reading(file), at(str(file)):
        if network is None:
            network = _rebuilt(header, weights)
        fill_weights(unwrapped(network), weights)
        network.eval()
        if header is None:
            return Model(network, Pipeline())
        pipeline = Pipeline.from_state(decode(header["preprocess"], {}), preprocess)
        shape = header["input_shape"] and tuple(header["input_shape"])
        if header["link"] not in ("softmax", "sigmoid", "exp", "none"):
            raise ValueError(f"its link is {header['link']!r}")
        threshold = None if header.get("threshold") is None else float(header["threshold"])
        details = (header["labels"], header["link"], int(header["class_axis"]))
        return Model(network, pipeline, *details, shape, decode(header["input_range"], {}), threshold)


def _rebuilt(header: dict[str, Any] | None, weights: dict[str, Tensor]) -> nn.Module:
    if header is None:
        raise UsageError(
            "another program wrote it, so its network is not known; give a config whose [network] makes that very "
            "network, with no adapter around it (--config), or in Python network=..."
        )
    if header["layers"] is None:
        raise UsageError("its network is your own code; give its config (--config), or in Python network=...")
    specs, shape = header["layers"], header["input_shape"]
    if len(specs) > MAX_LAYERS or not all(catalogue.is_built_in("layers", spec["type"]) for spec in specs):
        raise ValueError("it lists layers that are not built in, or too many")
    if any(spec.get("layers", 0) > len(weights) for spec in specs):
        raise ValueError("it claims more recurrent layers than it has tensors")
    with torch.device("meta"):  # nothing is allocated until the claimed sizes have met the real ones
        outline = Graph(specs, shape)
    if found := differences(weights, outline.state_dict()):
        raise ValueError(listed(found, 2))
    if max(math.prod(each) for pair in outline.shapes.values() for each in pair) > MAX_SAMPLE:
        raise ValueError(f"it claims samples of over {MAX_SAMPLE:,} elements")
    outline.load_state_dict(weights, assign=True)
    return outline
