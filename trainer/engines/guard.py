"""Keeps an update whose loss or gradients are not finite from being applied, and says where they came from."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.core.errors import TroubleError
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.engines.diagnosis import describe_bad_data, describe_bad_gradient, describe_bad_loss
from trainer.engines.divergence import describe_origin
from trainer.engines.engine import Engine
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.step import Step, Update
from trainer.native.finite import largest, stored
from trainer.optim.fused_skip import can_skip_on_device
from trainer.scheduling.state import Counters

_GRADIENT_HINT = (
    "the loss is finite, so look for a sqrt, a log, a norm or a division at zero, try a lower lr, "
    'or mend grads.** in a hook with phase = "gradients"'
)


@dataclass
class PendingCheck:
    """The check of an update on an accelerator, whose result the host has not read yet."""

    step: int
    loss: Tensor
    parameters: list[Tensor]
    bad_gradients: Tensor  # a flag for each of `parameters`

    def has_failed(self) -> bool:
        return bool(self.bad_gradients.any() or not self.loss.isfinite())


class FiniteGuard:
    """Checks that each loss and gradient is finite.

    On a CPU, a failed check ends the run at once. An accelerator skips that update and all the later ones by itself,
    and the run ends when the host next reads the losses.
    """

    def __init__(self, step: Step, batcher: Batcher, counters: Counters, losses: EpochLosses) -> None:
        self._step = step
        self._batcher = batcher
        self._counters = counters
        self._losses = losses
        self._has_failed: Tensor | None = None  # on the accelerator: whether any check so far has
        self._pending: list[PendingCheck] = []
        self._updated: set[Tensor] = set()  # the parameters that have had an update on the accelerator

    # On a CPU.

    def check_loss(self, update: Update, loss: float, batches: list[Batch]) -> None:
        step = self._step
        if not step.strategy.on_any_rank(not math.isfinite(loss)):
            return
        step.strategy.gather()
        if math.isfinite(loss):
            raise self._error("the loss is not finite", "it arose on another worker")
        what = f"the loss {update.name}".rstrip() + f" is {loss}"
        if cause := describe_bad_data(batches, self._batcher):
            raise self._error(what, cause, blames_data=True)
        raise self._error(what, describe_bad_loss(step.network, update.objective, step.precision, batches))

    def check_gradients(self, update: Update, engine: Engine, batches: list[Batch], squared_norm: float) -> None:
        is_bad = not math.isfinite(squared_norm)
        if is_bad and _clips_infinities(update):
            is_bad = any(stored(gradient).isnan().any() for gradient in engine.gradients(update))
        if not self._step.strategy.on_any_rank(is_bad):
            return
        self._step.strategy.gather()
        engine.expose_gradients()
        cause = describe_bad_data(batches, self._batcher)
        what = f"{describe_bad_gradient(self._step.network)} is not finite"
        raise self._error(what, cause or _GRADIENT_HINT, blames_data=bool(cause))

    # On an accelerator.

    def check_on_device(self, update: Update, loss: Tensor, gradients: dict[Tensor, Tensor]) -> tuple[Tensor, bool]:
        """Returns a tensor that says whether to skip the update, and whether the optimizers can obey it unread."""
        magnitudes = largest(list(gradients.values()), loss.device)
        bad_gradients = magnitudes.isnan() if _clips_infinities(update) else ~magnitudes.isfinite()
        flags = self._step.strategy.on_any_rank(torch.cat([bad_gradients, ~loss.isfinite().reshape(1)]))
        skip = flags.any()
        if self._has_failed is not None:
            skip = skip | self._has_failed
        self._has_failed = skip
        # A parameter's first update creates its state, which a skipped update would leave behind.
        device_can_skip = (
            self._updated.issuperset(gradients)
            and not self._step.strategy.is_sharded
            and all(can_skip_on_device(each.optimizer) for each in update.optimizers)
        )
        self._updated.update(gradients)
        self._pending.append(PendingCheck(self._counters.step + 1, loss, list(gradients), flags[:-1]))
        return skip, device_can_skip

    def resolve_pending(self, steps_back: int | None) -> None:
        """Resolves the pending checks once the host has read the losses, and raises if one has failed.

        The first loss that is not finite lies `steps_back` steps before the last. None means that there is none.
        """
        pending = self._pending
        self._pending = []
        if steps_back is None:
            self._pending = [check for check in pending if check.step > self._counters.step]
            return
        suspects = (check for check in pending if check.step >= self._counters.step - steps_back)
        failed = next((check for check in suspects if check.has_failed()), None)
        if failed is None or not failed.loss.isfinite():
            raise self._error("the loss is not finite", "check the data, or try a lower lr", steps_back)
        parameter = failed.parameters[int(failed.bad_gradients.nonzero()[-1])]
        names = [name for name, each in self._step.network.named_parameters() if each is parameter]
        what = f"the gradient of layers.{names[0]}" if names else "a gradient"
        raise self._error(f"{what} is not finite", _GRADIENT_HINT, steps_back)

    def _error(self, what: str, cause: str, steps_back: int | None = None, blames_data: bool = False) -> TroubleError:
        """Returns the error for the step `steps_back` before the last counted one, or else for the one under way."""
        counted_since = 0 if steps_back is None else steps_back + 1  # that step itself, and those after it
        step = self._counters.step + 1 - counted_since
        place = self._batcher.place(steps_back or 0)
        text = f"{what} at step {step}, which was not applied: {cause}. The step had {place}."
        if not blames_data:
            text += describe_origin(self._losses.recent(counted_since), step - 1, self._batcher, (steps_back or 0) + 1)
        return TroubleError(text)


def _clips_infinities(update: Update) -> bool:
    """True if every optimizer clips by value alone, so that an infinite gradient does no harm."""
    return all(each.clipping.value and not each.clipping.norm for each in update.optimizers)
