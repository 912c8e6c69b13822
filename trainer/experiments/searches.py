"""Chooses each trial's settings: by TPE, at random, or from a grid."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.samplers import RandomSampler, TPESampler

from trainer.core.errors import UsageError, error_context
from trainer.core.randomness import derive_seed
from trainer.experiments.journal import Journal
from trainer.experiments.runs import RunFactory
from trainer.experiments.space import MAX_TRIALS, Dimension, SweepOptions
from trainer.experiments.space_checks import CheckedSpace
from trainer.facade import Trainer
from trainer.storage.trials import Trial, ranked


def grid_of(options: SweepOptions, space: Mapping[str, Dimension]) -> dict[str, list[Any]]:
    """Returns the values of each key if the method is a grid, and refuses a grid that is too large."""
    if options.method != "grid":
        return {}
    grid = {}
    for key, each in space.items():
        with error_context(f"space.{key}"):
            grid[key] = each.grid()
    size = math.prod(map(len, grid.values()))
    if size > (options.trials or MAX_TRIALS):
        remedy = "leave trials out" if options.trials and size <= MAX_TRIALS else "make it smaller"
        raise UsageError(f'the grid has {size:,} trials; {remedy}, or use method = "random"')
    return grid


class Search:
    """Chooses a sweep's trials.

    Each choice follows from the seed, the trial's number and the journal, so a resumed sweep makes the same ones.
    """

    def __init__(self, options: SweepOptions, checked: CheckedSpace, folder: Path) -> None:
        self.options = options
        self.space = checked.space
        self.folder = folder
        self._grid = grid_of(options, self.space)
        self.size = math.prod(map(len, self._grid.values())) if self._grid else options.trials or 0

    def start_next(self, journal: Journal, trials: list[Trial]) -> bool:
        """Adds the next trial to the journal. Returns False if there is none to start."""
        number = len(trials)
        if number >= self.size:
            return False
        settings = self._from_grid(number) if self._grid else self.sample(journal, number)
        journal.start(f"trial-{number + 1:03d}", settings, self.space)
        return True

    def _from_grid(self, number: int) -> dict[str, Any]:
        settings = {}
        for key, values in reversed(self._grid.items()):
            number, position = divmod(number, len(values))
            settings[key] = values[position]
        return dict(reversed(settings.items()))

    def sample(self, journal: Journal, number: int) -> dict[str, Any]:
        """Draws the settings of trial `number`, with a sampler that is seeded for that trial alone."""
        seed = derive_seed(self.options.seed, "trial", number)
        placeholder = optuna.create_trial(value=0.0)  # A sampler wants a trial, and ours is not in the journal yet.
        study = journal.study()
        distributions = {key: each.distribution for key, each in self.space.items()}
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            is_tpe = self.options.method == "tpe"
            sampler = TPESampler(seed=seed, multivariate=True, constant_liar=False) if is_tpe else RandomSampler(seed)
        varying = {key: distribution for key, distribution in distributions.items() if not distribution.single()}
        values = sampler.sample_relative(study, placeholder, varying)
        fallback = RandomSampler(seed)
        for key, distribution in distributions.items():
            if key not in values:
                values[key] = fallback.sample_independent(study, placeholder, key, distribution)
        return {key: each.from_optuna(values[key]) for key, each in self.space.items()}

    def make(self, runs: RunFactory, trial: Trial) -> Trainer:
        return runs.with_settings(trial.settings).make(self.folder / trial.name)

    def ranking(self, trials: list[Trial]) -> list[Trial]:
        """Returns the trials that the best is chosen among, best first."""
        return ranked(trials, self.options.mode)

    def counted_trials(self, trials: list[Trial]) -> list[Trial]:
        """Returns the trials that the summary counts."""
        return [each for each in trials if each.state != "running"]

    def extra_summary(self, best: Trial, trials: list[Trial]) -> dict[str, Any]:
        """Returns what else the summary says.

        The best of many scores is partly luck. For a fair one, each half of the validation rows chooses a trial, and
        the other half scores it.
        """
        sign = 1 if self.options.mode == "min" else -1
        pairs = [each.halves or [] for each in trials if each.state == "complete"]
        if not all(pairs):
            return {}
        scores = [min(pairs, key=lambda pair: sign * pair[half])[1 - half] for half in (0, 1)]
        return {"sweep.fair_score": sum(scores) / 2}
