"""Keeps whole weights on the host, so that a device never needs room for more than its shards and one unit."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

_HOST_WEIGHTS = "_weights_on_host"  # the attribute in which a unit keeps its own parameters while it runs on copies


def keep_on_host(
    network: nn.Module, units: Mapping[nn.Module | None, Sequence[nn.Parameter]], device: torch.device
) -> None:
    """Moves all but the units' parameters to the device.

    A network that is called while it is whole, by a check, a hook or the user, still runs on the device: each unit's
    weights are copied there for as long as it runs.
    """
    if device.type == "cpu":
        return
    staying = {id(parameter) for unit, own in units.items() if unit is not None for parameter in own}
    for module in network.modules():
        kept = {name: each for name, each in module._parameters.items() if each is not None and id(each) in staying}
        module._parameters.update(dict.fromkeys(kept))  # This hides them from `_apply`.
        module._apply(lambda tensor: tensor.to(device), recurse=False)
        module._parameters.update(kept)
        for parameter in kept.values():
            parameter.data = parameter.data.cpu()
    for unit in units:
        if unit is not None and _restore_host_weights not in unit._forward_hooks.values():
            unit.register_forward_pre_hook(functools.partial(_upload_weights, device), prepend=True)
            unit.register_forward_hook(_restore_host_weights, always_call=True)


def _upload_weights(device: torch.device, unit: nn.Module, _: Any) -> None:
    on_host = []
    for module in unit.modules():
        table = module._parameters
        on_host += [(table, name, each) for name, each in table.items() if each is not None and each.is_cpu]
    vars(unit).setdefault(_HOST_WEIGHTS, []).append(on_host)  # It is a stack, since a unit may call itself.
    for table, name, parameter in on_host:
        table[name] = parameter.to(device)  # type: ignore[assignment]


def _restore_host_weights(unit: nn.Module, *_: Any) -> None:
    calls = vars(unit)[_HOST_WEIGHTS]
    for table, name, parameter in calls.pop():
        table[name] = parameter
    if not calls:
        del vars(unit)[_HOST_WEIGHTS]
