"""When one hook is next due, and whether it may fire then."""

import math
from typing import Any

from trainer.registry.tree import Registry
from trainer.scheduling.conditions import Condition
from trainer.scheduling.intervals import Interval, intervals
from trainer.scheduling.options import HookOptions
from trainer.scheduling.state import Counters

NEVER = math.inf


class Trigger:
    """One hook's place in its schedule: when it is next due and why, and how often it has fired."""

    def __init__(self, options: HookOptions, condition: Condition | None) -> None:
        self.condition: Condition | None = None
        self.fired = 0
        self.due_at: float = NEVER  # the next step at which it is due, not counting the ends of epochs
        self.deadlines: dict[Interval, float] = {}  # of its timed intervals
        self.causes: list[str] = []  # the times and writes that have made it due
        self._clocks: dict[str, str] = {}  # "step" or "epoch", for each watched key that the loop renews
        self._seen: dict[str, int] = {}  # the step or epoch at which it last sampled each of those
        self.configure(options, condition)

    def configure(self, options: HookOptions, condition: Condition | None) -> None:
        """Takes new options. A new condition takes over the history of the old one."""
        if condition and self.condition:
            condition.load_state_dict(self.condition.state_dict())
        self._options = options
        self.condition = condition
        self._steps = [each for each in options.every if each.unit == "steps"]
        self._epochs = [each for each in options.every if each.unit == "epochs"]
        self._has_no_limits = options.enabled and not (options.after or options.until) and options.times is None

    def restart(self, clocks: dict[str, str], now: float) -> None:
        """Starts the timers at `now`. `clocks` has "step" or "epoch" for each watched key that the loop renews."""
        self._clocks = clocks
        self.due_at = NEVER
        self.deadlines = {each: now + each.size for each in self._options.every if each.unit == "seconds"}
        if self._options.follows_writes and "step" in clocks.values():
            self._steps = list(intervals("1 step"))
        if self._options.follows_writes and "epoch" in clocks.values():
            self._epochs = list(intervals("1 epoch"))

    @property
    def _is_exhausted(self) -> bool:
        options = self._options
        return not options.enabled or (options.times is not None and self.fired >= options.times)

    def next_step(self, step: int) -> float:
        """Returns the first multiple of one of the hook's step intervals that comes after `step`."""
        if self._has_no_limits and len(self._steps) == 1:
            return step + self._steps[0].size - step % self._steps[0].size
        return self._next_multiple(self._steps, "steps", step)

    def next_epoch(self, epoch: int) -> float:
        """Returns the first multiple of one of the hook's epoch intervals that comes after `epoch`."""
        return self._next_multiple(self._epochs, "epochs", epoch)

    def _next_multiple(self, periods: list[Interval], unit: str, now: int) -> float:
        after = self._options.after
        until = self._options.until
        if after and after.unit == unit:
            now = max(now, int(after.size) - 1)
        soonest = min((now + each.size - now % each.size for each in periods), default=NEVER)
        has_expired = until and until.unit == unit and soonest > until.size
        return NEVER if has_expired or self._is_exhausted else soonest

    def may_fire_after(self, done: Counters) -> bool:
        """Returns whether `until` and `times` leave room for another firing."""
        now = {"steps": done.step, "epochs": done.epochs, "seconds": done.train_seconds}
        until = self._options.until
        is_late = until and now[until.unit] > until.size
        return not (is_late or self._is_exhausted)

    def steps_ending(self, step: int) -> list[str]:
        """Returns the texts of the step intervals that end at `step`."""
        return [each.text for each in self._steps if step % each.size == 0]

    def epochs_ending(self, epoch: int) -> list[str]:
        """Returns the texts of the epoch intervals that end at `epoch`."""
        return [each.text for each in self._epochs if epoch % each.size == 0]

    def take_causes(self, step: int) -> list[str]:
        """Returns and clears the reasons why the hook is due at `step`, and schedules its next turn."""
        causes = self.causes
        self.causes = []
        self.due_at = self.next_step(step)
        return causes

    def is_open(self, step: int, epochs: float) -> bool:
        """Returns whether `times`, and `after` and `until` in steps or epochs, allow a firing."""
        return self._has_no_limits or (not self._is_exhausted and self.is_inside({"steps": step, "epochs": epochs}))

    def is_inside(self, now: dict[str, float]) -> bool:
        """Returns whether `after` and `until` hold, as far as `now` has their units. Both ends are inside."""
        after = self._options.after
        until = self._options.until
        is_early = after and now.get(after.unit, after.size) < after.size
        is_late = until and now.get(until.unit, until.size) > until.size
        return not (is_early or is_late)

    def passes(self, counters: Counters, registry: Registry) -> bool:
        """Tests the condition, after showing it what the loop has renewed. A pass counts as its firing."""
        if self.condition is None:
            return True
        now = {"step": counters.step, "epoch": counters.epoch}
        renewed = [key for key, unit in self._clocks.items() if self._seen.get(key) != now[unit]]
        if self._options.follows_writes and counters.mid_epoch:  # An epoch's value is not final yet.
            renewed = [key for key in renewed if self._clocks[key] == "step"]
        self._seen |= {key: now[self._clocks[key]] for key in renewed}
        self.condition.observe(renewed, registry)
        if holds := self.condition.test(registry):
            self.condition.fired(registry)
        return holds

    def state_dict(self) -> dict[str, Any]:
        return {
            "fired": self.fired,
            "written": "write" in self.causes,
            "seen": self._seen,
            "condition": self.condition.state_dict() if self.condition else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fired = state["fired"]
        self._seen = state["seen"]
        self.causes = ["write"] if state["written"] else []
        if self.condition:
            self.condition.load_state_dict(state["condition"])
