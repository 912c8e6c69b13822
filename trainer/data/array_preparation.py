"""Turns some rows of a `Source` into a data set: selected, converted to tensors, preprocessed and checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from trainer.core.errors import UsageError
from trainer.core.randomness import make_generator
from trainer.data.batching.datasets import ArrayData, Data, MemoryMappedData
from trainer.data.conversion import to_network_dtype
from trainer.data.finite_check import check_finite
from trainer.data.images.lazy_images import LazyImages
from trainer.data.input_spec import InputSpec
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.data.schema import Schema
from trainer.data.source import Source
from trainer.data.user_data import inputs_and_targets, row_count

MAX_IN_MEMORY = 2**29  # An array on disk with at most this many elements is simply loaded.
_MAX_FITTED = 2**25  # The preprocessors are fitted on this many elements of a larger one.


def prepare_arrays(
    source: Source, rows: Tensor | None, pipeline: Pipeline, to_fit: Sequence[Preprocessor] | None, spec: InputSpec
) -> Data:
    """Returns the source's `rows`, or all of it, as a data set. With `to_fit`, it first fits the pipeline on them."""
    is_pair = _is_pair(source, spec)
    inputs, targets = inputs_and_targets(source, replace(spec, whole=spec.whole and not is_pair))
    if source.weights is not None:
        targets = (targets, source.weights)
    if row_count(source) == 0:
        raise UsageError("it has no rows")
    if to_fit is not None:
        pipeline.find_long_numbers(inputs, targets, to_fit, spec)
    preprocess = _RowPreprocessing(pipeline, source.schema, targets, spec, has_only_inputs=is_pair or not spec.whole)

    is_lazy = isinstance(inputs, np.memmap | LazyImages)
    stays_on_disk = is_lazy and math.prod(inputs.shape) > MAX_IN_MEMORY
    if isinstance(inputs, LazyImages):
        load_images(inputs)
    if rows is None and (stays_on_disk or isinstance(inputs, LazyImages)):
        rows = torch.arange(len(inputs))

    data: Data
    if stays_on_disk:
        assert rows is not None
        if to_fit is not None:
            sample = _rows_to_fit_on(rows, math.prod(inputs.shape[1:]))
            preprocess(inputs[sample.numpy()], sample, to_fit)
        data = MemoryMappedData(inputs, rows, preprocess)
    else:
        x, y = preprocess(_select_rows(inputs, rows), rows, to_fit)
        check_finite(x, source, rows, "input", inputs)
        raw_targets = inputs_and_targets(source, spec)[1] if source.schema else None
        check_finite(y if source.weights is None else y[0], source, rows, "target", raw_targets)
        data = ArrayData((x, y) if spec.whole and is_pair else x, y)
    data.kept = source.kept
    data.labels = source.schema.labels if source.schema else source.labels
    return data


def load_images(images: LazyImages) -> None:
    """Checks every image, and keeps them in memory if they fit. Each value takes one byte, and not four."""
    images.check(keep=math.prod(images.shape) <= 4 * MAX_IN_MEMORY)


def _is_pair(source: Source, spec: InputSpec) -> bool:
    """True if the source is (inputs, targets). A named tuple for a `BatchLoss` is not: it must keep its type."""
    if source.targets is not None:
        return True
    is_tuple_of_two = isinstance(source.inputs, tuple) and len(source.inputs) == 2
    return is_tuple_of_two and not (spec.whole and hasattr(source.inputs, "_fields"))


def _rows_to_fit_on(rows: Tensor, row_size: int) -> Tensor:
    count = max(2, _MAX_FITTED // row_size)
    return rows[torch.randperm(len(rows), generator=make_generator(0))[:count]].sort().values


def _select_rows(arrays: Any, rows: Tensor | None) -> Any:
    if rows is None:
        return arrays
    return tree_map(lambda array: None if array is None else array[rows.numpy()], arrays)


@dataclass
class _RowPreprocessing:
    """Converts and preprocesses some rows of one source: all at once, or a batch at a time."""

    pipeline: Pipeline
    schema: Schema | None
    targets: Any  # for all the source's rows
    spec: InputSpec
    has_only_inputs: bool  # It is false if the inputs are a whole batch for a `BatchLoss`, with targets among them.

    def __call__(
        self, inputs: Any, rows: Tensor | None, to_fit: Sequence[Preprocessor] | None = None
    ) -> tuple[Any, Any]:
        """Returns the inputs and the targets of `rows`. `inputs` hold only those rows already."""
        x = self._to_tensors(inputs, "inputs", is_input=self.has_only_inputs)
        y = self._to_tensors(_select_rows(self.targets, rows), "targets", is_input=False)
        if not isinstance(x, Tensor):
            if to_fit:
                raise UsageError("preprocess needs the inputs as one array")
        elif to_fit is not None:
            x, y = self.pipeline.fit(to_fit, x, y, self.spec.takes_codes)
        else:
            x = self.pipeline.inputs(x, self.schema)
            y = self.pipeline.targets(y)
        if isinstance(x, Tensor):
            x = self.pipeline.as_rows(x)
        x = self.pipeline.downcast("inputs", x, self.spec.dtype, checks=to_fit is not None)
        y = self.pipeline.downcast("targets", y, self.spec.dtype, checks=to_fit is not None)
        return x, y

    def _to_tensors(self, arrays: Any, side: str, is_input: bool) -> Any:
        spec = self.pipeline.spec_for(side, self.spec)
        return tree_map(lambda array: None if array is None else to_network_dtype(array, spec, is_input), arrays)
