"""The hook that finds which columns the finished model relies on."""

import json
from statistics import fmean

from pydantic import PositiveInt

from trainer import Hook, Registry, checked, keys, logger, permutation_importance
from trainer.hooks.signals import is_signalled


class Importance(Hook):
    """Writes `permutation_importance` to importance.json when the run ends, and logs the first few columns."""

    state_id = "Importance"
    every = "finish"
    always = ("start",)

    @checked
    def __init__(self, on: str = "validation", repeats: PositiveInt = 3) -> None:
        self._on = on
        self.repeats = repeats
        self.reads = (f"data.{on}.self",)

    def invoke(self, registry: Registry) -> None:
        if is_signalled(registry):
            return
        # At the start, a call without repeats only checks that the data suits it.
        repeats = 0 if "start" in registry[keys.DUE] else self.repeats
        rises = permutation_importance(registry, self._on, repeats, by_repeat=True)
        if not rises:
            return
        importances = {name: fmean(each) for name, each in rises.items()}
        top = [f"{name} ({value:.3g})" for name, value in list(importances.items())[:5]]
        logger.info(f"the loss rises most without {', '.join(top)}")
        if files := registry[keys.FILES]:
            for name, values in {"importance.json": importances, "importance_by_repeat.json": rises}.items():
                with files.writing(name) as path:
                    path.write_text(json.dumps(values, indent=2) + "\n")
