"""Mistakes in a loss or its targets that torch computes without complaint."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import inside
from trainer.core.errors import UsageError
from trainer.core.observers import Observer

_DIFFERENCES = {"sub", "subtract", "rsub", "kl_div"}
_ARITHMETIC = {"add", "radd", "mul", "rmul", "multiply", "div", "truediv", "rtruediv", "rdiv", "xlogy"}
_ADDING_AN_AXIS = {"unsqueeze", "view", "reshape", "T", "t", "get", "transpose"}


def has_value_per_row(targets: Any) -> bool:
    """Whether a batch or its targets hold a tensor that could be broadcast against the outputs by mistake."""
    return any(_is_flat(tensor) or _is_column(tensor) for tensor in inside(targets, Tensor, 3))


def _is_flat(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and tensor.shape[0] > 1


def _is_column(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_nested and tensor.shape[0] > 1 == tensor.shape[1]


class _BroadcastCheck(Observer):
    """Refuses an operation that pairs each row's prediction with every row's target.

    A loss that compares all pairs on purpose makes its column itself, as in `values[:, None]`, and is let through.
    """

    def __init__(self, outputs: Iterable[Tensor], data: Iterable[Tensor]) -> None:
        # The tensors are kept, so that no other one gets their ids.
        self._predicted = {id(tensor): tensor for tensor in outputs}
        self._from_data = {id(tensor): tensor for tensor in data}
        self._reshaped: dict[int, Tensor] = {}

    def _is_predicted(self, tensor: Tensor) -> bool:
        return id(tensor) in self._predicted or tensor.grad_fn is not None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, name = list(inside([args, kwargs], Tensor, 3)), getattr(func, "__name__", "").strip("_")
        is_loss = name.endswith("_loss") and not name.startswith(("nll", "ctc", "multi"))
        if is_loss or name in _DIFFERENCES | _ARITHMETIC:
            self._check(given[:2], is_difference=name not in _ARITHMETIC)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.ndim and not result.is_nested:
            self._follow(name, given, result, keeps_axis=bool(kwargs and kwargs.get("keepdim")))
        return result

    def _follow(self, name: str, given: list[Tensor], result: Tensor, keeps_axis: bool) -> None:
        if any(id(tensor) in self._predicted for tensor in given):
            self._predicted[id(result)] = result
        elif result.grad_fn is None and any(id(tensor) in self._from_data for tensor in given):
            self._from_data[id(result)] = result
        if _is_column(result) and given:
            adds_axis = (name in _ADDING_AN_AXIS or name == "getitem") and given[0].ndim != 2
            if adds_axis or keeps_axis or any(id(t) in self._reshaped and t.is_floating_point() for t in given):
                self._reshaped[id(result)] = result

    def _check(self, pair: list[Tensor], is_difference: bool) -> None:
        for column, flat in (pair, pair[::-1]) if len(pair) == 2 else ():
            if not (_is_column(column) and _is_flat(flat) and len(column) == len(flat)) or id(column) in self._reshaped:
                continue
            for outputs, targets in [(column, flat), *([(flat, column)] if is_difference else [])]:
                if self._is_predicted(outputs) and id(targets) in self._from_data and not self._is_predicted(targets):
                    raise UsageError(
                        f"the loss combines outputs of shape {tuple(outputs.shape)} with targets of shape "
                        f"{tuple(targets.shape)}, which pairs every row with every other; squeeze the one that has "
                        "a column or, if all pairs are meant, write the other as values[None, :]"
                    )


def without_broadcasting(loss: Callable[[], Any], outputs: Any, data: Any) -> Any:
    """Returns the result of `loss()`, unless that broadcasts the network's `outputs` against a tensor of `data`."""
    with _BroadcastCheck(inside(outputs, Tensor, 3), inside(data, Tensor, 3)):
        return loss()


def has_bounded_targets(loss: Any) -> bool:
    """Whether `check_target_range` has anything to check. A subclass may give other values a meaning."""
    kinds = (nn.BCEWithLogitsLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss)
    return isinstance(loss, kinds) and type(loss).__module__.startswith(("torch.", "trainer."))


def check_target_range(loss: Any, targets: Any) -> None:
    if not (has_bounded_targets(loss) and isinstance(targets, Tensor) and targets.numel()):
        return
    low, high = map(float, targets.aminmax())
    found = f"and these go from {low:g} to {high:g}"
    if isinstance(loss, nn.BCEWithLogitsLoss) and (low < -1e-6 or high > 1 + 1e-6):
        raise UsageError(
            f"binary cross-entropy needs targets from 0 to 1, {found}, so the loss has no minimum; "
            "make the labels 0 and 1"
        )
    if isinstance(loss, nn.PoissonNLLLoss) and low < 0:
        raise UsageError(
            f"a Poisson loss needs counts from 0 up, {found}, so the loss has no minimum; "
            'give it the counts themselves, without preprocessing that has on = "targets"'
        )
    if isinstance(loss, nn.SoftMarginLoss) and bool(torch.any(targets == 0)) and low >= 0:
        raise UsageError(f"SoftMarginLoss learns nothing from a target of 0, {found}; make the labels -1 and 1")
