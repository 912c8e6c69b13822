"""Reads a loss and its targets as the kernels take them, or says why it cannot."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.native import core
from trainer.native.capture.recording import Recording
from trainer.native.plan.operations import Function, Kind, Operation, Place, Slot, Value, Windows
from trainer.native.tensors import UnsupportedError, array, is_plain
from trainer.networks import losses


def _settings(loss: Any) -> tuple[core.Function, Tensor | None, dict[str, Any]]:
    """Returns the loss's kernel function, its weights for each class, and its other settings."""
    kind = type(loss)
    if getattr(loss, "reduction", "mean") != "mean":
        raise UnsupportedError(f"the loss has reduction = {loss.reduction!r}")
    if kind in (nn.CrossEntropyLoss, losses.CrossEntropy):
        return Function.cross_entropy, loss.weight, {"a": loss.label_smoothing, "index": loss.ignore_index}
    if kind in (nn.BCEWithLogitsLoss, losses.BinaryCrossEntropy) and loss.weight is None:
        return Function.binary_cross_entropy, loss.pos_weight, {"a": getattr(loss, "label_smoothing", 0.0)}
    if kind in (nn.MSELoss, losses.SquaredError):
        return Function.squared_error, None, {}
    if kind in (nn.L1Loss, losses.AbsoluteError, nn.SmoothL1Loss) and getattr(loss, "beta", 0) >= 0:
        return Function.huber, None, {"a": getattr(loss, "beta", 0.0), "b": 1.0}
    if kind in (nn.HuberLoss, losses.Huber) and loss.delta > 0:
        return Function.huber, None, {"a": loss.delta, "b": loss.delta}
    name = getattr(loss, "__name__", kind.__name__)
    raise UnsupportedError(f"the native engine does not have the loss {name} with these settings")


def check_loss(loss: Any) -> None:
    """Raises `UnsupportedError` unless the kernels have this loss."""
    _settings(loss)


def output_of(recording: Recording) -> tuple[Value, tuple[int, ...]]:
    """Returns the network's one output, and its shape for a sample."""
    value, arrangement = recording.outputs[0]
    is_single = recording.whole([whole := torch.empty(0)] * len(recording.outputs)) is whole
    if not (is_single and arrangement.shape[:1] == (-1,) and math.prod(arrangement.shape[1:]) == value.rows):
        raise UnsupportedError("the network's output is not one tensor with a row for each sample")
    if not value.learns:
        raise UnsupportedError("the optimizer has no parameter of the network to train")
    return value, arrangement.shape[1:]


def targets_of(loss: Any, shape: tuple[int, ...], given: Any, rows: int) -> list[Tensor]:
    """Returns the targets for outputs of `shape`, and then any weights of the samples."""
    try:
        targets, weights = losses.split_weights(loss, given)
        targets = losses.conform_targets(loss, torch.empty((rows, *shape), device="meta", dtype=torch.float32), targets)
    except UsageError as error:
        raise UnsupportedError(str(error)) from None
    found = [targets] if weights is None else [targets, weights.float()]
    if not all(
        isinstance(each, Tensor) and is_plain(each) and not each.requires_grad and len(each) == rows for each in found
    ):
        raise UnsupportedError("the targets are not one plain tensor")
    is_labels = isinstance(loss, nn.CrossEntropyLoss) and targets.dtype is torch.int64
    labelled = shape[1:] if losses.class_axis(loss) == 1 else shape[:-1]
    if (targets.dtype, targets.shape[1:]) != ((torch.int64, labelled) if is_labels else (torch.float32, shape)):
        raise UnsupportedError(f"the targets are {targets.dtype} of the shape {tuple(targets.shape)}")
    return found


def loss_operations(loss: Any, z: Value, shape: tuple[int, ...], targets: list[Tensor], source: int) -> list[Operation]:
    """Returns the operations that compute the loss of `z`. `source` is the targets' number among the program's inputs.

    The last operation is the loss itself, which also writes the gradient of the first value that it reads.
    """
    function, weights, settings = _settings(loss)
    operations = []
    expected = None
    if losses.class_axis(loss) == 1 and len(shape) > 1:
        if targets[0].is_floating_point():
            raise UnsupportedError("the targets are probabilities whose classes are not last")
        sources = np.arange(z.rows).reshape(shape[0], -1).T.ravel()
        transposed = Value(z.rows, True)
        operations.append(Operation(Kind.mix, [z], [transposed], windows=Windows(np.arange(z.rows + 1), sources)))
        z = transposed
        shape = shape[::-1]
    classes = shape[-1] if shape else 1
    if targets[0].is_floating_point():
        expected = Value(z.rows)
        operations.append(Operation(Kind.gather, [], [expected], [], {"source": source}))
    settings |= {"function": function, "positions": z.rows // classes, "outputs": classes}
    settings |= {"source": -1 if expected else source, "weights": source + 1 if len(targets) > 1 else -1}
    place = None
    if weights is not None:
        if weights.numel() == 1:  # Each output is then a position of its own.
            settings |= {"positions": z.rows, "outputs": 1}
        elif weights.shape != (classes,):
            raise UnsupportedError("the loss has weights that are not one for each class")
        place = Place(Slot(len(array(weights, "the loss's weights")), weights))
    return [
        *operations,
        Operation(Kind.loss, [z, expected], [Value(settings["positions"]), Value(z.rows)], [place], settings),
    ]
