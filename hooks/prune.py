"""Ends a sweep's trial that is behind the others."""

import math
from contextlib import ExitStack
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from trainer import Hook, Registry, UsageError, checked


class Prune(Hook):
    """Ends a trial whose best value of the goal is not among the best `percentile` of what complete trials had by then.

    It waits until there are `min_trials` of those. Outside a sweep, it does nothing.
    """

    state_id = "Prune"
    every = "write"
    writes = ("run.stop_reason",)

    @checked
    def __init__(self, percentile: Annotated[float, Field(gt=0, le=100)] = 50.0, min_trials: PositiveInt = 5) -> None:
        self.percentile, self.min_trials = percentile, min_trials
        self._count, self._best = 0, math.inf  # of the goal's values, signed so that low is good

    def setup(self, registry: Registry) -> None:
        self._stack, sweep = ExitStack(), registry["run.sweep"]
        if sweep is None:
            self.reads = ("run.stop_reason",)
            return
        if not sweep.goal.startswith(("scores.", "shared.")):
            raise UsageError(f"it follows a score or a shared value, not {sweep.goal}; choose another goal")
        self.reads, self._sign = (sweep.goal,), 1 if sweep.mode == "min" else -1

        def note(path: str) -> None:
            if path == sweep.goal and registry["run.phase"] == "update":
                self._count, self._best = self._count + 1, min(self._best, self._sign * float(registry[path]))

        self._stack.callback(registry.subscribe(note))

    def invoke(self, registry: Registry) -> None:
        sweep, is_last = registry["run.sweep"], registry["run.step"] == registry["run.total_steps"]
        if sweep is None or registry["run.stop_reason"] or is_last or not self._count:
            return
        others = [min(self._sign * value for value in curve[: self._count]) for curve in sweep.curves() if curve]
        if len(others) >= self.min_trials and self._best > (bar := float(np.percentile(others, self.percentile))):
            registry["run.stop_reason"] = f"pruned: {self._sign * self._best:.5g} is behind {self._sign * bar:.5g}"

    def teardown(self, registry: Registry) -> None:
        self._stack.close()

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "best": self._best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._best = state["count"], state["best"]
