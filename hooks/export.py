"""Makes other weights than the live ones the run's result."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainer import Hook, Registry, RunError, UsageError, copy_of, keys
from trainer.hooks import priorities
from trainer.hooks.signals import has_failed


def cpu_copy(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a deep copy of a state dict, with its tensors on the CPU."""
    return {
        name: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy_of(value)
        for name, value in weights.items()
    }


def is_unchanged(copy: Mapping[str, Any], weights: Mapping[str, Any]) -> bool:
    tensors = {n: v for n, v in weights.items() if isinstance(v, Tensor) and v.layout is torch.strided}
    return all(copy[name].to(tensor).equal(tensor) for name, tensor in tensors.items())


class Export(Hook):
    """Loads other weights into the network when the run ends, after the last checkpoint.

    `weights` returns a description and a state dict, or None. A further `fit` goes on from the live weights, unless
    the user has changed the network since.
    """

    state_id = "Export"
    every = "stop"
    priority = priorities.EXPORT
    reads = ("network.self",)
    writes = ("network.self", "run.exported")

    def __init__(self, owner: Hook, weights: Callable[[], tuple[str, Mapping[str, Tensor]] | None]) -> None:
        self._owner = owner
        self._weights = weights
        self._swap: tuple[Mapping[str, Tensor], Mapping[str, Tensor]] | None = None  # live, exported
        self._first_attributes: dict[Tensor, set[str]] = {}  # the names that each parameter had before any step
        self._set_aside: list[tuple[Tensor, str, Any]] = []

    def setup(self, registry: Registry) -> None:
        exports = [hook for hook in registry[keys.HOOKS].values() if isinstance(hook, Export) and hook.enabled]
        owners = [export._owner.name for export in exports if export._owner.enabled]
        if len(owners) > 1:
            raise UsageError(f"hooks {' and '.join(owners)} both choose the final weights; let only one")
        network = registry[keys.NETWORK]
        self._first_attributes = self._first_attributes or {each: set(vars(each)) for each in network.parameters()}
        if self._swap:
            live, exported = self._swap
            self._swap = None
            if is_unchanged(exported, network.state_dict()):
                network.load_state_dict(live)
                for parameter, name, value in self._set_aside:
                    setattr(parameter, name, value)

    def invoke(self, registry: Registry) -> None:
        if self._owner.enabled and (found := self._weights()):
            network = registry[keys.NETWORK]
            description, exported = found
            live = cpu_copy(network.state_dict())
            registry[keys.EXPORTED] = description
            self._swap = (live, exported)
            network.load_state_dict(exported)
            # A tensor that the run has hung on a parameter, such as its latent weights, belongs to the live ones.
            self._set_aside = [
                (parameter, name, vars(parameter).pop(name))
                for parameter, first in self._first_attributes.items()
                for name in sorted(vars(parameter).keys() - first)
                if isinstance(vars(parameter)[name], Tensor)
            ]

    def teardown(self, registry: Registry) -> None:
        if has_failed(registry) and not registry[keys.EXPORTED]:
            with suppress(RunError):  # Sharded weights are lost with a worker.
                self.invoke(registry)
