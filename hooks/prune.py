"""Ends a sweep's trial that is behind the others."""

import math
from contextlib import ExitStack
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from trainer import Hook, Registry, UsageError, checked, keys


class Prune(Hook):
    """Ends a trial whose best value of the goal is not among the best `percentile` of what complete trials had by then.

    It waits until there are `min_trials` of those. Outside a sweep, it does nothing.
    """

    state_id = "Prune"
    every = "write"
    writes = ("run.stop_reason",)

    @checked
    def __init__(self, percentile: Annotated[float, Field(gt=0, le=100)] = 50.0, min_trials: PositiveInt = 5) -> None:
        self.percentile = percentile
        self.min_trials = min_trials
        self._count = 0  # of the goal's values so far
        self._best = math.inf  # times `_sign`, so that low is good

    def setup(self, registry: Registry) -> None:
        self._stack = ExitStack()
        sweep = registry[keys.SWEEP]
        if sweep is None:
            self.reads = ("run.stop_reason",)
            return
        if not sweep.goal.startswith(("scores.", "shared.")):
            raise UsageError(f"it follows a score or a shared value, not {sweep.goal}; choose another goal")
        self.reads = (sweep.goal,)
        self._sign = 1 if sweep.mode == "min" else -1

        def follow_goal(path: str) -> None:
            if path == sweep.goal and registry[keys.PHASE] == "update":
                self._best = min(self._best, self._sign * float(registry[path]))
                self._count += 1

        self._stack.callback(registry.subscribe(follow_goal))

    def invoke(self, registry: Registry) -> None:
        sweep = registry[keys.SWEEP]
        is_last_step = registry[keys.STEP] == registry[keys.TOTAL_STEPS]
        if sweep is None or registry[keys.STOP_REASON] or is_last_step or not self._count:
            return
        curves = [curve[: self._count] for curve in sweep.curves() if curve]
        if len(curves) < self.min_trials:
            return
        others_best = [min(self._sign * value for value in curve) for curve in curves]
        cutoff = float(np.percentile(others_best, self.percentile))
        if self._best > cutoff:
            registry[keys.STOP_REASON] = f"pruned: {self._sign * self._best:.5g} is behind {self._sign * cutoff:.5g}"

    def teardown(self, registry: Registry) -> None:
        self._stack.close()

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "best": self._best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._best = state["best"]
