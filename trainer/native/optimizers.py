"""Makes a torch optimizer's updates with the kernels, or says why it cannot."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, Optimizer, RMSprop

from trainer.native import MISSING, core
from trainer.native.tensors import UnsupportedError, is_dense, is_plain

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


def has_step_hook(optimizer: Optimizer) -> bool:
    step = vars(optimizer).get("step")
    # A scheduler's wrapper changes nothing, but `functools.wraps` hands its mark on to any other.
    is_schedulers = hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    return any(step_hooks(optimizer)) or bool(step and not is_schedulers)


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
    if has_step_hook(optimizer):
        raise UnsupportedError("the optimizer has a hook on its step")
    for group in optimizer.param_groups:
        for key in optimizer.defaults:
            values = group[key] if key == "betas" else [group[key]]
            is_modelled = key in _HANDLED_APART or hasattr(core.Group, key)
            if any(isinstance(v, Tensor) for v in values) or (not is_modelled and group[key]):
                raise UnsupportedError(f"{name}'s option {key} = {group[key]} is not modelled")
    return [_settings(optimizer, group) for group in optimizer.param_groups]


def _long_strides(tensor: Tensor) -> list[int]:
    """Returns the strides that decide the tensor's layout, which are those of the axes longer than 1."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def is_like(tensor: Any, parameter: Tensor) -> bool:
    """Returns whether the kernels can take `tensor` as the parameter's gradient or state."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype is not torch.float32 or not is_plain(tensor):
        return False
    is_laid_out_alike = tensor.stride() == parameter.stride() or _long_strides(tensor) == _long_strides(parameter)
    return tensor.shape == parameter.shape and is_laid_out_alike


class NativeOptimizer:
    """An optimizer's update as the kernels make it, on its own parameters and state.

    The constructor raises `UnsupportedError` if only torch can make it.
    """

    def __init__(self, optimizer: Optimizer, clip_norm: float | None, clip_value: float | None) -> None:
        self.core = core.Optimizer(groups_of(optimizer), clip_norm or 0, clip_value or 0)
        self.parameters: list[Tensor] = []
        self._optimizer = optimizer
        self._source: object = None
        self._clipping = (clip_norm, clip_value)
        self._frozen: list[Tensor] = []  # They have no state, so a gradient for one is torch's to apply.
        self._tensors: list[Tensor] = []  # all that an update writes
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if parameter.requires_grad:
                    self._add(parameter, number, state_of(optimizer, group))
                else:
                    self._frozen.append(parameter)
        if len({each.data_ptr() for each in self.parameters}) < len(self.parameters):
            raise UnsupportedError("two of the optimizer's parameters share their memory")
        tables: list[Any] = [vars(optimizer), optimizer.state, *optimizer.state.values(), *step_hooks(optimizer)]
        self._watches = (core.Watch(optimizer.param_groups, "lr"), core.Watch(tables, "_opt_called"))
        self._checks = self._make_checks()

    def _add(self, parameter: Tensor, group: int, names: list[core.State]) -> None:
        state = self._optimizer.state.get(parameter, {})
        moments = [state.get(name.name) for name in names]
        step = state.get("step")
        has_step = step is None or (isinstance(step, Tensor) and step.dtype is torch.float32 and step.is_cpu)
        if not (has_step and all(is_like(each, parameter) for each in (parameter, *moments)) and is_dense(parameter)):
            raise UnsupportedError("a parameter or its state is not a dense float32 tensor")
        addresses = [(name, each.data_ptr()) for name, each in zip(names, moments, strict=True)]
        self.core.add_parameter(
            parameter.data_ptr(), parameter.numel(), group, 0 if step is None else step.data_ptr(), addresses
        )
        self.parameters.append(parameter)
        self._tensors += [parameter, *moments] if step is None else [parameter, *moments, step]

    def _make_checks(self) -> core.Checks:
        """Remembers what can change in the optimizer without any dict changing."""
        checks = core.Checks((int, bool))
        for tensor in self._tensors:
            checks.add_call(Tensor.data_ptr, (tensor,))
        for parameter in self.parameters:
            checks.add_call(Tensor.stride, (parameter,))
            checks.add_call(Tensor.numel, (parameter,))
        for parameter in self._frozen:
            checks.add_attribute(Tensor.requires_grad, parameter)
        checks.add_items(iter, self._optimizer.param_groups)
        for group in self._optimizer.param_groups:
            for value in group.values():
                if isinstance(value, list):  # These are its parameters, and may be its betas.
                    checks.add_items(iter, value)
        return checks

    def is_current(self, clip_norm: float | None, clip_value: float | None) -> bool:
        is_changed = self._watches[0].changed() or self._watches[1].changed() or self._checks.first_failure(0) >= 0
        has_tensor_rate = Tensor in [type(group["lr"]) for group in self._optimizer.param_groups]
        return not is_changed and not has_tensor_rate and self._clipping == (clip_norm, clip_value)

    def take_gradients(self, source: object = None) -> bool:
        """Has the next updates use the memory of each parameter's `grad`. Returns False if only torch can read one.

        Gradients that come from the same `source` as the last ones are known to be in the same place.
        """
        if source is not None and source is self._source:
            return True
        self._source = None
        gradients = [parameter.grad for parameter in self.parameters]
        if not all(each is None or is_like(each, p) for each, p in zip(gradients, self.parameters, strict=True)):
            return False
        self.core.set_gradients([0 if each is None else each.data_ptr() for each in gradients])
        if any(each.grad is not None for each in self._frozen) or all(each is None for each in gradients):
            return False
        self._source = source
        return True

    def update(self) -> None:
        self.core.update([group["lr"] for group in self._optimizer.param_groups], torch.get_num_threads())
        self.increment_versions()

    def increment_versions(self) -> None:
        """Raises the version of each updated tensor, so that autograd refuses a graph which was made before."""
        torch.autograd.graph.increment_version(self._tensors)
