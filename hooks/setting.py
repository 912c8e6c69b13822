"""Changes settings at planned moments."""

import math
from collections.abc import Mapping
from typing import Any

from trainer import Hook, Registry, UsageError, checked, intervals


class Set(Hook):
    """Does what `trainer set` does, once at each moment: `at={"3 epochs": {"optimizer.lr": 0.01}}`."""

    state_id = "Set"
    always = ("start", "resume")
    priority = 105  # the moment's logs still show the settings that its steps were made with

    @checked
    def __init__(self, at: Mapping[str, Mapping[str, Any]]) -> None:
        self._plan = [(intervals(moment)[0], dict(values)) for moment, values in at.items()]
        if odd := [moment.text for moment, _ in self._plan if moment.unit not in ("steps", "epochs")]:
            raise UsageError(f'at takes steps or epochs, such as "3 epochs", not {odd[0]!r}')
        self._plan.sort(key=lambda pair: pair[0].size)
        self._done: list[str] = []
        sizes = {unit: [int(m.size) for m, _ in self._plan if m.unit == unit] for unit in ("steps", "epochs")}
        self.every = tuple(f"{math.gcd(*each)} {unit}" for unit, each in sizes.items() if each) or "start"
        self.writes = tuple(dict.fromkeys(key for _, values in self._plan for key in values))

    def setup(self, registry: Registry) -> None:
        for _, values in self._plan:
            registry.check({key: value for key, value in values.items() if not key.startswith("shared.")})

    def invoke(self, registry: Registry) -> None:
        for moment, values in self._plan:
            if moment.text not in self._done and registry[f"run.{moment.unit[:-1]}"] >= moment.size:
                registry.update(values)
                self._done.append(moment.text)

    def state_dict(self) -> dict[str, Any]:
        return {"done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._done = state["done"]
