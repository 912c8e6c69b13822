"""A trained network with its preprocessing, and its predictions."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from trainer.core.containers import inside, is_collection, map_tensors, on_device
from trainer.core.errors import RunError, UsageError
from trainer.core.names import listed
from trainer.core.paths import local_path
from trainer.core.randomness import fork_rng
from trainer.data import images
from trainer.data.arrays import read_array
from trainer.data.batches import InputSpec, split_batch
from trainer.data.pipeline import Pipeline
from trainer.data.prepare import as_source, check_finite, converted, is_frame, read_frame
from trainer.data.sets import Data
from trainer.data.source import Source
from trainer.native.finite import count_non_finite
from trainer.native.predicting import Predictor
from trainer.networks.activations import evaluating
from trainer.networks.calling import call
from trainer.networks.objective import linked
from trainer.registry.tree import Registry
from trainer.registry.views import unwrapped

_BATCHES_IN_TORCH = 8
_ROWS_AT_A_TIME = 2**20  # in input elements
_BATCH = 32
_LEAST_TABLE_ROWS = 256  # in a batch, each of which has a cost for every column
_PIECE = 2**16  # rows of an array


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
    threshold: float | None = None  # above which the second of two labels is predicted

    @classmethod
    def of(cls, registry: Registry, network: str = "network.self") -> "Model":
        """The model of a live run."""
        get = registry.get
        return cls(
            unwrapped(registry[network]), get("preprocess.self") or Pipeline(), get("data.train.labels"),
            get("loss.link", "none"), get("loss.class_axis", -1), get("data.train.shape"), get("data.train.range"),
            get("run.threshold"),
        )  # fmt: skip

    def read(self, path: Path | str, carry: Sequence[str] = (), **format: Any) -> Source:
        """A table, an IDX file, a .npy file, a picture or a folder of them. `format` is `delimiter` and the like."""
        found = self._open(local_path(path, "the data"), carry, format)
        return found if isinstance(found, Source) else found.read(None, self.preprocess.schema, carry)

    def _pieces(self, path: Path, carry: Sequence[str], format: dict[str, Any], allow_shift: bool) -> Iterator[Source]:
        """What `read` gives, some rows at a time. A table is judged as a whole, after its last piece."""
        check = self.preprocess.shift_check()
        for piece in self._unjudged_pieces(self._open(path, carry, format), carry):
            if check and self._has_features(piece):
                check.see(piece)
            yield piece
        if check:
            check.judge(path.name, allow_shift)

    def _unjudged_pieces(self, found: Any, carry: Sequence[str]) -> Iterator[Source]:
        if not isinstance(found, Source):
            yield from found.pieces(self.preprocess.schema, carry)
        elif found.files or not len(found.inputs):
            yield found
        else:
            for start in range(0, len(found.inputs), _PIECE):
                yield Source(found.inputs[start : start + _PIECE], None, place=functools.partial(_row_after, start))

    def _has_features(self, source: Source) -> bool:
        """Whether its inputs are rows of numbers, as wide as the training table's."""
        values = source.inputs
        is_numeric = isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf")
        return (
            is_numeric
            and len(values.shape) == 2
            and values.shape[1:] == self.preprocess.sample_shape
            and len(values) > 0
        )

    def _judged(self, inputs: Any, format: dict[str, Any], allow_shift: bool) -> Source | Data:
        """Reads `inputs`, and refuses them if a whole column is not what it was in training."""
        source = self._source(inputs, format)
        if isinstance(source, Source) and self._has_features(source) and (check := self.preprocess.shift_check()):
            check.see(source)
            check.judge(Path(inputs).name if isinstance(inputs, str | Path) else "the data", allow_shift)
        return source

    def _stream(
        self, path: Path, carry: Sequence[str], format: dict[str, Any], allow_shift: bool
    ) -> Iterator[tuple[Source, Tensor]]:
        return ((source, self._values_of(source)) for source in self._pieces(path, carry, format, allow_shift))

    def _open(self, path: Path, carry: Sequence[str], format: dict[str, Any]) -> Any:
        from trainer.data.tables import Table

        name, schema = path.name.lower().removesuffix(".gz"), self.preprocess.schema
        if name.endswith((".npy", "ubyte", "idx")) and not carry:
            return Source(read_array(path), None)
        if schema is None and (path.is_dir() or path.suffix.lower() in images.SUFFIXES):
            if not self.preprocess.labels:
                raise UsageError(f"{path}: the model was not trained on a folder of pictures, so it cannot read them")
            return images.unlabelled(path, self.preprocess.sample_shape or (), self.preprocess.first_format)
        format = {key: value for key, value in format.items() if value is not None}
        if schema and not schema.header and "header" not in format:  # as in training, unless it names the columns
            named = Table(path, **format).open(()).names
            format["header"] = {column.name for column in schema.columns} <= set(named)
        return Table(path, **format)

    def predict(self, inputs: Any, allow_shift: bool = False, **format: Any) -> Predictions:
        """For a path, a data frame, records, samples before preprocessing, or any form of data that training takes.

        A table in which a whole column has gone empty or changed its unit is refused, unless `allow_shift` is true.
        """
        return self._labelled(self._values(inputs, format, allow_shift))

    def _used_categories(self) -> dict[str, list[int]]:
        """Returns, for each column of text, the positions of the values that the model tells from an unseen one."""
        found: dict[str, set[int]] = {}
        for part, _ in self._parts():
            for name, positions in part.preprocess.used_categories().items():
                found.setdefault(name, set()).update(positions)
        return {name: sorted(positions) for name, positions in found.items()}

    def _parts(self) -> list[tuple["Model", float]]:
        """The single models behind this one, each with its share."""
        return [(self, 1.0)]

    def _mean(self, values: Sequence[Tensor]) -> Tensor:
        """Of its parts' values."""
        return values[0]

    def _values(self, inputs: Any, format: dict[str, Any], allow_shift: bool) -> Tensor:
        return self._values_of(self._judged(inputs, format, allow_shift))

    def _values_of(self, data: Source | Data) -> Tensor:
        parts, predictor = list[Tensor](), Predictor(self.network)
        with torch.no_grad(), evaluating(self.network), fork_rng():
            for given, source, start in self._batches(data):
                # Recording takes as long as torch needs for a few batches, so only longer inputs gain from it.
                with predictor.active() if len(parts) >= _BATCHES_IN_TORCH else nullcontext():
                    parts.append(self._outputs(given, source, start))
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) != 1:
            raise UsageError(
                f"batches give outputs of the shapes {listed(shapes, 3)}; pad them alike, or predict each on its own"
                if parts
                else "there are no samples to predict"
            )
        return self._restored(torch.cat(parts))

    def _are_classes(self, values: Tensor) -> bool:
        width, schema = math.prod(values.shape[1:]), self.preprocess.schema  # `numel` would fix a traced length
        if self.link == "exp" and not self.labels:  # one output for each target cannot be log-probabilities
            return width not in (1, len(schema.targets) if schema else 1)
        return self.link not in ("none", "rate") and not (self.link == "sigmoid" and width > 1)

    def _restored(self, values: Tensor) -> Tensor:
        return values if self._are_classes(values) else self.preprocess.restore_targets(values)

    def _labelled(self, values: Tensor) -> Predictions:
        if not self._are_classes(values):
            return Predictions(values, None)
        if self.link == "sigmoid" or self.threshold is not None:
            classes = (
                values.reshape(len(values), -1)[:, -1] > (0.5 if self.threshold is None else self.threshold)
            ).long()
        else:
            classes = values.argmax(self.class_axis)
        labels = self.labels or []
        names = np.array([*labels, *range(len(labels), int(classes.max()) + 1)], dtype=object)[classes.numpy()]
        names[values.reshape(len(values), -1)[:, 0].isnan().numpy()] = None  # an empty row
        return Predictions(values, names.tolist())

    def _source(self, given: Any, format: dict[str, Any]) -> Source | Data:
        if isinstance(given, str | Path):
            return self.read(given, **format)
        if isinstance(given, tuple) and given and is_frame(given[0]):
            given = given[0]
        first = given[0] if isinstance(given, list | tuple) and given else None
        if self.preprocess.schema and hasattr(given, "to_dict") and not is_frame(given) and hasattr(given, "index"):
            given = given.to_dict()  # one row of a pandas frame
        if self.preprocess.schema and (is_frame(given) or isinstance(given, Mapping) or isinstance(first, Mapping)):
            return read_frame(given, self.preprocess.schema, **format)
        if isinstance(given, Source | Data | Tensor):
            return given if isinstance(given, Source | Data) else Source(given, None)
        if isinstance(given, Image) or isinstance(first, Image | Path | str):
            raise UsageError("give the path of one file or of a folder of pictures, or the samples as an array")
        is_nested = is_collection(first) and any(each.ndim for each in inside(first, (Tensor, np.ndarray)))
        shape = getattr(first, "shape", None)
        is_batch = isinstance(given, tuple) and shape not in (None, self.preprocess.sample_shape)
        is_plain = isinstance(given, list | tuple | float | int) or hasattr(given, "__array__")
        if is_plain and not (is_nested or is_batch):
            return Source(np.asarray(given), None)
        return as_source(given, _BATCH, None)

    def _batches(self, data: Source | Data) -> Iterator[tuple[Any, Source, int]]:
        """The inputs of each, with what names its rows and the number of the first."""
        spec, start = InputSpec.of(self.network, False, _BATCH), 0
        if isinstance(data, Data):
            data.spec, data.needs_targets = spec, False
            for batch in data.batches(_BATCH):
                yield batch.inputs, Source(None, None), start
                start += batch.rows
            return
        raw = split_batch(data.inputs, spec, needs_targets=False)[0] if is_collection(data.inputs) else data.inputs
        is_pictures = self.preprocess.labels and not self.preprocess.schema
        if is_pictures and getattr(raw, "dtype", None) in (torch.uint8, np.uint8):
            raw = torch.as_tensor(raw) / 255  # as pictures that are read from files are
        elif (
            is_pictures
            and getattr(raw, "dtype", None) in (torch.uint16, np.uint16)
            and self.preprocess.first_format > 2
        ):
            raw = np.asarray(raw, np.float32) / np.float32(65535)
        leaves, shape = tree_leaves(raw), self.preprocess.sample_shape
        if shape and len(leaves) == 1 and tuple(leaves[0].shape) == shape:
            raise UsageError(f"this is one sample of shape {shape}; give a batch of them, such as sample[None]")
        size = math.prod(leaves[0].shape[1:]) if leaves else 1
        # Each token stands for far more work than one number does.
        step = _BATCH if spec.integers else min(4096, max(1, _ROWS_AT_A_TIME // max(1, size)))
        if self.preprocess.schema:
            step = min(4096, max(_LEAST_TABLE_ROWS, _ROWS_AT_A_TIME // max(1, size)))
        spec = self.preprocess.spec_for("inputs", spec)
        for start in range(0, len(leaves[0]) if leaves and leaves[0].shape else 0, step):
            rows = slice(start, start + step)
            yield tree_map(lambda a: converted(a[rows], spec, True), raw), replace(data, inputs=raw), start  # noqa: B023

    def _outputs(self, inputs: Any, source: Source, start: int) -> Tensor:
        empty = None
        if isinstance(inputs, Tensor):
            inputs = self.preprocess.inputs(inputs, source.schema)
            if source.empty is not None:  # such a row has an empty prediction
                is_unfilled = inputs.flatten(1).isnan().any(1) | source.has_spacers
                empty = torch.from_numpy(source.empty[start : start + len(inputs)]) & is_unfilled
                inputs = inputs.index_fill(0, empty.nonzero().flatten(), 0)
            if source.inputs is not None:
                check_finite(inputs, source, torch.arange(start, start + len(inputs)), "input", source.inputs)
        if (first := next(self.network.parameters(), None)) is not None:
            inputs = map_tensors(lambda t: t.to(first.dtype) if t.is_floating_point() else t, inputs)
            inputs = on_device(inputs, first.device)
        try:
            outputs = call(self.network, inputs)
        except RuntimeError as error:
            shapes = listed(tuple(tensor.shape[1:]) for tensor in inside(inputs, Tensor))
            raise UsageError(
                f"samples of shape {shapes} do not fit the network, which was trained on {self.input_shape}: {error}"
            ) from error
        values: Tensor = linked(outputs, self.link, self.class_axis).cpu()
        if count_non_finite(values):
            row = start + int((~values.isfinite()).reshape(len(values), -1).any(1).nonzero()[0])
            broken = next((name for name, p in self.network.named_parameters() if count_non_finite(p)), None)
            cause = f"layers.{broken} is not either" if broken else "its values may be far outside training's"
            raise RunError(f"{source.place(row)}: the prediction is not finite; {cause}")
        return values if empty is None else values.index_fill(0, empty.nonzero().flatten(), torch.nan)


def _row_after(start: int, row: int) -> str:
    return f"row {start + row}"
