"""A parameter whose values are sharded over the workers. It is still the user's object, and gathers them when used."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_METADATA_ACCESSORS = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "is_floating_point", "is_complex", "layout"),
    *("device", "is_cpu", "is_cuda", "requires_grad", "requires_grad_", "grad", "is_leaf"),
    *("_version", "_backward_hooks"),
}


class ShardedParameter(nn.Parameter):
    _fetch: Callable[[Any], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name not in _METADATA_ACCESSORS:
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, ShardedParameter):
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
    """Frees the parameter's memory and turns it into a `ShardedParameter`, which says that it is on `device`.

    `fetch` is called when its values are needed, and must `restore` it or raise.
    """
    parameter.data = parameter.new_full((), math.nan, device=device).expand(parameter.shape)
    parameter.__class__ = ShardedParameter
    parameter._fetch = fetch


def restore(parameter: Any, values: Tensor) -> None:
    """Turns a `ShardedParameter` back into a plain parameter that holds `values`."""
    del parameter._fetch
    parameter.__class__ = nn.Parameter
    parameter.data = values
