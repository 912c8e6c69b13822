"""The hook that changes settings at planned steps or epochs."""

import math
from collections.abc import Mapping
from typing import Any

from trainer import Hook, Registry, UsageError, checked, intervals, keys
from trainer.hooks import priorities


class Set(Hook):
    """Does what `trainer set` does, once at each point of `at`: `at={"3 epochs": {"optimizer.lr": 0.01}}`."""

    state_id = "Set"
    always = ("start", "resume")
    priority = priorities.SET

    @checked
    def __init__(self, at: Mapping[str, Mapping[str, Any]]) -> None:
        self._plan = [(intervals(point)[0], dict(values)) for point, values in at.items()]
        for point, _ in self._plan:
            if point.unit not in ("steps", "epochs"):
                raise UsageError(f'at takes steps or epochs, such as "3 epochs", not {point.text!r}')
        self._plan.sort(key=lambda pair: pair[0].size)
        self._done: list[str] = []
        every = []  # the longest intervals that hit all the points
        for unit in ("steps", "epochs"):
            if sizes := [int(point.size) for point, _ in self._plan if point.unit == unit]:
                every.append(f"{math.gcd(*sizes)} {unit}")
        self.every = tuple(every) or "start"
        self.writes = tuple(dict.fromkeys(key for _, values in self._plan for key in values))

    def setup(self, registry: Registry) -> None:
        for _, values in self._plan:
            registry.check({key: value for key, value in values.items() if not key.startswith("shared.")})

    def invoke(self, registry: Registry) -> None:
        for point, values in self._plan:
            count = registry[keys.STEP] if point.unit == "steps" else registry[keys.EPOCH]
            if point.text not in self._done and count >= point.size:
                registry.update(values)
                self._done.append(point.text)

    def state_dict(self) -> dict[str, Any]:
        return {"done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._done = state["done"]
