"""Keeps an evenly spread sample of a validation pass, in bounded memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.engines.evaluation import EvaluatedBatch

_MAX_VALUES = 2**21
_MAX_PICTURES = 256
_MAX_PIXELS = 2**22
_MAX_VALUES_PER_SAMPLE = 2**16  # A language model's logits exceed this, and are not kept.
# The fractional parts of its multiples cover 0..1 evenly, and follow no period that the data may have.
_GOLDEN_RATIO = (5**0.5 - 1) / 2

_Chunk = tuple[Tensor | range, dict[str, Tensor]]  # the numbers of some rows, and their values


class _RowSampler:
    """Keeps at most `capacity` rows, evenly spread over all that it is given.

    Row n is kept while the fractional part of n * `_GOLDEN_RATIO` is below `rate`. Too many rows halve the rate.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.rate = 1.0
        self.kept = 0
        self.seen = 0
        self.chunks: list[_Chunk] = []

    def _subsample(self, numbers: Tensor | range, values: dict[str, Tensor]) -> _Chunk:
        if self.rate == 1:
            return numbers, values
        if isinstance(numbers, range):
            numbers = torch.arange(numbers.start, numbers.stop)
        is_kept = (numbers.double() * _GOLDEN_RATIO).frac() < self.rate
        (indices,) = is_kept.nonzero(as_tuple=True)
        return numbers[indices], {name: tensor[indices.to(tensor.device)] for name, tensor in values.items()}

    def add(self, values: dict[str, Tensor], rows: int) -> None:
        numbers, values = self._subsample(range(self.seen, self.seen + rows), values)
        self.seen += rows
        if len(numbers):
            self.chunks.append((numbers, values))
            self.kept += len(numbers)
        if self.kept > self._capacity:
            self.lower_rate(self.rate / 2)

    def lower_rate(self, rate: float) -> None:
        """Halves the rate until it is at most `rate` and the kept rows fit."""
        while self.rate > rate or self.kept > self._capacity:
            self.rate /= 2
            self.chunks = [self._subsample(*chunk) for chunk in self.chunks]
            self.kept = sum(len(numbers) for numbers, _ in self.chunks)


def _concatenate(samplers: list[_RowSampler]) -> dict[str, Tensor]:
    """Returns the rows of several workers' samplers on the CPU, after lowering all of them to the same rate."""
    for sampler in samplers:
        sampler.lower_rate(min(other.rate for other in samplers))
    chunks = [values for sampler in samplers for _, values in sampler.chunks]
    if not chunks:
        return {}
    return {name: torch.cat([chunk[name].cpu() for chunk in chunks]) for name in chunks[0]}


def _are_pictures(inputs: Any) -> bool:
    if not (isinstance(inputs, Tensor) and inputs.ndim in (3, 4) and inputs.layout is torch.strided):
        return False
    if min(inputs.shape[-2:]) <= 3:
        return False
    if inputs.ndim == 4:
        return inputs.shape[1] in (1, 3)
    return inputs.is_floating_point() and inputs.shape[1] == inputs.shape[2]  # Any other may be a sequence.


class ValidationSample:
    """One worker's sample of a validation pass.

    Each position of a sequence or a picture counts as a row, with its values on the last axis.
    """

    def __init__(self) -> None:
        self._rows: _RowSampler | None = None
        self._pictures: _RowSampler | None = None
        self.link = "none"
        self.ignore_index = -100
        self.is_usable = True

    def record(self, batches: Iterable[EvaluatedBatch]) -> Iterator[EvaluatedBatch]:
        """Yields `batches` unchanged, and keeps some of their rows."""
        for batch in batches:
            if self.is_usable:
                try:
                    self.is_usable = self._add(batch)
                except (RuntimeError, IndexError, ValueError):  # Outputs of an unknown form must not fail the run.
                    self.is_usable = False
            yield batch

    def _add(self, batch: EvaluatedBatch) -> bool:
        """Samples the rows of one batch. Returns False if figures cannot be made from outputs of this form."""
        outputs = batch.outputs
        targets = batch.targets
        if batch.sample_weights is not None and not isinstance(targets, Tensor):
            targets = targets[0]
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.is_floating_point()):
            return False
        if not len(outputs):
            return True
        if outputs[0].numel() > _MAX_VALUES_PER_SAMPLE:
            return False

        axis = batch.class_axis
        predictions = batch.predictions(axis)
        if predictions.ndim == 1:
            predictions = predictions[:, None]
            axis = 1
        width = predictions.shape[axis]
        values = {"predictions": predictions.movedim(axis, -1).reshape(-1, width)}
        rows = len(values["predictions"])
        if targets.shape == predictions.shape:
            values["targets"] = targets.movedim(axis, -1).reshape(rows, width)
        else:
            values["targets"] = targets.reshape(rows)
        if batch.sample_weights is not None:
            values["weights"] = batch.sample_weights.repeat_interleave(rows // len(outputs))
        self.link = batch.link
        self.ignore_index = batch.ignore_index

        if self._rows is None:
            self._rows = _RowSampler(max(1, _MAX_VALUES // max(4, width)))
        self._rows.add(values, rows)
        if _are_pictures(batch.inputs) and len(batch.inputs) == rows:
            if self._pictures is None:
                fitting = _MAX_PIXELS // batch.inputs[0].numel()
                self._pictures = _RowSampler(max(8, min(_MAX_PICTURES, fitting)))
            self._pictures.add(values | {"inputs": batch.inputs}, rows)
        return True


def sampled_rows(samples: list[ValidationSample]) -> tuple[dict[str, Tensor], int]:
    """Returns the `predictions`, `targets` and any `weights` that the workers kept, and how many rows they saw."""
    samplers = [sample._rows for sample in samples if sample._rows]
    rows = _concatenate(samplers) if all(sample.is_usable for sample in samples) else {}
    return rows, sum(sampler.seen for sampler in samplers)


def sampled_pictures(samples: list[ValidationSample]) -> dict[str, Tensor]:
    """Returns a smaller sample than `sampled_rows`, with the `inputs` too. It is empty unless they are pictures."""
    return _concatenate([sample._pictures for sample in samples if sample._pictures])
