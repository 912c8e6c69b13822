"""`run.hook_table`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from trainer.scheduling.scheduled import ScheduledHook
from trainer.scheduling.scheduler import Scheduler
from trainer.scheduling.state import Counters
from trainer.training.description import schedule_of


class HookTable:
    """It keeps a scheduler only while that runs: a cycle through the registry would hold a dropped run's data."""

    def __init__(self, hooks: Iterable[ScheduledHook], counters: Counters) -> None:
        self._order: Callable[[], list[ScheduledHook]] = lambda: list(hooks)
        self._counters = counters

    def __call__(self) -> Any:
        return schedule_of(self._order(), self._counters)

    @contextmanager
    def following(self, scheduler: Scheduler) -> Iterator[None]:
        self._order = lambda: scheduler.order
        try:
            yield
        finally:
            self._order = scheduler.order.copy
