"""Lets the device itself skip an update, so that the host need not wait to learn whether the gradients are finite.

Torch's fused optimizers can do that, at no cost in memory. For any other, the host waits in each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from trainer.distributed.dtensors import is_dtensor


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """True if the optimizer's step is fused, or may be because its user has not chosen another implementation."""
    groups = optimizer.param_groups
    with_gradients = [parameter for group in groups for parameter in group["params"] if parameter.grad is not None]
    if any(parameter.is_mps for parameter in with_gradients[:1]):  # Its fused kernels refuse `found_inf`.
        return False
    if getattr(optimizer, "_step_supports_amp_scaling", False) and all(group.get("fused") for group in groups):
        return True
    user_has_chosen = any(
        group.get("fused") is False or group.get("foreach") is not None or group.get("differentiable")
        for group in groups
    )
    if user_has_chosen or type(optimizer) not in (Adam, AdamW, SGD):
        return False
    # The fused SGD needs a momentum buffer for all of a group's parameters or for none.
    has_momentum = {optimizer.state.get(each, {}).get("momentum_buffer") is not None for each in with_gradients}
    return len(has_momentum) < 2 and all(map(_fits_fused_kernels, with_gradients))


def _fits_fused_kernels(parameter: Tensor) -> bool:
    if is_dtensor(parameter):  # Torch cannot shard the fused SGD, and sharded runs wait in each step anyway.
        return False
    gradient = parameter.grad
    is_plain = isinstance(parameter, nn.Parameter) and parameter.is_floating_point() and not parameter.is_cpu
    return is_plain and gradient is not None and not gradient.is_sparse and gradient.stride() == parameter.stride()


@contextmanager
def fused_with_skip(optimizer: Optimizer, skip: Tensor) -> Iterator[None]:
    """Makes the optimizer's `step` a fused one that does nothing if `skip` is true, while this context lasts.

    The optimizer's settings are restored afterwards, so that a checkpoint does not depend on the device.
    """
    chosen = [group.get("fused") for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["fused"] = True
    for parameter, state in optimizer.state.items():
        if isinstance(step := state.get("step"), Tensor) and step.device != parameter.device:
            state["step"] = step.to(parameter.device, torch.float32)
    vars(optimizer).update(grad_scale=None, found_inf=skip.float())  # Torch's `GradScaler` sets the same two.
    try:
        yield
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
        for group, choice in zip(optimizer.param_groups, chosen, strict=True):
            group["fused"] = choice
