"""Asks for the run's state to be saved."""

from pathlib import Path
from time import monotonic
from typing import Any

from loguru import logger
from pydantic import PositiveInt

from trainer import Hook, Registry, RunError, checked, intervals, save_model

_MOST_OF_THE_TIME = 0.02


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
        if (late and late.weights) or registry["run.phase"] in ("stop", "finish"):
            # The rest of the state is of a later step than the scored weights, or past the stop.
            path = files.checkpoint(self.name, late.step if late else step, resumable=False)
            self._save(
                files, path, lambda path: save_model(registry, path, late.weights if late else None), monotonic()
            )
        else:
            began = monotonic()

            def save(snapshot: Any) -> None:
                path = files.checkpoint(self.name, registry["run.step"])
                self._save(files, path, snapshot.write, began)

            registry["run.saves"].append(save)

    def _save(self, files: Any, path: Path, write: Any, began: float) -> None:
        try:
            write(path)
        except RunError as error:
            logger.error(f"{error}; the run goes on")
            return
        logger.debug(f"saved {path}")
        # Models and checkpoints are pruned apart: a resumed run knows nothing of a model saved at its stop.
        own = files.checkpoints(self.name)
        older = [each for each in own if each != path and each.suffixes == path.suffixes]
        for each in older[self.keep - 1 :] if self.keep else ():
            each.unlink(missing_ok=True)
        self._rest_until = began + (monotonic() - began) / _MOST_OF_THE_TIME
