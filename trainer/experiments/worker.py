"""One process's part in a sweep: it takes trials from the journal until none is left."""

import gc
import json
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core.errors import SaveError, TrainerError
from trainer.core.log import logger, quietly
from trainer.experiments.cross_fitting import CrossFit, validation_behind
from trainer.experiments.folds import train_folds
from trainer.experiments.journal import Journal
from trainer.experiments.runs import Runs, StoppedError, finish
from trainer.experiments.searches import Search
from trainer.experiments.shared_parts import SharedPartError
from trainer.facade import Trainer
from trainer.registry.plain import shown
from trainer.storage.atomic import write_text
from trainer.storage.experiments import STOP, SUMMARY, fold_name
from trainer.storage.locks import Lock
from trainer.storage.metrics import read_metrics
from trainer.storage.trials import Trial


@dataclass
class Peers:
    """`run.sweep`: what a trial's hooks know of the sweep."""

    goal: str
    mode: str | None
    _runs: list[Path]
    _curves: dict[Path, list[float]] = field(repr=False)

    def curves(self) -> list[list[float]]:
        """For each trial that was complete when this one began, the goal's values in order; with folds, this fold's."""
        for run in (run for run in self._runs if run not in self._curves):
            self._curves[run] = [row[self.goal] for row in read_metrics(run) if row.get(self.goal) is not None]
        return [self._curves[run] for run in self._runs]


class Worker:
    def __init__(self, runs: Runs, search: Search, said: set[str], logs_trials: bool) -> None:
        self._runs, self._search, self._folder, self._options = runs, search, search.folder, search.options
        self._journal, self._said, self._logs_trials = Journal(search.folder, search.options.mode), said, logs_trials
        self._curves: dict[Path, list[float]] = {}

    def work(self) -> None:
        """It waits for the others' last trials too, since it must take over one whose process is killed."""
        # Each trial leaves garbage, and each search for it would also visit the million objects of torch's imports.
        was_frozen = gc.get_freeze_count()
        gc.freeze()
        try:
            self._work()
        finally:
            if not was_frozen:
                gc.unfreeze()

    def _work(self) -> None:
        while not (self._folder / STOP).exists():
            with self._journal.alone():
                taken, trials = self._take(), self._journal.trials()
            if taken is None:
                if not any(each.state == "running" for each in trials):
                    return
                time.sleep(0.1)
                continue
            trial, claim = taken
            try:
                halves: list[list[float]] = []
                state, score, reason = self._outcome(trial, trials, halves)
                with self._journal.alone():
                    is_known = halves and np.isfinite(halves).all()
                    self._journal.end(trial, state, score, reason, np.mean(halves, 0).tolist() if is_known else None)
                    claim.release()  # Windows deletes no file that is open.
                    claim.path.unlink()
                    self.summarise()
            finally:
                claim.release()
            settings = "  ".join(f"{key} {shown(value)}" for key, value in trial.settings.items())
            if state == "failed":
                logger.warning(f"{trial.name} failed: {reason} ({settings})")
            elif self._logs_trials:
                logger.info(f"{trial.name}  {state}  {shown(score)}  {settings}")
        raise StoppedError

    def _take(self) -> tuple[Trial, Lock] | None:
        """A trial that no living process holds: one that was interrupted, or else a new one."""
        while True:
            trials = self._journal.trials()
            for trial in (each for each in trials if each.state == "running"):
                if (claim := Lock(self._folder / f".{trial.name}.claim")).acquire(wait=False):
                    return trial, claim
            if not self._search.start_next(self._journal, trials):
                return None

    def _outcome(self, trial: Trial, trials: list[Trial], halves: list[list[float]]) -> tuple[str, float | None, str]:
        """Trains the trial. For each of its folds or its one run, `halves` gets the goal on each half of the rows."""
        folder, goal = self._folder / trial.name, self._options.goal
        complete = [self._folder / each.name for each in trials if each.state == "complete" and not each.lineage]

        def prepare(run: Trainer, fold: int) -> None:
            others = [each / fold_name(fold) for each in complete if fold > 0] if fold else complete
            run.registry["run.sweep"] = Peers(goal, self._options.mode, others, self._curves)
            if "hooks.progress" in run.registry:
                run.remove_hook("progress")

        def finished(cross_fit: CrossFit) -> None:
            values = [cross_fit.scores([half]).get(goal) for half in (0, 1)]
            halves.append([value if isinstance(value, int | float) else math.nan for value in values])

        try:
            with quietly(self._said):
                if self._runs.folds:
                    runs = self._runs.having(trial.settings)
                    summary = train_folds(runs, folder, self._folder, True, self._said, prepare, finished)
                else:
                    prepare(run := self._search.make(self._runs, trial), 0)
                    # A population has chosen by all the rows in each round, so no half can judge it.
                    validation = None if trial.lineage else validation_behind(run.registry, goal)
                    cross_fit = CrossFit(run.registry, validation.data) if validation else None
                    summary = finish(run, folder, self._folder, self._runs.shared)
                    if cross_fit and not str(summary["run.stop_reason"]).startswith("pruned"):
                        finished(cross_fit)
        except (StoppedError, SharedPartError):
            raise
        except Exception as error:
            if _is_from_storage(error):
                raise
            return "failed", None, str(error) if isinstance(error, TrainerError) else f"{type(error).__name__}: {error}"
        score, reason = summary.get(goal), str(summary["run.stop_reason"])
        if not isinstance(score, int | float):
            return "failed", None, f"{goal} is {'not a finite number' if goal in summary else 'missing'} at its end"
        return "pruned" if reason.startswith("pruned") else "complete", float(score), reason

    def summarise(self) -> dict[str, Any]:
        """Writes the summary, and the best trial's config."""
        with self._journal.alone():
            trials, search = self._journal.trials(), self._search
            states = [each.state for each in search.counted(trials)]
            summary: dict[str, Any] = {"sweep.goal": self._options.goal, "sweep.mode": self._options.mode}
            summary |= {"sweep.trials": len(states)} | {f"sweep.{s}": states.count(s) for s in ("pruned", "failed")}
            for best in search.standing(trials)[:1]:
                run = (self._folder / best.name).resolve()
                summary |= {"sweep.best.score": best.score, "sweep.best.run": str(run)}
                summary |= {"sweep.best.settings": best.settings} | search.remarks(best, trials)
                if (run / "config.toml").exists():
                    _update(self._folder / "best.toml", (run / "config.toml").read_text(encoding="utf-8"))
            _update(self._folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
        return summary


def _is_from_storage(error: BaseException | None) -> bool:
    """A full disk is not a trial's fault, so the trial stays open for `--resume`."""
    return error is not None and (isinstance(error, OSError | SaveError) or _is_from_storage(error.__cause__))


def _update(path: Path, text: str) -> None:
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        write_text(path, text)
