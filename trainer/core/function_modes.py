"""Torch function modes that only look at what a user's loss computes, and change no result."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily


class ObserverMode(TorchFunctionMode):
    """A torch function mode that changes no result, and so does not keep a network off the native engine."""


def call_without_observers(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` with the observers at the top of torch's stack of function modes switched off."""
    if not (torch._C._len_torch_function_stack() and isinstance(_get_current_function_mode(), ObserverMode)):
        return function(*arguments)
    with _pop_mode_temporarily():
        return call_without_observers(function, *arguments)
