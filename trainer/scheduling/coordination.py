"""What a scheduler and the other workers need of each other.

A scheduler knows one process. It asks its `Coordinator` before each thing that the workers must agree on,
and the coordinator has it done, here or everywhere, through `Dispatcher`.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.state import Status
from trainer.scheduling.triggers import NEVER


class Dispatcher(Protocol):
    """What a scheduler does in its own process."""

    has_run: bool  # whether a hook may have changed something since the engine last looked

    def run_due(self) -> None:
        """Gives a turn to each hook that is due, and then saves if one asked for that."""

    def take_turn(self, hook: ScheduledHook) -> None:
        """Fires a due hook, if its window and its condition allow."""

    def invoke(self, hook: ScheduledHook, causes: list[str]) -> None:
        """Runs a hook, with `causes` as `run.due`."""

    def save(self) -> None:
        """Captures the run's state, and gives it to each request in `run.saves`."""

    def notice_writes(self) -> None:
        """Follows what was written to the registry from outside this process's hooks."""


class Coordinator(Protocol):
    """Keeps the workers in agreement about when hooks run, and on which of them."""

    @property
    def is_leader(self) -> bool:
        """True on the worker that orders the hooks and runs the global ones."""

    @property
    def is_stopping(self) -> bool: ...

    @property
    def is_paused(self) -> bool: ...

    def begin(self, written_in_setup: Iterable[str]) -> None:
        """Takes note, before the first step, of the keys that the hooks' `setup` wrote."""

    def due_step(self, scope: str, step: float, causes: Sequence[str]) -> float | None:
        """Returns the step at which a hook that is wanted at `step` can run, or None if another worker decides."""

    def run_due_hooks(self, local: Dispatcher, all_workers_are_here: bool) -> float:
        """Runs what is due, and returns the step by which it must be called again.

        `all_workers_are_here` says that every worker comes here at this step, whatever is due.
        """

    def take_turn(self, local: Dispatcher, hook: ScheduledHook) -> None: ...

    def invoke(self, local: Dispatcher, hook: ScheduledHook, causes: list[str]) -> None: ...

    def save(self, local: Dispatcher) -> None: ...

    def share(self, paths: Iterable[str]) -> None:
        """Takes note of keys that a background hook has delivered."""


class SingleProcessCoordinator:
    """The coordinator of a run in one process."""

    is_leader: bool = True

    def __init__(self, status: Status) -> None:
        self._status = status

    @property
    def is_stopping(self) -> bool:
        return self._status.stop_reason is not None

    @property
    def is_paused(self) -> bool:
        return self._status.paused

    def begin(self, written_in_setup: Iterable[str]) -> None:
        """Does nothing, as there are no other workers to tell."""

    def due_step(self, scope: str, step: float, causes: Sequence[str]) -> float:
        return step

    def run_due_hooks(self, local: Dispatcher, all_workers_are_here: bool) -> float:
        local.run_due()
        return NEVER

    def take_turn(self, local: Dispatcher, hook: ScheduledHook) -> None:
        local.take_turn(hook)

    def invoke(self, local: Dispatcher, hook: ScheduledHook, causes: list[str]) -> None:
        local.invoke(hook, causes)

    def save(self, local: Dispatcher) -> None:
        local.save()

    def share(self, paths: Iterable[str]) -> None:
        """Does nothing, as there are no other workers to tell."""
