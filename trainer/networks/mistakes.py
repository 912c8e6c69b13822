"""Mistakes in a loss or its targets that torch computes without complaint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.core.containers import inside


def may_broadcast(outputs: Any, targets: Any) -> bool:
    """Whether they have a value for each row, but in shapes that torch would stretch against each other."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)) or outputs.numel() != targets.numel():
        return False
    try:
        return bool(torch.broadcast_shapes(outputs.shape, targets.shape).numel() > outputs.numel())
    except RuntimeError:
        return False


class _Stretches(TorchFunctionMode):
    def __init__(self, shapes: set[torch.Size]) -> None:
        self._shapes, self._stretched, self.is_seen = shapes, torch.broadcast_shapes(*shapes), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._shapes <= {tensor.shape for tensor in inside([args, kwargs], Tensor, 2)}:
            is_pointwise_loss = getattr(func, "__name__", "") in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
            self.is_seen |= is_pointwise_loss or getattr(result, "shape", None) == self._stretched
        return result


def watch_broadcast(loss: Callable[[], Any], outputs: Tensor, targets: Tensor) -> tuple[Any, str | None]:
    """The loss's result, and a warning if it stretched outputs and targets against each other."""
    with _Stretches({outputs.shape, targets.shape}) as mode:
        result = loss()
    return result, (
        f"your loss combines outputs of shape {tuple(outputs.shape)} with targets of shape {tuple(targets.shape)}, "
        "which pairs every row with every other; squeeze the one that has a column"
        if mode.is_seen
        else None
    )


def odd_binary_targets(loss: Any, targets: Any) -> str | None:
    if not (isinstance(loss, nn.BCEWithLogitsLoss) and isinstance(targets, Tensor) and targets.numel()):
        return None
    low, high = map(float, targets.aminmax())
    if not (low < 0 or high > 1):
        return None
    return (
        f"binary cross-entropy needs targets from 0 to 1, and these go from {low:g} to {high:g}, "
        "so the loss has no minimum; make the labels 0 and 1"
    )
