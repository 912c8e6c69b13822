"""Population-based training.

Each round of each member is a run of its own, which starts from a copy of a checkpoint of the round before. So nothing
that another member reads is ever changed. Its config is its first ancestor's with a `set` hook that has every change
since, which is why that config alone reproduces it.
"""

import dataclasses
import errno
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError, error_context
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.core.randomness import derive_seed
from trainer.experiments.journal import Journal
from trainer.experiments.runs import END_OF_ROUND, RunFactory
from trainer.experiments.searches import Search
from trainer.experiments.space import SweepOptions
from trainer.experiments.space_checks import CheckedSpace
from trainer.facade import Trainer
from trainer.hooks import priorities
from trainer.mergers import as_merger, merge_files
from trainer.registry.tree import Registry
from trainer.scheduling.intervals import interval
from trainer.storage.atomic import PARTIAL, atomic_write
from trainer.storage.checkpoints import read_checkpoint
from trainer.storage.folders import LOCK, is_run
from trainer.storage.headers import FROZEN, MODEL
from trainer.storage.model_lookup import checkpoints_in, newest_intact_checkpoint
from trainer.storage.run_files import RunFiles
from trainer.storage.tensors import read_tensors
from trainer.storage.trials import Trial, ranked

# With this probability a setting is drawn from its whole range, instead of being perturbed from the parent's.
_RESAMPLE_PROBABILITY = 0.25


class Population(Search):
    """A search in which the worst members of each round go on from copies of the best, with changed settings."""

    def __init__(self, options: SweepOptions, checked: CheckedSpace, folder: Path) -> None:
        super().__init__(options, checked, folder)
        self._live = checked.live
        self._round = interval(options.every or "1 epoch")
        self._replaced_count = max(1, int(self.size * (options.replace or 0.25)))
        with error_context("merger"):
            self._merger = as_merger(options.merger) if options.merger else None
            self._check_merger()
        if fixed := [key for key in self.space if key not in self._live]:
            logger.info(f"{listed(fixed)} cannot change during a run, so a member only inherits that")

    def _check_merger(self) -> None:
        """Raises if the merger cannot merge two models without a base."""
        problems: list[str] = []
        for _, rule in self._merger.rules() if self._merger else ():
            problems += rule.problems(2)
            if rule.needs_base:
                problems.append("it needs a base")
        if problems:
            raise UsageError(f'it cannot blend two members: {problems[0]}; use "average"')

    def start_next(self, journal: Journal, trials: list[Trial]) -> bool:
        """Starts the next member's round. Returns False while the round before is running, and after the last."""
        rounds_done, member = divmod(len(trials), self.size)
        name = f"member-{member + 1:02d}-round-{rounds_done + 1:03d}"
        position: dict[str, Any] = {"member": member + 1, "round": rounds_done + 1}
        if rounds_done == 0:
            first = self.sample(journal, member)
            journal.start(name, first, self.space, **position, first=first, at={}, parents=[], blends=0)
            return True
        previous = self._trials_of_round(trials, rounds_done)
        ranking = ranked(previous, self.options.mode)
        is_running = any(trial.state == "running" for trial in previous)
        has_next_round = any(trial.reason.startswith(END_OF_ROUND) for trial in ranking)
        if is_running or not has_next_round:
            return False
        rng = random.Random(derive_seed(self.options.seed, "round", len(trials)))
        survives = previous[member] in ranking[: self.size - self._replaced_count]
        parents = [previous[member]] if survives else self._choose_parents(ranking, rng)
        settings = parents[0].settings
        lineage = parents[0].lineage | position
        lineage["parents"] = [parent.name for parent in parents]
        if len(parents) > 1:
            lineage["blends"] += 1
        if parents[0] is not previous[member]:
            changes = self._perturb(settings, self.sample(journal, len(trials)), rng)
            if changes:
                settings = settings | changes
                lineage["at"] = lineage["at"] | {f"{rounds_done * self._round.size} {self._round.unit}": changes}
        journal.start(name, settings, self.space, **lineage)
        if rounds_done > 1:
            self._drop_weights(self._trials_of_round(trials, rounds_done - 1)[member])
        return True

    def _trials_of_round(self, trials: list[Trial], number: int) -> list[Trial]:
        """Returns the trials of a round, counted from 1."""
        return trials[max(0, number - 1) * self.size : number * self.size]

    def _perturb(self, settings: dict[str, Any], resampled: dict[str, Any], rng: random.Random) -> dict[str, Any]:
        """Returns a new value for each key that can change during a run."""
        changes = {}
        for key in self._live:
            if rng.random() < _RESAMPLE_PROBABILITY:
                changes[key] = resampled[key]
            else:
                changes[key] = self.space[key].perturb(settings[key], rng)
        return changes

    def _choose_parents(self, ranking: list[Trial], rng: random.Random) -> list[Trial]:
        """Returns one of the best members and, if there is a merger, the best other with the same fixed settings."""

        def fixed_settings(trial: Trial) -> list[Any]:
            return [value for key, value in trial.settings.items() if key not in self._live]

        parent = rng.choice(ranking[: self._replaced_count])
        if self._merger:
            for other in ranking[: max(2, self.size // 2)]:
                if other is not parent and fixed_settings(other) == fixed_settings(parent):
                    return [parent, other]
        return [parent]

    def _drop_weights(self, trial: Trial) -> None:
        """Removes what the round saved, and nothing that the user has put beside it."""
        RunFiles(self.folder / trial.name).remove_checkpoints()
        (self.folder / trial.name / MODEL).unlink(missing_ok=True)

    def make(self, runs: RunFactory, trial: Trial) -> Trainer:
        """Makes the run of one round, which goes on from its parents' checkpoints and stops when the round ends."""
        lineage = trial.lineage
        folder = self.folder / trial.name
        every = self._round
        if lineage["parents"] and not checkpoints_in(folder):
            self._inherit([self.folder / name for name in lineage["parents"]], folder)
        schedule = {"type": "set", "every": every.text, "at": lineage["at"]}
        run = runs.with_settings(lineage["first"]).make(folder, hooks={"population": schedule})

        def end_of_round(registry: Registry) -> None:
            is_due = registry[f"run.{every.unit[:-1]}"] >= every.size * lineage["round"]
            is_at_end = any(registry[f"run.{unit}"] == registry[f"run.total_{unit}s"] for unit in ("step", "epoch"))
            if is_due and not is_at_end and not registry["run.stop_reason"]:
                registry["run.stop_reason"] = f"{END_OF_ROUND} {lineage['round']}"

        run.add_hook(end_of_round, every=(every.text, "resume"), priority=priorities.END_OF_ROUND)
        return run

    def _inherit(self, parents: list[Path], folder: Path) -> None:
        """Gives `folder` a copy of the first parent's checkpoint, with merged weights if there are two parents."""
        files = [file for parent in parents if (file := newest_intact_checkpoint(parent))]
        if len(files) < len(parents):
            raise OSError(f"{listed(parents)} has no checkpoint to go on from; a population needs the autosave hook")
        if any(folder.glob("*")) and not is_run(folder):
            raise FileExistsError(errno.EEXIST, "it holds files that are not a run's; move them", str(folder))
        folder.mkdir(exist_ok=True)
        (folder / LOCK).touch()
        if (frozen := files[0].parent / FROZEN).exists():
            shutil.copytree(frozen, folder / "checkpoints" / FROZEN, dirs_exist_ok=True)
        shutil.copyfile(parents[0] / "metrics.jsonl", folder / "metrics.jsonl")
        # The checkpoint comes last and whole, so after a kill the round inherits again.
        target = folder / "checkpoints" / files[0].name
        if self._merger and len(files) > 1:
            with tempfile.TemporaryDirectory(PARTIAL, ".", folder) as scratch:
                merged = Path(scratch) / MODEL
                merge_files(self._merger, files, merged, allow_mismatch=True)
                dataclasses.replace(read_checkpoint(files[0]), weights=read_tensors(merged)).write(target)
        else:
            with atomic_write(target) as partial:
                shutil.copyfile(files[0], partial)

    def ranking(self, trials: list[Trial]) -> list[Trial]:
        return ranked(self.counted_trials(trials), self.options.mode)

    def counted_trials(self, trials: list[Trial]) -> list[Trial]:
        """Returns the trials of the last round that has ended."""
        first_running = next((trial.number for trial in trials if trial.state == "running"), len(trials))
        return self._trials_of_round(trials, first_running // self.size)

    def extra_summary(self, best: Trial, trials: list[Trial]) -> dict[str, Any]:
        lineage = best.lineage
        schedule = {"start": lineage["first"]} | lineage["at"]
        return {
            "sweep.rounds": lineage["round"],
            "sweep.best.schedule": schedule,
            "sweep.best.blends": lineage["blends"],
        }
