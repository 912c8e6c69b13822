"""Chooses the settings of a refit, which trains on all rows and so takes its length and threshold from the folds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.core.names import counted
from trainer.experiments.cross_fitting import validation_for_key
from trainer.hooks.prune import Prune
from trainer.hooks.stopping import EarlyStop
from trainer.hooks.threshold import Threshold
from trainer.hooks.validation import Validation
from trainer.registry.tree import Registry
from trainer.scheduling.options import option


def best_length(registry: Registry, name: str | None) -> tuple[float, float] | None:
    """Returns the steps and the epochs after which a finished fold was best on the set `name`, if a hook chose that."""
    for hook in registry["hooks"].values():
        if _is_early_stop_on(registry, hook, name) and (step := registry.get(f"shared.{hook.name}.best_step")):
            samples_per_step = registry["run.samples"] / registry["run.step"]
            steps_per_epoch = (registry["data.train.self"].size or math.inf) / samples_per_step
            return step, step / steps_per_epoch
    return None


def _is_early_stop_on(registry: Registry, hook: Any, name: str | None) -> bool:
    """True if `hook` is an enabled early stopper that watches a score on the data set `name`."""
    validation = validation_for_key(registry, hook.key) if isinstance(hook, EarlyStop) and hook.enabled else None
    return validation is not None and validation.data == name


def refit_settings(fold: Registry, name: str | None, lengths: Sequence[tuple[float, float] | None]) -> dict[str, Any]:
    """Returns overrides that give a refit the folds' mean length, and turn off what would judge it by its own rows.

    `fold` is a finished fold's registry, and `name` is its held-out set.
    """
    settings: dict[str, Any] = {}
    config = fold["run.config"]
    hooks = {hook.name: hook for hook in fold["hooks"].values() if hook.enabled}
    for hook in list(hooks.values()):
        is_threshold = isinstance(hook, Threshold) and hook.on == name
        needs_held_out = is_threshold or isinstance(hook, Prune) or _is_early_stop_on(fold, hook, name)
        if needs_held_out and hook.name in config.get("hooks", {}):
            settings[f"hooks.{hook.name}"] = None
            del hooks[hook.name]
    if known := [length for length in lengths if length]:  # The schedule stays as it is, as it did in the folds.
        steps, epochs = (max(1, round(float(mean))) for mean in np.mean(known, 0))
        unit, count = ("epoch", epochs) if fold["run.total_epochs"] else ("step", steps)
        reason = f"the folds were best after {counted(count, unit)}"
        settings["hooks.best_of_folds"] = {
            "type": "stop",
            "every": counted(count, unit).replace(",", ""),
            "reason": reason,
        }
    # A validation run on the held-out set is turned off, unless a remaining hook reads its scores.
    keys_read = " ".join(f"{option(hook, 'reads')} {option(hook, 'when')}" for hook in hooks.values())
    for hook in hooks.values():
        if isinstance(hook, Validation) and hook.data == name and f"scores.{hook.run}." not in keys_read:
            settings[f"validations.{hook.run}.enabled"] = False
    return settings


def mean_threshold(summaries: Sequence[Mapping[str, Any]]) -> float | None:
    """Returns the mean of the thresholds that the folds chose, or None if none chose one."""
    thresholds = [each["run.threshold"] for each in summaries if each.get("run.threshold") is not None]
    return float(np.mean(thresholds)) if thresholds else None
