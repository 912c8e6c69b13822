"""Decides which hooks are due, and runs them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic, perf_counter, sleep
from typing import Any

from trainer.loop.state import INTERRUPTED, RunState
from trainer.registry.nodes import Entry
from trainer.registry.patterns import overlap
from trainer.registry.tree import Registry, nodes_of
from trainer.scheduling.background import Background, LateResult
from trainer.scheduling.check import check_slots
from trainer.scheduling.ordering import PatternIndex, ordered
from trainer.scheduling.slot import NEVER, Slot


class Probe:
    """The hooks that need to see inside the coming step."""

    def __init__(self, scheduler: "Scheduler", slots: list[Slot]) -> None:
        self._scheduler, self._counted = scheduler, set[Slot]()
        self._slots = {s: scheduler.take_causes(s, 1) for s in slots if s.phase != "update"}
        self.phases = {slot.phase for slot in slots}
        self.keeps_gradients = any(slot.reads_gradients for slot in slots)
        self.activations = [pattern for slot in slots for pattern in slot.activations]

    def fire(self, phase: str) -> None:
        if phase not in self.phases:
            return
        run, began = self._scheduler.run, perf_counter()
        run.phase = phase
        for slot, causes in self._slots.items():
            if slot.phase == phase and self._scheduler.fire(slot, causes, slot not in self._counted):
                self._counted.add(slot)  # a step's micro-batches are one firing
        run.phase = "update"
        run.train_seconds -= perf_counter() - began


class Scheduler:
    """Keeps each hook's next step, so that the loop can ask how far it may run undisturbed."""

    def __init__(
        self, slots: Iterable[Slot], registry: Registry, run: RunState, later: Registry, capture: Callable[[], Any]
    ) -> None:
        self.slots, self.registry, self.run = list(slots), registry, run
        self.order: list[Slot] = []
        self.next_step: float = NEVER
        self.has_run = True  # whether a hook has run since the engine last looked
        self._later, self._capture = later, capture
        self._deadline: float = NEVER
        self._teardowns = ExitStack()
        self._written: list[str] = []
        self._event: str | None = None
        self._considered: set[Slot] = set()  # in this moment
        self._current: tuple[Slot, list[str]] | None = None
        self._probing: list[Slot] = []
        self._saver: Slot | None = None  # the first to ask for this moment's save, which is charged for it
        run.hooks = self

    @contextmanager
    def set_up(self) -> Iterator[None]:
        with self._teardowns:
            self._teardowns.callback(self.registry.subscribe(self._written.append))
            for slot in sorted(self.slots, key=lambda slot: -slot.priority):
                slot.on_change = functools.partial(self._changed, slot)
                self._teardowns.callback(setattr, slot, "on_change", lambda: None)
                self._set_up(slot)
            yield

    def _set_up(self, slot: Slot) -> None:
        if slot.option("enabled") and self._runs_here(slot) and not slot.is_set_up:
            slot.is_set_up = True
            try:
                with slot.blamed("in setup"):
                    slot.hook.setup(self.registry)
            except BaseException:
                slot.is_set_up = False
                raise
            self._teardowns.callback(self._tear_down, slot)
        slot.parse()
        if slot.background:
            slot.job = slot.job or Background(slot)

    def _tear_down(self, slot: Slot) -> None:
        slot.is_set_up = False
        if slot.job and self.run.failure != INTERRUPTED:
            slot.job.wait(quietly=True)  # an error that matters has been raised by now
        with slot.blamed("in teardown"):
            slot.hook.teardown(self.registry)

    def check(self) -> None:
        check_slots(self.slots, self.registry, self._later)
        self.order = ordered(self.slots, self.registry)

    def begin(self, event: str) -> None:
        self._written.clear()
        for slot in self.order:
            self._schedule(slot)
        self._index()
        self.run.has_started, self.run.phase = True, "update"
        self.event(event)

    def _changed(self, slot: Slot) -> None:
        self._set_up(slot)
        if self.run.phase != "setup":
            was_due = slot.due_at <= self.run.step
            self.check()
            self._schedule(slot)
            self._mark(slot, self.run.step if was_due else NEVER)
            self._index()

    def _schedule(self, slot: Slot) -> None:
        keys = slot.watched
        nodes = {key: node for key in keys for node in nodes_of(self.registry, key).values()}
        clocks = {k: n.clock for k, n in nodes.items() if isinstance(n, Entry) and n.clock}
        slot.sample(clocks | {key: "step" for key in keys if key in self._later})
        slot.due_at = NEVER
        slot.deadlines = {i: monotonic() + i.size for i in slot.every if i.unit == "seconds"}
        self._mark(slot, self._soonest(slot) if slot.causes else slot.next_step(self.run.step))

    def _index(self) -> None:
        self._probing = [slot for slot in self.order if slot.probes]
        self._deadline = min((t for s in self.order for t in s.deadlines.values()), default=NEVER)
        watching: dict[str, list[Slot]] = {}
        for slot in self.order:
            for pattern in slot.watched:
                watching.setdefault(pattern, []).append(slot)
        index = PatternIndex(watching)

        @functools.lru_cache(maxsize=65536)
        def watchers(path: str) -> list[tuple[Slot, str]]:
            return [(slot, pattern) for pattern in index.overlapping(path) for slot in watching[pattern]]

        self._watchers = watchers

    # What the loop calls between steps.

    @property
    def is_stopping(self) -> bool:
        return self.run.stop_reason is not None

    @property
    def is_paused(self) -> bool:
        return self.run.paused

    def plan(self, most: int, to_epoch_end: float) -> tuple[int, Probe | None]:
        """How many of `most` steps can run before a hook is due, or a probe for the very next."""
        if monotonic() >= self._deadline:
            self._arm(idle=False)
        step = self.run.step
        steps = most if step + most <= self.next_step else max(1, int(self.next_step) - step)
        if not self._probing:
            return steps, None
        epoch, ends = self.run.epoch + 1, steps == to_epoch_end
        due = [
            slot
            for slot in self._probing
            if (slot.due_at <= step + steps or (ends and _ends_interval(slot, epoch)))
            and slot.is_open(self.run, step + steps, epoch if ends else epoch - 0.5)
        ]
        if not due or steps > 1:
            return steps - bool(due), None
        for slot in due:
            if ends and slot.phase != "update":
                slot.causes += _ends_interval(slot, epoch)
        return 1, Probe(self, due)

    def moment(self, epoch_ended: bool) -> None:
        """Runs the hooks that are due after the step just made."""
        if epoch_ended:
            for slot in self.order:
                if slot.phase == "update" and (causes := _ends_interval(slot, self.run.epoch)):
                    self._mark(slot, self.run.step, *causes)
        self._dispatch(epoch_ended)

    def wait_while_paused(self) -> None:
        self.event("pause")
        while self.is_paused and not self.is_stopping:
            sleep(0.05)
            self._arm(idle=True)
            self.event("idle")
        self.event("continue")

    def event(self, name: str, slots: Iterable[Slot] | None = None) -> None:
        for slot in self.order if slots is None else slots:
            if name in slot.events or name in slot.always:
                self._mark(slot, self.run.step, name)
        self._event = name
        self._dispatch(True)
        self._event = None

    def end(self) -> None:
        """The state is saved first, so that nothing done at the stop reaches a resumed run."""
        savers = [s for s in self.order if any(overlap(p, "run.saves") for p in s.writes)]
        self.event("stop", savers)
        self.run.phase = "stop"
        self._considered.clear()
        for slot in self.order:
            if slot.job:
                self._deliver(slot.job)
        self.event("idle")
        self.event("stop", [slot for slot in self.order if slot not in savers])
        self.run.phase = "finish"
        self.event("finish")

    # What the registry shows of the scheduling.

    def due(self) -> tuple[str, ...]:
        if self._current is None:
            return ()
        slot, causes = self._current
        step = self.run.step + self._is_inside_step
        counted = () if self._event else [i.text for i in slot.steps if step % i.size == 0]
        return (*counted, *causes)

    def late(self) -> dict[str, LateResult]:
        results = [slot.job.delivered for slot in self.slots if slot.job and slot.job.delivered]
        return {path: result for result in results for path in result.values}

    def awaited_step(self) -> int | None:
        return min((s.job.running.step for s in self.slots if s.job and s.job.running), default=None)

    # The rest is how one moment unfolds. Several workers override parts of it.

    def _runs_here(self, slot: Slot) -> bool:
        return True

    def _soonest(self, slot: Slot) -> int:
        return self.run.step + 1

    def _mark(self, slot: Slot, step: float, *causes: str) -> None:
        slot.causes += [cause for cause in causes if cause not in slot.causes]
        slot.due_at = min(slot.due_at, step)
        self.next_step = min(self.next_step, step)

    def _arm(self, idle: bool) -> None:
        now, self._deadline = monotonic(), NEVER
        for slot in self.order:
            for interval, deadline in slot.deadlines.items():
                if deadline <= now:
                    step = self.run.step if idle and not slot.probes else self._soonest(slot)
                    self._mark(slot, step, interval.text)
                    deadline += interval.size
                    slot.deadlines[interval] = deadline if deadline > now else now + interval.size
                self._deadline = min(self._deadline, slot.deadlines[interval])

    def _dispatch(self, is_certain: bool) -> None:
        """`is_certain` says that every worker comes here at this step, whatever is due."""
        step = self.run.step
        while self.next_step <= step:  # again only if a write made an earlier hook due
            self.next_step = NEVER
            for slot in self.order:
                if slot.due_at <= step:
                    self._turn(slot)
                if slot.due_at < self.next_step:
                    self.next_step = slot.due_at
        self._considered.clear()
        if self.run.saves:
            self._serve()

    def take_causes(self, slot: Slot, ahead: int = 0) -> list[str]:
        causes, slot.causes = slot.causes, []
        slot.due_at = slot.next_step(self.run.step + ahead)
        return causes

    def _turn(self, slot: Slot) -> None:
        run = self.run
        self._considered.add(slot)
        causes = self.take_causes(slot)
        if self._event in causes and self._event in slot.always:
            if slot.enabled:
                self._invoke(slot, causes)
        elif slot.phase != "update" and self._event not in causes:
            return  # its window was shut when the step began
        elif slot.enabled if slot.is_simple else slot.is_open(run, run.step, run.epochs):
            self.fire(slot, causes)

    def fire(self, slot: Slot, causes: list[str], counts: bool = True) -> bool:
        if (condition := slot.condition) is not None:
            with slot.blamed(f"testing when at step {self.run.step}"):
                now = {"step": self.run.step, "epoch": self.run.epoch}
                renewed = [k for k, unit in slot.clocks.items() if slot.seen.get(k) != now[unit]]
                if slot.follows_writes and self.run.mid_epoch:  # an epoch's value is not final yet
                    renewed = [key for key in renewed if slot.clocks[key] == "step"]
                slot.seen |= {key: now[slot.clocks[key]] for key in renewed}
                condition.observe(renewed, self.registry)
                if not condition.test(self.registry):
                    return False
                condition.fired(self.registry)
        slot.fired += counts
        self._invoke(slot, causes)
        return True

    def _invoke(self, slot: Slot, causes: list[str]) -> None:
        self._current, self.has_run, began = (slot, causes), True, perf_counter()
        if slot.job is None:
            try:
                slot.hook.invoke(self.registry)
            except Exception as error:
                slot.blame(error, f"at step {self.run.step + self._is_inside_step}")
                raise
        else:
            self._deliver(slot.job)
            slot.job.start(self.registry)
            if self.run.phase in ("stop", "finish"):
                self._deliver(slot.job)
        self._current = None
        slot.seconds += perf_counter() - began
        if self.run.saves and self._saver is None:
            self._saver = slot
        if self._written:
            self._notice(slot)

    def _deliver(self, job: Background) -> None:
        job.deliver(self.registry)
        self._notice(job.slot)

    def _notice(self, writer: Slot | None) -> None:
        """Tells conditions of the new values, and makes due the hooks that follow those keys."""
        touched: dict[Slot, set[str]] = {}
        for path in self._written if self.run.phase != "finish" else ():
            for slot, pattern in self._watchers(path):
                touched.setdefault(slot, set()).add(pattern)
        self._written.clear()
        for slot, keys in touched.items():
            if slot.condition:
                with slot.blamed(f"testing when at step {self.run.step}"):
                    slot.condition.observe(keys, self.registry)
            if slot is not writer and slot.follows_writes:
                must_wait = slot.probes or slot in self._considered or self._is_inside_step
                self._mark(slot, self._soonest(slot) if must_wait else self.run.step, "write")

    @property
    def _is_inside_step(self) -> bool:
        return self.run.phase in ("batch", "loss", "gradients")

    def _serve(self) -> None:
        requests, self.run.saves[:], began = list(self.run.saves), [], perf_counter()
        state = self._capture()
        for request in requests:
            request(state)
        if self._saver:
            self._saver.seconds += perf_counter() - began
        self._saver = None


def _ends_interval(slot: Slot, epoch: int) -> list[str]:
    return [interval.text for interval in slot.epochs if epoch % interval.size == 0]
