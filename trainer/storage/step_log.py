"""Writes and reads steps.bin, which has every step's loss and gradient norm, as two little-endian float32."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

STEPS = "steps.bin"
_TYPE = np.dtype("<f4")
_STEP_BYTES = 2 * _TYPE.itemsize
_MOST_KEPT = 1 << 15  # steps in memory
_FEWEST_KEPT = 1 << 10
_FIRST_STEPS = 5

StepRecords = NDArray[np.float32]  # [step - 1][loss, norm]. NaN is not known, and infinity was not finite.


def read_steps(run: Path, first: int = 0, count: int | None = None) -> StepRecords:
    """Returns the values of the steps after `first`, as far as the run has written them."""
    data = b""
    with suppress(FileNotFoundError), (run / STEPS).open("rb") as file:
        file.seek(first * _STEP_BYTES)
        data = file.read(-1 if count is None else count * _STEP_BYTES)
    return np.frombuffer(data, _TYPE, len(data) // _STEP_BYTES * 2).reshape(-1, 2).astype(np.float32)


def no_steps() -> StepRecords:
    return np.zeros((0, 2), np.float32)


def padded_steps(values: StepRecords, count: int) -> StepRecords:
    """Returns exactly `count` steps, of which any further ones are not known."""
    return np.concatenate([values[:count], np.full((max(0, count - len(values)), 2), np.nan, np.float32)])


class StepLog:
    """Keeps the first and the latest steps in memory, and all of them in the run's folder if there is one."""

    def __init__(self) -> None:
        self.last_step = 0
        self.first_losses: list[float] = []
        self._folder: Path | None = None
        self._kept = np.empty((_MOST_KEPT, 2), np.float32)
        self._kept_count = 0
        self._written = 0  # the step up to which the file is right

    def begin(self, run: Path | None, step: int, earlier: StepRecords | None = None) -> None:
        """Goes on after `step`. `earlier` has the steps up to there, unless they are those that it has itself."""
        self._folder = run
        if earlier is None and step == self.last_step:
            return
        earlier = padded_steps(self._kept[:0] if earlier is None else earlier, step)
        self.first_losses = earlier[:_FIRST_STEPS, 0].tolist()
        self.last_step = self._written = step
        self._keep(earlier)

    def _keep(self, values: StepRecords) -> None:
        latest = values[-_FEWEST_KEPT:].copy()
        self._kept[: len(latest)] = latest
        self._kept_count = len(latest)

    def extend(self, losses: NDArray[np.float32], norms: NDArray[np.float32]) -> None:
        if self.last_step < _FIRST_STEPS:
            self.first_losses += losses[: _FIRST_STEPS - self.last_step].tolist()
        while len(losses):
            if self._kept_count == _MOST_KEPT:
                self.flush()
                self._keep(self._kept)
            count = min(len(losses), _MOST_KEPT - self._kept_count)
            room = self._kept[self._kept_count : self._kept_count + count]
            room[:, 0] = np.fmin(losses[:count], np.inf)  # NaN becomes an infinity.
            room[:, 1] = norms[:count]
            self._kept_count += count
            self.last_step += count
            losses, norms = losses[count:], norms[count:]

    def latest(self) -> StepRecords:
        """Returns the steps that are in memory. They end at `last_step`."""
        return self._kept[: self._kept_count]

    def whole(self) -> StepRecords:
        """Returns every step. Without a folder, the older ones of a long run are not known."""
        self.flush()
        values = padded_steps(read_steps(self._folder) if self._folder else self._kept[:0], self.last_step)
        values[self.last_step - self._kept_count :] = self.latest()
        return values

    def flush(self) -> None:
        """Writes the new steps, and cuts off any later ones. Steps that a full disk has lost become unknown."""
        if not self._folder:
            return
        first = max(self._written, self.last_step - self._kept_count)
        with suppress(OSError), open(os.open(self._folder / STEPS, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            known = min(self._written, file.seek(0, os.SEEK_END) // _STEP_BYTES)
            file.seek(known * _STEP_BYTES)
            new = self.latest()[self._kept_count - (self.last_step - first) :]
            file.write(np.concatenate([padded_steps(new[:0], first - known), new]).astype(_TYPE).tobytes())
            file.truncate()
            self._written = self.last_step
