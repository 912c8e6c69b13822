"""Makes other weights than the live ones the run's result."""

from collections.abc import Callable, Mapping

from torch import Tensor

from trainer.loop.state import INTERRUPTED
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook


class Export(Hook):
    """Puts what `weights` gives into the network when the run ends, after the last checkpoint."""

    every = "stop"
    priority = 50
    reads = ("network.self",)
    writes = ("network.self", "run.exported")

    def __init__(self, weights: Callable[[Registry], tuple[str, Mapping[str, Tensor]] | None]) -> None:
        self._weights = weights

    def invoke(self, registry: Registry) -> None:
        if found := self._weights(registry):
            registry["run.exported"] = found[0]
            registry["network.self"].load_state_dict(found[1])

    def teardown(self, registry: Registry) -> None:
        has_failed = registry["run.failure"] not in (None, INTERRUPTED)
        if has_failed and registry["run.phase"] != "setup" and not registry["run.exported"]:
            self.invoke(registry)
