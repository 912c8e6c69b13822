"""Makes other weights than the live ones the run's result."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainer import Hook, Registry, RunError, UsageError, copy_of
from trainer.hooks.signals import has_failed


def copied(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {n: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else copy_of(v) for n, v in weights.items()}


def is_unchanged(copy: Mapping[str, Any], weights: Mapping[str, Any]) -> bool:
    tensors = {n: v for n, v in weights.items() if isinstance(v, Tensor) and v.layout is torch.strided}
    return all(copy[name].to(tensor).equal(tensor) for name, tensor in tensors.items())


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
        if swap and is_unchanged(swap[1], network.state_dict()):
            network.load_state_dict(swap[0])

    def invoke(self, registry: Registry) -> None:
        if self._owner.enabled and (found := self._weights()):
            network = registry["network.self"]
            registry["run.exported"], self._swap = found[0], (copied(network.state_dict()), found[1])
            network.load_state_dict(found[1])

    def teardown(self, registry: Registry) -> None:
        if has_failed(registry) and not registry["run.exported"]:
            with suppress(RunError):  # sharded weights are lost with a worker
                self.invoke(registry)
