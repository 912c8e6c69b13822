"""Asks for the run's state to be saved."""

import re
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

from pydantic import PositiveInt

from trainer import Hook, Registry, RunError, checked, intervals, logger, save_model
from trainer.hooks.export import copied, is_unchanged
from trainer.hooks.validation import scored_network

_MOST_OF_THE_TIME = 0.02
_BEST = r"new_m(?:ax|in)\s*\(\s*{}\s*\)"


class Checkpoint(Hook):
    """Writes `checkpoints/<name>-<step>.safetensors`, and keeps the newest `keep` of its own.

    A failed save is logged and training goes on. A timed save is put off while saving would take
    over 2% of the time.
    """

    state_id = "Checkpoint"
    writes = ("run.saves",)

    @checked
    def __init__(self, keep: PositiveInt | None = 3) -> None:
        self.keep = keep
        self._rest_until = 0.0
        self._has_warned = False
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

        self._stack = ExitStack()
        self._stack.callback(registry.subscribe(note))

    def teardown(self, registry: Registry) -> None:
        self._stack.close()

    def invoke(self, registry: Registry) -> None:
        files, step = registry["run.files"], registry["run.step"]
        if files is None:
            if not self._has_warned:
                logger.warning(f"hook {self.name} saves nothing, because the Trainer was given no out=")
            self._has_warned = True
            return
        if {each.unit for each in intervals(registry["run.due"])} == {"seconds"} and monotonic() < self._rest_until:
            return
        late = next(filter(None, map(registry["run.late"].get, registry["run.condition_keys"])), None)
        scored = (late.step, late.weights) if late and late.weights else self._scored
        began, is_past_stop = monotonic(), registry["run.phase"] in ("stop", "finish")

        def save_weights(step: int, weights: Any) -> None:
            path = files.checkpoint(self.name, step, resumable=False)
            self._save(files, path, lambda path: save_model(registry, path, weights), began)

        def save(snapshot: Any) -> None:
            if scored and not (scored[0] == step and is_unchanged(scored[1], snapshot.weights)):
                save_weights(*scored)  # the rest of the state does not go with them
            else:
                self._save(files, files.checkpoint(self.name, registry["run.step"]), snapshot.write, began)

        if is_past_stop or (late and late.weights):
            save_weights(*(scored or (step, None)))
        else:
            registry["run.saves"].append(save)

    def state_dict(self) -> dict[str, Any]:
        return {"scored": self._scored} if self.every and self._scored else {}  # it may not have had its turn yet

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored = state.get("scored")

    def _save(self, files: Any, path: Path, write: Any, began: float) -> None:
        try:
            write(path)
        except RunError as error:
            logger.error(f"{error}; the run goes on")
            return
        logger.trace(f"saved {path}")
        # Models and checkpoints are pruned apart: a resumed run knows nothing of a model saved at its stop.
        own = files.checkpoints(self.name)
        older = [each for each in own if each != path and each.suffixes == path.suffixes]
        for each in older[self.keep - 1 :] if self.keep else ():
            each.unlink(missing_ok=True)
        self._rest_until = began + (monotonic() - began) / _MOST_OF_THE_TIME
