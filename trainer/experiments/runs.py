"""Makes an experiment's runs from a config or from the user's function, and trains each to its end."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import keys
from trainer.config.resuming import origin_of_spec, resume_spec
from trainer.config.spec import Overrides, RunSpec, find_folded_set, read_spec
from trainer.core.arguments import validated
from trainer.core.construction import instantiate
from trainer.core.errors import UsageError, error_context
from trainer.core.randomness import default_seed, last_manual_seed
from trainer.data.splitting.splits import Folds, is_split
from trainer.experiments.shared_state import SharedStateDetector
from trainer.facade import Trainer
from trainer.hooks import priorities
from trainer.hooks.signals import EXTERNAL_STOP_REASONS
from trainer.registry.tree import Registry
from trainer.scheduling.hook import OPTIONS
from trainer.storage.experiments import STOP
from trainer.storage.folders import is_alive, is_run, origin_of
from trainer.storage.headers import MODEL, header_of
from trainer.storage.model_lookup import checkpoints_in, newest_intact_checkpoint

MakeRun = Callable[[dict[str, Any], Path], Trainer]
RunSource = Path | str | Mapping[str, Any] | RunSpec | MakeRun
END_OF_ROUND = "end of round"  # A population's run stops for this reason if another round follows.


class StoppedError(Exception):
    """Raised when `trainer stop` has been given for the whole experiment."""


@dataclass(frozen=True)
class RunFactory:
    """A factory for an experiment's runs, which differ only in their settings and their fold."""

    source: RunSpec | MakeRun
    folds: int | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seed: int = 0  # Runs that a function makes without a seed get this one, so that they share a split.
    shared: SharedStateDetector = dataclasses.field(default_factory=SharedStateDetector)

    @classmethod
    def of(
        cls, given: RunSource, overrides: Overrides, folds: int | None, resumed_folder: Path | None = None
    ) -> "RunFactory":
        """Returns the factory for a config or a function.

        With `resumed_folder`, a config keeps the overrides that the experiment in that folder was begun with.
        """
        if callable(given):
            if overrides:
                raise UsageError("overrides are for a config; a function can set its own values")
            return cls(given, None if folds is None else validated("folds", folds, Folds))
        spec = read_spec(given, overrides)
        if folds is not None:
            folded = find_folded_set(spec)
            name = folded[0] if folded else "validation"
            spec = read_spec(spec, {f"data.{name}.split": None, f"data.{name}.folds": folds})
        if resumed_folder:
            spec = resume_spec(spec, resumed_folder)
        if not (folded := find_folded_set(spec)):
            return cls(spec)
        name, count = folded
        with error_context(spec.name):
            return cls(spec, validated(f"data.{name}.folds", count, Folds))

    def in_folder(self, folder: Path) -> "RunFactory":
        """Returns the factory for the experiment in `folder`, which keeps the seed that it was begun with."""
        origin = origin_of(folder)
        return dataclasses.replace(self, seed=origin.get("seed", 0) if origin else last_manual_seed())

    @property
    def may_share_state(self) -> bool:
        """True if user code makes the network, and so may give the same one to several runs."""
        return not isinstance(self.source, RunSpec) or not {"network", "lightning"}.isdisjoint(self.source.tables)

    def with_settings(self, settings: Mapping[str, Any]) -> "RunFactory":
        return dataclasses.replace(self, settings={**self.settings, **settings})

    def refits(self, seed: int) -> list["RunFactory"]:
        """Returns a factory for each run that trains on all the folds. Each has a seed of its own."""
        if not isinstance(self.source, RunSpec):
            return []
        spec = read_spec(self.source, self.settings)
        if not (folded := find_folded_set(spec)):
            return []
        name = folded[0]
        sets = spec.tables["data"]
        has_seed = any(is_split(table) and "seed" in table for table in sets.values())
        split_seed = {} if has_seed else {f"data.{name}.seed": seed}  # This keeps a test set the same in every refit.
        count = sets[name].get("refit", 0)
        return [self.with_settings(split_seed | {"run.seed": seed + number}) for number in range(count)]

    def origin(self, folder: Path) -> dict[str, Any]:
        """Returns what the experiment's origin.json says about where its runs come from."""
        if isinstance(self.source, RunSpec):
            return origin_of_spec(self.source, folder)
        return {"config": None, "seed": self.seed}

    def make(self, out: Path, fold: int | str = 1, hooks: Mapping[str, dict[str, Any]] | None = None) -> Trainer:
        """Builds the run of one fold in `out`. `hooks` are extra hooks by name, as a config's tables."""
        token = default_seed.set(self.seed)
        try:
            run = self._make(out, fold, hooks)
        finally:
            default_seed.reset(token)
        self.shared.check(run)
        return run

    def _make(self, out: Path, fold: int | str, hooks: Mapping[str, dict[str, Any]] | None) -> Trainer:
        settings = dict(self.settings)
        hooks = hooks or {}
        if isinstance(self.source, RunSpec):
            settings |= {f"hooks.{name}": table for name, table in hooks.items()} | {"sweep": None}
            if folded := find_folded_set(self.source):
                settings[f"data.{folded[0]}.fold"] = fold
            return Trainer.from_config(dataclasses.replace(self.source, path=None), settings, out=out)
        if self.folds:
            settings["fold"] = fold
        run = self.source(settings, out)
        if not isinstance(run, Trainer) or not (run._files and run._files.folder == out):
            raise UsageError("the function gets (settings, out), and must return Trainer(..., out=out)")
        for name, table in hooks.items():
            options = {key: value for key, value in table.items() if key in OPTIONS}
            run.add_hook(instantiate("hooks", dict(table), None, exclude=OPTIONS), name, **options)
        return run

    def tables(self, run: Trainer) -> dict[str, Any] | None:
        """Returns the config of `run` with absolute paths and without its fold, or None for a function's run."""
        if not isinstance(self.source, RunSpec):
            return None
        tables: dict[str, Any] = run.registry["run.config"]
        given_keys = read_spec(self.source, dict(self.settings)).tables.get("run", {})
        tables["run"] = {key: value for key, value in tables["run"].items() if key in given_keys}
        if folded := find_folded_set(self.source):
            del tables["data"][folded[0]]["fold"]
        return tables


def train_to_end(run: Trainer, folder: Path, experiment: Path, shared: SharedStateDetector) -> dict[str, Any]:
    """Trains the run to its end, resuming it if `folder` has a checkpoint, and returns its summary."""
    workers = run.registry[keys.WORKERS]
    reason = None
    if workers.rank == 0:
        if is_run(folder) and not checkpoints_in(folder) and not is_alive(folder):
            (folder / MODEL).unlink(missing_ok=True)  # A run with no checkpoint is trained again.
        if not (run._files and run._files.is_reconfigured()):
            reason = _earlier_stop_reason(folder)
    if reason := workers.broadcast(reason):

        def stop_again(registry: Registry) -> None:
            registry["run.stop_reason"] = reason

        run.add_hook(stop_again, every="resume", priority=priorities.RESTORE_STOP)
    if workers.broadcast((experiment / STOP).exists()):
        raise StoppedError
    with shared.recording_changes(run):
        summary = run.fit(resume=True)
    if summary["run.stop_reason"] in EXTERNAL_STOP_REASONS and workers.broadcast((experiment / STOP).exists()):
        raise StoppedError
    return summary


def _earlier_stop_reason(folder: Path) -> str | None:
    """Returns the reason if a hook ended the run for good. The hook might not stop it again after a resume."""
    header = header_of(newest) if (newest := newest_intact_checkpoint(folder)) else None
    reason: str | None = (header or {}).get("values", {}).get("run.stop_reason")
    return (
        None if reason in (None, "finished", *EXTERNAL_STOP_REASONS) or str(reason).startswith(END_OF_ROUND) else reason
    )
