"""Parses what a loss returns for one batch: a scalar, or a mapping with further values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.native.recording.recorder import is_recording

_KEYS = ("loss", "outputs", "targets", "weight")
# The registry has these keys under `train`, where the parts of a loss are published too.
RESERVED_PART_NAMES = ("loss", "losses", "epoch_loss")


@dataclass(slots=True)
class LossResult:
    """A batch's loss, with whatever else the loss function has returned or was seen to use."""

    loss: Tensor
    outputs: Any  # Scorers and hooks get these.
    full_output: Any = None  # This is the network's whole output, if `outputs` are only a part of it.
    targets: Any = None  # Scorers get these in place of the batch's, unless they are None.
    weight: Any = None  # This is how many things `loss` is the mean of, if the loss function says.
    parts: dict[str, Any] = field(default_factory=dict)  # These are further numbers to log, by name.
    label_count: Any = None  # This is how many labels a user's own loss was seen to average over.
    ignored_labels: Sequence[
        tuple[int, int]
    ] = ()  # These are each such cross-entropy's label count and `ignore_index`.


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)


def as_number(value: Any) -> Any:
    """Returns a Python number, or a detached scalar tensor where reading it would force a sync or break a graph."""
    if not isinstance(value, Tensor):
        return value if value is None else float(value)
    may_read = value.is_cpu and not (torch.compiler.is_compiling() or is_recording())
    return value.item() if may_read else value.detach().reshape(())


def _checked_scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        remedy = "take its mean" if isinstance(loss, Tensor) else 'to log more, return {"loss": loss, "name": value}'
        raise UsageError(f"the loss must be a tensor of one number, not {found}; {remedy}")
    return loss.reshape(()) if loss.ndim else loss


def parse_loss_result(given: Any, outputs: Any = None, full_output: Any = None) -> LossResult:
    """Validates what a loss function returned, and returns it as a `LossResult`.

    `outputs` and `full_output` are the network's, which scorers get unless the loss returned its own.
    """
    if type(given) is not dict and (isinstance(given, Tensor) or not isinstance(given, Mapping)):
        return LossResult(_checked_scalar(given), outputs, full_output)
    if "loss" not in given:
        raise UsageError(
            f"the loss returned {', '.join(map(str, given))}, but no key loss; add what is to be minimised"
        )
    own_outputs = given.get("outputs", given.get("logits"))
    if own_outputs is not None:
        outputs = own_outputs
        full_output = None
    result = LossResult(_checked_scalar(given["loss"]), outputs, full_output, given.get("targets"))
    if (weight := given.get("weight")) is not None:
        if not _is_number(weight) or (getattr(weight, "is_cpu", True) and not weight >= 0):
            raise UsageError(f"the loss's weight should be one number from 0 up, such as a count, not {weight!r:.60}")
        result.weight = as_number(weight)
    for name, value in given.items():
        if name in _KEYS or name == "logits":
            continue
        if _is_number(value):
            if name in RESERVED_PART_NAMES or not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
                raise UsageError(f"{name!r} cannot name a part of the loss; use another name of letters, digits and _")
            result.parts[name] = as_number(value)
        elif type(given) is dict and value is not None:  # A model's own output class may hold anything.
            raise UsageError(f"the loss's {name!r} is not one number; take its mean, or {suggestion(str(name), _KEYS)}")
    return result
