"""The hooks that look inside one step."""

import copy
from collections.abc import Callable
from time import perf_counter

from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.state import Counters, Status

# It takes a hook, its causes and whether the firing counts towards `times`, and returns whether the hook ran.
Fire = Callable[[ScheduledHook, list[str], bool], bool]


class StepHooks:
    """What the coming step must keep for the hooks that are due, and a way to run those of each phase."""

    def __init__(self, due: list[ScheduledHook], fire: Fire, counters: Counters, status: Status) -> None:
        self._fire = fire
        self._counters = counters
        self._status = status
        inside = [hook for hook in due if hook.options.phase != "update"]
        self._causes = {hook: hook.trigger.take_causes(counters.step + 1) for hook in inside}
        self._fired: set[ScheduledHook] = set()
        self.phases = {hook.options.phase for hook in inside}
        self.keeps_gradients = any(hook.options.touches_gradients for hook in due)
        self.needs_gradients = self.keeps_gradients or "gradients" in self.phases
        self.activations = [pattern for hook in due for pattern in hook.options.activations]

    def after_batch(self) -> "StepHooks":
        """Returns a copy without the hooks of the `batch` phase, for a further pass over batches that they have had."""
        later = copy.copy(self)
        later.phases = self.phases - {"batch"}
        return later

    def fire(self, phase: str) -> None:
        """Runs the hooks of one phase. Their time does not count as training."""
        if phase not in self.phases:
            return
        began = perf_counter()
        self._status.phase = phase
        for hook, causes in self._causes.items():
            if hook.options.phase == phase and self._fire(hook, causes, hook not in self._fired):
                self._fired.add(hook)  # A step's micro-batches count as one firing.
        self._status.phase = "update"
        self._counters.train_seconds -= perf_counter() - began
