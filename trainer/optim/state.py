"""Makes and loads an optimizer's state tensors."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from trainer.distributed.dtensors import is_dtensor
from trainer.distributed.sharded_parameter import ShardedParameter
from trainer.native.optimizers import state_of


def create_state(optimizer: Optimizer) -> None:
    """Creates the state that torch would create in the first update, so that hooks see it on any engine."""
    for group in optimizer.param_groups:
        names = [each.name for each in state_of(optimizer, group)]
        # With dampening, SGD's first update is not the one that a buffer of zeros gives.
        if not names or group.get("dampening") or group.get("capturable"):
            continue
        for parameter in filter(_is_plain, group["params"]):
            state = optimizer.state[parameter]
            if type(optimizer) is not SGD:
                state.setdefault("step", torch.tensor(0.0))
            for name in names:
                if state.get(name) is None:
                    state[name] = torch.full_like(parameter.detach(), group.get("initial_accumulator_value", 0))


def _is_plain(parameter: Tensor) -> bool:
    has_values = not isinstance(parameter, nn.parameter.UninitializedParameter | ShardedParameter)
    return parameter.requires_grad and parameter.is_cpu and has_values


def move_state(optimizer: Optimizer) -> None:
    """Gives the optimizer's state its parameters' devices and memory layouts, which may have changed."""
    for parameter, state in optimizer.state.items():
        tensors = [value for value in state.values() if isinstance(value, Tensor)]
        if any(tensor.ndim and tensor.device != parameter.device for tensor in tensors):
            optimizer.load_state_dict(optimizer.state_dict())  # Torch's loader knows what must stay on the CPU.
            break
    _match_layouts(optimizer)


def load_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loads a copy of `saved`, whose tensors are row-major if they come from a file."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(copy.deepcopy(saved))
    # Torch makes new groups, but the user's code may still hold the old ones, and write a rate into them.
    if groups is not optimizer.param_groups:
        for old, new in zip(groups, optimizer.param_groups, strict=True):
            if old is not new:
                old.clear()
                old.update(new)
        optimizer.param_groups = groups
    _match_layouts(optimizer)


def _match_layouts(optimizer: Optimizer) -> None:
    """Lays each state tensor out in memory as its parameter is, which fused kernels assume."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_like_parameter = isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape
            is_plain = is_like_parameter and value.layout is torch.strided and not is_dtensor(value)
            if is_plain and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
