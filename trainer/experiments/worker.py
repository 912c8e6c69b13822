"""A worker of a sweep, which takes trials from the journal and trains them until none is left."""

import gc
import json
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core.errors import SaveError, TrainerError
from trainer.core.log import logger, only_new_warnings
from trainer.experiments.cross_fitting import CrossFit, validation_for_key
from trainer.experiments.folds import NO_FOLDS, REFIT, train_folds
from trainer.experiments.journal import Journal
from trainer.experiments.runs import RunFactory, StoppedError, train_to_end
from trainer.experiments.searches import Search
from trainer.experiments.shared_state import SharedStateError
from trainer.facade import Trainer
from trainer.registry.formatting import format_value
from trainer.storage.atomic import write_text
from trainer.storage.experiments import STOP, SUMMARY, fold_name
from trainer.storage.locks import Lock
from trainer.storage.metrics import read_metrics
from trainer.storage.trials import Trial


@dataclass
class SweepView:
    """What a trial's hooks know of the sweep, as `run.sweep`."""

    goal: str
    mode: str | None
    _runs: list[Path]
    _curves: dict[Path, list[float]] = field(repr=False)

    def curves(self) -> list[list[float]]:
        """Returns the goal's curve for each trial that was complete when this one began, in the same fold."""
        for run in (run for run in self._runs if run not in self._curves):
            self._curves[run] = [row[self.goal] for row in read_metrics(run) if row.get(self.goal) is not None]
        return [self._curves[run] for run in self._runs]


class Worker:
    """Trains a sweep's trials in this process, one after another."""

    def __init__(self, runs: RunFactory, search: Search, seen_warnings: set[str], logs_trials: bool) -> None:
        self._runs = runs
        self._search = search
        self._folder = search.folder
        self._options = search.options
        self._journal = Journal(search.folder, search.options.mode)
        self._seen_warnings = seen_warnings
        self._logs_trials = logs_trials
        self._curves: dict[Path, list[float]] = {}

    def work(self) -> None:
        """Returns when all trials have ended, since it must take over another worker's if that one is killed."""
        # Without this, every garbage collection would also visit the million objects that importing torch makes.
        was_frozen = gc.get_freeze_count()
        gc.freeze()
        try:
            self._work()
        finally:
            if not was_frozen:
                gc.unfreeze()

    def _work(self) -> None:
        while not (self._folder / STOP).exists():
            with self._journal.locked():
                claimed = self._claim_trial()
                trials = self._journal.trials()
            if claimed is None:
                if not any(each.state == "running" for each in trials):
                    return
                time.sleep(0.1)
                continue
            trial, claim = claimed
            try:
                halves: list[list[float]] = []
                state, score, reason = self._train_trial(trial, trials, halves)
                with self._journal.locked():
                    is_known = halves and np.isfinite(halves).all()
                    mean_halves = np.mean(halves, 0).tolist() if is_known else None
                    self._journal.end(trial, state, score, reason, mean_halves)
                    claim.release()  # Windows deletes no file that is open.
                    claim.path.unlink()
                    self.summarise()
            finally:
                claim.release()
            settings = "  ".join(f"{key} {format_value(value)}" for key, value in trial.settings.items())
            if state == "failed":
                logger.warning(f"{trial.name} failed: {reason} ({settings})")
            elif self._logs_trials:
                logger.info(f"{trial.name}  {state}  {format_value(score)}  {settings}")
        raise StoppedError

    def _claim_trial(self) -> tuple[Trial, Lock] | None:
        """Locks and returns an interrupted trial, or else a new one. Returns None if there is neither."""
        while True:
            trials = self._journal.trials()
            for trial in (each for each in trials if each.state == "running"):
                claim = Lock(self._folder / f".{trial.name}.claim")
                if claim.acquire(wait=False):
                    return trial, claim
            if not self._search.start_next(self._journal, trials):
                return None

    def _train_trial(
        self, trial: Trial, trials: list[Trial], halves: list[list[float]]
    ) -> tuple[str, float | None, str]:
        """Trains the trial, and returns its state, its score and why it ended.

        For each of its folds, or its one run, it appends the goal on each half of the validation rows to `halves`.
        """
        folder = self._folder / trial.name
        goal = self._options.goal
        complete = [self._folder / each.name for each in trials if each.state == "complete" and not each.lineage]

        def prepare(run: Trainer, fold: int) -> None:
            if fold == NO_FOLDS:
                others = complete
            elif fold == REFIT:  # It is compared with no other run.
                others = []
            else:
                others = [each / fold_name(fold) for each in complete]
            run.registry["run.sweep"] = SweepView(goal, self._options.mode, others, self._curves)
            if "hooks.progress" in run.registry:
                run.remove_hook("progress")

        def score_halves(cross_fit: CrossFit) -> None:
            values = [cross_fit.scores([half]).get(goal) for half in (0, 1)]
            halves.append([value if isinstance(value, int | float) else math.nan for value in values])

        try:
            with only_new_warnings(self._seen_warnings):
                if self._runs.folds:
                    runs = self._runs.with_settings(trial.settings)
                    summary = train_folds(runs, folder, self._folder, True, self._seen_warnings, prepare, score_halves)
                else:
                    run = self._search.make(self._runs, trial)
                    prepare(run, NO_FOLDS)
                    # A population has chosen by all the rows in each round, so no half can judge it.
                    validation = None if trial.lineage else validation_for_key(run.registry, goal)
                    cross_fit = CrossFit(run.registry, validation.data) if validation else None
                    summary = train_to_end(run, folder, self._folder, self._runs.shared)
                    if cross_fit and not str(summary["run.stop_reason"]).startswith("pruned"):
                        score_halves(cross_fit)
        except (StoppedError, SharedStateError):
            raise
        except Exception as error:
            if _is_storage_error(error):
                raise
            message = str(error) if isinstance(error, TrainerError) else f"{type(error).__name__}: {error}"
            return "failed", None, message
        score = summary.get(goal)
        reason = str(summary["run.stop_reason"])
        if not isinstance(score, int | float):
            return "failed", None, f"{goal} is {'not a finite number' if goal in summary else 'missing'} at its end"
        state = "pruned" if reason.startswith("pruned") else "complete"
        return state, float(score), reason

    def summarise(self) -> dict[str, Any]:
        """Writes the summary, and the best trial's config."""
        with self._journal.locked():
            trials = self._journal.trials()
            states = [each.state for each in self._search.counted_trials(trials)]
            summary: dict[str, Any] = {
                "sweep.goal": self._options.goal,
                "sweep.mode": self._options.mode,
                "sweep.trials": len(states),
                "sweep.pruned": states.count("pruned"),
                "sweep.failed": states.count("failed"),
            }
            if ranking := self._search.ranking(trials):
                best = ranking[0]
                run = (self._folder / best.name).resolve()
                summary["sweep.best.score"] = best.score
                summary["sweep.best.run"] = str(run)
                summary["sweep.best.settings"] = best.settings
                summary |= self._search.extra_summary(best, trials)
                if (run / "config.toml").exists():
                    _write_if_changed(self._folder / "best.toml", (run / "config.toml").read_text(encoding="utf-8"))
            _write_if_changed(self._folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
        return summary


def _is_storage_error(error: BaseException | None) -> bool:
    """True for an error such as a full disk, which is not the trial's fault and leaves it open for `--resume`."""
    return error is not None and (isinstance(error, OSError | SaveError) or _is_storage_error(error.__cause__))


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        write_text(path, text)
