"""Decides which hooks are due, and runs them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from time import monotonic, perf_counter, sleep
from typing import Any, Protocol

from trainer.registry.nodes import Entry
from trainer.registry.patterns import overlap
from trainer.registry.tree import Registry, nodes_of
from trainer.scheduling.background import BackgroundJob
from trainer.scheduling.clock_events import ClockEvents
from trainer.scheduling.coordination import Coordinator
from trainer.scheduling.declaration_checks import check_hooks
from trainer.scheduling.hook import hook_named_in_errors, name_hook_in_error
from trainer.scheduling.options import option
from trainer.scheduling.ordering import ordered
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.state import INSIDE_STEP, INTERRUPTED, Counters, Status
from trainer.scheduling.step_hooks import StepHooks
from trainer.scheduling.triggers import NEVER
from trainer.scheduling.watchers import watcher_lookup

Witness = Callable[[ScheduledHook], AbstractContextManager[None]]  # It is entered around each call of a hook.


class ClosingObserver(Protocol):
    """Follows what happens after a run's last checkpoint."""

    def note_checkpoint(self) -> None: ...
    def note_hook(self, hook: ScheduledHook) -> None: ...


class NetworkMode(Protocol):
    """Is told when a hook of the user's leaves the whole network in evaluation mode."""

    network: Any

    def after_eval_by(self, hook: str, prepares_steps: bool) -> None: ...


class Scheduler:
    """Keeps each hook's next step during one `fit`, so that the loop can ask how far it may run undisturbed."""

    def __init__(
        self,
        hooks: Iterable[ScheduledHook],
        registry: Registry,
        counters: Counters,
        status: Status,
        coordinator: Coordinator,
        step_keys: Registry,
        capture: Callable[[], Any],
        clock: ClockEvents,
        mode: NetworkMode,
    ) -> None:
        """Takes, as `step_keys`, the keys that exist only inside a step. `capture` gives the run's state for a save."""
        self._hooks = {hook.name: hook for hook in hooks}
        self._registry = registry
        self._counters = counters
        self._status = status
        self._coordinator = coordinator
        self._step_keys = step_keys
        self._capture = capture
        self._clock = clock
        self._mode = mode
        self.witness: Witness | None = None
        self.order: list[ScheduledHook] = []
        self.next_step: float = NEVER
        self.has_run = True  # whether a hook has run since the engine last looked
        self._deadline: float = NEVER
        self._teardowns = ExitStack()
        self._written: list[str] = []
        self._event: str | None = None
        self._had_turn: set[ScheduledHook] = set()  # in this round of due hooks
        self._inside_step: list[ScheduledHook] = []
        self._stop_saves: list[Callable[[Any], None]] = []
        self._closing: ClosingObserver | None = None  # from the last checkpoint on
        self._is_last_checkpoint_stale = False
        self._saver: ScheduledHook | None = None  # the first to ask for the coming save, which is charged for its time

    # Before step 1, and again when a hook's options are edited.

    @contextmanager
    def set_up(self) -> Iterator[None]:
        """Sets up the hooks, highest priority first, and tears them down on leaving."""
        with self._teardowns:
            self._teardowns.callback(self._status.saves.clear)  # An error may leave requests behind.
            self._teardowns.callback(self._registry.subscribe(self._written.append))
            for hook in sorted(self._hooks.values(), key=lambda hook: -hook.options.priority):
                hook.on_change = functools.partial(self._on_option_change, hook)
                self._teardowns.callback(setattr, hook, "on_change", lambda: None)
                self._set_up(hook)
            yield

    def _set_up(self, hook: ScheduledHook) -> None:
        runs_here = self._coordinator.is_leader or hook.options.scope != "global"
        if option(hook.hook, "enabled") and runs_here and not hook.is_set_up:
            hook.is_set_up = True
            try:
                with hook_named_in_errors(hook.name, "in setup"):
                    hook.hook.setup(self._registry)
            except BaseException:
                hook.is_set_up = False
                raise
            self._teardowns.callback(self._tear_down, hook)
        hook.reread_options()
        if hook.options.background:
            hook.job = hook.job or BackgroundJob(hook.hook)

    def _tear_down(self, hook: ScheduledHook) -> None:
        hook.is_set_up = False
        hook.has_been_set_up = True
        if hook.job and self._status.failure != INTERRUPTED:
            hook.job.wait(quietly=True)  # An error that matters has been raised by now.
        with hook_named_in_errors(hook.name, "in teardown"):
            hook.hook.teardown(self._registry)

    def check(self) -> None:
        """Checks what the hooks declare, and works out their `order`."""
        options = {name: hook.options for name, hook in self._hooks.items()}
        if self._coordinator.is_leader:
            check_hooks(options, self._registry, self._step_keys)
            names = ordered(options, self._registry)
        else:  # Global hooks are not set up on this worker, so what they write is unknown.
            names = sorted(options, key=lambda name: options[name].priority)
        self.order = [self._hooks[name] for name in names]

    def _on_option_change(self, hook: ScheduledHook) -> None:
        self._set_up(hook)
        if self._status.phase != "setup":
            was_due = hook.trigger.due_at <= self._counters.step
            self.check()
            self._schedule(hook)
            self._mark_due(hook, self._counters.step if was_due else NEVER)
            self._rebuild_indexes()

    def _schedule(self, hook: ScheduledHook) -> None:
        """Restarts a hook's timers, and finds the next step at which it is due."""
        step = self._counters.step
        clocks = {}
        for key in hook.options.watched:
            nodes = list(nodes_of(self._registry, key).values())
            if nodes and isinstance(last := nodes[-1], Entry) and last.clock:
                clocks[key] = last.clock
        clocks |= {key: "step" for key in hook.options.watched if key in self._step_keys}
        hook.trigger.restart(clocks, monotonic())
        self._mark_due(hook, step + 1 if hook.trigger.causes else hook.trigger.next_step(step))

    def _rebuild_indexes(self) -> None:
        self._inside_step = [hook for hook in self.order if hook.options.looks_inside_step]
        self._deadline = min((time for hook in self.order for time in hook.trigger.deadlines.values()), default=NEVER)
        self._watchers_of = watcher_lookup(self.order)
        self._follows_epoch_starts = any("epoch start" in h.options.events | h.options.always for h in self.order)

    # What the loop calls.

    def begin(self) -> None:
        """Schedules all hooks, and runs those of "start" or "resume"."""
        self._coordinator.begin(self._written)
        self._written.clear()
        for hook in self.order:
            self._schedule(hook)
        self._rebuild_indexes()
        event = "resume" if self._status.has_started else "start"
        self._status.has_started = True
        self._status.phase = "update"
        self._run_event(event)

    def announce_epoch(self) -> bool:
        """Runs the hooks of "epoch start", unless they have run for this epoch. Returns whether it has."""
        counters = self._counters
        if not self._follows_epoch_starts or counters.mid_epoch or counters.has_announced_epoch:
            return False
        counters.has_announced_epoch = True
        self._run_event("epoch start")
        return True

    @property
    def is_stopping(self) -> bool:
        return self._coordinator.is_stopping

    @property
    def is_paused(self) -> bool:
        return self._coordinator.is_paused

    def plan(self, max_steps: int, to_epoch_end: float, may_end: bool) -> tuple[int, StepHooks | None]:
        """Returns how many steps can run before a hook is due. If hooks look inside the next, it returns 1 and them.

        With `may_end`, any step may turn out to be the epoch's last, so it keeps what the epoch's hooks read.
        """
        if monotonic() >= self._deadline:
            self._mark_timed(idle=False)
        counters = self._counters
        step = counters.step
        steps = max_steps if step + max_steps <= self.next_step else max(1, int(self.next_step) - step)
        if not self._inside_step:
            return steps, None
        ends_epoch = steps == to_epoch_end
        due = [hook for hook in self._inside_step if self._is_due_in(hook, step + steps, ends_epoch, may_end)]
        if not due:
            return steps, None
        if steps > 1:
            return steps - 1, None  # The last step is left for a call of its own.
        for hook in due:
            if ends_epoch and hook.options.phase != "update":
                hook.trigger.causes += hook.trigger.epochs_ending(counters.epoch + 1)
        return 1, StepHooks(due, self._fire, counters, self._status)

    def _is_due_in(self, hook: ScheduledHook, step: int, ends_epoch: bool, may_end: bool) -> bool:
        """Returns whether a hook that looks inside steps is due in the coming `step`, by its count or its epoch."""
        trigger = hook.trigger
        epoch = self._counters.epoch + 1
        may_be_last = ends_epoch or (may_end and hook.options.phase == "update")
        if may_be_last and trigger.epochs_ending(epoch) and trigger.is_open(step, epoch):
            return True
        # A step inside an epoch counts as halfway, so that `after` and `until` see that epoch as unfinished.
        return trigger.due_at <= step and trigger.is_open(step, epoch if ends_epoch else epoch - 0.5)

    def due_hooks_need_only_weights(self) -> bool:
        """Returns whether the due hooks read only tensors, so that an accelerator need not be waited for."""
        due = [hook.options for hook in self.order if hook.trigger.due_at <= self._counters.step]
        if any(key.startswith(("scores", "run", "*")) for options in due for key in options.writes):
            return False
        reads = (key for options in due for key in options.reads or ["**"])  # Without `reads`, it may read anything.
        return all(key.startswith(("network.", "layers.", "batch.", "grads.")) for key in reads)

    def run_due_hooks(self, epoch_ended: bool) -> None:
        """Runs the hooks that are due after the step just made."""
        if epoch_ended:
            for hook in self.order:
                if hook.options.phase == "update" and (causes := hook.trigger.epochs_ending(self._counters.epoch)):
                    self._mark_due(hook, self._counters.step, *causes)
        self._dispatch(epoch_ended)

    def serve_saves(self) -> None:
        """Carries out the requests in `run.saves` between two rounds of hooks. All workers must call it."""
        self._dispatch(True)

    def wait_while_paused(self) -> None:
        self._run_event("pause")
        while self.is_paused and not self.is_stopping:
            sleep(0.05)
            self._mark_timed(idle=True)
            self._run_event("idle")
        self._run_event("continue")

    def end(self, closing: ClosingObserver) -> None:
        """Runs the hooks of "stop" and "finish". Those that save come first, so that no other reaches a resumed run."""
        status = self._status
        if status.stop_reason is None:
            status.stop_reason = "finished"
        savers = [hook for hook in self.order if any(overlap(key, "run.saves") for key in hook.options.writes)]
        self._run_event("stop", savers)
        closing.note_checkpoint()
        status.phase = "stop"
        self._closing = closing
        self._had_turn.clear()
        for hook in self.order:
            self._deliver(hook)
        self._run_event("idle")
        self._run_event("stop", [hook for hook in self.order if hook not in savers])
        status.phase = "finish"
        self._run_event("finish")

    # How hooks become due.

    def _run_event(self, event: str, hooks: Iterable[ScheduledHook] | None = None) -> None:
        for hook in self.order if hooks is None else hooks:
            if event in hook.options.events or event in hook.options.always:
                self._mark_due(hook, self._counters.step, event)
        self._event = event
        self._dispatch(True)
        self._event = None

    def make_due(self, name: str, step: int, *causes: str) -> None:
        """Makes the hook of that name due at `step`, if there is one."""
        if hook := self._hooks.get(name):
            self._mark_due(hook, step, *causes)

    def _mark_due(self, hook: ScheduledHook, wanted: float, *causes: str) -> float | None:
        """Makes a hook due at the step `wanted` or the first after it that the workers agree on, and returns that."""
        if (step := self._coordinator.due_step(hook.options.scope, wanted, causes)) is not None:
            trigger = hook.trigger
            trigger.causes += [cause for cause in causes if cause not in trigger.causes]
            trigger.due_at = min(trigger.due_at, step)
            self.next_step = min(self.next_step, step)
        return step

    def _mark_timed(self, idle: bool) -> None:
        """Makes due the hooks whose timers have run out, and restarts those timers."""
        now = monotonic()
        self._deadline = NEVER
        for hook in self.order:
            deadlines = hook.trigger.deadlines
            for interval, deadline in deadlines.items():
                if deadline <= now:
                    self._timer_ran_out(hook, interval.text, idle)
                    deadline += interval.size
                    deadlines[interval] = deadline if deadline > now else now + interval.size
                self._deadline = min(self._deadline, deadlines[interval])

    def _timer_ran_out(self, hook: ScheduledHook, cause: str, idle: bool) -> None:
        step = self._counters.step
        if hook.options.is_timed and self._clock.are_planned:
            return
        can_run_now = idle and not hook.options.looks_inside_step
        due = self._mark_due(hook, step + (not can_run_now), cause)
        if hook.options.is_timed and due is not None:
            self._clock.note_timer(hook.name, step, due, cause)

    def _propagate_writes(self, writer: ScheduledHook | None) -> None:
        """Tells conditions of the new values, and makes due the hooks that follow those keys."""
        step = self._counters.step
        phase = self._status.phase
        touched: dict[ScheduledHook, set[str]] = {}
        if phase != "finish":
            for path in self._written:
                for hook, pattern in self._watchers_of(path):
                    touched.setdefault(hook, set()).add(pattern)
        self._written.clear()
        for hook, keys in touched.items():
            if hook.trigger.condition:
                with hook_named_in_errors(hook.name, f"testing when at step {step}"):
                    hook.trigger.condition.observe(keys, self._registry)
            if hook is not writer and hook.options.follows_writes:
                must_wait = hook.options.looks_inside_step or hook in self._had_turn or phase in INSIDE_STEP
                self._mark_due(hook, step + must_wait, "write")

    # How due hooks are run. The public methods are the coordinator's `Dispatcher`.

    def _dispatch(self, all_workers_are_here: bool) -> None:
        if (step := self._coordinator.run_due_hooks(self, all_workers_are_here)) < self.next_step:
            self.next_step = step

    def run_due(self) -> None:
        step = self._counters.step
        while self.next_step <= step:  # It repeats only if a write has made an earlier hook due.
            self.next_step = NEVER
            for hook in self.order:
                trigger = hook.trigger
                if trigger.due_at <= step:
                    self._coordinator.take_turn(self, hook)
                if trigger.due_at < self.next_step:
                    self.next_step = trigger.due_at
        self._had_turn.clear()
        if self._status.saves:
            self._coordinator.save(self)

    def take_turn(self, hook: ScheduledHook) -> None:
        counters = self._counters
        options = hook.options
        self._had_turn.add(hook)
        causes = hook.trigger.take_causes(counters.step)
        if self._event in causes and self._event in options.always:
            if options.enabled:
                self._coordinator.invoke(self, hook, causes)
        elif options.phase != "update" and self._event not in causes:
            return  # It runs inside steps, and its window was shut when this one began.
        elif hook.trigger.is_open(counters.step, counters.epochs):
            self._fire(hook, causes, True)

    def _fire(self, hook: ScheduledHook, causes: list[str], uses_up_a_firing: bool) -> bool:
        """Invokes a hook if its condition holds, and returns whether it did."""
        is_limited_hook_after_stop = (
            self._status.phase == "stop" and hook.options.times is not None and "stop" not in causes
        )
        if is_limited_hook_after_stop and self._status.stop_reason != "finished":
            return False  # The run may be resumed, and the hook then fires where it would have without the break.
        if (hook.trigger.condition is not None or hook.options.has_timed_gate) and not self._may_fire(hook):
            return False
        hook.trigger.fired += uses_up_a_firing
        self._coordinator.invoke(self, hook, causes)
        if is_limited_hook_after_stop and not self._registry.get("run.exported"):
            # The last checkpoint is saved again, so that a longer run knows of the firing and has its effects.
            self._status.saves += self._stop_saves
            self._is_last_checkpoint_stale = True
            self._coordinator.save(self)
        return True

    def _may_fire(self, hook: ScheduledHook) -> bool:
        """Returns whether a due hook is inside its window of time, and its condition holds."""
        counters = self._counters
        step = counters.step + (self._status.phase in INSIDE_STEP)
        is_timed = hook.options.has_timed_gate and hook.options.is_timed
        holds = hook.trigger.is_inside({"seconds": counters.train_seconds})
        if is_timed and (hook.options.after or hook.options.until):
            holds = self._clock.gate(f"{hook.name}'s window", step, holds)
        if holds and hook.trigger.condition is not None:
            with hook_named_in_errors(hook.name, f"testing when at step {counters.step}"):
                holds = hook.trigger.passes(counters, self._registry)
            if is_timed and hook.options.has_timed_condition:
                holds = self._clock.gate(f"{hook.name}'s condition", step, holds)
        return holds

    def _call_observed(self, hook: ScheduledHook, step: int) -> None:
        with ExitStack() as stack:
            if self.witness:
                stack.enter_context(self.witness(hook))
            if hook.options.is_timed:
                stack.enter_context(self._clock.running(hook.name, step))
            hook.hook.invoke(self._registry)

    def invoke(self, hook: ScheduledHook, causes: list[str]) -> None:
        began = perf_counter()
        status = self._status
        self.has_run = True
        step = self._counters.step + (status.phase in INSIDE_STEP)
        status.due = tuple(causes if self._event else hook.trigger.steps_ending(step) + causes)
        status.condition_keys = hook.options.condition_keys
        if self._closing:
            self._closing.note_hook(hook)
        if hook.job is None:
            was_training = self._mode.network.training
            try:
                if self.witness or hook.options.is_timed:
                    self._call_observed(hook, step)
                else:
                    hook.hook.invoke(self._registry)
            except Exception as error:
                name_hook_in_error(error, hook.name, f"at step {step}")
                raise
            if was_training and not self._mode.network.training:
                self._report_eval(hook)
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
            self._propagate_writes(hook)

    def _report_eval(self, hook: ScheduledHook) -> None:
        phase = self._status.phase
        if hook.is_user_code and phase not in ("stop", "finish"):
            self._mode.after_eval_by(
                hook.name, phase in INSIDE_STEP or self._event in ("start", "resume", "epoch start")
            )

    def _deliver(self, hook: ScheduledHook) -> None:
        """Waits for a background hook's job, and writes its results to the registry."""
        if hook.job:
            if self._closing:
                self._closing.note_hook(hook)
            self._coordinator.share(hook.job.deliver(self._registry))
            self._propagate_writes(hook)

    def notice_writes(self) -> None:
        self.has_run = self.has_run or bool(self._written)
        self._propagate_writes(None)

    def save(self) -> None:
        began = perf_counter()
        requests = list(self._status.saves)
        self._status.saves.clear()
        if self._closing:
            workers = self._registry["run.workers"]
            is_stale, is_wanted = workers.broadcast((self._is_last_checkpoint_stale, bool(requests)))
            self._is_last_checkpoint_stale = False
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
