"""Passes a batch's inputs to a network's `forward`, and the network's outputs to a user's function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainer.native.accelerated import Accelerated


@functools.lru_cache(maxsize=256)
def _takes_container(network_type: Any, count: int, names: tuple[Any, ...]) -> bool:
    """Returns whether `forward` takes a container of inputs as one argument, because its items do not fit.

    The container has `count` items without a name, or one item for each of `names`.
    """

    def accepts(*args: None, **kwargs: None) -> bool:
        try:
            inspect.signature(network_type.forward).bind(None, *args, **kwargs)  # The first None stands for `self`.
        except (TypeError, ValueError, AttributeError):
            return False
        return True

    if not all(isinstance(name, str) for name in names):
        return True
    accepts_items = accepts(*[None] * count, **dict.fromkeys(names))
    return not accepts_items and accepts(None)


def forward_arguments(network: Any, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the `args` and `kwargs` for `forward`. A tuple or a dict of inputs is unpacked if its items fit."""
    network_type: Any = type(network._accelerated_module if isinstance(network, Accelerated) else network)
    if isinstance(inputs, Mapping) and not _takes_container(network_type, 0, tuple(inputs)):
        return (), dict(inputs)
    is_sequence = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    if is_sequence and not _takes_container(network_type, len(inputs), ()):
        return tuple(inputs), {}
    return (inputs,), {}


def call_network(network: Any, inputs: Any) -> Any:
    """Runs the network on a batch's inputs, which may be a tensor, a tuple, a dict or any other object."""
    if isinstance(inputs, Tensor):
        return network(inputs)
    args, kwargs = forward_arguments(network, inputs)
    return network(*args, **kwargs)


class LogitsFallback:
    """Calls a function with a network's whole output object or, if that fails, with its `logits` from then on."""

    def __init__(self) -> None:
        self.takes_logits: bool | None = None  # It is None until an output with `logits` has been tried.

    def __call__(self, function: Callable[[Any], Any], outputs: Any) -> Any:
        if isinstance(outputs, Tensor) or self.takes_logits is False or not hasattr(outputs, "logits"):
            return function(outputs)
        if self.takes_logits:
            return function(outputs.logits)
        try:
            result = function(outputs)
            self.takes_logits = False
        except (TypeError, AttributeError) as error:
            try:
                result = function(outputs.logits)
                self.takes_logits = True
            except (TypeError, AttributeError):
                raise error from None
        return result
