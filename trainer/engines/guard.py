"""Keeps an update whose loss or gradients are not finite from being applied, and says where they came from."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.data.batches import Batch
from trainer.data.batching import Batcher
from trainer.engines.diagnosis import bad_data, bad_gradient, cause_of_loss
from trainer.engines.divergence import describe_origin
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.step import Step, Update
from trainer.native.finite import all_finite, largest, stored
from trainer.optim.skipping import can_skip
from trainer.scheduling.state import Counters

_HINT = (
    "the loss is finite, so look for a sqrt, a log, a norm or a division at zero, try a lower lr, "
    'or mend grads.** in a hook with phase = "gradients"'
)


@dataclass
class _Unheard:
    """An update on an accelerator, whose verdict the host has not read."""

    step: int
    loss: Tensor
    parameters: list[Tensor]
    are_bad: Tensor  # for the gradient of each


class Guard:
    def __init__(self, step: Step, batcher: Batcher, counters: Counters, losses: EpochLosses) -> None:
        self._step, self._batcher, self._counters, self._losses = step, batcher, counters, losses
        self._has_failed: Tensor | None = None
        self._unheard: list[_Unheard] = []
        self._updated: set[Tensor] = set()

    # On a CPU, the run ends at once.

    def check_loss(self, update: Update, loss: float, batches: list[Batch]) -> None:
        step = self._step
        if step.strategy.anywhere(not math.isfinite(loss)):
            step.strategy.gather()
            if math.isfinite(loss):
                raise self._not_applied("the loss is not finite", "it arose on another worker")
            what = f"the loss {update.name}".rstrip() + f" is {loss}"
            if cause := bad_data(batches, self._batcher):
                raise self._not_applied(what, cause, is_data=True)
            raise self._not_applied(what, cause_of_loss(step.network, update.objective, step.precision, batches))

    def check_gradients(
        self, update: Update, gradients: list[Tensor], batches: list[Batch], show: Callable[[], None]
    ) -> None:
        """`show` puts them in each parameter's `grad`."""
        is_bad = not all_finite(gradients)
        if is_bad and _is_clamped(update):
            is_bad = any(stored(gradient).isnan().any() for gradient in gradients)
        if self._step.strategy.anywhere(is_bad):
            self._step.strategy.gather()
            show()
            cause, what = bad_data(batches, self._batcher), f"{bad_gradient(self._step.network)} is not finite"
            raise self._not_applied(what, cause or _HINT, is_data=bool(cause))

    def _not_applied(self, what: str, cause: str, back: int | None = None, is_data: bool = False) -> RunError:
        """`back` says how many steps before the last one it was. Without it, the step has not been counted."""
        uncounted = 0 if back is None else back + 1
        step, place = self._counters.step + 1 - uncounted, self._batcher.place(back or 0)
        text = f"{what} at step {step}, which was not applied: {cause}. The step had {place}."
        if not is_data:
            text += describe_origin(self._losses.recent(uncounted), step - 1, self._batcher, (back or 0) + 1)
        return RunError(text)

    # An accelerator calls off that update and all the later ones, until the host next reads the losses.

    def verdict(self, update: Update, loss: Tensor, gradients: dict[Tensor, Tensor]) -> tuple[Tensor, bool]:
        """Returns whether to skip the update, as a tensor; and whether the optimizers can be left to heed that."""
        sizes = largest(list(gradients.values()), loss.device)
        flags = torch.cat([sizes.isnan() if _is_clamped(update) else ~sizes.isfinite(), ~loss.isfinite().reshape(1)])
        flags = self._step.strategy.anywhere(flags)
        skip = self._has_failed = flags.any() if self._has_failed is None else flags.any() | self._has_failed
        # A parameter's first update makes its state, which a skipped update would leave behind.
        is_heeded = self._updated.issuperset(gradients) and not self._step.strategy.is_sharded
        is_heeded = is_heeded and all(can_skip(each.optimizer) for each in update.optimizers)
        self._updated.update(gradients)
        self._unheard.append(_Unheard(self._counters.step + 1, loss, list(gradients), flags[:-1]))
        return skip, is_heeded

    def hear(self, back: int | None) -> None:
        """The host has read the losses, and found the first fault `back` steps before the last, or none."""
        unheard, self._unheard = self._unheard, []
        if back is None:
            self._unheard = [each for each in unheard if each.step > self._counters.step]
            return
        unheard = [each for each in unheard if each.step >= self._counters.step - back]
        faults = (at for at, each in enumerate(unheard) if each.are_bad.any() or not each.loss.isfinite())
        skipped = unheard[next(faults, 0) :]
        if not skipped or not skipped[0].loss.isfinite() or not skipped[0].are_bad.any():
            raise self._not_applied("the loss is not finite", "check the data, or try a lower lr", back)
        parameter = skipped[0].parameters[int(skipped[0].are_bad.nonzero()[-1])]
        names = (
            f"the gradient of layers.{name}" for name, p in self._step.network.named_parameters() if p is parameter
        )
        raise self._not_applied(f"{next(names, 'a gradient')} is not finite", _HINT, back)


def _is_clamped(update: Update) -> bool:
    """Then an infinite gradient does no harm."""
    return all(each.clipping.value and not each.clipping.norm for each in update.optimizers)
