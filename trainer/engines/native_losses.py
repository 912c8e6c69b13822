"""Reads a loss and its targets as the kernels take them, or says why it cannot."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.native import core
from trainer.native.tensors import UnsupportedError, array
from trainer.networks.losses import BinaryCrossEntropy, CrossEntropy, SquaredError


def loss_of(loss: Any, width: int) -> tuple[core.LossKind, NDArray[Any] | None, float, int]:
    """The arguments of `Chain.set_loss`."""

    def per_class(weights: Tensor | None) -> NDArray[Any] | None:
        if weights is None:
            return None
        if weights.numel() == 1:
            weights = weights.reshape(1).expand(width).contiguous()
        if weights.shape != (width,):
            raise UnsupportedError("the loss has weights that are not one for each class")
        return array(weights, "the loss's weights")

    kind, kinds = type(loss), core.LossKind
    if getattr(loss, "reduction", "mean") != "mean":
        raise UnsupportedError(f"the loss has reduction = {loss.reduction!r}")
    if kind in (nn.CrossEntropyLoss, CrossEntropy):
        return kinds.cross_entropy, per_class(loss.weight), loss.label_smoothing, loss.ignore_index
    if kind in (nn.BCEWithLogitsLoss, BinaryCrossEntropy) and loss.weight is None:
        smoothing = getattr(loss, "label_smoothing", 0.0)
        return kinds.binary_cross_entropy, per_class(loss.pos_weight), smoothing, -100
    if kind in (nn.MSELoss, SquaredError):
        return kinds.squared_error, None, 0.0, -100
    name = getattr(loss, "__name__", kind.__name__)
    raise UnsupportedError(f"the native engine does not have the loss {name} with these settings")


def samples_of(inputs: Any, targets: Any, width: int) -> core.Samples:
    """`targets` as `losses.conformed_targets` leaves them."""
    if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor)):
        raise UnsupportedError("inputs and targets are not one tensor each")
    rows = array(inputs.contiguous(), "the input data").reshape(len(inputs), -1)
    if targets.dtype is torch.int64 and targets.ndim == 1:
        return core.Samples(rows, targets.contiguous().numpy(), None)
    if targets.shape != (len(inputs), width):
        raise UnsupportedError(f"the targets have shape {tuple(targets.shape)}")
    return core.Samples(rows, None, array(targets.contiguous(), "the targets").reshape(-1, width))
