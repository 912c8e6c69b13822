"""The C++ kernels as autograd functions, which `trainer.ops` makes public.

They run on float32 and float64 CPU tensors. On anything else, under tracing, `torch.func` and
autocast, and for a second derivative, they use torch's own operations.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.native import MISSING, core
from trainer.native.tensors import is_eager, is_plain

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x, "relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh,
}  # fmt: skip
_IGNORED = -100


def _kernels_can_run(*tensors: Tensor | None) -> bool:
    is_float = getattr(tensors[0], "dtype", None) in (torch.float32, torch.float64)
    return not MISSING and is_eager() and is_float and all(is_plain(t) for t in tensors if t is not None)


def _memory(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous().numpy(force=True)


def _by_torch(
    outputs: Tensor, inputs: tuple[Tensor | None, ...], needed: tuple[bool, ...], gradient: Tensor
) -> list[Tensor | None]:
    """A backward pass that can itself be differentiated."""
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=False) if need and tensor is not None]
    found = iter(torch.autograd.grad(outputs, wanted, gradient, create_graph=True))
    return [next(found) if need else None for need in needed]


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        y = x.new_empty(*x.shape[:-1], len(weight))
        core.dense_forward(
            _rows(x), _memory(weight), _memory(bias), core.Function[activation], _rows(y), torch.get_num_threads()
        )
        # Without an activation `y` is not needed, so the next layer may change it in place.
        ctx.save_for_backward(x, weight, bias, None if activation == "none" else y)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias, y = ctx.saved_tensors
        if torch.is_grad_enabled() or not _kernels_can_run(dy) or torch._C._functorch.is_legacy_batchedtensor(dy):
            with torch.enable_grad():
                again = _ACTIVATIONS[ctx.activation](functional.linear(x, weight, bias))
                return tuple(_by_torch(again, (x, weight, bias), ctx.needs_input_grad, dy))
        dx, dweight, dbias = (
            like.new_empty(like.shape) if need else None
            for like, need in zip((x, weight, bias), ctx.needs_input_grad, strict=False)
        )
        rows = _rows(dy)
        core.dense_backward(
            _rows(x), _memory(weight), core.Function[ctx.activation], rows if y is None else _rows(y), rows,
            None if dx is None else _rows(dx), _memory(dweight), _memory(dbias), torch.get_num_threads(),
        )  # fmt: skip
        return dx, dweight, dbias, None


def _rows(tensor: Tensor) -> Any:
    values = _memory(tensor)
    return values if values.ndim == 2 else values.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = "none") -> Tensor:
    """`activation(x @ weight.T + bias)`, with none, relu, sigmoid or tanh.

    >>> dense(torch.tensor([[1.0, -3.0]]), torch.eye(2), activation="relu")
    tensor([[1., 0.]])
    """
    activation = activation or "none"
    if activation not in _ACTIVATIONS:
        raise UsageError(f"dense has no activation {activation!r}; {suggestion(activation, _ACTIVATIONS)}")
    if not isinstance(x, Tensor | torch.fx.Proxy) or not isinstance(weight, Tensor | torch.fx.Proxy):
        raise UsageError(f"dense takes tensors, not {type(x).__name__} and {type(weight).__name__}")
    if not _kernels_can_run(x, weight, bias):
        return _ACTIVATIONS[activation](functional.linear(x, weight, bias))
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = ", ".join(str(tuple(t.shape)) for t in (x, weight, bias) if t is not None)
        raise UsageError(f"dense needs shapes (..., in), (out, in) and (out,), not {shapes}")
    if weight.dtype is not x.dtype or (bias is not None and bias.dtype is not x.dtype):
        types = ", ".join(str(t.dtype) for t in (x, weight, bias) if t is not None)
        raise UsageError(f"dense needs tensors of one type, not {types}")
    return _Dense.apply(x, weight, bias, activation)  # type: ignore[no-any-return, no-untyped-call]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        slopes = logits.new_empty(logits.shape) if ctx.needs_input_grad[0] else None
        loss = core.cross_entropy(_memory(logits), _memory(labels), _memory(slopes), torch.get_num_threads())
        if loss != loss:
            check_labels(labels, logits.shape[1])
        ctx.save_for_backward(logits, labels, slopes)
        return logits.new_full((), loss)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        logits, labels, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(_by_torch(functional.cross_entropy(logits, labels), (logits,), (True, False), gradient))
        return slopes * gradient, None


def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy of logits [rows, classes] with int64 labels [rows], less any -100."""
    if not isinstance(logits, Tensor | torch.fx.Proxy) or not isinstance(labels, Tensor | torch.fx.Proxy):
        raise UsageError("softmax_cross_entropy takes two tensors")
    if not _kernels_can_run(logits, labels):
        return functional.cross_entropy(logits, labels)
    if logits.ndim != 2 or not logits.shape[1] or labels.shape != logits.shape[:1] or labels.dtype is not torch.int64:
        raise UsageError(
            "softmax_cross_entropy needs logits (rows, classes) and int64 labels (rows,), "
            f"not {tuple(logits.shape)} and {labels.dtype} {tuple(labels.shape)}"
        )
    return _CrossEntropy.apply(logits, labels)  # type: ignore[no-any-return, no-untyped-call]


def check_labels(labels: Tensor, classes: int, ignored: int = _IGNORED) -> None:
    if labels.is_floating_point():
        return
    if len(strays := labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]):
        raise UsageError(
            f"the label {int(strays.max())} is out of range for {classes} outputs, which stand for "
            f"classes 0 to {classes - 1}; mend the label, or widen the last layer"
        )
