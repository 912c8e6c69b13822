"""Running averages of the network."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.arguments import Share, checked
from trainer.hooks.export import Export
from trainer.hooks.merge import recompute_on_train
from trainer.mergers.averaging import fold, is_blendable, widened
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook


class _RunningAverage(Hook):
    """Keeps `shared.<name>.network`. With `export`, that is the run's model at the end."""

    scope = "together"

    def __init__(self, export: bool, recompute_statistics: bool) -> None:
        self._recomputes, self._count = recompute_statistics, 0
        self._network: nn.Module | None = None
        self._wide: dict[str, Tensor] = {}  # in float32, where the network's own type is too coarse
        self.requires = [Export(self, self._final)] if export else []
        self.reads = ("network.self",)

    def _share(self) -> float:
        """Of the live weights, in the average after `_count` earlier ones."""
        raise NotImplementedError

    def setup(self, registry: Registry) -> None:
        self.writes = (f"shared.{self.name}.network",)
        if self._network is None:
            self._network = copy.deepcopy(registry["network.self"]).requires_grad_(False).eval()
            self._network.zero_grad()
            own = _tensors(self._network)
            self._wide = {k: widened(t) for k, t in own.items() if is_blendable(t.dtype) and widened(t) is not t}
        self._own = _tensors(self._network)
        registry[self.writes[0]] = self._network

    def invoke(self, registry: Registry) -> None:
        share = self._share() if self._count else 1.0
        with torch.no_grad():
            for name, live in _tensors(registry["network.self"]).items():
                own = self._own[name]
                if not is_blendable(own.dtype):
                    own.copy_(live)
                    continue
                fold(mean := self._wide.get(name, own), live, share)
                if mean is not own:
                    own.copy_(mean)
        self._count += 1
        if self._recomputes and self._network:
            recompute_on_train(registry, self._network)

    def _final(self) -> tuple[str, Mapping[str, Tensor]] | None:
        return (
            (f"the average of hook {self.name}", self._network.state_dict()) if self._network and self._count else None
        )

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "wide": self._wide}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        for name, tensor in state["wide"].items():
            self._wide[name].copy_(tensor)


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    """A tied weight appears once, so it is averaged once."""
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}


class EMA(_RunningAverage):
    """An exponential average. With `warmup`, update n's decay is at most (1 + n) / (10 + n)."""

    every = "1 step"

    @checked
    def __init__(self, decay: Share = 0.999, warmup: bool = True, export: bool = False) -> None:
        super().__init__(export, recompute_statistics=False)
        self.decay, self.warmup = decay, warmup

    def _share(self) -> float:
        return 1 - (min(self.decay, (1 + self._count) / (10 + self._count)) if self.warmup else self.decay)


class SWA(_RunningAverage):
    """The plain mean of the weights at each firing (Izmailov et al., 2018)."""

    @checked
    def __init__(self, export: bool = False, recompute_statistics: bool = False) -> None:
        super().__init__(export, recompute_statistics)

    def _share(self) -> float:
        return 1 / (self._count + 1)
