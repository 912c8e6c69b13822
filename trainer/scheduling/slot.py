"""A hook as attached to a run: its parsed schedule, and how far along that it is."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from trainer.arguments import Natural, conformed
from trainer.errors import TrainerError, UsageError, at
from trainer.registry.nodes import Entry, Link, Node
from trainer.registry.patterns import as_patterns, overlap
from trainer.registry.views import Settings
from trainer.scheduling.conditions import Condition
from trainer.scheduling.hook import OPTIONS, RESERVED, Hook
from trainer.scheduling.intervals import Interval, interval, intervals

if TYPE_CHECKING:
    from trainer.loop.state import RunState
    from trainer.scheduling.background import Background

NEVER = math.inf
_LIVE_OPTIONS = ("every", "after", "until", "times", "when", "enabled")


def check_constructor(kind: type[Hook]) -> None:
    if kind.invoke is Hook.invoke:
        raise UsageError(f"{kind.__name__} needs an invoke(registry) method")
    if taken := [key for key in inspect.signature(kind).parameters if key in RESERVED]:
        raise UsageError(
            f"{kind.__name__}'s constructor takes {taken[0]!r}, which is reserved for scheduling; rename that argument"
        )


class Slot:
    def __init__(self, hook: Hook, name: str) -> None:
        with at(f"hook {name}"):
            check_constructor(type(hook))
        self.hook, self.name = hook, name
        self.condition: Condition | None = None
        self.job: Background | None = None
        self.is_set_up = False
        self.fired = 0
        self.seconds = 0.0
        self.due_at: float = NEVER  # the next step at which it is due, epochs apart
        self.deadlines: dict[Interval, float] = {}  # of its timed intervals
        self.causes: list[str] = []  # the times and writes that have made it due
        self.clocks: dict[str, str] = {}  # the condition's keys that the loop renews: their unit
        self.seen: dict[str, int] = {}  # the step or epoch at which it last sampled each of those
        self.on_change: Callable[[], None] = lambda: None
        self.parse()

    def option(self, name: str) -> Any:
        return vars(self.hook).get("_overrides", {}).get(name, getattr(self.hook, name))

    def parse(self) -> None:
        """Reads the options, which a hook's `setup` or a write to the registry may have changed."""

        def read(name: str, parse: Callable[[Any], Any]) -> Any:
            with at(f"hook {self.name}, {name}"):
                return None if self.option(name) is None else parse(self.option(name))

        def typed(name: str, kind: Any) -> Any:
            with at(f"hook {self.name}"):
                return conformed(name, self.option(name), kind)

        # A function given as a class attribute would otherwise arrive bound to the hook.
        if inspect.ismethod(when := self.option("when")) and not inspect.signature(when).parameters:
            self.hook.scheduled(when=when.__func__)
        condition = read("when", Condition)
        if condition and self.condition:
            condition.load_state_dict(self.condition.state_dict())
        self.condition = condition
        self.every: tuple[Interval, ...] = read("every", intervals) or ()
        always = read("always", intervals) or ()
        if counted := [each.text for each in always if each.size]:
            raise UsageError(f"hook {self.name}: always takes only events, so put {counted[0]!r} in every")
        self.always = {each.unit for each in always}
        self.after: Interval | None = read("after", interval)
        self.until: Interval | None = read("until", interval)
        self.times: int | None = typed("times", Natural | None)
        self.phase: str = typed("phase", Literal["batch", "loss", "gradients", "update"])
        self.priority: float = typed("priority", float)
        self.background: bool = typed("background", bool)
        self.enabled: bool = typed("enabled", bool)
        self.declared_reads: tuple[str, ...] = read("reads", as_patterns) or ()
        self.reads = self.declared_reads + tuple(condition.keys if condition else ())
        self.writes: tuple[str, ...] = read("writes", as_patterns) or ()
        scope = typed("scope", Literal["global", "worker", "together"] | None)
        self.scope: str = scope or ("global" if self.phase == "update" else "worker")
        self.events = {i.unit for i in self.every if not i.size}
        keys = tuple(condition.keys if condition else ())
        self.watched = tuple(dict.fromkeys(self.reads)) if "write" in self.events else keys
        self.follows_writes = "write" in self.events or (not self.every and bool(keys))
        if not self.every and not self.follows_writes:
            self.every = intervals("1 epoch")
        self.steps = [i for i in self.every if i.unit == "steps"]
        self.epochs = [i for i in self.every if i.unit == "epochs"]
        self.reads_gradients = self.touches("grads")
        self.activations = [p for p in self.reads if overlap(p, "activations")]
        self.probes = self.phase != "update" or self.reads_gradients or bool(self.activations)
        self.is_simple = not (self.after or self.until or condition or self.times is not None)

    def touches(self, pattern: str) -> bool:
        return any(overlap(mine, pattern) for mine in self.reads + self.writes)

    def sample(self, clocks: dict[str, str]) -> None:
        """Notes which of the keys that it follows the loop renews, and so when it is due."""
        self.clocks = clocks
        if self.follows_writes and "step" in clocks.values():
            self.steps = list(intervals("1 step"))
        if self.follows_writes and "epoch" in clocks.values():
            self.epochs = list(intervals("1 epoch"))

    @property
    def is_spent(self) -> bool:
        return not self.enabled or (self.times is not None and self.fired >= self.times)

    def next_step(self, step: int) -> float:
        """The first multiple of one of its step intervals that comes after `step`."""
        if self.is_simple and self.enabled and len(self.steps) == 1:
            return step + self.steps[0].size - step % self.steps[0].size
        if self.after and self.after.unit == "steps":
            step = max(step, int(self.after.size) - 1)
        soonest = min((step + i.size - step % i.size for i in self.steps), default=NEVER)
        expired = self.until and self.until.unit == "steps" and soonest > self.until.size
        return NEVER if expired or self.is_spent else soonest

    def is_open(self, run: "RunState", step: int, epochs: float) -> bool:
        """Whether the window and the cap allow a firing. Both ends of the window are inside it."""
        now = {"steps": step, "epochs": epochs, "seconds": run.train_seconds}
        early = self.after and now[self.after.unit] < self.after.size
        late = self.until and now[self.until.unit] > self.until.size
        return not (early or late or self.is_spent)

    @contextmanager
    def blamed(self, when: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.blame(error, when)
            raise

    def blame(self, error: Exception, when: str) -> None:
        if isinstance(error, TrainerError):
            error.args = (f"hook {self.name}, {when}: {error}",)
        else:
            error.add_note(f"in hook {self.name}, {when}")

    def state_dict(self) -> dict[str, Any]:
        job = self.job.state_dict() if self.job else None  # first: it waits for the hook
        with self.blamed("saving its state"):
            own = self.hook.state_dict()
        return {
            "type": type(self.hook).__name__,
            "hook": own,
            "generator": self.hook.generator.get_state(),
            "fired": self.fired,
            "written": "write" in self.causes,
            "seen": self.seen,
            "seconds": self.seconds,
            "condition": self.condition.state_dict() if self.condition else [],
            "job": job,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fired, self.seen, self.seconds = state["fired"], state["seen"], state["seconds"]
        self.causes = ["write"] if state["written"] else []
        self.hook.generator.set_state(state["generator"])
        if self.condition:
            self.condition.load_state_dict(state["condition"])
        if self.job and state["job"]:
            self.job.load_state_dict(state["job"])
        with self.blamed("loading its state"):
            self.hook.load_state_dict(state["hook"])


class SlotView(Settings):
    """`hooks.<name>`: the hook's own settings, and the options that can change in mid-run."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot.hook)
        self._slot = slot

    def names(self) -> Iterable[str]:
        return [*super().names(), *_LIVE_OPTIONS]

    def child(self, name: str) -> tuple[Node, Link | None] | None:
        if name not in _LIVE_OPTIONS:
            return super().child(name)
        read, write = functools.partial(self._slot.option, name), functools.partial(self._set, name)
        return Entry(read, write, labels=lambda: ("setting",)), None

    def _is_setting(self, name: str) -> bool:
        return name not in (*OPTIONS, "name") and super()._is_setting(name)

    def _set(self, name: str, value: Any) -> None:
        slot, old = self._slot, self._slot.option(name)
        history = slot.condition
        try:
            slot.hook.scheduled(**{name: value})
            slot.parse()
            slot.on_change()
        except UsageError:
            slot.hook.scheduled(**{name: old})
            slot.condition = history
            slot.parse()
            slot.on_change()
            raise
