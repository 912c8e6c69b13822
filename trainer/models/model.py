"""A trained network with its preprocessing, and its predictions."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from trainer.core.containers import find_nested, is_collection, map_tensors, move_to_device
from trainer.core.errors import RunError, UsageError
from trainer.core.names import listed
from trainer.core.paths import local_path
from trainer.data.array_files import read_array
from trainer.data.batching.batch import split_batch
from trainer.data.batching.datasets import Data
from trainer.data.conversion import is_frame, to_network_dtype
from trainer.data.finite_check import check_finite
from trainer.data.images import image_folders
from trainer.data.input_spec import InputSpec
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.source import Source
from trainer.data.user_data import as_source, read_frame
from trainer.models.quantiles import Quantiles
from trainer.models.table_calls import TableCalls
from trainer.native.finite import count_non_finite
from trainer.native.replaying.inference import InferenceCalls
from trainer.networks.activations import eval_mode
from trainer.networks.forward_calls import call_network
from trainer.networks.graph import specs_of
from trainer.networks.objective import apply_link
from trainer.networks.predicted_output import check_prediction, join_batches, output_at, output_of
from trainer.networks.row_mixing import row_mixing
from trainer.registry.tree import Registry
from trainer.registry.views import unwrap_module

_BATCHES_BEFORE_NATIVE = 7  # A recording takes as long as torch needs for a few batches.
_ELEMENTS_PER_BATCH = 2**20
_MAX_BATCH_SIZE = 4096
_DEFAULT_BATCH_SIZE = 32
_MIN_TABLE_BATCH_SIZE = 256  # Each batch has a fixed cost for every column.
_ROWS_PER_CHUNK = 2**16


@dataclass
class Predictions:
    """A model's predictions: probabilities or numbers in the targets' own units, and a classifier's labels."""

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
    input_shape: tuple[int, ...] | None = None  # This is the shape of one sample, as the network takes it.
    input_range: tuple[Tensor, Tensor] | None = None
    threshold: float | None = None  # Above this probability, the second of two labels is predicted.
    quantiles: Quantiles | None = None  # what the outputs are, if it was trained with the `quantile` loss
    output: int | None = None  # the place of the prediction among several outputs, if it is not the usual one
    _table_calls: TableCalls = field(default_factory=TableCalls, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.labels is None and self.link in ("softmax", "exp"):
            self.labels = self.preprocess.one_hot_labels()

    @classmethod
    def of(cls, registry: Registry, network: str = "network.self") -> "Model":
        """Returns the model of a live run. `network` is the registry key of the network to use."""
        return cls(
            network=unwrap_module(registry[network]),
            preprocess=registry.get("preprocess.self") or Pipeline(),
            labels=registry.get("data.train.labels"),
            link=registry.get("loss.link", "none"),
            class_axis=registry.get("loss.class_axis", -1),
            input_shape=registry.get("data.train.shape"),
            input_range=registry.get("data.train.range"),
            threshold=registry.get("run.threshold"),
            quantiles=Quantiles.of(registry),
            output=output_of(registry),
        )

    def _linked(self, outputs: Any) -> Any:
        """Returns the predictions for what the network has returned, before the targets' units are restored."""
        return apply_link(output_at(outputs, self.output), self.link, self.class_axis)

    def read(self, path: Path | str, carry: Sequence[str] = (), **format: Any) -> Source:
        """Reads a table, an IDX file, a .npy file, a picture or a folder of pictures.

        `carry` names a table's columns to keep beside the inputs. `format` is `delimiter` and the like.
        """
        found = self._open(local_path(path, "the data"), carry, format)
        return found if isinstance(found, Source) else found.read(None, self.preprocess.schema, carry)

    def _read_chunks(
        self, path: Path, carry: Sequence[str], format: dict[str, Any], allow_shift: bool
    ) -> Iterator[Source]:
        """Yields a file's rows in chunks. After the last one, it raises if a column has shifted since training."""
        check = self.preprocess.shift_check()
        for chunk in self._chunks_of(self._open(path, carry, format), carry):
            if check and self._has_features(chunk):
                check.update(chunk)
            yield chunk
        if check:
            check.verify(path.name, allow_shift)

    def _chunks_of(self, found: Any, carry: Sequence[str]) -> Iterator[Source]:
        if not isinstance(found, Source):
            yield from found.chunks(self.preprocess.schema, carry)
        elif found.files or not len(found.inputs):
            yield found
        else:
            for start in range(0, len(found.inputs), _ROWS_PER_CHUNK):
                rows = found.inputs[start : start + _ROWS_PER_CHUNK]
                yield Source(rows, None, place=functools.partial(_row_name, start))

    def _has_features(self, source: Source) -> bool:
        """Returns whether the source's inputs are rows of numbers, as wide as those of the training table."""
        values = source.inputs
        is_numeric = isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf")
        if not is_numeric or len(values.shape) != 2:
            return False
        return len(values) > 0 and values.shape[1:] == self.preprocess.sample_shape

    def _read_checked(self, inputs: Any, format: dict[str, Any], allow_shift: bool) -> Source | Data:
        """Reads `inputs`, and refuses them if a whole column is not what it was in training."""
        source = self._as_source(inputs, format)
        if isinstance(source, Source) and self._has_features(source) and (check := self.preprocess.shift_check()):
            check.update(source)
            check.verify(Path(inputs).name if isinstance(inputs, str | Path) else "the data", allow_shift)
        return source

    def _predict_file(
        self, path: Path, carry: Sequence[str], format: dict[str, Any], allow_shift: bool
    ) -> Iterator[tuple[Source, Tensor]]:
        """Yields each chunk of a file together with its predicted values."""
        for source in self._read_chunks(path, carry, format, allow_shift):
            yield source, self._predict_source(source)

    def _open(self, path: Path, carry: Sequence[str], format: dict[str, Any]) -> Any:
        """Returns a `Source` for an array or for pictures, or else a table that has not been read yet."""
        from trainer.data.tables.reader import TableReader

        name = path.name.lower().removesuffix(".gz")
        schema = self.preprocess.schema
        if name.endswith((".npy", "ubyte", "idx")) and not carry:
            return Source(read_array(path), None)
        if schema is None and (path.is_dir() or path.suffix.lower() in image_folders.SUFFIXES):
            if not self.preprocess.labels:
                raise UsageError(f"{path}: the model was not trained on a folder of pictures, so it cannot read them")
            return image_folders.read_unlabelled_images(
                path, self.preprocess.sample_shape or (), self.preprocess.first_format
            )
        format = {key: value for key, value in format.items() if value is not None}
        if schema and not schema.header and "header" not in format:
            # The training table had no header, so this one has none, unless its first row names the columns.
            named = TableReader(path, **format).open(()).names
            format["header"] = {column.name for column in schema.columns} <= set(named)
        return TableReader(path, **format)

    def predict(self, inputs: Any, allow_shift: bool = False, **format: Any) -> Predictions:
        """Predicts for a path, a data frame, records, raw samples, or any form of data that training takes.

        A table in which a whole column has gone empty or changed its unit is refused, unless `allow_shift` is true.
        """
        values = None
        if not format and isinstance(inputs, Mapping | list) and self._takes_table_calls():
            values = self._table_calls.for_records(self._predict_rows, self.preprocess, inputs)
        return self._to_predictions(self._predict_values(inputs, format, allow_shift) if values is None else values)

    @functools.cached_property
    def _is_built_in_table_model(self) -> bool:
        """True if all its parts are ours, so that they draw no random numbers, and read a table in the same way."""
        schema = self.preprocess.schema
        if not (schema and schema.is_typed and self.preprocess.raw_range):
            return False
        return all(
            part.preprocess.schema == schema
            and part.preprocess.is_built_in
            and "inputs" not in part.preprocess.long
            and specs_of(part.network) is not None
            for part, _ in self._weighted_members()
        )

    def _takes_table_calls(self) -> bool:
        first = next(iter(self.network.parameters()), None) if self._is_built_in_table_model else None
        return first is not None and first.is_cpu and first.dtype is torch.float32

    def _predict_rows(self, features: Tensor) -> Tensor:
        """Returns the values for a table's raw features, with no checks."""
        values = []
        for part, _ in self._weighted_members():
            with eval_mode(part.network):
                outputs = part.network(part.preprocess.inputs(features))
            values.append(part._restore_targets(part._linked(outputs)))
        return self._mean(values)

    def _predict_long_table(self, data: Source | Data) -> Tensor | None:
        if not (isinstance(data, Source) and self._takes_table_calls()):
            return None
        return self._table_calls.for_source(self._predict_rows, self.preprocess, data)

    def _used_categories(self) -> dict[str, list[int]]:
        """Returns, for each column of text, the positions of the values that the model tells from an unseen one."""
        found: dict[str, set[int]] = {}
        for part, _ in self._weighted_members():
            for name, positions in part.preprocess.used_categories().items():
                found.setdefault(name, set()).update(positions)
        return {name: sorted(positions) for name, positions in found.items()}

    def _weighted_members(self) -> list[tuple["Model", float]]:
        """Returns the single models behind this one, each with its weight in the mean. An `Ensemble` has several."""
        return [(self, 1.0)]

    def _mean(self, values: Sequence[Tensor]) -> Tensor:
        """Returns the weighted mean of `values`, which has one tensor for each of `_weighted_members()`."""
        return values[0]

    def _predict_values(self, inputs: Any, format: dict[str, Any], allow_shift: bool) -> Tensor:
        return self._predict_source(self._read_checked(inputs, format, allow_shift))

    def _predict_source(self, data: Source | Data) -> Tensor:
        """Returns the predicted values for data that has been read, in the targets' own units."""
        if (values := self._predict_long_table(data)) is not None:
            return values
        results: list[Tensor] = []
        row_counts = []
        calls = InferenceCalls(_BATCHES_BEFORE_NATIVE)
        with torch.no_grad(), eval_mode(self.network):
            for inputs, source, start, rows in self._batches(data):
                row_counts.append(rows)
                results.append(self._predict_batch(inputs, source, start, calls))
        if not results:
            raise UsageError("there are no samples to predict")
        return self._restore_targets(join_batches(results, row_counts))

    def _are_class_probabilities(self, values: Tensor) -> bool:
        """Returns whether `values` are for choosing one class, and not for regression or for several labels at once."""
        width = math.prod(values.shape[1:])  # `numel` would fix a traced length.
        if self.link == "exp" and not self.labels:
            # One output for each target cannot be log-probabilities.
            schema = self.preprocess.schema
            return width not in (1, len(schema.targets) if schema else 1)
        is_multi_label = self.link == "sigmoid" and width > 1
        return self.link not in ("none", "rate") and not is_multi_label

    def _restore_targets(self, values: Tensor) -> Tensor:
        """Undoes the preprocessing of the targets, unless `values` are the probabilities of classes."""
        if self._are_class_probabilities(values):
            return values
        if self.quantiles:
            return self.quantiles.apply(self.preprocess.restore_quantiles(values))
        return self.preprocess.restore_targets(values)  # type: ignore[no-any-return]

    def _to_predictions(self, values: Tensor) -> Predictions:
        """Returns `values` as `Predictions`, with the predicted labels if the model is a classifier."""
        if not self._are_class_probabilities(values):
            return Predictions(values, None)
        rows = values.reshape(len(values), -1)
        if self.link == "sigmoid" or self.threshold is not None:
            threshold = 0.5 if self.threshold is None else self.threshold
            classes = (rows[:, -1] > threshold).long()
        else:
            classes = values.argmax(self.class_axis)
        labels = self.labels or []
        unnamed = range(len(labels), int(classes.max()) + 1)  # A class without a label is known by its number.
        names = np.array([*labels, *unnamed], dtype=object)[classes.numpy()]
        is_empty_row = rows[:, 0].isnan()
        names[is_empty_row.numpy()] = None
        return Predictions(values, names.tolist())

    def _as_source(self, given: Any, format: dict[str, Any]) -> Source | Data:
        """Converts any form of input that `predict` takes into a `Source` or a `Data`."""
        if isinstance(given, str | Path):
            return self.read(given, **format)
        if isinstance(given, tuple) and given and is_frame(given[0]):
            given = given[0]
        first = given[0] if isinstance(given, list | tuple) and given else None
        if self.preprocess.schema and hasattr(given, "to_dict") and not is_frame(given) and hasattr(given, "index"):
            given = given.to_dict()  # It is one row of a pandas frame.
        if self.preprocess.schema and (is_frame(given) or isinstance(given, Mapping) or isinstance(first, Mapping)):
            return read_frame(given, self.preprocess.schema, **format)
        if isinstance(given, Source | Data):
            return given
        if isinstance(given, Tensor):
            return Source(given, None)
        if isinstance(given, Image) or isinstance(first, Image | Path | str):
            raise UsageError("give the path of one file or of a folder of pictures, or the samples as an array")
        is_nested = is_collection(first) and any(each.ndim for each in find_nested(first, (Tensor, np.ndarray)))
        shape = getattr(first, "shape", None)
        is_batch = isinstance(given, tuple) and shape not in (None, self.preprocess.sample_shape)
        is_plain = isinstance(given, list | tuple | float | int) or hasattr(given, "__array__")
        if is_plain and not (is_nested or is_batch):
            return Source(np.asarray(given), None)
        return as_source(given, _DEFAULT_BATCH_SIZE, None)

    def _batches(self, data: Source | Data) -> Iterator[tuple[Any, Source, int, int]]:
        """Yields each batch's inputs, the source that names its rows in messages, its first row and its row count."""
        spec = InputSpec.of(self.network, False, _DEFAULT_BATCH_SIZE)
        if isinstance(data, Data):
            data.spec = spec
            data.needs_targets = False
            start = 0
            for batch in data.batches(_DEFAULT_BATCH_SIZE):
                yield batch.inputs, Source(None, None), start, batch.rows
                start += batch.rows
            return
        raw = split_batch(data.inputs, spec, needs_targets=False)[0] if is_collection(data.inputs) else data.inputs
        raw = self._scale_pixels(raw)
        leaves = tree_leaves(raw)
        shape = self.preprocess.sample_shape
        if shape and len(leaves) == 1 and tuple(leaves[0].shape) == shape:
            raise UsageError(f"this is one sample of shape {shape}; give a batch of them, such as sample[None]")
        sample_elements = math.prod(leaves[0].shape[1:]) if leaves else 1
        batch_size = self._batch_size(sample_elements, are_tokens=spec.integers)
        row_count = len(leaves[0]) if leaves and leaves[0].shape else 0
        spec = self.preprocess.spec_for("inputs", spec)
        source = replace(data, inputs=raw)

        def predict(rows: slice) -> Tensor | None:
            with suppress(UsageError):  # It needs more rows, or the pieces will report the error.
                return self._predict_batch(_take_rows(raw, rows, spec), source, rows.start, InferenceCalls(2))
            return None

        is_own_network = not self.preprocess.schema and specs_of(self.network) is None
        if row_count > max(batch_size, 4) and is_own_network:
            is_half = any(each.element_size() < 4 for each in self.network.parameters())
            if (row_mixing(self.network, predict, 4, slice(1, 3)) or 0) > (0.1 if is_half else 1e-3):
                batch_size = row_count
        for start in range(0, row_count, batch_size):
            rows = min(batch_size, row_count - start)
            yield _take_rows(raw, slice(start, start + rows), spec), source, start, rows

    def _scale_pixels(self, raw: Any) -> Any:
        """Scales integer pixels to the range 0 to 1 if the model was trained on picture files, as those were."""
        if not self.preprocess.labels or self.preprocess.schema:
            return raw
        dtype = getattr(raw, "dtype", None)
        if dtype in (torch.uint8, np.uint8):
            return torch.as_tensor(raw) / 255
        # Models that were begun in formats 1 and 2 were not trained on 16-bit pixels of this scale.
        if dtype in (torch.uint16, np.uint16) and self.preprocess.first_format > 2:
            return np.asarray(raw, np.float32) / np.float32(65535)
        return raw

    def _batch_size(self, sample_elements: int, are_tokens: bool) -> int:
        """Returns how many rows to predict at a time."""
        rows = min(_MAX_BATCH_SIZE, _ELEMENTS_PER_BATCH // max(1, sample_elements))
        if self.preprocess.schema:
            return max(_MIN_TABLE_BATCH_SIZE, rows)
        if are_tokens:  # Each token stands for far more work than one number does.
            return _DEFAULT_BATCH_SIZE
        return max(1, rows)

    def _predict_batch(self, inputs: Any, source: Source, start: int, calls: InferenceCalls) -> Tensor:
        """Preprocesses a batch, runs the network and applies the link. Raises if a prediction is not finite."""
        empty = None
        if isinstance(inputs, Tensor):
            inputs = self.preprocess.as_rows(self.preprocess.inputs(inputs, source.schema))
            if source.empty is not None:  # An empty row goes in as zeros, and its result is made NaN below.
                is_unfilled = inputs.flatten(1).isnan().any(1) | source.empty_rows_are_padding
                empty = torch.from_numpy(source.empty[start : start + len(inputs)]) & is_unfilled
                inputs = inputs.index_fill(0, empty.nonzero().flatten(), 0)
            if source.inputs is not None:
                check_finite(inputs, source, torch.arange(start, start + len(inputs)), "input", source.inputs)
        first = next(iter(self.network.parameters()), None)
        if first is not None:
            inputs = map_tensors(lambda t: t.to(first.dtype) if t.is_floating_point() else t, inputs)
            inputs = move_to_device(inputs, first.device)
        try:
            outputs = calls(functools.partial(call_network, self.network), {"the network": self.network}, inputs)
        except RuntimeError as error:
            shapes = listed(tuple(tensor.shape[1:]) for tensor in find_nested(inputs, Tensor))
            trained = f", which was trained on {self.input_shape}" if self.input_shape else ""
            raise UsageError(f"samples of shape {shapes} do not fit the network{trained}: {error}") from error
        except (AttributeError, TypeError, ValueError) as error:
            error.add_note("predict calls the network itself, and no BatchLoss; give it batches of forward's arguments")
            raise
        check_prediction(output_at(outputs, self.output), inputs)
        values: Tensor = self._linked(outputs).cpu()
        if count_non_finite(values):
            is_bad_row = (~values.isfinite()).reshape(len(values), -1).any(1)
            row = start + int(is_bad_row.nonzero()[0])
            broken = next((name for name, p in self.network.named_parameters() if count_non_finite(p)), None)
            cause = f"layers.{broken} is not either" if broken else "its values may be far outside training's"
            raise RunError(f"{source.place(row)}: the prediction is not finite; {cause}")
        return values if empty is None else values.index_fill(0, empty.nonzero().flatten(), torch.nan)


def _take_rows(inputs: Any, rows: slice, spec: InputSpec) -> Any:
    """Returns some rows of each array in `inputs`, as tensors of the dtype that `spec` asks for."""
    return tree_map(lambda array: to_network_dtype(array[rows], spec, True), inputs)


def _row_name(start: int, row: int) -> str:
    return f"row {start + row}"
