"""A parameter whose values are spread over the workers. It is still the user's object, and fetches them when used."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_NEED_NO_VALUES = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "is_floating_point", "is_complex", "layout"),
    *("device", "is_cpu", "is_cuda", "requires_grad", "requires_grad_", "grad", "is_leaf"),
    *("_version", "_backward_hooks"),
}


class Released(nn.Parameter):
    _fetch: Callable[[Any], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        for each in () if name in _NEED_NO_VALUES else tree_leaves((args, kwargs)):
            if isinstance(each, Released):
                each._fetch(each)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        self._fetch(self)
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._fetch(self)
        return self.__reduce_ex__(protocol)


def release(parameter: Any, device: torch.device, fetch: Callable[[Any], None]) -> None:
    """The parameter then says that it is on `device`. `fetch` must `restore` it, or raise."""
    parameter.data = parameter.new_full((), math.nan, device=device).expand(parameter.shape)
    parameter.__class__, parameter._fetch = Released, fetch


def restore(parameter: Any, values: Tensor) -> None:
    del parameter._fetch
    parameter.__class__ = nn.Parameter
    parameter.data = values
