"""`trainer.ops.accelerate`: a module whose calls run natively when they can."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trainer.core.errors import UsageError
from trainer.core.function_modes import call_without_observers
from trainer.core.log import logger
from trainer.native import MISSING
from trainer.native.program import Noise
from trainer.native.replaying.autograd_node import ModuleCall
from trainer.native.replaying.forward_patch import ForwardPatch
from trainer.native.replaying.module_calls import ModuleCalls
from trainer.native.replaying.retrace_limit import RetraceLimit
from trainer.native.tensors import is_eager
from trainer.native.tracing.trace import ignore_module

ignore_module(__name__)


class _Accelerator:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._calls = ModuleCalls(module, RetraceLimit(obstacle=MISSING), is_repeatable=False)
        self._count = 0
        self._has_warned = False

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> Any:
        module = self._module
        self._count += 1
        noise = functools.cache(lambda: Noise(int(torch.randint(2**62, (), device="cpu"))))
        found = self._calls(
            ModuleCall(lambda given: (module(*given[0], **given[1]), {}), (args, kwargs), noise, self._count)
        )
        if (obstacle := self._calls.limit.obstacle) and not self._has_warned:
            self._has_warned = True
            logger.warning(f"accelerate leaves {type(module).__name__} to torch: {obstacle}")
        return found[0][0] if found else module(*args, **kwargs)


class Accelerated(nn.Module):
    """It has the very attributes of the module that it wraps, so the two can never differ."""

    __slots__ = ("_accelerated_module", "_accelerator")

    def __init__(self, module: nn.Module) -> None:
        own = {"__dict__": vars(module), "_accelerated_module": module, "_accelerator": _Accelerator(module)}
        for name, value in own.items():
            object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_eager() or isinstance(vars(self).get("forward"), ForwardPatch):  # An engine then sees to it.
            return self._accelerated_module(*args, **kwargs)
        return call_without_observers(self._accelerator, args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__class__", "__dict__", "__reduce_ex__", "__call__", *Accelerated.__slots__):
            return object.__getattribute__(self, name)
        wrapped = object.__getattribute__(self, "_accelerated_module")
        if name == "forward":
            return functools.wraps(wrapped.forward)(lambda *args, **kwargs: self(*args, **kwargs))
        if name in _RETURN_THEMSELVES:
            return lambda *args, **kwargs: (getattr(wrapped, name)(*args, **kwargs), self)[1]
        if name in ("__deepcopy__", "__getstate__", "__setstate__"):
            raise AttributeError(name)
        return getattr(wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._accelerated_module, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return accelerate, (self._accelerated_module,)

    def __repr__(self) -> str:
        return f"accelerate({self._accelerated_module!r})"

    def __getitem__(self, key: Any) -> Any:
        return self._accelerated_module[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._accelerated_module[key] = value

    def __iter__(self) -> Iterator[Any]:
        yield from self._accelerated_module

    def __len__(self) -> int:
        return len(self._accelerated_module)

    def __bool__(self) -> bool:
        return bool(self._accelerated_module)


_RETURN_THEMSELVES = {
    "train",
    "eval",
    "to",
    "cpu",
    "cuda",
    "float",
    "double",
    "half",
    "bfloat16",
    "requires_grad_",
    "apply",
}


def accelerate(module: nn.Module) -> nn.Module:
    """A module with the same parameters, whose forward and backward passes are one C++ program, for any loop.

    A call that it cannot run goes to `module` itself, and the first such call logs why.

    >>> network = accelerate(nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 2)))
    >>> network(torch.ones(5, 3)).sum().backward()
    >>> network[0].weight.grad.shape
    torch.Size([8, 3])
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"accelerate takes an nn.Module, not a {type(module).__name__}")
    return module if isinstance(module, Accelerated) else Accelerated(module)
