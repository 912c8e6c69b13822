"""Calls of a module that run natively when they can: `trainer.ops.accelerate`, and the hybrid engine's core."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.function_modes import call_without_observers
from trainer.core.log import logger
from trainer.native.capture.recording import Recording
from trainer.native.costs import check_gain
from trainer.native.node import run_as_node
from trainer.native.recordings import Patience, Recordings
from trainer.native.tensors import UnsupportedError, is_eager


class Accelerator:
    """With `must_gain`, it refuses what torch would do faster."""

    def __init__(self, recordings: Recordings, must_gain: bool) -> None:
        self.recordings, self._must_gain = recordings, must_gain

    def prepared(
        self, args: Sequence[Any], kwargs: dict[str, Any], layers: Sequence[nn.Module] = ()
    ) -> tuple[Recording, Sequence[Tensor]]:
        """A recording that can be trusted with these arguments, and the tensors among them."""
        recording, inputs = self.recordings.get(args, kwargs, layers)
        if self._must_gain:
            check_gain(recording, len(inputs[0]), "node" if torch.is_grad_enabled() else "forward")
        recording.trust(inputs)
        return recording, inputs

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """After `UnsupportedError`, nothing has changed."""
        return run_as_node(*self.prepared(args, kwargs), None)[0]


class Diversion:
    """Inside, calls of the network go to `to(its own forward, args, kwargs)`, which sees it undiverted."""

    def __init__(self, network: nn.Module, to: Callable[[Callable[..., Any], Any, dict[str, Any]], Any]) -> None:
        self._table, self._to, self.__wrapped__ = vars(network), to, network.forward

    def __enter__(self) -> None:
        self._table.setdefault("forward", self)

    def __exit__(self, *_: object) -> None:
        if self._table.get("forward") is self:
            del self._table["forward"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.__exit__()
        try:
            return call_without_observers(self._to, self.__wrapped__, args, kwargs)
        finally:
            self.__enter__()


class Accelerated(nn.Module):
    """It has the very attributes of the module that it wraps, so the two can never differ."""

    __slots__ = ("_accelerator", "_has_warned", "_wrapped")

    def __init__(self, module: nn.Module) -> None:
        accelerator = Accelerator(Recordings(module, Patience()), must_gain=False)
        own = {"__dict__": vars(module), "_wrapped": module, "_has_warned": False, "_accelerator": accelerator}
        for name, value in own.items():
            object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_eager() or isinstance(vars(self).get("forward"), Diversion):  # then an engine sees to it
            return self._wrapped(*args, **kwargs)
        self._accelerator.recordings.calls += 1
        try:
            return call_without_observers(self._accelerator, args, kwargs)
        except UnsupportedError as why:
            if not self._has_warned:
                logger.warning(f"accelerate leaves {type(self._wrapped).__name__} to torch: {why}")
                object.__setattr__(self, "_has_warned", True)
        return self._wrapped(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__class__", "__dict__", "__reduce_ex__", "__call__", *Accelerated.__slots__):
            return object.__getattribute__(self, name)
        wrapped = object.__getattribute__(self, "_wrapped")
        if name == "forward":
            return functools.wraps(wrapped.forward)(lambda *args, **kwargs: self(*args, **kwargs))
        if name in _RETURN_THEMSELVES:
            return lambda *args, **kwargs: (getattr(wrapped, name)(*args, **kwargs), self)[1]
        if name in ("__deepcopy__", "__getstate__", "__setstate__"):
            raise AttributeError(name)
        return getattr(wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return accelerate, (self._wrapped,)

    def __repr__(self) -> str:
        return f"accelerate({self._wrapped!r})"

    def __getitem__(self, key: Any) -> Any:
        return self._wrapped[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._wrapped[key] = value

    def __iter__(self) -> Iterator[Any]:
        yield from self._wrapped

    def __len__(self) -> int:
        return len(self._wrapped)

    def __bool__(self) -> bool:
        return bool(self._wrapped)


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
