"""Reads an optimizer and a loss as the kernels' settings, or says why it cannot."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, Optimizer, RMSprop

from trainer.native import core
from trainer.native.chains import UnsupportedError, array
from trainer.networks.losses import BinaryCrossEntropy, CrossEntropy, SquaredError

_RULES = {
    SGD: core.Rule.sgd, Adam: core.Rule.adam, AdamW: core.Rule.adam,
    Adagrad: core.Rule.adagrad, Adadelta: core.Rule.adadelta, RMSprop: core.Rule.rmsprop,
}  # fmt: skip
_MODELLED = {
    "lr", "weight_decay", "eps", "lr_decay", "momentum", "betas", "rho", "alpha", "nesterov",
    "amsgrad", "centered", "decoupled_weight_decay", "initial_accumulator_value", "foreach", "fused",
}  # fmt: skip


def optimizer_hooks(optimizer: Optimizer) -> list[dict[Any, Any]]:
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    hooks: list[dict[Any, Any]] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def groups_of(optimizer: Optimizer) -> list[core.Group]:
    name = type(optimizer).__name__
    if type(optimizer) not in _RULES:
        raise UnsupportedError(f"the native engine does not have the optimizer {name}")
    step = vars(optimizer).get("step")
    if any(optimizer_hooks(optimizer)) or (step and not hasattr(step, "_wrapped_by_lr_sched")):
        raise UnsupportedError("the optimizer has a hook on its step")
    made = []
    for group in optimizer.param_groups:
        for key in optimizer.defaults:
            values = group[key] if key == "betas" else [group[key]]
            if any(isinstance(v, Tensor) for v in values) or (key not in _MODELLED and group[key]):
                raise UnsupportedError(f"{name}'s option {key} = {group[key]} is not modelled")
        get = group.get
        momentum, memory = get("betas") or (get("momentum", 0), get("rho", get("alpha", 0)))
        variant = bool(get("nesterov") or get("amsgrad") or get("centered"))
        settings = (group["weight_decay"], get("eps", 0), get("lr_decay", 0), momentum, memory)
        decoupled = bool(get("decoupled_weight_decay"))
        made.append(core.Group(_RULES[type(optimizer)], *settings, variant, decoupled))
    return made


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
