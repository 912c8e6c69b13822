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

from trainer.core.errors import UsageError, at
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.core.randomness import derived
from trainer.experiments.checks import Checked
from trainer.experiments.journal import Journal
from trainer.experiments.runs import PAUSE, Runs
from trainer.experiments.searches import Search
from trainer.experiments.space import SweepOptions
from trainer.facade import Trainer
from trainer.mergers import as_merger, merge_files
from trainer.registry.tree import Registry
from trainer.scheduling.intervals import interval
from trainer.storage.atomic import PARTIAL, replacing
from trainer.storage.checkpoints import read_checkpoint
from trainer.storage.finding import checkpoints_in, whole_checkpoint
from trainer.storage.folders import LOCK, is_run
from trainer.storage.headers import FROZEN, MODEL
from trainer.storage.run_files import RunFiles
from trainer.storage.tensors import read_tensors
from trainer.storage.trials import Trial, ranked

_DRAWN_ANEW = 0.25  # the chance that a setting is not moved from the parent's, but drawn from its whole range


class Population(Search):
    def __init__(self, options: SweepOptions, checked: Checked, folder: Path) -> None:
        super().__init__(options, checked, folder)
        self._live, self._round = checked.live, interval(options.every or "1 epoch")
        self._replaced = max(1, int(self.size * (options.replace or 0.25)))
        with at("merger"):
            self._merger = as_merger(options.merger) if options.merger else None
            rules = self._merger.rules() if self._merger else ()
            if problems := [
                text for _, each in rules for text in each.problems(2) + ["it needs a base"] * each.needs_base
            ]:
                raise UsageError(f'it cannot blend two members: {problems[0]}; use "average"')
        if fixed := [key for key in self.space if key not in self._live]:
            logger.info(f"{listed(fixed)} cannot change during a run, so a member only inherits that")

    def start_next(self, journal: Journal, trials: list[Trial]) -> bool:
        done, member = divmod(len(trials), self.size)
        name, before = f"member-{member + 1:02d}-round-{done + 1:03d}", self._of_round(trials, done)
        place: dict[str, Any] = {"member": member + 1, "round": done + 1}
        if not done:
            first = self.sampled(journal, member)
            journal.start(name, first, self.space, **place, first=first, at={}, parents=[], blends=0)
            return True
        order = ranked(before, self.options.mode)
        if any(each.state == "running" for each in before) or not any(each.reason.startswith(PAUSE) for each in order):
            return False
        own, chance = before[member], random.Random(derived(self.options.seed, "round", len(trials)))
        parents = [own] if own in order[: self.size - self._replaced] else self._parents(order, chance)
        settings, lineage = parents[0].settings, parents[0].lineage | place
        lineage |= {"parents": [each.name for each in parents], "blends": lineage["blends"] + (len(parents) > 1)}
        if parents[0] is not own:
            drawn = self.sampled(journal, len(trials))
            changes = {
                key: drawn[key] if chance.random() < _DRAWN_ANEW else self.space[key].near(settings[key], chance)
                for key in self._live
            }
            moment = f"{done * self._round.size} {self._round.unit}"
            settings, lineage["at"] = settings | changes, lineage["at"] | ({moment: changes} if changes else {})
        journal.start(name, settings, self.space, **lineage)
        if done > 1:
            self._drop_weights(self._of_round(trials, done - 1)[member])
        return True

    def _of_round(self, trials: list[Trial], number: int) -> list[Trial]:
        return trials[max(0, number - 1) * self.size : number * self.size]

    def _parents(self, order: list[Trial], chance: random.Random) -> list[Trial]:
        """A good member and, to blend it with, the best other that has the same layers."""

        def inherited(trial: Trial) -> list[Any]:
            return [value for key, value in trial.settings.items() if key not in self._live]

        parent = chance.choice(order[: self._replaced])
        alike = [
            each
            for each in order[: max(2, self.size // 2)]
            if each is not parent and inherited(each) == inherited(parent)
        ]
        return [parent, *alike[: 1 if self._merger else 0]]

    def _drop_weights(self, trial: Trial) -> None:
        """Removes what the round saved, and nothing that the user has put beside it."""
        RunFiles(self.folder / trial.name).remove_checkpoints()
        (self.folder / trial.name / MODEL).unlink(missing_ok=True)

    def make(self, runs: Runs, trial: Trial) -> Trainer:
        lineage, folder, every = trial.lineage, self.folder / trial.name, self._round
        if lineage["parents"] and not checkpoints_in(folder):
            self._inherit([self.folder / name for name in lineage["parents"]], folder)
        schedule = {"type": "set", "every": every.text, "at": lineage["at"]}
        run = runs.having(lineage["first"]).make(folder, hooks={"population": schedule})

        def end_of_round(registry: Registry) -> None:
            is_due = registry[f"run.{every.unit[:-1]}"] >= every.size * lineage["round"]
            ends = [(registry[f"run.{unit}"], registry[f"run.total_{unit}s"]) for unit in ("step", "epoch")]
            if is_due and not registry["run.stop_reason"] and all(now != total for now, total in ends):
                registry["run.stop_reason"] = f"{PAUSE} {lineage['round']}"

        run.add_hook(end_of_round, every=(every.text, "resume"), priority=150)
        return run

    def _inherit(self, parents: list[Path], folder: Path) -> None:
        files = [file for parent in parents if (file := whole_checkpoint(parent))]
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
                merge_files(self._merger, files, blend := Path(scratch) / MODEL, allow_mismatch=True)
                dataclasses.replace(read_checkpoint(files[0]), weights=read_tensors(blend)).write(target)
        else:
            with replacing(target) as partial:
                shutil.copyfile(files[0], partial)

    def standing(self, trials: list[Trial]) -> list[Trial]:
        return ranked(self.counted(trials), self.options.mode)

    def counted(self, trials: list[Trial]) -> list[Trial]:
        """The last round that is over."""
        over = next((each.number for each in trials if each.state == "running"), len(trials)) // self.size
        return self._of_round(trials, over)

    def remarks(self, best: Trial, trials: list[Trial]) -> dict[str, Any]:
        lineage = best.lineage
        schedule = {"start": lineage["first"]} | lineage["at"]
        return {
            "sweep.rounds": lineage["round"],
            "sweep.best.schedule": schedule,
            "sweep.best.blends": lineage["blends"],
        }
