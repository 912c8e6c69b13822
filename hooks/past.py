"""The hook that keeps checkpoints from all through a run, so that any step can be made again soon."""

from time import monotonic
from typing import Annotated

from pydantic import Field

from trainer import Hook, Registry, RunError, checked, keys, logger

_MAX_TIME_FRACTION = 0.02  # that saving may take
_COPIES_OF_WEIGHTS = 3  # A checkpoint has the weights, and usually two moments of those that learn.
_Share = Annotated[float, Field(gt=0, le=1)]


class Past(Hook):
    """Writes `past/<step>.safetensors`, and thins those out as they age.

    No step is further behind one than `gap` of the run's time, unless that would take over `disk_share` of the free
    disk or 2% of the time.
    """

    state_id = "Past"
    every = "0.5 s"
    always = ("start", "resume")
    reads = ("run.step",)
    writes = ("run.saves",)
    is_passive = True

    @checked
    def __init__(self, gap: _Share = 0.1, disk_share: _Share = 0.1) -> None:
        self.gap = gap
        self.disk_share = disk_share
        self._no_save_until = 0.0
        self._has_complained = False

    def invoke(self, registry: Registry) -> None:
        files = registry[keys.FILES]
        if files is None or registry[keys.PHASE] != "update":
            return
        step = registry[keys.STEP]
        seconds = registry[keys.TRAIN_SECONDS]
        last = files.last_past_seconds()
        if {"start", "resume"}.isdisjoint(registry[keys.DUE]):
            if monotonic() < self._no_save_until or seconds - (last or 0) < self.gap * seconds / 2:
                return
        elif step not in registry[keys.JOURNAL].rebuilt_steps():
            return
        learning = sum(each.nbytes for each in registry[keys.NETWORK].parameters() if each.requires_grad)
        if not files.has_room_for_past(_COPIES_OF_WEIGHTS * learning, self.disk_share):
            self._complain(f"one would take over {self.disk_share:.0%} of the free disk")
            return
        began = monotonic()

        def save(snapshot: keys.StateToSave) -> None:
            try:
                if not snapshot.fault:
                    pinned = registry[keys.JOURNAL].rebuilt_steps()
                    files.save_past(step, snapshot.write, pinned, self.gap, self.disk_share)
            except RunError as error:
                self._complain(str(error))
            self._no_save_until = began + (monotonic() - began) / _MAX_TIME_FRACTION

        registry[keys.SAVES].append(save)

    def _complain(self, reason: str) -> None:
        if not self._has_complained:
            logger.info(f"no checkpoint was kept to go back to, since {reason}")
        self._has_complained = True
