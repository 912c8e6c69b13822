"""The part of a run in which an optimizer is stepped."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

from trainer.core.errors import UsageError, error_context
from trainer.registry.nodes import Entry
from trainer.scheduling.intervals import Interval, interval
from trainer.scheduling.state import Counters


class Phase:
    """It begins once `after` is finished, and ends once `until` is. Both count steps or epochs."""

    def __init__(self, after: str | None = None, until: str | None = None) -> None:
        self.after: Interval | None = None
        self.until: Interval | None = None
        self.set("after", after)
        self.set("until", until)

    def set(self, name: Literal["after", "until"], text: str | None) -> None:
        with error_context(name):
            bound = None if text is None else interval(text)
        if bound and bound.unit == "seconds":
            raise UsageError(f'{name} = {text!r}: an optimizer\'s is counted in steps or epochs, such as "500 steps"')
        setattr(self, name, bound)

    def entries(self) -> dict[str, Entry]:
        def entry(name: Literal["after", "until"]) -> Entry:
            def read() -> str | None:
                return getattr(getattr(self, name), "text", None)

            return Entry(read, functools.partial(self.set, name), str | None, lambda: ("setting",))

        return {"after": entry("after"), "until": entry("until")}

    @property
    def is_limited(self) -> bool:
        return bool(self.after or self.until)

    def includes(self, step: float, epoch: float) -> bool:
        """Returns whether it has the step that follows so many finished steps and epochs."""
        if self.after and (step if self.after.unit == "steps" else epoch) < self.after.size:
            return False
        return not self.until or (step if self.until.unit == "steps" else epoch) < self.until.size

    def overlaps(self, other: "Phase") -> bool:
        """Returns False if one of the two is sure to end before the other begins."""
        pairs = ((self.until, other.after), (other.until, self.after))
        return not any(end and start and end.unit == start.unit and end.size <= start.size for end, start in pairs)


def gap_error(place: str) -> UsageError:
    return UsageError(f"no optimizer would be stepped from {place} on; change their after and until, or the length")


def check_phases(phases: Sequence[Phase], counters: Counters) -> None:
    """Raises if an optimizer's phase is empty, or if some of the run's coming steps are in none."""
    for each in phases:
        if each.after and each.until and each.after.unit == each.until.unit and each.after.size >= each.until.size:
            raise UsageError(f"an optimizer has after = {each.after.text!r} and until = {each.until.text!r}; swap them")
    bounds = [bound for each in phases for bound in (each.after, each.until) if bound]
    units = {bound.unit for bound in bounds}
    if not bounds or (len(units) > 1 and not counters.steps_per_epoch):
        return  # A stream's epochs end where they will, so the step itself finds any gap.
    per_epoch = counters.steps_per_epoch or math.inf
    moments: list[tuple[float, float]] = [(counters.step, counters.epoch)]
    moments += [(each.size, each.size // per_epoch) for each in bounds if each.unit == "steps"]
    moments += [(each.size * (counters.steps_per_epoch or 0), each.size) for each in bounds if each.unit == "epochs"]
    for step, epoch in sorted(moments):
        is_coming = step >= counters.step if "steps" in units else epoch >= counters.epoch
        is_in_run = step < (counters.total_steps or math.inf) and epoch < (counters.total_epochs or math.inf)
        is_certain = counters.steps_per_epoch or (counters.total_steps if "steps" in units else counters.total_epochs)
        if is_coming and is_in_run and is_certain and not any(each.includes(step, epoch) for each in phases):
            raise gap_error(f"step {step + 1:,.0f}" if "steps" in units else f"epoch {epoch + 1:,.0f}")
