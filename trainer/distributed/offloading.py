"""Keeps whole weights on the host, so that a device never needs room for more than its shards and a few weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_MODES = "_upload_modes"  # the attribute in which a module keeps a mode, or None, for each call that is under way


class _UploadWeights(TorchFunctionMode):
    """Gives each operation a copy on the device of any parameter that is on the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, self._upload, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _upload(self, parameter: nn.Parameter) -> Tensor:
        return parameter.to(self._device) if parameter.is_cpu else parameter


def keep_on_host(
    network: nn.Module, units: Mapping[nn.Module | None, Sequence[nn.Parameter]], device: torch.device
) -> None:
    """Moves all but the units' parameters to the device.

    A network that is called while it is whole, by a check, a hook or the user, still runs on the device: a weight is
    copied there for each operation that uses it, even outside its own unit, as a tied head does.
    """
    if device.type == "cpu":
        return
    parameters = [parameter for unit, own in units.items() if unit is not None for parameter in own]
    staying = {id(tensor) for parameter in parameters for tensor in (parameter, parameter.grad)}
    network._apply(lambda tensor: tensor.cpu() if id(tensor) in staying else tensor.to(device))
    for module in (network, *units):
        if module is not None and _stop_uploading not in module._forward_hooks.values():
            module.register_forward_pre_hook(functools.partial(_start_uploading, device), prepend=True)
            module.register_forward_hook(_stop_uploading, always_call=True)


def _start_uploading(device: torch.device, module: nn.Module, _: Any) -> None:
    modes = vars(module).setdefault(_MODES, [])
    modes.append(None)
    # No weight is on the host in a sharded pass. Nor does one seem to be inside an outer module's mode.
    if any(parameter.is_cpu for parameter in module.parameters()):
        modes[-1] = _UploadWeights(device).__enter__()  # type: ignore[no-untyped-call]


def _stop_uploading(module: nn.Module, *_: Any) -> None:
    modes = vars(module)[_MODES]
    if mode := modes.pop():
        mode.__exit__(None, None, None)
    if not modes:
        del vars(module)[_MODES]
