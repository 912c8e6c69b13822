"""The hook that merges other networks into the live one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from trainer import Hook, Registry, checked, copy_of, fork_rng, keys, load_weights, logger
from trainer.mergers import Merger, align, as_merger, check_against_run, recompute_statistics


def recompute_on_train(registry: Registry, network: nn.Module) -> None:
    """Recomputes the network's batch norm statistics on the training set, except those that training leaves alone."""
    live = registry[keys.NETWORK]
    frozen = {name for name, layer in live.named_modules() if live.training and not layer.training}
    with fork_rng():
        batches = registry[keys.data("train")].batches(registry[keys.BATCH_SIZE])
        recompute_statistics(network, (batch.inputs for batch in batches), frozen)


class Merge(Hook):
    """Merges `models` (modules, files or run folders) into the live network, which counts first.

    Files are read anew each time, so they can be those of another run that is still training.
    """

    state_id = "Merge"
    reads = writes = ("network.self",)

    @checked
    def __init__(
        self,
        models: Sequence[Path | nn.Module],
        merger: Merger | str | Mapping[str, Any] | None = None,
        only: str | Sequence[str] | None = None,
        base: Path | nn.Module | None = None,
        align: bool = False,
        recompute_statistics: bool = False,
        allow_mismatch: bool = False,
    ) -> None:
        self._models = list(models)
        self._base = base
        self._merger = as_merger(merger, only)
        self._aligns = align
        self.recompute_statistics = recompute_statistics
        self._allows_mismatch = allow_mismatch

    def _load_others(self, live: nn.Module) -> list[nn.Module]:
        others = [_as_module(model, live) for model in self._models]
        if self._aligns:
            others = [copy_of(other) for other in others]  # Aligning permutes a network in place.
            for other in others:
                align(other, live)
        return others

    def setup(self, registry: Registry) -> None:
        live = registry[keys.NETWORK]
        if self._base is not None:
            for _, merger in self._merger.rules():
                merger.base = _as_module(self._base, live)
        covered = self._merger.plan(live, *self._load_others(live), allow_mismatch=self._allows_mismatch)
        if not self._allows_mismatch:
            check_against_run(registry, self._models, self._base, covered)
        logger.info(f"hook {self.name} merges {len(covered)} of the network's {len(live.state_dict())} tensors")

    def invoke(self, registry: Registry) -> None:
        live = registry[keys.NETWORK]
        self._merger.merge(live, *self._load_others(live), allow_mismatch=True)  # `setup` has checked them.
        if self.recompute_statistics:
            recompute_on_train(registry, live)


def _as_module(model: Path | nn.Module, live: nn.Module) -> nn.Module:
    """Returns a module as it is, and loads a file into a copy of `live`, which gives its tensors their tags."""
    if isinstance(model, nn.Module):
        return model
    other = copy_of(live)
    load_weights(other, model, allow_mismatch=True)  # Only the layers that are merged must match.
    return other
