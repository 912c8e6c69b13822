"""Asks for the run's state to be saved."""

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

from pydantic import PositiveInt

from trainer import Hook, Registry, RunError, UsageError, checked, intervals, logger, save_model
from trainer.hooks.export import copied, is_unchanged
from trainer.hooks.validation import scored_network

_MOST_OF_THE_TIME = 0.02
_BEST = r"new_m(?:ax|in)\s*\(\s*{}\s*\)"


class Checkpoint(Hook):
    """Writes `checkpoints/<name>-<step>.safetensors`, and keeps the newest `keep` of its own.

    After a failed save training goes on, and the run fails at its end unless a later save has made up for it.
    A timed save is put off while saving would take over 2% of the time.
    """

    state_id = "Checkpoint"
    writes = ("run.saves",)

    @checked
    def __init__(self, keep: PositiveInt | None = 3) -> None:
        self.keep = keep
        self._began = self._rest_until = 0.0
        self._owed: tuple[int, dict[str, Any]] | None = None  # the step and weights of a save that failed
        self._scored: tuple[int, dict[str, Any]] | None = None  # the step and weights behind a `new_max` or `new_min`

    def setup(self, registry: Registry) -> None:
        def note(path: str) -> None:
            is_judged = path.startswith("scores.") and re.search(_BEST.format(re.escape(path)), str(self.when))
            if is_judged and registry["run.files"] and path not in registry["run.late"]:
                network, live = scored_network(registry, path), registry["network.self"]
                frozen = {name for name, p in live.named_parameters(remove_duplicate=False) if not p.requires_grad}
                weights = network.state_dict()
                moving = copied({name: value for name, value in weights.items() if name not in frozen})
                self._scored = (registry["run.step"], weights | moving)

        self.always = () if registry["run.files"] else ("start", "resume")  # to refuse before step 1
        self._stack, self._registry = ExitStack(), registry
        self._stack.callback(delattr, self, "_registry")  # which would keep a dropped run alive
        self._stack.callback(registry.subscribe(note))

    def teardown(self, registry: Registry) -> None:
        self._stack.close()

    def invoke(self, registry: Registry) -> None:
        files, step = registry["run.files"], registry["run.step"]
        if files is None:
            raise UsageError("it has nowhere to save; give the Trainer out=, or leave the hook out")
        if {each.unit for each in intervals(registry["run.due"])} == {"seconds"} and monotonic() < self._rest_until:
            return
        late = next(filter(None, map(registry["run.late"].get, registry["run.condition_keys"])), None)
        scored = (late.step, late.weights) if late and late.weights else self._scored
        is_past_stop = registry["run.phase"] in ("stop", "finish")

        def save(snapshot: Any) -> None:
            if scored and not (scored[0] == step and is_unchanged(scored[1], snapshot.weights)):
                self._save_weights(*scored)  # the rest of the state does not go with them
            else:
                self._save(files.checkpoint(self.name, step), snapshot.write, step, snapshot.weights)

        self._began = monotonic()
        if is_past_stop or (late and late.weights):
            self._save_weights(*(scored or (step, registry["network.self"].state_dict())))
        else:
            registry["run.saves"].append(save)

    def state_dict(self) -> dict[str, Any]:
        scored = {"scored": self._scored} if self.every and self._scored else {}  # it may not have had its turn yet
        return scored | ({"owed": self._owed} if self._owed else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored, self._owed = state.get("scored"), state.get("owed")
        if self._owed:
            self._registry["run.files"].note_unsaved(self.name, "an earlier save failed", self._save_owed)

    def _save_owed(self) -> None:
        if self._owed:
            self._save_weights(*self._owed)

    def _save_weights(self, step: int, weights: Mapping[str, Any]) -> None:
        path = self._registry["run.files"].checkpoint(self.name, step, resumable=False)
        self._save(path, functools.partial(save_model, self._registry, weights=weights), step, weights)

    def _save(self, path: Path, write: Callable[[Path], None], step: int, weights: Mapping[str, Any]) -> None:
        files = self._registry["run.files"]
        is_chosen = self.when is not None or not path.stem.endswith(f"{step:09d}")  # no later weights stand in for it
        try:
            files.save(self.name, path, write, self._save_owed if is_chosen else None)
        except RunError as error:
            logger.error(f"{error}; the run goes on")
            self._owed = (step, copied(weights)) if is_chosen else None
            return
        self._owed = None
        logger.trace(f"saved {path}")
        if self.keep:  # models and checkpoints apart: a resumed run knows nothing of a model saved at its stop
            files.prune(self.name, path, self.keep)
        self._rest_until = self._began + (monotonic() - self._began) / _MOST_OF_THE_TIME
