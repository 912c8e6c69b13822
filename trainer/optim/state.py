"""Makes and loads an optimizer's state tensors."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from trainer.core.containers import map_tensors
from trainer.distributed.dtensors import is_dtensor
from trainer.distributed.sharded_parameter import ShardedParameter
from trainer.native.optimizers import state_of

_LEFT_OUT = "hooktrainer_left_out"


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


def with_inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the optimizer and those that it wraps, as SAM and Lookahead do."""
    found = [optimizer]
    for each in found:  # The list grows.
        for value in vars(each).values():
            items = value if isinstance(value, list | tuple) else [value]
            found += [item for item in items if isinstance(item, Optimizer) and item not in found]
    return found


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_to_save(optimizer: Optimizer) -> dict[str, Any]:
    """Returns its `state_dict`, and the parameters' state that this leaves out, as a wrapper's often does."""
    saved = optimizer.state_dict()
    optimizers = with_inner_optimizers(optimizer)
    if len(optimizers) == 1:
        return saved
    listed = set(map(id, saved.get("state", {}).values()))
    left_out = []
    for each in optimizers:
        states = (getattr(each, "state", {}).get(parameter) for parameter in parameters_of(each))
        left_out.append({place: state for place, state in enumerate(states) if state and id(state) not in listed})
    return saved | {_LEFT_OUT: left_out}


def load_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loads a copy of what `state_to_save` returned, whose tensors are row-major if they come from a file."""
    saved = copy.deepcopy(saved)
    left_out = saved.pop(_LEFT_OUT, ())
    optimizers = with_inner_optimizers(optimizer)
    old_groups = {each: each.param_groups for each in optimizers if "param_groups" in vars(each)}
    for each in optimizers if left_out else ():
        getattr(each, "state", {}).clear()
    optimizer.load_state_dict(saved)
    # Torch makes new groups, but the user's code may still hold the old ones, and write a rate into them.
    for each, groups in old_groups.items():
        for old, new in zip(groups, each.param_groups, strict=True):
            if old is not new:
                old.clear()
                old.update(new)
        each.param_groups = groups
    for each, states in zip(optimizers, left_out, strict=False):
        parameters = parameters_of(each)
        for place, state in states.items():
            each.state[parameters[place]] = _on_device_of(parameters[place], state)
    for each in optimizers:
        _match_layouts(each)


def _on_device_of(parameter: Tensor, state: Any) -> Any:
    """Moves a parameter's state to its device, except for counts, which torch keeps on the CPU."""
    return map_tensors(lambda each: each.to(parameter.device) if each.ndim else each, state)


def _match_layouts(optimizer: Optimizer) -> None:
    """Lays each state tensor out in memory as its parameter is, which fused kernels assume."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items():
            is_like_parameter = isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape
            is_plain = is_like_parameter and value.layout is torch.strided and not is_dtensor(value)
            if is_plain and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
