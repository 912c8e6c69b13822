"""Loss scaling for float16, whose small gradients would otherwise round to zero."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainer.engines.step import Step
from trainer.native.finite import largest, stored
from trainer.registry.nodes import Entry

_INITIAL_SCALE = 2.0**16
_MAX_SCALE = 2.0**60
_GROWTH_INTERVAL = 2000


# `torch.amp.GradScaler` will not do: it refuses closures, cannot see our shards, and skips a real NaN for ever.
class LossScale:
    """A factor on the loss that halves after an overflow and doubles after 2,000 updates without one.

    Those are the rules of torch's `GradScaler`, and they give the same bits.
    """

    def __init__(self, is_used: bool) -> None:
        self.is_used = is_used
        self.scale = _INITIAL_SCALE if is_used else 1.0
        self.skipped = 0
        self._streak = 0  # updates since the scale last changed

    def scaled(self, loss: Tensor) -> Tensor:
        return loss.float() * self.scale if self.is_used else loss

    def unscale(self, gradients: Sequence[Tensor]) -> None:
        for gradient in gradients:
            stored(gradient).mul_(1 / self.scale)

    def unscale_or_skip(self, gradients: Sequence[Tensor], step: Step) -> bool:
        """Unscales the gradients and adjusts the scale. Returns True, with the gradients zeroed, to skip the update.

        The gradients have been averaged over the replicas by now, so all skip together.
        """
        self.unscale(gradients)
        has_overflowed = not largest(gradients, step.precision.device).isfinite().all()
        if not step.strategy.on_any_rank(has_overflowed):
            self._streak += 1
            if self._streak == _GROWTH_INTERVAL:
                self.scale = min(2 * self.scale, _MAX_SCALE)
                self._streak = 0
            return False
        if self.scale <= 1:  # Then scaling is not the cause, and the guard reports the gradient.
            return False
        self.scale /= 2
        self.skipped += 1
        self._streak = 0
        for gradient in gradients:
            stored(gradient).zero_()
        return True

    def entries(self) -> dict[str, Entry]:
        if not self.is_used:
            return {}
        return {
            "loss_scale": Entry.attribute(self, "scale", clock="step"),
            "skipped_steps": Entry.attribute(self, "skipped", clock="step"),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "skipped": self.skipped, "streak": self._streak} if self.is_used else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.is_used:
            self.scale = state["scale"]
            self.skipped = state["skipped"]
            self._streak = state["streak"]
