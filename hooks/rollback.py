"""The hook that takes a run back to before a spike."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from trainer import Hook, Registry, UsageError, checked, keys
from trainer.hooks import priorities


class Rollback(Hook):
    """Goes back on a spike or a value that is not finite, at most `limit` times in a run.

    It finds the cause as `explain` does, and then skips the batches at fault or lowers the rate. A spike is a loss of
    over `jump` times the usual one, which undoes at least half of what the run has gained.
    """

    state_id = "Rollback"
    every = ("10 steps", "1 epoch", "stop")
    scope = "together"
    priority = priorities.ROLLBACK
    reads = ("train.loss",)

    @checked
    def __init__(self, limit: PositiveInt = 10, jump: Annotated[float, Field(gt=1)] = 5.0) -> None:
        self.limit = limit
        self.jump = jump
        self._checked_step = 0

    def setup(self, registry: Registry) -> None:
        if registry[keys.FILES] is None and registry[keys.RECOVERY].is_allowed:
            raise UsageError("it goes back to checkpoints; give the Trainer out=, or leave the hook out")
        registry[keys.RECOVERY].limit = lambda: self.limit if self.enabled else 0

    def invoke(self, registry: Registry) -> None:
        # A run that is being interrupted looks at these steps when it is resumed.
        if all(each in (None, "finished") for each in registry[keys.WORKERS].gather(registry[keys.STOP_REASON])):
            checked_step, self._checked_step = self._checked_step, registry[keys.STEP]
            registry[keys.RECOVERY].check_steps(checked_step, self.jump)

    def teardown(self, registry: Registry) -> None:
        registry[keys.RECOVERY].limit = None

    def state_dict(self) -> dict[str, Any]:
        return {"checked_step": self._checked_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._checked_step = state["checked_step"]
