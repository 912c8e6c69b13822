"""Makes other weights than the live ones the run's result."""

from collections.abc import Callable, Mapping

from torch import Tensor

from trainer import Hook, Registry, UsageError
from trainer.hooks.signals import has_failed


def copied(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}


class Export(Hook):
    """Puts what `weights` gives into the network when the run ends, after the last checkpoint.

    A further `fit` goes on from the live weights, unless the user has changed the network since.
    """

    state_id = "Export"
    every = "stop"
    priority = 50
    reads = ("network.self",)
    writes = ("network.self", "run.exported")

    def __init__(self, owner: Hook, weights: Callable[[], tuple[str, Mapping[str, Tensor]] | None]) -> None:
        self._owner, self._weights = owner, weights
        self._swap: tuple[Mapping[str, Tensor], Mapping[str, Tensor]] | None = None  # live, exported

    def setup(self, registry: Registry) -> None:
        exports = [hook for hook in registry["hooks"].values() if isinstance(hook, Export) and hook.enabled]
        if len(owners := [each._owner.name for each in exports if each._owner.enabled]) > 1:
            raise UsageError(f"hooks {' and '.join(owners)} both choose the final weights; let only one")
        network, swap, self._swap = registry["network.self"], self._swap, None
        if swap and all(swap[1][name].to(tensor).equal(tensor) for name, tensor in network.state_dict().items()):
            network.load_state_dict(swap[0])

    def invoke(self, registry: Registry) -> None:
        if self._owner.enabled and (found := self._weights()):
            network = registry["network.self"]
            registry["run.exported"], self._swap = found[0], (copied(network.state_dict()), found[1])
            network.load_state_dict(found[1])

    def teardown(self, registry: Registry) -> None:
        if has_failed(registry) and not registry["run.exported"]:
            self.invoke(registry)
