"""A forward pass over a data set without learning: `run.evaluate`."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import RunError, UsageError
from trainer.core.log import logger
from trainer.core.randomness import fork_rng
from trainer.data.batches import Batch
from trainer.data.pipeline import Pipeline
from trainer.data.sets import Arrays, Data, Indexed
from trainer.distributed.workers import Workers
from trainer.engines.chains import predictor
from trainer.engines.diagnosis import bad_rows
from trainer.engines.step import Precision
from trainer.native.tensors import UnsupportedError
from trainer.networks.activations import evaluating, main_output
from trainer.networks.objective import Objective, linked

_NATIVE_VALUES = 2**22  # in a batch of the native forward pass, which needs no more memory for it


@dataclass
class Evaluated:
    """One batch. The set's loss is the sum of `loss` over the sum of `weight`."""

    outputs: Any
    targets: Any  # in the user's units
    loss: Any
    weight: Any
    class_axis: int
    link: str
    ignore_index: int
    whole: Any  # the network's outputs, of which `outputs` may be only the logits
    _predict: Callable[[Any, int], Any]

    def predictions(self, class_axis: int) -> Any:
        """The outputs after the loss's link, in the user's units."""
        return self._predict(self.outputs, class_axis)


class Evaluator:
    def __init__(
        self, objective: Objective, precision: Precision, pipeline: Pipeline, batch_size: int, seed: int,
        may_be_native: bool,
    ) -> None:  # fmt: skip
        self._objective, self._precision, self._pipeline = objective, precision, pipeline
        self._batch_size, self._seed, self._has_warned = batch_size, seed, False
        self._may_be_native = may_be_native and precision.name == "float32"

    def __call__(
        self, network: nn.Module, data: Data, workers: Workers | None = None, batch_size: int | None = None
    ) -> Iterator[Evaluated]:
        """In evaluation mode. Close the iterator if you leave it early."""
        objective = self._objective
        if not data.is_repeatable:
            raise UsageError("its data is an iterator, which can be read only once; give a list or a DataLoader")
        forward, size = None, batch_size or self._batch_size
        if self._may_be_native and isinstance(data, Arrays) and data.is_one_pair_in_memory:
            with suppress(UnsupportedError):
                forward = predictor(network, data.inputs.shape[1:]) if data.inputs.dtype is torch.float32 else None
                size = batch_size or max(size, min(4096, _NATIVE_VALUES // data.inputs[0].numel()))
        with fork_rng(self._seed), torch.no_grad(), evaluating(network), objective.observing():
            before = 0  # rows
            for index, batch in enumerate(data.batches(size, workers)):
                with self._precision.autocast():
                    result = objective(forward or network, batch.inputs, batch.targets)  # type: ignore[arg-type]
                outputs, loss, weight = result.outputs, result.loss, objective.weight(batch)
                total = loss.double() if objective.is_summed else loss.double() * weight
                if isinstance(weight, Tensor):  # with every target ignored, the mean is NaN
                    total = torch.where(weight == 0, 0, total)
                if not math.isfinite(total):
                    self._report(batch, outputs, _place(data, workers, index, before, batch, outputs))
                before += batch.rows
                targets = self._pipeline.restore_targets(batch.targets)
                if lacks_a_column(outputs, targets):  # a scorer's `predictions - targets` would broadcast
                    targets = targets.unsqueeze(-1)
                meaning = (objective.class_axis, objective.link, objective.ignore_index)
                whole = outputs if result.whole is None else result.whole
                yield Evaluated(outputs, targets, total, weight, *meaning, whole, self._predict)

    def _report(self, batch: Batch, outputs: Any, place: str) -> None:
        if (main := main_output(outputs)) is not None and main.isnan().any():
            is_data = len(bad_rows(batch.inputs, batch.rows))
            cause = "their inputs are not finite; mend the data" if is_data else "try a lower lr"
            raise RunError(f"the network's outputs are NaN for {place}: {cause}")
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"the validation loss is not finite for {place}, and so neither is its score")

    def _predict(self, outputs: Any, class_axis: int) -> Any:
        return self._pipeline.restore_targets(linked(outputs, self._objective.link, class_axis))


def _place(data: Data, workers: Workers | None, index: int, before: int, batch: Batch, outputs: Any) -> str:
    rank, count = (workers.rank, workers.count) if workers else (0, 1)
    if not isinstance(data, Indexed):
        return f"batch {index * count + rank} (counted from 0)"
    rows = torch.arange(data.size).tensor_split(count)[rank][before : before + batch.rows]
    bad = bad_rows([outputs, batch.targets], len(rows))
    return data.place(rows[bad] if len(bad) else rows)


def lacks_a_column(outputs: Any, targets: Any) -> bool:
    return isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.shape == (*targets.shape, 1)
