"""The table of a run's hooks and their schedules, which `trainer describe` and `run.hook_table` show."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from trainer.core.names import listed
from trainer.scheduling.next_turn import describe_next_turn
from trainer.scheduling.options import option
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.scheduler import Scheduler
from trainer.scheduling.state import Counters


class HookTable:
    """The value of `run.hook_table`. Calling it returns a row for each hook, in the order in which they run."""

    def __init__(self, hooks: Iterable[ScheduledHook], counters: Counters) -> None:
        self._ordered_hooks: Callable[[], list[ScheduledHook]] = lambda: list(hooks)
        self._hooks = hooks
        self._counters = counters

    def __call__(self) -> list[dict[str, Any]]:
        rows = []
        for hook in self._ordered_hooks():
            row: dict[str, Any] = dict(zip(("name", "type", "schedule", "writes"), hook_row(hook), strict=True))
            row["next"] = describe_next_turn(hook, self._counters)
            row["seconds"] = hook.seconds
            rows.append(row)
        return rows

    @contextmanager
    def following(self, scheduler: Scheduler) -> Iterator[None]:
        """Shows the scheduler's order inside the block, and its last order afterwards."""
        own = set(self._hooks)  # The scheduler may have further ones, for the journal's planned events.
        self._ordered_hooks = lambda: [each for each in scheduler.order if each in own]
        try:
            yield
        finally:
            # Keeping the scheduler would make a cycle through the registry, and hold a dropped run's data in memory.
            self._ordered_hooks = self._ordered_hooks().copy


def hook_row(scheduled: ScheduledHook) -> tuple[str, ...]:
    """Returns a hook's name, its type, when it runs and what it writes."""
    options = scheduled.options
    parts = [", ".join(each.text for each in options.every)]
    for name in ("when", "after", "until", "times"):
        if (value := option(scheduled.hook, name)) is not None:
            parts.append(f"{name} {getattr(value, '__name__', value)}")
    if options.phase != "update":
        parts.append(f"phase {options.phase}")
    if options.background:
        parts.append("in the background")
    schedule = "; ".join(filter(None, parts)) if options.enabled else "disabled"
    return scheduled.name, type(scheduled.hook).__name__, schedule, listed(options.writes, 3)
