"""Updates that the device itself can call off, so that the host need not wait to hear whether to make them.

Torch's fused optimizers can do that, at no cost in memory. For any other, the host waits in each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer


def can_skip(optimizer: Optimizer) -> bool:
    """Whether its step is fused, or may be because its user has not chosen another implementation."""
    groups = optimizer.param_groups
    learning = [parameter for group in groups for parameter in group["params"] if parameter.grad is not None]
    if any(parameter.is_mps for parameter in learning[:1]):  # Its fused kernels refuse `found_inf`.
        return False
    if getattr(optimizer, "_step_supports_amp_scaling", False) and all(group.get("fused") for group in groups):
        return True
    is_chosen = any(
        group.get("fused") is False or group.get("foreach") is not None or group.get("differentiable")
        for group in groups
    )
    return type(optimizer) in (Adam, AdamW, SGD) and not is_chosen and all(map(_fits_fused_kernels, learning))


def _fits_fused_kernels(parameter: Tensor) -> bool:
    gradient = parameter.grad
    is_plain = isinstance(parameter, nn.Parameter) and parameter.is_floating_point() and not parameter.is_cpu
    return is_plain and gradient is not None and not gradient.is_sparse and gradient.stride() == parameter.stride()


@contextmanager
def fused(optimizer: Optimizer, skip: Tensor) -> Iterator[None]:
    """Inside, the `step` of an optimizer that `can_skip` is fused, and does nothing if `skip` is true.

    Its settings are as they were afterwards, so that a checkpoint does not depend on the device.
    """
    chosen = [group.get("fused") for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["fused"] = True
    for parameter, state in optimizer.state.items():
        if isinstance(step := state.get("step"), Tensor) and step.device != parameter.device:
            state["step"] = step.to(parameter.device, torch.float32)
    vars(optimizer).update(grad_scale=None, found_inf=skip.float())  # as torch's `GradScaler` tells it
    try:
        yield
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
        for group, choice in zip(optimizer.param_groups, chosen, strict=True):
            group["fused"] = choice
