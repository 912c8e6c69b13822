"""Switches the optimizers that have a `train` and an `eval` of their own, as schedule-free ones do.

Such an optimizer takes its steps at one set of weights, and `eval` moves the network to the average that it is to keep.
"""

from typing import Any

from trainer import Hook, Registry, keys


def optimizers_with_modes(registry: Registry) -> list[Any]:
    optimizers = registry.select("optimizers.*.self").values()
    return [each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))]


class OptimizerModes(Hook):
    """Calls `train` before each step, and `eval` after the last checkpoint. A validation calls `eval` itself."""

    state_id = "OptimizerModes"
    every = "1 step"
    phase = "batch"
    always = ("stop",)
    keeps_shape = True
    writes = ("layers.**",)

    def setup(self, registry: Registry) -> None:
        self._optimizers = optimizers_with_modes(registry)

    def invoke(self, registry: Registry) -> None:
        for optimizer in self._optimizers:
            if registry[keys.PHASE] == "stop":
                optimizer.eval()
            else:
                optimizer.train()
