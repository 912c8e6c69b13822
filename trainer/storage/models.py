"""A trained model as one file: weights, layers, fitted preprocessing and labels."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import catalogue
from trainer.data.arrays import read_array
from trainer.data.pipeline import Pipeline
from trainer.data.prepare import Wants, check_finite, converted, is_frame, read_frame
from trainer.data.source import Source
from trainer.errors import UsageError, at
from trainer.names import listed
from trainer.networks.activations import evaluating
from trainer.networks.graph import Graph, specs_of
from trainer.networks.objective import call, linked
from trainer.preprocessors import Preprocessor
from trainer.registry.tree import Registry
from trainer.registry.views import unwrapped
from trainer.storage.encoding import decode, encode
from trainer.storage.headers import FORMAT, KEY, header_of, model_file, reading
from trainer.storage.tensors import differences, load_weights, read_tensors, write_tensors

MAX_LAYERS = 10_000
MAX_SAMPLE = 2**28  # elements of any layer's output for one sample
_ROWS_AT_A_TIME = 2**20  # in input elements


def describe_model(registry: Registry) -> dict[str, Any]:
    network = unwrapped(registry["network.self"])
    shape = next(iter(network.shapes.values()))[0] if isinstance(network, Graph) else registry.get("data.train.shape")
    pipeline = registry.get("preprocess.self") or Pipeline()
    layers = {f"layers.{name}": module for name, module in network.named_modules() if name}
    return {
        "format": FORMAT,
        "seed": registry.get("run.seed"),
        "step": registry.get("run.step", 0),
        "layers": specs_of(network) if shape is not None else None,
        "input_shape": shape,
        "input_range": encode(registry.get("data.train.range"), None, "range"),
        "preprocess": encode(pipeline.state_dict(), None, "preprocess"),
        "labels": registry.get("data.train.labels"),
        "link": registry.get("loss.link", "none"),
        "class_axis": registry.get("loss.class_axis", -1),
        "tags": {path: sorted(registry.tags(path) - {"frozen"}) for path in layers},
        "buffers": [name for name, _ in network.named_buffers()],
    }


def save_model(registry: Registry, path: Path | str, weights: Mapping[str, Tensor] | None = None) -> None:
    """Writes a run's network, or other `weights` for it, as a file that `load_model` reads."""
    weights = unwrapped(registry["network.self"]).state_dict() if weights is None else weights
    write_tensors(Path(path), weights, {KEY: json.dumps(describe_model(registry))})


@dataclass
class Predictions:
    """`values` are probabilities, or outputs in the targets' own units. Classifiers add `labels`."""

    values: Tensor
    labels: list[Any] | None


@dataclass
class Model:
    """A network with all that it needs to take data in the user's own form."""

    network: nn.Module
    preprocess: Pipeline
    labels: list[Any] | None = None
    link: str = "none"
    class_axis: int = -1
    input_shape: tuple[int, ...] | None = None  # of one sample, as the network takes it
    input_range: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, registry: Registry, network: str = "network.self") -> "Model":
        """The model of a live run."""
        get = registry.get
        return cls(
            unwrapped(registry[network]), get("preprocess.self") or Pipeline(), get("data.train.labels"),
            get("loss.link", "none"), get("loss.class_axis", -1), get("data.train.shape"), get("data.train.range"),
        )  # fmt: skip

    def read(self, path: Path | str, carry: Sequence[str] = (), **format: Any) -> Source:
        """A table, an IDX file or a .npy file. `format` is `delimiter` and the like."""
        from trainer.data.tables import Table

        path, schema = Path(path), self.preprocess.schema
        name = path.name.lower().removesuffix(".gz")
        if name.endswith((".npy", "ubyte", "idx")) and not carry:
            return Source(read_array(path), None)
        return Table(path, **format).read(None, schema, carry)

    def predict(self, inputs: Any, **format: Any) -> Predictions:
        """For a file, a data frame, or a tensor or an array of samples before preprocessing."""
        source = self.read(inputs, **format) if isinstance(inputs, str | Path) else inputs
        if is_frame(source) and self.preprocess.schema:
            source = read_frame(source, self.preprocess.schema)
        if not isinstance(source, Source):
            source = Source(source if isinstance(source, Tensor) else np.asarray(source), None)
        raw, shape = source.inputs, self.preprocess.sample_shape
        if shape and tuple(raw.shape) == shape:
            raise UsageError(f"this is one sample of shape {shape}; give a batch of them, such as sample[None]")
        if raw.ndim == 0 or len(raw) == 0:
            raise UsageError("there are no samples to predict")
        step = min(4096, max(1, _ROWS_AT_A_TIME // max(1, math.prod(raw.shape[1:]))))
        with torch.no_grad(), evaluating(self.network):
            parts = [self._outputs(source, start, start + step) for start in range(0, len(raw), step)]
        values = torch.cat(parts)
        if self.link == "none" or (self.link == "sigmoid" and values[0].numel() > 1):
            return Predictions(self.preprocess.restore_targets(values), None)
        classes = (values.flatten() > 0.5).long() if self.link == "sigmoid" else values.argmax(self.class_axis)
        if not self.labels:
            return Predictions(values, classes.tolist())
        names = np.array([*self.labels, *range(len(self.labels), int(classes.max()) + 1)], dtype=object)
        return Predictions(values, names[classes.numpy()].tolist())

    def _outputs(self, source: Source, start: int, stop: int) -> Tensor:
        wants = Wants.of(self.network, False, 1)
        inputs = self.preprocess.inputs(converted(source.inputs[start:stop], wants, True), source.schema)
        check_finite(inputs, source, torch.arange(start, stop), "input", source.inputs)
        if (first := next(self.network.parameters(), None)) is not None:
            inputs = inputs.to(first.device, first.dtype if inputs.is_floating_point() else None)
        try:
            outputs = call(self.network, inputs)
        except RuntimeError as error:
            raise UsageError(
                f"samples of shape {tuple(inputs.shape[1:])} do not fit the network, "
                f"which was trained on {self.input_shape}: {error}"
            ) from error
        return linked(outputs, self.link, self.class_axis).cpu()  # type: ignore[no-any-return]


def load_model(path: Path | str, network: nn.Module | None = None, preprocess: Sequence[Preprocessor] = ()) -> Model:
    """Opens a model file, a checkpoint or a run folder. It never runs code from the file.

    So a network or preprocessors of your own classes must be given, and are filled in.
    """
    if network is not None and not isinstance(network, nn.Module):
        raise UsageError(f"network = {network!r} should be an instance of an nn.Module")
    file = model_file(Path(path))
    header, weights = header_of(file), read_tensors(file)
    with reading(file), at(str(file)):
        if network is None:
            network = _rebuilt(header, weights)
        load_weights(unwrapped(network), weights)
        network.eval()
        if header is None:
            return Model(network, Pipeline())
        pipeline = Pipeline.from_state(decode(header["preprocess"], {}), preprocess)
        shape = header["input_shape"] and tuple(header["input_shape"])
        if header["link"] not in ("softmax", "sigmoid", "exp", "none"):
            raise ValueError(f"its link is {header['link']!r}")
        details = (header["labels"], header["link"], int(header["class_axis"]))
        return Model(network, pipeline, *details, shape, decode(header["input_range"], {}))


def _rebuilt(header: dict[str, Any] | None, weights: dict[str, Tensor]) -> nn.Module:
    if header is None or header["layers"] is None:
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
