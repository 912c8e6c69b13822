"""Torch function modes that only look at what a user's loss computes, and change no result."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily


class Observer(TorchFunctionMode):
    """Unlike another mode, it does not keep a network from running natively."""


def unobserved(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` with the innermost observers switched off."""
    if not (torch._C._len_torch_function_stack() and isinstance(_get_current_function_mode(), Observer)):
        return function(*arguments)
    with _pop_mode_temporarily():
        return unobserved(function, *arguments)
