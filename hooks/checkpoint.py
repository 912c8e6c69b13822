"""The hook that saves checkpoints."""

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

from pydantic import PositiveInt

from trainer import Hook, Registry, RunError, UsageError, checked, intervals, keys, logger, save_model
from trainer.hooks.export import cpu_copy, is_unchanged
from trainer.hooks.validation import scored_network

_MAX_TIME_FRACTION = 0.02  # that timed saves may take
_NEW_BEST = r"new_m(?:ax|in)\s*\(\s*{}\s*\)"
_StepWeights = tuple[int, dict[str, Any]]


class Checkpoint(Hook):
    """Writes `checkpoints/<name>-<step>.safetensors`, and keeps the newest `keep` of its own.

    After a failed save training goes on, and the run fails at its end unless a later save has made up for it.
    A timed save is put off while saving would take over 2% of the time.
    """

    state_id = "Checkpoint"
    is_passive = True
    writes = ("run.saves",)

    @checked
    def __init__(self, keep: PositiveInt | None = 3) -> None:
        self.keep = keep
        self._save_began = 0.0
        self._no_timed_save_until = 0.0
        self._unsaved: _StepWeights | None = None  # of a save that failed, and must be tried again
        self._scored: _StepWeights | None = None  # behind the latest score in a `new_max` or `new_min`

    def setup(self, registry: Registry) -> None:
        # Without a folder, it runs at once so that the run is refused before step 1.
        self.always = () if registry[keys.FILES] else ("start", "resume")
        self._registry = registry
        self._stack = ExitStack()
        self._stack.callback(delattr, self, "_registry")  # It would keep a dropped run alive.
        self._stack.callback(registry.subscribe(self._keep_scored_weights))

    def teardown(self, registry: Registry) -> None:
        self._stack.close()

    def _keep_scored_weights(self, path: str) -> None:
        """Copies the weights behind a score whose best value is to be saved, as a later hook may change them."""
        if not (path.startswith("scores.") and re.search(_NEW_BEST.format(re.escape(path)), str(self.when))):
            return
        registry = self._registry
        if not registry[keys.FILES] or path in registry[keys.LATE]:
            return
        parameters = registry[keys.NETWORK].named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        weights = scored_network(registry, path).state_dict()
        trainable = cpu_copy({name: value for name, value in weights.items() if name not in frozen})
        self._scored = (registry[keys.STEP], weights | trainable)

    def invoke(self, registry: Registry) -> None:
        files = registry[keys.FILES]
        if files is None:
            raise UsageError("it has nowhere to save; give the Trainer out=, or leave the hook out")
        is_only_timed = {each.unit for each in intervals(registry[keys.DUE])} == {"seconds"}
        if is_only_timed and monotonic() < self._no_timed_save_until:
            return
        step = registry[keys.STEP]
        scored_in_background = _scored_in_background(registry)
        scored = scored_in_background or self._scored

        def save(snapshot: keys.StateToSave) -> None:
            if scored and not (scored[0] == step and is_unchanged(scored[1], snapshot.weights)):
                self._save_weights(*scored)  # The rest of the state does not belong to these weights.
            else:
                self._save(files.checkpoint(self.name, step), snapshot.write, step, snapshot.weights)

        self._save_began = monotonic()
        if scored_in_background or registry[keys.PHASE] in ("stop", "finish"):
            self._save_weights(*(scored or (step, registry[keys.NETWORK].state_dict())))
        else:
            registry[keys.SAVES].append(save)

    def state_dict(self) -> dict[str, Any]:
        state = {}
        if self.every and self._scored:  # The hook may not have been due since that score.
            state["scored"] = self._scored
        if self._unsaved:
            state["owed"] = self._unsaved
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored = state.get("scored")
        self._unsaved = state.get("owed")
        if self._unsaved and (files := self._registry[keys.FILES]):
            files.note_unsaved(self.name, "an earlier save failed", self._retry_save)

    def _retry_save(self) -> None:
        if self._unsaved:
            self._save_weights(*self._unsaved)

    def _save_weights(self, step: int, weights: Mapping[str, Any]) -> None:
        """Saves a model file, from which the run cannot be resumed."""
        files = self._registry[keys.FILES]
        assert files
        path = files.checkpoint(self.name, step, resumable=False)
        self._save(path, functools.partial(save_model, self._registry, weights=weights), step, weights)

    def _save(self, path: Path, write: Callable[[Path], None], step: int, weights: Mapping[str, Any]) -> None:
        files = self._registry[keys.FILES]
        assert files
        # No later save makes up for a model file, or for weights that a condition chose.
        must_retry = self.when is not None or not path.stem.endswith(f"{step:09d}")
        try:
            files.save(self.name, path, write, self._retry_save if must_retry else None)
        except RunError as error:
            logger.error(f"{error}; the run goes on")
            self._unsaved = (step, cpu_copy(weights)) if must_retry else None
            return
        self._unsaved = None
        logger.trace(f"saved {path}")
        if self.keep:
            # Models and checkpoints are counted apart, as a resumed run knows nothing of a model saved at its stop.
            files.prune(self.name, path, self.keep)
        seconds = monotonic() - self._save_began
        self._no_timed_save_until = self._save_began + seconds / _MAX_TIME_FRACTION


def _scored_in_background(registry: Registry) -> _StepWeights | None:
    """Returns the step and the weights behind the running hook's condition, if a background hook scored them."""
    results = registry[keys.LATE]
    for key in registry[keys.CONDITION_KEYS]:
        if result := results.get(key):
            return (result.step, result.weights) if result.weights else None
    return None
