"""How inputs reach a network, and its outputs reach the user's functions."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainer.native.accelerated import Accelerated


@functools.lru_cache(maxsize=256)
def _takes_whole(kind: Any, count: int, names: tuple[Any, ...]) -> bool:
    """Whether `forward` cannot take a container's items as its arguments, and can take the container."""

    def binds(*values: None, **named: None) -> bool:
        try:
            inspect.signature(kind.forward).bind(None, *values, **named)
        except (TypeError, ValueError, AttributeError):
            return False
        return True

    if not all(isinstance(name, str) for name in names):
        return True
    return not binds(*[None] * count, **dict.fromkeys(names)) and binds(None)


def arguments_for(network: Any, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple of inputs is passed as arguments, and a dict as keyword arguments, if `forward` takes them so."""
    kind: Any = type(network._wrapped if isinstance(network, Accelerated) else network)
    if isinstance(inputs, Mapping) and not _takes_whole(kind, 0, tuple(inputs)):
        return (), dict(inputs)
    is_several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    return tuple(inputs) if is_several and not _takes_whole(kind, len(inputs), ()) else (inputs,), {}


def call(network: Any, inputs: Any) -> Any:
    if isinstance(inputs, Tensor):
        return network(inputs)
    args, kwargs = arguments_for(network, inputs)
    return network(*args, **kwargs)


class WholeOrLogits:
    """Gives a function all of a network's outputs or, if it cannot take them, their `logits` from then on."""

    def __init__(self) -> None:
        self.takes_logits: bool | None = None

    def __call__(self, function: Callable[[Any], Any], outputs: Any) -> Any:
        if isinstance(outputs, Tensor) or self.takes_logits is False or not hasattr(outputs, "logits"):
            return function(outputs)
        if self.takes_logits:
            return function(outputs.logits)
        try:
            result, self.takes_logits = function(outputs), False
        except (TypeError, AttributeError) as error:
            try:
                result, self.takes_logits = function(outputs.logits), True
            except (TypeError, AttributeError):
                raise error from None
        return result
