"""A trained network with its preprocessing, and its predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.errors import RunError, UsageError
from trainer.data.arrays import read_array
from trainer.data.batches import InputSpec
from trainer.data.pipeline import Pipeline
from trainer.data.prepare import check_finite, converted, is_frame, read_frame
from trainer.data.source import Source
from trainer.native.finite import count_non_finite
from trainer.networks.activations import evaluating
from trainer.networks.calling import call
from trainer.networks.objective import linked
from trainer.registry.tree import Registry
from trainer.registry.views import unwrapped

_ROWS_AT_A_TIME = 2**20  # in input elements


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
        spec = InputSpec.of(self.network, False, 1)
        inputs = self.preprocess.inputs(converted(source.inputs[start:stop], spec, True), source.schema)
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
        values: Tensor = linked(outputs, self.link, self.class_axis).cpu()
        if count_non_finite(values):
            row = start + int((~values.isfinite()).reshape(len(values), -1).any(1).nonzero()[0])
            broken = next((name for name, p in self.network.named_parameters() if count_non_finite(p)), None)
            cause = f"layers.{broken} is not either" if broken else "its values may be far outside training's"
            raise RunError(f"{source.place(row)}: the prediction is not finite; {cause}")
        return values
