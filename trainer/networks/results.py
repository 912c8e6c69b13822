"""What a loss gives for one batch: a number, or a mapping that says more."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.names import suggestion

_KEYS = ("loss", "outputs", "targets", "weight")
TAKEN = ("loss", "losses", "epoch_loss")  # under `train`


@dataclass(slots=True)
class Result:
    loss: Tensor
    outputs: Any  # for scorers and hooks
    whole: Any = None  # as the network gave them, if `outputs` are only a part
    targets: Any = None  # for scorers, if they are not the batch's
    weight: Any = None  # how many things `loss` is the mean of, if it says
    parts: dict[str, Any] = field(default_factory=dict)  # further numbers, by name
    labels: Any = None  # how many labels a user's own loss was seen to average over


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)


def _number(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return float(value)
    return value.item() if value.is_cpu and not torch.compiler.is_compiling() else value.detach().reshape(())


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.ndim:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UsageError(f"the loss must be a tensor of one number, not {found}; take its mean")
    return loss


def result_of(given: Any, outputs: Any = None, whole: Any = None) -> Result:
    """`outputs` and `whole` are the network's, which scorers get unless the loss gives others."""
    if type(given) is not dict and (isinstance(given, Tensor) or not isinstance(given, Mapping)):
        return Result(_scalar(given), outputs, whole)
    if "loss" not in given:
        raise UsageError(
            f"the loss returned {', '.join(map(str, given))}, but no key loss; add what is to be minimised"
        )
    own = given.get("outputs", given.get("logits"))
    outputs, whole = (outputs, whole) if own is None else (own, None)
    result = Result(_scalar(given["loss"]), outputs, whole, given.get("targets"))
    if (weight := given.get("weight")) is not None:
        if not _is_number(weight) or (getattr(weight, "is_cpu", True) and not weight >= 0):
            raise UsageError(f"the loss's weight should be one number from 0 up, such as a count, not {weight!r:.60}")
        result.weight = _number(weight)
    for name, value in given.items():
        if name in _KEYS or name == "logits":
            continue
        if _is_number(value):
            if name in TAKEN or not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
                raise UsageError(f"{name!r} cannot name a part of the loss; use another name of letters, digits and _")
            result.parts[name] = _number(value)
        elif type(given) is dict and value is not None:  # a model's own output class may hold anything
            raise UsageError(f"the loss's {name!r} is not one number; take its mean, or {suggestion(str(name), _KEYS)}")
    return result
