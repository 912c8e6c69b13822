"""Checks for targets that torch accepts silently but that are wrong: broadcast by accident, or out of range."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from trainer.core.containers import find_nested
from trainer.core.errors import UsageError
from trainer.core.function_modes import ObserverMode

_DIFFERENCES = {"sub", "subtract", "rsub", "kl_div"}
_ARITHMETIC = {"add", "radd", "mul", "rmul", "multiply", "div", "truediv", "rtruediv", "rdiv", "xlogy"}
_ADDING_AN_AXIS = {"unsqueeze", "view", "reshape", "T", "t", "get", "getitem", "transpose"}


def has_value_per_row(targets: Any) -> bool:
    """Returns whether a batch or its targets hold a tensor that could be broadcast against the outputs by mistake."""
    return any(_is_flat(tensor) or _is_column(tensor) for tensor in find_nested(targets, Tensor, depth=3))


def _is_flat(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and tensor.shape[0] > 1


def _is_column(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_nested and tensor.shape[0] > 1 and tensor.shape[1] == 1


class _BroadcastCheck(ObserverMode):
    """Refuses an operation that pairs each row's prediction with every row's target.

    A loss that compares all pairs on purpose makes its column itself, as in `values[:, None]`, and is let through.
    """

    def __init__(self, outputs: Iterable[Tensor], data: Iterable[Tensor]) -> None:
        # The tensors are kept, so that no other one gets their ids.
        self._predicted = {id(tensor): tensor for tensor in outputs}
        self._from_data = {id(tensor): tensor for tensor in data}
        self._deliberate_columns: dict[int, Tensor] = {}

    def _is_predicted(self, tensor: Tensor) -> bool:
        return id(tensor) in self._predicted or tensor.grad_fn is not None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = list(find_nested([args, kwargs], Tensor, depth=3))
        name = getattr(func, "__name__", "").strip("_")
        is_loss = name.endswith("_loss") and not name.startswith(("nll", "ctc", "multi"))
        if is_loss or name in _DIFFERENCES | _ARITHMETIC:
            self._check(operands[:2], is_difference=name not in _ARITHMETIC)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.ndim and not result.is_nested:
            self._track(name, operands, result, keeps_axis=bool(kwargs and kwargs.get("keepdim")))
        return result

    def _track(self, name: str, operands: list[Tensor], result: Tensor, keeps_axis: bool) -> None:
        """Records whether `result` comes from the outputs or from the data, and whether it is a column on purpose."""
        if any(id(tensor) in self._predicted for tensor in operands):
            self._predicted[id(result)] = result
        elif result.grad_fn is None and any(id(tensor) in self._from_data for tensor in operands):
            self._from_data[id(result)] = result
        if _is_column(result) and operands:
            adds_axis = name in _ADDING_AN_AXIS and operands[0].ndim != 2
            inherits = any(id(tensor) in self._deliberate_columns and tensor.is_floating_point() for tensor in operands)
            if adds_axis or keeps_axis or inherits:
                self._deliberate_columns[id(result)] = result

    def _check(self, operands: list[Tensor], is_difference: bool) -> None:
        """Raises if the two operands are outputs and targets, of the shapes (n, 1) and (n,)."""
        if len(operands) != 2:
            return
        column, flat = operands if _is_column(operands[0]) else reversed(operands)
        would_broadcast = _is_column(column) and _is_flat(flat) and len(column) == len(flat)
        if not would_broadcast or id(column) in self._deliberate_columns:
            return
        self._check_roles(outputs=column, targets=flat)
        if is_difference:
            self._check_roles(outputs=flat, targets=column)

    def _check_roles(self, outputs: Tensor, targets: Tensor) -> None:
        """Raises if `outputs` really come from the network, and `targets` only from the data."""
        if self._is_predicted(outputs) and id(targets) in self._from_data and not self._is_predicted(targets):
            raise UsageError(
                f"the loss combines outputs of shape {tuple(outputs.shape)} with targets of shape "
                f"{tuple(targets.shape)}, which pairs every row with every other; squeeze the one that has "
                "a column or, if all pairs are meant, write the other as values[None, :]"
            )


def without_broadcasting(loss: Callable[[], Any], outputs: Any, data: Any) -> Any:
    """Returns the result of `loss()`, unless that broadcasts the network's `outputs` against a tensor of `data`."""
    with _BroadcastCheck(find_nested(outputs, Tensor, depth=3), find_nested(data, Tensor, depth=3)):
        return loss()


def has_bounded_targets(loss: Any) -> bool:
    """Returns whether `check_target_range` has anything to check. A subclass may give other values a meaning."""
    kinds = (nn.BCEWithLogitsLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss)
    return isinstance(loss, kinds) and type(loss).__module__.startswith(("torch.", "trainer."))


def check_target_range(loss: Any, targets: Any) -> None:
    """Raises if the targets lie outside the range for which the loss makes sense."""
    if not (has_bounded_targets(loss) and isinstance(targets, Tensor) and targets.numel()):
        return
    # The limits are read only for a message, since a replay needs each value that Python has read to stay the same.
    is_binary = isinstance(loss, nn.BCEWithLogitsLoss)
    is_poisson = isinstance(loss, nn.PoissonNLLLoss)
    if is_binary:
        is_wrong = ((targets < -1e-6) | (targets > 1 + 1e-6)).any()
    else:
        is_wrong = (targets < 0).any() if is_poisson else (targets == 0).any() & (targets >= 0).all()
    if not is_wrong:
        return
    low, high = map(float, targets.aminmax())
    found = f"and these go from {low:g} to {high:g}"
    if is_binary:
        raise UsageError(
            f"binary cross-entropy needs targets from 0 to 1, {found}, so the loss has no minimum; "
            "make the labels 0 and 1"
        )
    if is_poisson:
        raise UsageError(
            f"a Poisson loss needs counts from 0 up, {found}, so the loss has no minimum; "
            'give it the counts themselves, and set centre = false in a standardise that has on = "targets"'
        )
    raise UsageError(f"SoftMarginLoss learns nothing from a target of 0, {found}; make the labels -1 and 1")
