"""Running averages of the network."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from trainer import Hook, Registry, checked, keys
from trainer.hooks.export import Export
from trainer.hooks.merge import recompute_on_train
from trainer.mergers import RunningAverage


class _Average(Hook):
    """Keeps an average of the network as `shared.<name>.network`. With `export`, that is the run's final model."""

    scope = "together"
    _average: RunningAverage

    def __init__(self, export: bool, recompute_statistics: bool) -> None:
        self._recomputes_statistics = recompute_statistics
        self.requires = [Export(self, self._weights_to_export)] if export else []
        self.reads = ("network.self",)

    def _live_weight(self, count: int) -> float:
        """Returns the weight that the live network gets in the average, after `count` earlier updates."""
        raise NotImplementedError

    def setup(self, registry: Registry) -> None:
        self.writes = (f"shared.{self.name}.network",)
        if not hasattr(self, "_average"):
            self._average = RunningAverage(registry[keys.NETWORK])
        registry[self.writes[0]] = self._average.network

    def invoke(self, registry: Registry) -> None:
        self._average.update(registry[keys.NETWORK], self._live_weight(self._average.count))
        if self._recomputes_statistics:
            recompute_on_train(registry, self._average.network)

    def _weights_to_export(self) -> tuple[str, Mapping[str, Tensor]] | None:
        if not (hasattr(self, "_average") and self._average.count):
            return None
        return f"the average of hook {self.name}", self._average.network.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self._average.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average.load_state_dict(state)


class EMA(_Average):
    """An exponential moving average of the weights. With `warmup`, update n's decay is at most (1 + n) / (10 + n)."""

    state_id = "EMA"
    every = "1 step"

    @checked
    def __init__(
        self, decay: Annotated[float, Field(ge=0, le=1)] = 0.999, warmup: bool = True, export: bool = False
    ) -> None:
        super().__init__(export, recompute_statistics=False)
        self.decay = decay
        self.warmup = warmup

    def _live_weight(self, count: int) -> float:
        decay = min(self.decay, (1 + count) / (10 + count)) if self.warmup else self.decay
        return 1 - decay


class SWA(_Average):
    """Stochastic weight averaging: the mean of the weights at each firing (Izmailov et al., 2018)."""

    state_id = "SWA"

    @checked
    def __init__(self, export: bool = False, recompute_statistics: bool = False) -> None:
        super().__init__(export, recompute_statistics)

    def _live_weight(self, count: int) -> float:
        return 1 / (count + 1)
