"""Decides which hooks are due, and runs them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic, perf_counter, sleep
from typing import Any, Protocol

from trainer.registry.nodes import Entry
from trainer.registry.patterns import overlap
from trainer.registry.tree import Registry, nodes_of
from trainer.scheduling.background import Background
from trainer.scheduling.check import check_hooks
from trainer.scheduling.coordination import Coordinator
from trainer.scheduling.hook import blame, blamed
from trainer.scheduling.options import option
from trainer.scheduling.ordering import PatternIndex, ordered
from trainer.scheduling.scheduled import ScheduledHook
from trainer.scheduling.state import INSIDE_STEP, INTERRUPTED, Counters, Status
from trainer.scheduling.step_hooks import StepHooks
from trainer.scheduling.triggers import NEVER


class ClosingObserver(Protocol):
    """Follows what happens after a run's last checkpoint."""

    def note_checkpoint(self) -> None: ...
    def note_hook(self, hook: ScheduledHook) -> None: ...


class Scheduler:
    """Keeps each hook's next step during one `fit`, so that the loop can ask how far it may run undisturbed."""

    def __init__(
        self, hooks: Iterable[ScheduledHook], registry: Registry, counters: Counters, status: Status,
        coordinator: Coordinator, step_keys: Registry, capture: Callable[[], Any],
    ) -> None:  # fmt: skip
        """`step_keys` are those that exist only inside a step, and `capture` takes the run's state for a save."""
        self._hooks = {hook.name: hook for hook in hooks}
        self._registry, self._counters, self._status = registry, counters, status
        self._coordinator, self._step_keys, self._capture = coordinator, step_keys, capture
        self.order: list[ScheduledHook] = []
        self.next_step: float = NEVER
        self.has_run = True  # whether a hook has run since the engine last looked
        self._deadline: float = NEVER
        self._teardowns = ExitStack()
        self._written: list[str] = []
        self._event: str | None = None
        self._considered: set[ScheduledHook] = set()  # in this moment
        self._inside_step: list[ScheduledHook] = []
        self._stop_saves: list[Callable[[Any], None]] = []
        self._closing: ClosingObserver | None = None  # from the last checkpoint on
        self._is_last_checkpoint_stale = False
        self._saver: ScheduledHook | None = None  # the first to ask for this moment's save, which is charged for it

    # Before step 1, and again when a hook's options are edited.

    @contextmanager
    def set_up(self) -> Iterator[None]:
        with self._teardowns:
            self._teardowns.callback(self._status.saves.clear)  # after an error
            self._teardowns.callback(self._registry.subscribe(self._written.append))
            for hook in sorted(self._hooks.values(), key=lambda hook: -hook.options.priority):
                hook.on_change = functools.partial(self._changed, hook)
                self._teardowns.callback(setattr, hook, "on_change", lambda: None)
                self._set_up(hook)
            yield

    def _set_up(self, hook: ScheduledHook) -> None:
        runs_here = self._coordinator.leads or hook.options.scope != "global"
        if option(hook.hook, "enabled") and runs_here and not hook.is_set_up:
            hook.is_set_up = True
            try:
                with blamed(hook.name, "in setup"):
                    hook.hook.setup(self._registry)
            except BaseException:
                hook.is_set_up = False
                raise
            self._teardowns.callback(self._tear_down, hook)
        hook.reread_options()
        if hook.options.background:
            hook.job = hook.job or Background(hook.hook)

    def _tear_down(self, hook: ScheduledHook) -> None:
        hook.is_set_up, hook.has_been_set_up = False, True
        if hook.job and self._status.failure != INTERRUPTED:
            hook.job.wait(quietly=True)  # an error that matters has been raised by now
        with blamed(hook.name, "in teardown"):
            hook.hook.teardown(self._registry)

    def check(self) -> None:
        options = {name: hook.options for name, hook in self._hooks.items()}
        if self._coordinator.leads:
            check_hooks(options, self._registry, self._step_keys)
            names = ordered(options, self._registry)
        else:  # global hooks are not set up here, so what they provide is unknown
            names = sorted(options, key=lambda name: options[name].priority)
        self.order = [self._hooks[name] for name in names]

    def _changed(self, hook: ScheduledHook) -> None:
        self._set_up(hook)
        if self._status.phase != "setup":
            was_due = hook.trigger.due_at <= self._counters.step
            self.check()
            self._schedule(hook)
            self._mark(hook, self._counters.step if was_due else NEVER)
            self._index()

    def _schedule(self, hook: ScheduledHook) -> None:
        keys, trigger, step = hook.options.watched, hook.trigger, self._counters.step
        nodes = {key: node for key in keys for node in nodes_of(self._registry, key).values()}
        clocks = {key: node.clock for key, node in nodes.items() if isinstance(node, Entry) and node.clock}
        trigger.restart(clocks | {key: "step" for key in keys if key in self._step_keys}, monotonic())
        self._mark(hook, step + 1 if trigger.causes else trigger.next_step(step))

    def _index(self) -> None:
        self._inside_step = [hook for hook in self.order if hook.options.looks_inside_step]
        self._deadline = min((time for hook in self.order for time in hook.trigger.deadlines.values()), default=NEVER)
        watching: dict[str, list[ScheduledHook]] = {}
        for hook in self.order:
            for pattern in hook.options.watched:
                watching.setdefault(pattern, []).append(hook)
        index = PatternIndex(watching)

        @functools.lru_cache(maxsize=65536)
        def watchers(path: str) -> list[tuple[ScheduledHook, str]]:
            return [(hook, pattern) for pattern in index.overlapping(path) for hook in watching[pattern]]

        self._watchers = watchers

    # What the loop calls.

    def begin(self) -> None:
        self._coordinator.begin(self._written)
        self._written.clear()
        for hook in self.order:
            self._schedule(hook)
        self._index()
        event = "resume" if self._status.has_started else "start"
        self._status.has_started, self._status.phase = True, "update"
        self._announce(event)

    @property
    def is_stopping(self) -> bool:
        return self._coordinator.is_stopping

    @property
    def is_paused(self) -> bool:
        return self._coordinator.is_paused

    def plan(self, most: int, to_epoch_end: float, may_end: bool) -> tuple[int, StepHooks | None]:
        """How many of `most` steps can run before a hook is due, or the hooks that look inside the very next.

        With `may_end`, any step may turn out to be the epoch's last, so it keeps what the epoch's hooks read.
        """
        if monotonic() >= self._deadline:
            self._mark_timed(idle=False)
        counters, step = self._counters, self._counters.step
        steps = most if step + most <= self.next_step else max(1, int(self.next_step) - step)
        if not self._inside_step:
            return steps, None
        epoch, ends = counters.epoch + 1, steps == to_epoch_end

        def is_due(hook: ScheduledHook) -> bool:
            is_last = ends or (may_end and hook.options.phase == "update")
            trigger, seconds = hook.trigger, counters.train_seconds
            if is_last and trigger.epochs_ending(epoch) and trigger.is_open(step + steps, epoch, seconds):
                return True
            return trigger.due_at <= step + steps and trigger.is_open(step + steps, epoch - 0.5 * (not ends), seconds)

        due = list(filter(is_due, self._inside_step))
        if not due or steps > 1:
            return steps - bool(due), None
        for hook in due:
            if ends and hook.options.phase != "update":
                hook.trigger.causes += hook.trigger.epochs_ending(epoch)
        return 1, StepHooks(due, self._fire, counters, self._status)

    def need_only_weights(self) -> bool:
        """Whether the hooks that are due read nothing else, so that an accelerator need not be waited for."""
        due = [hook.options for hook in self.order if hook.trigger.due_at <= self._counters.step]
        reads = (key for each in due for key in each.reads or ["**"])
        publishes = any(key.startswith(("scores", "run", "*")) for each in due for key in each.writes)
        return not publishes and all(key.startswith(("network.", "layers.", "batch.", "grads.")) for key in reads)

    def moment(self, epoch_ended: bool) -> None:
        """Runs the hooks that are due after the step just made."""
        if epoch_ended:
            for hook in self.order:
                if hook.options.phase == "update" and (causes := hook.trigger.epochs_ending(self._counters.epoch)):
                    self._mark(hook, self._counters.step, *causes)
        self._dispatch(epoch_ended)

    def wait_while_paused(self) -> None:
        self._announce("pause")
        while self.is_paused and not self.is_stopping:
            sleep(0.05)
            self._mark_timed(idle=True)
            self._announce("idle")
        self._announce("continue")

    def end(self, closing: ClosingObserver) -> None:
        """The state is saved first, so that nothing done at the stop reaches a resumed run."""
        status = self._status
        if status.stop_reason is None:
            status.stop_reason = "finished"
        savers = [hook for hook in self.order if any(overlap(p, "run.saves") for p in hook.options.writes)]
        self._announce("stop", savers)
        closing.note_checkpoint()
        status.phase, self._closing = "stop", closing
        self._considered.clear()
        for hook in self.order:
            self._deliver(hook)
        self._announce("idle")
        self._announce("stop", [hook for hook in self.order if hook not in savers])
        status.phase = "finish"
        self._announce("finish")

    # How hooks become due.

    def _announce(self, event: str, hooks: Iterable[ScheduledHook] | None = None) -> None:
        for hook in self.order if hooks is None else hooks:
            if event in hook.options.events or event in hook.options.always:
                self._mark(hook, self._counters.step, event)
        self._event = event
        self._dispatch(True)
        self._event = None

    def _mark(self, hook: ScheduledHook, wanted: float, *causes: str) -> None:
        if (step := self._coordinator.due_step(hook.options.scope, wanted, causes)) is not None:
            trigger = hook.trigger
            trigger.causes += [cause for cause in causes if cause not in trigger.causes]
            trigger.due_at = min(trigger.due_at, step)
            self.next_step = min(self.next_step, step)

    def _mark_timed(self, idle: bool) -> None:
        now, self._deadline = monotonic(), NEVER
        for hook in self.order:
            deadlines = hook.trigger.deadlines
            for interval, deadline in deadlines.items():
                if deadline <= now:
                    can_run_now = idle and not hook.options.looks_inside_step
                    self._mark(hook, self._counters.step + (not can_run_now), interval.text)
                    deadline += interval.size
                    deadlines[interval] = deadline if deadline > now else now + interval.size
                self._deadline = min(self._deadline, deadlines[interval])

    def _notice(self, writer: ScheduledHook | None) -> None:
        """Tells conditions of the new values, and makes due the hooks that follow those keys."""
        step, phase = self._counters.step, self._status.phase
        touched: dict[ScheduledHook, set[str]] = {}
        for path in self._written if phase != "finish" else ():
            for hook, pattern in self._watchers(path):
                touched.setdefault(hook, set()).add(pattern)
        self._written.clear()
        for hook, keys in touched.items():
            if hook.trigger.condition:
                with blamed(hook.name, f"testing when at step {step}"):
                    hook.trigger.condition.observe(keys, self._registry)
            if hook is not writer and hook.options.follows_writes:
                must_wait = hook.options.looks_inside_step or hook in self._considered or phase in INSIDE_STEP
                self._mark(hook, step + must_wait, "write")

    # How one moment unfolds. The public methods are the coordinator's `Dispatcher`.

    def _dispatch(self, is_certain: bool) -> None:
        if (step := self._coordinator.moment(self, is_certain)) < self.next_step:
            self.next_step = step

    def run_due(self) -> None:
        step = self._counters.step
        while self.next_step <= step:  # again only if a write made an earlier hook due
            self.next_step = NEVER
            for hook in self.order:
                trigger = hook.trigger
                if trigger.due_at <= step:
                    self._coordinator.take_turn(self, hook)
                if trigger.due_at < self.next_step:
                    self.next_step = trigger.due_at
        self._considered.clear()
        if self._status.saves:
            self._coordinator.save(self)

    def take_turn(self, hook: ScheduledHook) -> None:
        counters, options = self._counters, hook.options
        self._considered.add(hook)
        causes = hook.trigger.take_causes(counters.step)
        if self._event in causes and self._event in options.always:
            if options.enabled:
                self._coordinator.invoke(self, hook, causes)
        elif options.phase != "update" and self._event not in causes:
            return  # its window was shut when the step began
        elif hook.trigger.is_open(counters.step, counters.epochs, counters.train_seconds):
            self._fire(hook, causes, True)

    def _fire(self, hook: ScheduledHook, causes: list[str], counts: bool) -> bool:
        is_capped_at_stop = self._status.phase == "stop" and hook.options.times is not None and "stop" not in causes
        if is_capped_at_stop and self._status.stop_reason != "finished":
            return False  # the run may be resumed, and the hook then fires where it would have without the break
        if hook.trigger.condition is not None:
            with blamed(hook.name, f"testing when at step {self._counters.step}"):
                if not hook.trigger.passes(self._counters, self._registry):
                    return False
        hook.trigger.fired += counts
        self._coordinator.invoke(self, hook, causes)
        if is_capped_at_stop and not self._registry.get("run.exported"):
            self._status.saves += self._stop_saves  # so that a longer run knows of the firing, and has its effects
            self._is_last_checkpoint_stale = True
            self._coordinator.save(self)
        return True

    def invoke(self, hook: ScheduledHook, causes: list[str]) -> None:
        status, self.has_run, began = self._status, True, perf_counter()
        step = self._counters.step + (status.phase in INSIDE_STEP)
        status.due = tuple(causes if self._event else hook.trigger.steps_ending(step) + causes)
        status.condition_keys = hook.options.condition_keys
        if self._closing:
            self._closing.note_hook(hook)
        if hook.job is None:
            try:
                hook.hook.invoke(self._registry)
            except Exception as error:
                blame(error, hook.name, f"at step {step}")
                raise
        else:
            self._deliver(hook)
            hook.job.start(self._registry, hook.options)
            if status.phase in ("stop", "finish"):
                self._deliver(hook)
        status.due = status.condition_keys = ()
        hook.seconds += perf_counter() - began
        if status.saves and self._saver is None:
            self._saver = hook
        if self._written:
            self._notice(hook)

    def _deliver(self, hook: ScheduledHook) -> None:
        if hook.job:
            if self._closing:
                self._closing.note_hook(hook)
            self._coordinator.share(hook.job.deliver(self._registry))
            self._notice(hook)

    def notice_writes(self) -> None:
        self.has_run = self.has_run or bool(self._written)
        self._notice(None)

    def save(self) -> None:
        requests, self._status.saves[:], began = list(self._status.saves), [], perf_counter()
        if self._closing:
            news = (self._is_last_checkpoint_stale, bool(requests))
            (is_stale, is_wanted), self._is_last_checkpoint_stale = self._registry["run.workers"].broadcast(news), False
            if is_stale:
                self._closing.note_checkpoint()
            if not is_wanted:
                return
        state = self._capture()
        if self._event == "stop":
            self._stop_saves = requests
        for request in requests:
            request(state)
        if self._saver:
            self._saver.seconds += perf_counter() - began
        self._saver = None
