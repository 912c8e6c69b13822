"""What the `rollback` hook asks of a run. `rewinding/rollback.py` does the going back."""

import math
from collections.abc import Callable

import numpy as np

from trainer.core.errors import TroubleError
from trainer.core.log import logger
from trainer.distributed.workers import Workers
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.spikes import first_level, spike_height
from trainer.storage.run_journal import RunJournal

_SHARE_UNDONE = 0.5  # of what the run has gained
_STEPS_TO_RECOVER = 100


class Recovery:
    """The value of `run._recovery`."""

    def __init__(
        self, losses: EpochLosses, journal: RunJournal, workers: Workers, gather_weights: Callable[[], None]
    ) -> None:
        self.limit: Callable[[], int] | None = None  # how often the run may go back, while a hook asks for that
        self.is_allowed = True  # False while steps are only being made again
        self.spike_step: int | None = None  # the step that `check_steps` has raised for
        self._losses = losses
        self._journal = journal
        self._workers = workers
        self._gather_weights = gather_weights

    @property
    def may_go_back(self) -> bool:
        return bool(self.is_allowed and self.limit and self._journal.count("rollback") < self.limit())

    def _is_accepted(self, step: int, loss: float) -> bool:
        """Returns whether the step closely follows a spike for which a rollback has found no remedy."""
        accepted = (each["trouble"] for each in self._journal.past if each.get("is_accepted"))
        return math.isfinite(loss) and any(0 <= step - each < _STEPS_TO_RECOVER for each in accepted)

    def check_steps(self, checked_step: int, jump: float) -> None:
        """Raises a `TroubleError` on every worker if one has had a spike since that step, and the run may go back."""
        if not self.is_allowed:
            return
        self._losses.synchronise()
        self._losses.update_step_log()
        log = self._losses.step_log
        losses = log.latest()[:, 0]
        before = log.last_step - len(losses)
        first = first_level(np.array(log.first_losses))
        places = range(max(0, checked_step - before), len(losses))
        spikes = (place for place in places if spike_height(losses, place, first, jump, _SHARE_UNDONE))
        place = next((place for place in spikes if not self._is_accepted(before + place + 1, losses[place])), None)
        own = (math.inf, 0.0) if place is None else (before + place + 1, float(losses[place]))
        step, loss = min(self._workers.gather(own))
        if step == math.inf:
            return
        if self.may_go_back or math.isinf(loss):
            self._gather_weights()
            self.spike_step = int(step)
            raise TroubleError(f"the loss {'is not finite' if math.isinf(loss) else 'jumped'} at step {step}")
        if self._workers.rank == 0:
            logger.warning(
                f"the loss jumped to {loss:.3g} at step {step}, and the run has gone back as often as it may"
            )
