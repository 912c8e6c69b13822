"""Reads a torch optimizer as the kernels' settings, or says why it cannot."""

from typing import Any

from torch import Tensor
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, Optimizer, RMSprop

from trainer.native import MISSING, core
from trainer.native.tensors import UnsupportedError

_Kind = core.OptimizerKind
_KINDS = {
    SGD: _Kind.sgd, Adam: _Kind.adam, AdamW: _Kind.adam,
    Adagrad: _Kind.adagrad, Adadelta: _Kind.adadelta, RMSprop: _Kind.rmsprop,
}  # fmt: skip
# Any other option is a field of `core.Group`, or must be off.
_HANDLED_APART = ("lr", "betas", "initial_accumulator_value", "foreach", "fused")


def step_hooks(optimizer: Optimizer) -> list[dict[Any, Any]]:
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    hooks: list[dict[Any, Any]] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> core.Group:
    settings = core.Group(_KINDS[type(optimizer)])
    if "betas" in optimizer.defaults:
        settings.beta1, settings.beta2 = map(float, group["betas"])
    for key in optimizer.defaults:
        if hasattr(settings, key):
            setattr(settings, key, type(getattr(settings, key))(group[key]))
    return settings


def state_of(optimizer: Optimizer, group: dict[str, Any]) -> list[core.State]:
    """The tensors that it keeps for each parameter of `group`. Of an optimizer without a kernel, none is known."""
    return _settings(optimizer, group).state() if type(optimizer) in _KINDS and not MISSING else []


def groups_of(optimizer: Optimizer) -> list[core.Group]:
    name = type(optimizer).__name__
    if type(optimizer) not in _KINDS:
        raise UnsupportedError(f"the native engine does not have the optimizer {name}")
    step = vars(optimizer).get("step")
    if any(step_hooks(optimizer)) or (step and not hasattr(step, "_wrapped_by_lr_sched")):
        raise UnsupportedError("the optimizer has a hook on its step")
    for group in optimizer.param_groups:
        for key in optimizer.defaults:
            values = group[key] if key == "betas" else [group[key]]
            is_modelled = key in _HANDLED_APART or hasattr(core.Group, key)
            if any(isinstance(v, Tensor) for v in values) or (not is_modelled and group[key]):
                raise UnsupportedError(f"{name}'s option {key} = {group[key]} is not modelled")
    return [_settings(optimizer, group) for group in optimizer.param_groups]
