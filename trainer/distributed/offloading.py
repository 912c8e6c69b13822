"""Keeps whole weights on the host, so that a device never needs room for more than its shards and a few weights."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only

_SAME_ON_ANY_DEVICE = {"shape", "size", "ndim", "dim", "numel", "dtype", "requires_grad"}


class _UploadWeights(TorchFunctionMode):
    """Gives each operation a copy on the device of any parameter that is on the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in _SAME_ON_ANY_DEVICE:
            args, kwargs = tree_map_only(nn.Parameter, self._upload, (args, kwargs))
        return func(*args, **(kwargs or {}))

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
        if module is not None:
            # A pair of forward hooks would leave the mode on after Ctrl-C.
            vars(module)["_call_impl"] = functools.partial(_call_uploading, module, device)


def _call_uploading(module: nn.Module, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    is_uploading = any(isinstance(mode, _UploadWeights) for mode in _get_current_function_mode_stack())
    needs_mode = not is_uploading and any(parameter.is_cpu for parameter in module.parameters())
    with _UploadWeights(device) if needs_mode else nullcontext():
        return type(module)._call_impl(module, *args, **kwargs)
