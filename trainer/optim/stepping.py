"""Clips gradients, and calls any optimizer's `step` as a hand-written loop would."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from trainer.core.fingerprints import TensorPart, bit_sums
from trainer.distributed.parts import own_part, whole
from trainer.native.finite import stored
from trainer.registry.optimizers import Clipping


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def clip(parameters: Sequence[Tensor], clipping: Clipping) -> None:
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None:
            if parameter.grad.is_sparse:  # it may list an element twice
                parameter.grad = parameter.grad.coalesce()
            gradients.append(stored(parameter.grad))
    if clipping.norm and gradients:
        scale = (clipping.norm / (whole(nn.utils.get_total_norm(gradients)) + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            own_part(gradient).mul_(scale.to(gradient.device))
    for gradient in gradients if clipping.value else ():
        own_part(gradient).clamp_(-clipping.value, clipping.value)  # type: ignore[operator]


@functools.lru_cache(maxsize=64)
def _closure_argument(kind: type[Optimizer]) -> str | None:
    """The name of the argument of `step` that takes a closure; "" for the first, whatever it is."""
    arguments = list(inspect.signature(kind.step).parameters.values())[1:]
    if not arguments:
        return None
    first = arguments[0]
    if first.kind is first.VAR_KEYWORD or any(a.name == "closure" and a.kind != a.POSITIONAL_ONLY for a in arguments):
        return "closure"
    is_setting = first.default is not first.empty and "closure" not in first.name  # such as `lr=None`
    return None if is_setting or first.kind is first.KEYWORD_ONLY else ""


def reads_loss(optimizer: Optimizer) -> bool:
    """Whether its `step` may look at the loss, as a line search does."""
    kind: Any = type(optimizer)
    return kind is LBFGS or (not is_torchs(optimizer) and _closure_argument(kind) is not None)


def _fingerprint(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns sums that change with any element, and stay on the device. Optimizers' writes to `.data` count too."""
    return bit_sums(TensorPart(number, own_part(each.detach())) for number, each in enumerate(parameters))


def step(
    optimizer: Optimizer, parameters: Callable[[], Sequence[Tensor]], loss: Tensor, recompute: Callable[[], Tensor]
) -> None:
    """The gradients of `loss` are in place, so a closure's first call makes them again only if they are stale."""
    is_known = is_torchs(optimizer)
    kind: Any = type(optimizer)
    if not reads_loss(optimizer):
        optimizer.step()
        return
    argument = _closure_argument(kind)
    learning = [] if is_known else [each for each in parameters() if each.grad is not None]
    before = [_fingerprint(learning)]

    def are_stale(weights: list[Any]) -> bool:
        return not all(map(torch.equal, weights, _fingerprint(learning))) or not any(
            p.grad is not None and stored(p.grad).any() for p in learning
        )

    def closure() -> Any:
        if before:
            # A subclass that passes its closure on to torch's `step` means its edits to stay, as they do without one.
            is_passed_on = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.optim.")
            weights = before.pop()
            if is_known or is_passed_on or not are_stale(weights):
                return loss
        with torch.enable_grad():
            return recompute()

    optimizer.step(**{argument: closure}) if argument else optimizer.step(closure)
