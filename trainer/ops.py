"""`accelerate`, and two checked torch functions that the native engine records like any other code."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from trainer.core.errors import UsageError
from trainer.core.labels import check_labels
from trainer.core.names import suggestion
from trainer.native.accelerated import accelerate
from trainer.native.tensors import is_eager, is_plain

__all__ = ["accelerate", "dense", "softmax_cross_entropy"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _can_check(*tensors: Tensor) -> bool:
    """Returns whether these are ordinary CPU tensors of full precision, in eager mode. Torch checks any others.

    A tracer has no concrete shapes, `vmap` hides an axis, and autocast allows mixed types.
    """
    return is_eager() and all(map(is_plain, tensors)) and tensors[0].dtype in (torch.float32, torch.float64)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = "none") -> Tensor:
    """Returns `activation(x @ weight.T + bias)`. The activation is none, relu, sigmoid or tanh.

    >>> dense(torch.tensor([[1.0, -3.0]]), torch.eye(2), activation="relu")
    tensor([[1., 0.]])
    """
    activation = activation or "none"
    if activation not in _ACTIVATIONS:
        raise UsageError(f"dense has no activation {activation!r}; {suggestion(activation, _ACTIVATIONS)}")
    if not isinstance(x, Tensor | torch.fx.Proxy) or not isinstance(weight, Tensor | torch.fx.Proxy):
        raise UsageError(f"dense takes tensors, not {type(x).__name__} and {type(weight).__name__}")
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if _can_check(*tensors):
        bias_fits = bias is None or bias.shape == weight.shape[:1]
        if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not bias_fits:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise UsageError(f"dense needs shapes (..., in), (out, in) and (out,), not {shapes}")
        if any(tensor.dtype is not x.dtype for tensor in tensors):
            types = ", ".join(str(tensor.dtype) for tensor in tensors)
            raise UsageError(f"dense needs tensors of one type, not {types}")
    return _ACTIVATIONS[activation](functional.linear(x, weight, bias))


def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the mean cross-entropy of logits [rows, classes] and int64 labels [rows]. A label of -100 is ignored."""
    if not isinstance(logits, Tensor | torch.fx.Proxy) or not isinstance(labels, Tensor | torch.fx.Proxy):
        raise UsageError("softmax_cross_entropy takes two tensors")
    if not _can_check(logits, labels):
        return functional.cross_entropy(logits, labels)
    if logits.ndim != 2 or not logits.shape[1] or labels.shape != logits.shape[:1] or labels.dtype is not torch.int64:
        raise UsageError(
            "softmax_cross_entropy needs logits (rows, classes) and int64 labels (rows,), "
            f"not {tuple(logits.shape)} and {labels.dtype} {tuple(labels.shape)}"
        )
    try:
        return functional.cross_entropy(logits, labels)
    except IndexError:
        check_labels(labels, logits.shape[1])  # Its message says how to mend the label, and torch's does not.
        raise
