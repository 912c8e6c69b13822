"""A forward pass over a data set without learning: `run.evaluate`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn

from trainer.data.batches import Batch
from trainer.data.pipeline import Pipeline
from trainer.data.sets import Arrays, Data, Mapped, Stream
from trainer.distributed.workers import Workers
from trainer.errors import TrainerError, UsageError, at
from trainer.loop.parts import Parts
from trainer.native.chains import UnsupportedError, predictor
from trainer.networks.activations import evaluating
from trainer.networks.losses import conformed_targets, is_known
from trainer.networks.objective import BatchLoss, call, linked
from trainer.ops import check_labels
from trainer.randomness import private_randomness

_NATIVE_VALUES = 2**22  # in a batch of the native forward pass, which needs no more memory for it


@dataclass
class Evaluated:
    """One batch. The set's loss is the sum of `loss` over the sum of `weight`."""

    outputs: Any
    targets: Any  # in the user's units
    loss: Any
    weight: Any
    class_axis: int
    _predict: Callable[[Any, int], Any]

    def predictions(self, class_axis: int) -> Any:
        """The outputs after the loss's link, in the user's units."""
        return self._predict(self.outputs, class_axis)


class Evaluator:
    def __init__(self, parts: Parts, pipeline: Pipeline, may_be_native: bool) -> None:
        self._parts, self._pipeline = parts, pipeline
        self._may_be_native = may_be_native and parts.precision == "float32"

    def __call__(
        self, network: nn.Module, data: Data, workers: Workers | None = None, batch_size: int | None = None
    ) -> Iterator[Evaluated]:
        """In evaluation mode. Close the iterator if you leave it early."""
        parts, objective = self._parts, self._parts.objective
        if isinstance(data, Stream) and not data.is_repeatable:
            raise UsageError("its data is an iterator, which can be read only once; give a list or a DataLoader")
        forward, size = None, batch_size or parts.feed.batch_size
        if self._may_be_native and isinstance(data, Arrays) and data.is_one_pair_in_memory:
            with suppress(UnsupportedError):
                forward = predictor(network, data.inputs.shape[1:]) if data.inputs.dtype is torch.float32 else None
                size = batch_size or max(size, min(4096, _NATIVE_VALUES // data.inputs[0].numel()))
        with private_randomness(parts.seed), torch.no_grad(), evaluating(network):
            for batch in data.batches(size, workers):
                with parts.autocast():
                    outputs, loss = objective(forward or network, batch.inputs, batch.targets)  # type: ignore[arg-type]
                weight = objective.weight(batch)
                total = loss.double() if objective.is_summed else loss.double() * weight
                if isinstance(weight, Tensor):  # with every target ignored, the mean is NaN
                    total = torch.where(weight == 0, 0, total)
                targets = self._pipeline.restore_targets(batch.targets)
                if _lacks_a_column(outputs, targets):  # a scorer's `predictions - targets` would broadcast
                    targets = targets.unsqueeze(-1)
                yield Evaluated(outputs, targets, total, weight, objective.class_axis, self._predict)

    def _predict(self, outputs: Any, class_axis: int) -> Any:
        return self._pipeline.restore_targets(linked(outputs, self._parts.objective.link, class_axis))


def _lacks_a_column(outputs: Any, targets: Any) -> bool:
    return isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.shape == (*targets.shape, 1)


def dry_run(parts: Parts, sets: dict[str, Data]) -> None:
    """Tries the network and the loss on a few rows of each set of arrays, and checks all labels."""
    objective = parts.objective
    for name, data in sets.items():
        if not isinstance(data, Arrays | Mapped) or isinstance(objective.loss, BatchLoss):
            continue
        with at(f"data.{name}"), private_randomness(), torch.no_grad(), evaluating(parts.network), parts.autocast():
            batch = next(data.batches(min(2, parts.feed.batch_size)))
            try:
                outputs = call(parts.network, batch.inputs)
                _check_targets(parts, data, batch, outputs)
                if name == "train" and _lacks_a_column(outputs, batch.targets) and not is_known(objective.loss):
                    logger.warning(
                        "outputs have one column and targets none, so `outputs - targets` in your loss would "
                        "pair every row with every other; squeeze the outputs there if you have not"
                    )
                objective.of_outputs(outputs, batch.targets)
            except (RuntimeError, IndexError, ValueError) as error:
                if isinstance(error, TrainerError):
                    raise
                shape = getattr(batch.inputs, "shape", None)
                given = f", of {batch.inputs.dtype} {tuple(shape)}" if shape else ""
                notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
                raise UsageError(f"the network or the loss fails on its first rows{given}: {error}{notes}") from error


def _check_targets(parts: Parts, data: Data, batch: Batch, outputs: Any) -> None:
    objective, loss = parts.objective, parts.objective.loss
    if not (objective.takes_labels and isinstance(outputs, Tensor) and isinstance(batch.targets, Tensor)):
        return
    targets = data.targets if isinstance(data, Arrays) else batch.targets
    labels = conformed_targets(loss, torch.empty(len(targets), *outputs.shape[1:], device="meta"), targets)
    classes = outputs.shape[objective.class_axis]
    if data.labels and classes != len(data.labels) and not (classes > len(data.labels) and data.labels[0] == 0):
        raise UsageError(
            f"it has {len(data.labels)} labels but the network {classes} outputs; "
            f"make the last layer's size {len(data.labels)}"
        )
    if loss.weight is not None and len(loss.weight) != classes:
        raise UsageError(f"the loss has {len(loss.weight)} class weights for {classes} classes")
    check_labels(labels, classes, loss.ignore_index)
    if data is parts.feed.data and isinstance(data, Arrays) and loss.weight is None:
        objective.counts_rows = labels.ndim == 1 and not bool((labels == loss.ignore_index).any())
