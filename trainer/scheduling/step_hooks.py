"""The hooks that look inside one step."""

import copy
from collections.abc import Callable
from time import perf_counter

from trainer.scheduling.scheduled import ScheduledHook
from trainer.scheduling.state import Counters, Status

Fire = Callable[[ScheduledHook, list[str], bool], bool]  # a hook, its causes, whether it counts: whether it fired


class StepHooks:
    """What the coming step must keep for the hooks that are due, and a way to run those of each phase."""

    def __init__(self, due: list[ScheduledHook], fire: Fire, counters: Counters, status: Status) -> None:
        self._fire, self._counters, self._status = fire, counters, status
        inside = [hook for hook in due if hook.options.phase != "update"]
        self._causes = {hook: hook.trigger.take_causes(counters.step + 1) for hook in inside}
        self._fired: set[ScheduledHook] = set()
        self.phases = {hook.options.phase for hook in inside}
        self.keeps_gradients = any(hook.options.touches_gradients for hook in due)
        self.see_gradients = self.keeps_gradients or "gradients" in self.phases
        self.activations = [pattern for hook in due for pattern in hook.options.activations]

    def after_batch(self) -> "StepHooks":
        """For a further pass over batches that the hooks of the `batch` phase have had already."""
        later = copy.copy(self)
        later.phases = self.phases - {"batch"}
        return later

    def fire(self, phase: str) -> None:
        if phase not in self.phases:
            return
        self._status.phase, began = phase, perf_counter()
        for hook, causes in self._causes.items():
            if hook.options.phase == phase and self._fire(hook, causes, hook not in self._fired):
                self._fired.add(hook)  # a step's micro-batches are one firing
        self._status.phase = "update"
        self._counters.train_seconds -= perf_counter() - began
