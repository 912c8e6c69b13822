"""Loss scaling for float16, whose small gradients would otherwise round to zero."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from trainer.native.finite import stored
from trainer.registry.nodes import Entry

_FIRST, _PATIENCE, _LARGEST = 2.0**16, 2000, 2.0**60


class LossScale:
    """It halves after an overflow, and doubles after 2,000 updates without one, as torch's `GradScaler` does."""

    def __init__(self, is_used: bool) -> None:
        self.is_used = is_used
        self.scale, self.skipped, self._streak = _FIRST if is_used else 1.0, 0, 0

    def scaled(self, loss: Tensor) -> Tensor:
        return loss.float() * self.scale if self.is_used else loss

    def unscale(self, gradients: Iterable[Tensor]) -> None:
        for gradient in gradients:
            stored(gradient).mul_(1 / self.scale)

    def skips(self, is_finite: bool) -> bool:
        """Whether to skip the update. What overflows at a scale of 1 is a fault, and is left to be reported."""
        if is_finite:
            if (streak := self._streak + 1) == _PATIENCE:
                self.scale, streak = min(2 * self.scale, _LARGEST), 0
            self._streak = streak
        elif self.scale > 1:
            self.scale, self.skipped, self._streak = self.scale / 2, self.skipped + 1, 0
            return True
        return False

    def entries(self) -> dict[str, Entry]:
        names = {"loss_scale": "scale", "skipped_steps": "skipped"} if self.is_used else {}
        return {key: Entry.attribute(self, name, clock="step") for key, name in names.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "skipped": self.skipped, "streak": self._streak} if self.is_used else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.is_used:
            self.scale, self.skipped, self._streak = state["scale"], state["skipped"], state["streak"]
