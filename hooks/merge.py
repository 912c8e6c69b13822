"""Folds other networks into the live one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from trainer import Hook, Registry, checked, copy_of, fork_rng, load_weights, logger
from trainer.mergers import Merger, align, as_merger, check_against_run, recompute_statistics


def recompute_on_train(registry: Registry, network: nn.Module) -> None:
    with fork_rng():
        batches = registry["data.train.self"].batches(registry["run.batch_size"])
        recompute_statistics(network, (batch.inputs for batch in batches))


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
        self._models, self._base, self._merger = list(models), base, as_merger(merger, only)
        self._aligns, self.recompute_statistics = align, recompute_statistics
        self._allows_mismatch = allow_mismatch

    def _others(self, live: nn.Module) -> list[nn.Module]:
        others = [_opened(model, live) for model in self._models]
        for other in (others := list(map(copy_of, others))) if self._aligns else ():
            align(other, live)
        return others

    def setup(self, registry: Registry) -> None:
        live, rules = registry["network.self"], self._merger.rules()
        for _, merger in rules if self._base is not None else ():
            merger.base = _opened(self._base, live)  # type: ignore[arg-type]
        covered = self._merger.plan(live, *self._others(live), allow_mismatch=self._allows_mismatch)
        if not self._allows_mismatch:
            check_against_run(registry, self._models, self._base, covered)
        logger.info(f"hook {self.name} merges {len(covered)} of the network's {len(live.state_dict())} tensors")

    def invoke(self, registry: Registry) -> None:
        live = registry["network.self"]
        self._merger.merge(live, *self._others(live), allow_mismatch=True)  # setup has checked them
        if self.recompute_statistics:
            recompute_on_train(registry, live)


def _opened(model: Path | nn.Module, live: nn.Module) -> nn.Module:
    """A file's weights go into a copy of the network, which gives them their tags."""
    if isinstance(model, nn.Module):
        return model
    load_weights(other := copy_of(live), model, allow_mismatch=True)  # only the layers that are merged must match
    return other
