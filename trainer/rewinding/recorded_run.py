"""Reads what a run's folder says of its past. It changes nothing there, and does not import torch."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.core.errors import UsageError
from trainer.storage.folders import is_run, kind_of
from trainer.storage.headers import checkpoint_folder_of
from trainer.storage.metrics import read_metrics
from trainer.storage.model_lookup import checkpoints_in
from trainer.storage.past_checkpoints import PastCheckpoint, described_checkpoint, past_checkpoints
from trainer.storage.remote import fetched_path
from trainer.storage.run_journal import Event, build_after, read_journal
from trainer.storage.step_log import StepRecords, no_steps, padded_steps, read_steps


class Stretch(NamedTuple):
    """A part of a run in which it was built in one way."""

    build: dict[str, Any]  # as it was at the end of that part
    last_step: int | None  # None for the run's last part


@dataclass
class RecordedRun:
    folder: Path
    events: list[Event]
    checkpoints: list[PastCheckpoint]  # the oldest first
    steps: StepRecords  # up to the last step that is known to have been made
    logged_losses: dict[int, float]  # by step, from metrics.jsonl
    logged_peaks: dict[int, float]
    failure: str | None
    named_step: int | None = None  # that of the checkpoint which the user has named in the place of the folder

    @classmethod
    def read(cls, path: Path | str) -> "RecordedRun":
        """Reads a run's folder, or the run of a checkpoint."""
        path = fetched_path(path, "the run")
        if path.is_file():
            return cls._of_checkpoint(path)
        if not is_run(path):
            raise UsageError(f"{path} is not a run's folder; give one such as runs/001")
        if kind := kind_of(path):
            raise UsageError(f"{path} holds the runs of {'a sweep' if kind == 'sweep' else kind}; name one of them")
        checkpoints = sorted([*filter(None, map(described_checkpoint, checkpoints_in(path))), *past_checkpoints(path)])
        losses: dict[int, float] = {}
        peaks: dict[int, float] = {}
        for row in read_metrics(path):
            if isinstance(row.get("train.loss"), float):
                losses[row["run.step"]] = row["train.loss"]
            if isinstance(row.get("train.max_loss"), float) and "train.max_loss_step" in row:
                peaks[row["train.max_loss_step"]] = row["train.max_loss"]
        summary = _read_json(path / "summary.json")
        steps = read_steps(path)
        last_step = max([len(steps), summary.get("run.step", 0), *losses, *(each.step for each in checkpoints)])
        steps = padded_steps(steps, last_step)
        return cls(path, read_journal(path), checkpoints, steps, losses, peaks, summary.get("run.failure"))

    @classmethod
    def _of_checkpoint(cls, path: Path) -> "RecordedRun":
        if not (named := described_checkpoint(path)):
            raise UsageError(
                f"{path} is not a checkpoint from which a run can go on. To start from its weights, use load_weights"
            )
        folder = checkpoint_folder_of(path)
        if folder.name == "checkpoints" and is_run(folder.parent):
            run = cls.read(folder.parent)
            run.checkpoints = sorted({*run.checkpoints, named})
        else:
            run = cls(path, [], [named], padded_steps(no_steps(), named.step), {}, {}, None)
        run.named_step = named.step
        return run

    @property
    def last_step(self) -> int:
        return len(self.steps)

    @property
    def has_failed(self) -> bool:
        return self.failure not in (None, "interrupted")

    def check_step(self, name: str, step: int, lowest: int = 0, beyond: int = 0) -> None:
        if not lowest <= step <= self.last_step + beyond:
            raise UsageError(f"{name} = {step}, but for {self.folder} it can be from {lowest} to {self.last_step:,}")

    def checkpoints_before(self, step: int) -> list[PastCheckpoint]:
        """Returns those from which the run can be taken to `step`, the nearest first. It raises if there is none."""
        if found := [each for each in reversed(self.checkpoints) if each.step <= step]:
            return found
        first = f"its first is at step {self.checkpoints[0].step:,}" if self.checkpoints else "it has none at all"
        raise UsageError(f"{self.folder} has no checkpoint from which to reach step {step:,}; {first}")

    def stretch_of(self, step: int) -> Stretch:
        """Returns the part of the run in which that step was made."""
        ends = (
            place for place, each in enumerate(self.events) if place and each.get("rebuilt") and each["step"] >= step
        )
        end = next((place for place in ends if self.events[place]["step"] or step <= 0), None)
        return Stretch(build_after(self.events[:end]), None if end is None else self.events[end]["step"])

    def stretch_start(self, step: int) -> int:
        """Returns the step after which the part of the run began in which that step was made."""
        return max((each["step"] for each in self.events if each.get("rebuilt") and each["step"] < step), default=0)

    def length(self) -> list[int | None]:
        """Returns the steps and the epochs that the run was last to make."""
        if length := build_after(self.events).get("length"):
            return list(length)
        setup = self.setup()
        return [None if setup.get("total_epochs") else setup.get("total_steps"), setup.get("total_epochs")]

    def setup(self) -> dict[str, Any]:
        return _read_json(self.folder / "setup.json")

    def known_losses(self) -> Any:
        """Returns each step's loss, or NaN. With several workers it is the first one's, but for the logged peaks."""
        losses = self.steps[:, 0].copy()
        for step, loss in (*self.logged_losses.items(), *self.logged_peaks.items()):
            if 0 < step <= len(losses):
                losses[step - 1] = np.fmax(losses[step - 1], loss)
        return losses

    def next_checked_step(self, step: int) -> int:
        """Returns the first step from that one on whose loss is on record, by which a replay can be checked."""
        if not 0 < step <= self.last_step or not np.isnan(self.steps[step - 1, 0]):
            return step
        later = [each for each in self.logged_losses if each >= step]
        if not later:
            raise UsageError(
                f"{self.folder} has logged no loss from step {step:,} on, so a replay could not be checked"
            )
        return min(later)


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
