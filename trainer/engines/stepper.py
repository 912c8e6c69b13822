"""Makes the steps that the loop asks for: many in one fused call if the engine can, and otherwise one at a time."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from trainer.core.errors import TroubleError
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher, RowBatcher
from trainer.distributed.workers import Workers
from trainer.engines.active_engine import ActiveEngine
from trainer.engines.engine import CALL_SECONDS
from trainer.engines.replica_sync import min_microbatches, padded
from trainer.engines.step import Step
from trainer.engines.step_recorder import StepRecorder
from trainer.engines.updater import Updater
from trainer.native.timing import timed
from trainer.optim.phases import gap_error
from trainer.scheduling.step_hooks import StepHooks


class Stepper:
    """Takes each step's batches, has `Updater` make its updates, and has `StepRecorder` count it."""

    def __init__(
        self,
        step: Step,
        batcher: Batcher,
        engine: ActiveEngine,
        updater: Updater,
        recorder: StepRecorder,
        workers: Workers,
    ) -> None:
        self._updates = step.updates
        self._phases = [each.phase for each in step.optimizers]
        self._batcher = batcher
        self._engine = engine
        self._updater = updater
        self._recorder = recorder
        self._workers = workers
        self._min_microbatches = min_microbatches(step, batcher.accumulate, workers)
        # Workers that train apart cannot all fail at one step. If this says so, one notes a NaN loss and goes on.
        self.goes_on_after_trouble: Callable[[], bool] = lambda: False
        self.after_first_step: Callable[[], None] = lambda: None  # of the run, before the hooks that follow it

    def train(self, steps: int, hooks: StepHooks | None, hooks_have_run: bool) -> None:
        """Makes between one and `steps` steps, and returns after about `CALL_SECONDS` or one step."""
        done, parts = self._engine.run_fused(self._recorder.most_fused(steps), hooks, hooks_have_run)
        if done:
            samples, own_samples = self._batcher.skip(done)
            self._recorder.record_fused(
                done, samples, own_samples, self._batcher.batch_size, parts, self._engine.current
            )
            return
        deadline = perf_counter() + CALL_SECONDS
        with self._workers.translate_errors():
            for _ in range(steps):
                self._one_step(hooks)
                if perf_counter() > deadline or self._engine.current.may_fuse:
                    break

    def _one_step(self, hooks: StepHooks | None) -> None:
        with timed("data"):
            batches, samples = self._batcher.take()
        if len(batches) < self._min_microbatches:
            batches = padded(batches, self._min_microbatches)
        own_samples = sum([batch.rows for batch in batches])
        counters = self._recorder.counters
        if not any(each.includes(counters.step, counters.epoch) for each in self._phases):
            raise gap_error(f"step {counters.step + 1:,}")
        try:
            if len(self._updates) == 1:
                update = self._updates[0].due_at(counters.step, counters.epoch)
                loss = self._updater.run(update, batches, samples, own_samples, hooks)
            else:
                loss = self._several_updates(batches, samples, own_samples, hooks)
        except TroubleError:
            if not self.goes_on_after_trouble():
                raise
            loss = math.nan
        self._recorder.record(loss, samples, own_samples)
        self._engine.after_step()
        if counters.step == 1:
            self.after_first_step()
        if self._recorder.losses.has_too_many_pending:
            self.synchronise()

    def _several_updates(self, batches: list[Batch], samples: int, own_samples: int, hooks: StepHooks | None) -> Any:
        """Makes each update that has an optimizer due, and returns the sum of the latest losses of this phase."""
        now = (self._recorder.counters.step, self._recorder.counters.epoch)
        if self._updater.handover:
            self._updater.handover.clear()
        for update in self._updates:
            due = update.due_at(*now)
            if due.optimizers:
                self._updater.run(due, batches, samples, own_samples, hooks)
                hooks = hooks and hooks.after_batch()
        latest = self._recorder.losses.parts
        current = [update for update in self._updates if any(each.phase.includes(*now) for each in update.optimizers)]
        return sum((latest.get(update.name, 0.0) for update in current), 0.0)

    def drop_batches(self) -> None:
        """Passes over the next step's batches, as if the data did not have them."""
        counters = self._recorder.counters
        counters.drop(self._batcher.take()[1])
        if isinstance(self._batcher, RowBatcher) and not self._batcher.has_ended():
            self.begin_epoch()  # The rows of fused steps are counted from where the epoch was begun.

    def begin_epoch(self) -> None:
        counters = self._recorder.counters
        self._recorder.begin_epoch()
        self._batcher.begin(counters.epoch, counters.epoch_samples)
        self._engine.current.begin_epoch(*self._recorder.losses.reserve(self._batcher.ready))

    def end_epoch(self) -> None:
        self._recorder.end_epoch(self._workers)

    @property
    def has_pending_losses(self) -> bool:
        """True while the GPU still holds losses that have not been read back."""
        return self._recorder.losses.has_pending

    def synchronise(self) -> None:
        """Waits for the device, so that hooks see the losses of all the steps made."""
        self._recorder.synchronise()

    def clear_step_values(self) -> None:
        """Drops the gradients and activations that were kept for hooks."""
        self._recorder.values.clear()

    def log_engine(self) -> None:
        """Logs which engine was chosen, now or after the first step."""
        self._engine.log_choice()

    def close(self) -> None:
        self._recorder.values.detach_from_engine()
        self._engine.current.close()

    def dry_run(self) -> None:
        """Confirms the choice of engine without making a step."""
        self._engine.dry_run()
