"""Finds out whether an optimizer's `step` takes a closure, and calls it with one as a hand-written loop would."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from trainer.core.fingerprints import plain_sums
from trainer.distributed.dtensors import local_tensor
from trainer.native.finite import stored


def is_builtin(optimizer: Optimizer) -> bool:
    """True if the optimizer's class is one of torch's own, and not a subclass of one."""
    return type(optimizer).__module__.startswith("torch.optim.")


@functools.lru_cache(maxsize=64)
def _closure_argument(kind: type[Optimizer]) -> str | None:
    """Returns the keyword under which `step` takes a closure, "" if it takes one by position, or else None."""
    arguments = list(inspect.signature(kind.step).parameters.values())[1:]
    if not arguments:
        return None
    first = arguments[0]
    if first.kind is first.VAR_KEYWORD or any(a.name == "closure" and a.kind != a.POSITIONAL_ONLY for a in arguments):
        return "closure"
    is_setting = first.default is not first.empty and "closure" not in first.name  # such as `lr=None`
    return None if is_setting or first.kind is first.KEYWORD_ONLY else ""


def reads_loss(optimizer: Optimizer) -> bool:
    """True if the optimizer's `step` may look at the loss, as a line search does."""
    kind: Any = type(optimizer)
    return kind is LBFGS or (not is_builtin(optimizer) and _closure_argument(kind) is not None)


def _fingerprint(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns sums that change with any element, and stay on the device. Optimizers' writes to `.data` count too."""
    return plain_sums(local_tensor(each.detach()) for each in parameters)


def step_with_closure(
    optimizer: Optimizer, parameters: Sequence[Tensor], loss: Tensor, recompute: Callable[[], Tensor]
) -> None:
    """Steps an optimizer that `reads_loss`.

    The gradients of `loss` are in place, so the closure's first call computes them again only if they are stale.
    """
    kind: Any = type(optimizer)
    argument = _closure_argument(kind)
    is_trusted = is_builtin(optimizer)  # Torch's own optimizers change nothing before they call the closure.
    watched = [] if is_trusted else [each for each in parameters if each.grad is not None]
    weights_before = _fingerprint(watched)
    is_first_call = True

    def gradients_are_stale() -> bool:
        """True if the optimizer has changed the weights or zeroed the gradients."""
        if not all(map(torch.equal, weights_before, _fingerprint(watched))):
            return True
        return not any(each.grad is not None and stored(each.grad).any() for each in watched)

    def closure() -> Any:
        nonlocal is_first_call
        if is_first_call:
            is_first_call = False
            # A subclass that passes its closure on to torch's `step` means its edits to stay, as they do without one.
            is_passed_on = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.optim.")
            if is_trusted or is_passed_on or not gradients_are_stale():
                return loss
        with torch.enable_grad():
            return recompute()

    if argument:
        optimizer.step(**{argument: closure})
    else:
        optimizer.step(closure)
