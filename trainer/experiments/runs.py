"""Makes an experiment's runs from a config or from the user's function, and trains each to its end."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.resuming import origin_of_spec, resumed
from trainer.config.spec import Overrides, RunSpec, folded_set, read_spec
from trainer.core.arguments import validated
from trainer.core.construction import instantiate
from trainer.core.errors import UsageError, at
from trainer.core.randomness import default_seed, manual_seed
from trainer.data.splits import Folds, is_split
from trainer.experiments.shared_parts import SharedParts
from trainer.facade import Trainer
from trainer.hooks.signals import BREAKS
from trainer.registry.tree import Registry
from trainer.scheduling.hook import OPTIONS
from trainer.storage.experiments import STOP
from trainer.storage.finding import checkpoints_in, whole_checkpoint
from trainer.storage.folders import is_alive, is_run, origin_of
from trainer.storage.headers import MODEL, header_of

Make = Callable[[dict[str, Any], Path], Trainer]
Given = Path | str | Mapping[str, Any] | RunSpec | Make
PAUSE = "end of round"  # a reason to stop that the next round goes on from


class StoppedError(Exception):
    """`trainer stop` was given for the whole experiment."""


@dataclass(frozen=True)
class Runs:
    """All the runs that differ only in some settings. A run's fold is the setting `fold`."""

    source: RunSpec | Make
    folds: int | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seed: int = 0  # of the runs that a function makes without one, so that they share a split
    shared: SharedParts = dataclasses.field(default_factory=SharedParts)

    @classmethod
    def of(cls, given: Given, overrides: Overrides, folds: int | None, resumed_folder: Path | None = None) -> "Runs":
        """With `resumed_folder`, a config keeps the overrides that the experiment in that folder was begun with."""
        if callable(given):
            if overrides:
                raise UsageError("overrides are for a config; a function can set its own values")
            return cls(given, None if folds is None else validated("folds", folds, Folds))
        spec = read_spec(given, overrides)
        if folds is not None:
            name = (folded_set(spec) or ["validation"])[0]
            spec = read_spec(spec, {f"data.{name}.split": None, f"data.{name}.folds": folds})
        if resumed_folder:
            spec = resumed(spec, resumed_folder)
        with at(spec.name):
            return cls(
                spec, validated(f"data.{found[0]}.folds", found[1], Folds) if (found := folded_set(spec)) else None
            )

    def in_folder(self, folder: Path) -> "Runs":
        """Returns the runs of the experiment in `folder`, which keeps the seed that it was begun with."""
        origin = origin_of(folder)
        return dataclasses.replace(self, seed=origin.get("seed", 0) if origin else manual_seed())

    @property
    def may_share_parts(self) -> bool:
        """Whether the user's code makes the network, and so may give the same one to several runs."""
        return not isinstance(self.source, RunSpec) or "network" in self.source.tables

    def having(self, settings: Mapping[str, Any]) -> "Runs":
        return dataclasses.replace(self, settings={**self.settings, **settings})

    def refits(self, seed: int) -> list["Runs"]:
        """Those to train on all the folds, each from its own first weights."""
        if not (
            isinstance(self.source, RunSpec) and (found := folded_set(spec := read_spec(self.source, self.settings)))
        ):
            return []
        sets = spec.tables["data"]
        has_seed = any(is_split(table) and "seed" in table for table in sets.values())
        pinned = {} if has_seed else {f"data.{found[0]}.seed": seed}  # a test set stays the same
        return [self.having(pinned | {"run.seed": seed + n}) for n in range(sets[found[0]].get("refit", 0))]

    def origin(self, folder: Path) -> dict[str, Any]:
        if isinstance(self.source, RunSpec):
            return origin_of_spec(self.source, folder)
        return {"config": None, "seed": self.seed}

    def make(self, out: Path, fold: int | str = 1, hooks: Mapping[str, dict[str, Any]] | None = None) -> Trainer:
        """`hooks` are tables, as a config has them."""
        token = default_seed.set(self.seed)
        try:
            run = self._make(out, fold, hooks)
        finally:
            default_seed.reset(token)
        self.shared.check(run)
        return run

    def _make(self, out: Path, fold: int | str, hooks: Mapping[str, dict[str, Any]] | None) -> Trainer:
        settings, hooks = dict(self.settings), hooks or {}
        if isinstance(spec := self.source, RunSpec):
            settings |= {f"hooks.{name}": table for name, table in hooks.items()} | {"sweep": None}
            settings |= {f"data.{found[0]}.fold": fold} if (found := folded_set(spec)) else {}
            return Trainer.from_config(dataclasses.replace(spec, path=None), settings, out=out)
        run = spec(settings | ({"fold": fold} if self.folds else {}), out)
        if not isinstance(run, Trainer) or not (run._files and run._files.folder == out):
            raise UsageError("the function gets (settings, out), and must return Trainer(..., out=out)")
        for name, table in hooks.items():
            options = {key: value for key, value in table.items() if key in OPTIONS}
            run.add_hook(instantiate("hooks", dict(table), None, less=OPTIONS), name, **options)
        return run

    def tables(self, run: Trainer) -> dict[str, Any] | None:
        """The config behind one of the runs, with full paths, and for all its folds."""
        if not isinstance(self.source, RunSpec):
            return None
        tables: dict[str, Any] = run.registry["run.config"]
        tables["run"] = {key: value for key, value in tables["run"].items() if key in self._run_keys()}
        if found := folded_set(self.source):
            del tables["data"][found[0]]["fold"]
        return tables

    def _run_keys(self) -> set[str]:
        assert isinstance(self.source, RunSpec)
        return set(read_spec(self.source, dict(self.settings)).tables.get("run", {}))


def finish(run: Trainer, folder: Path, experiment: Path, shared: SharedParts) -> dict[str, Any]:
    """Trains from wherever the folder's run has come to, and returns its summary."""
    workers, reason = run.registry["run.workers"], None
    if workers.rank == 0:
        if is_run(folder) and not checkpoints_in(folder) and not is_alive(folder):
            (folder / MODEL).unlink(missing_ok=True)  # with no checkpoint, it is trained again
        reason = None if run._files and run._files.is_reconfigured() else _verdict(folder)
    if reason := workers.broadcast(reason):

        def stop_again(registry: Registry) -> None:
            registry["run.stop_reason"] = reason

        run.add_hook(stop_again, every="resume", priority=-200)
    if workers.broadcast((experiment / STOP).exists()):
        raise StoppedError
    with shared.watching(run):
        summary = run.fit(resume=True)
    if summary["run.stop_reason"] in BREAKS and workers.broadcast((experiment / STOP).exists()):
        raise StoppedError
    return summary


def _verdict(folder: Path) -> str | None:
    """Why a hook ended the run. It may not say so again when the run resumes, and the run must not go on."""
    header = header_of(newest) if (newest := whole_checkpoint(folder)) else None
    reason: str | None = (header or {}).get("values", {}).get("run.stop_reason")
    return None if reason in (None, "finished", *BREAKS) or str(reason).startswith(PAUSE) else reason
