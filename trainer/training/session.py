"""The ways in which a run is used: to fit, to replay and to describe."""

import math
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from trainer import keys
from trainer.core.errors import RunError, SaveError, UsageError
from trainer.core.log import logger
from trainer.core.notebook import current_cell
from trainer.core.randomness import get_state
from trainer.distributed.workers import LostWorkerError
from trainer.engines.spikes import describe_relapse
from trainer.engines.stepper import Stepper
from trainer.scheduling.scheduler import Scheduler, Witness
from trainer.storage.attribute_snapshots import preserve_attributes
from trainer.storage.folders import claim_folder, move_run_aside
from trainer.storage.run_files import RunFiles
from trainer.storage.run_journal import build_after
from trainer.training.description import Description, describe
from trainer.training.final_checks import check_weights_changed, check_weights_finite
from trainer.training.length import RunLength
from trainer.training.loop import train
from trainer.training.parts import RunParts
from trainer.training.recorded_point import RecordedPoint
from trainer.training.startup import Startup


class Session(RunParts):
    """Takes a run through the stages before step 1, the loop and its end, in its folder."""

    def fit(self, length: RunLength, resume: bool | RecordedPoint, files: RunFiles | None) -> None:
        """Trains to that length in total. It goes on from a point as recorded, whatever is configured."""
        self.prepared.sets["train"].check_unspent()
        if resume and files is None:
            raise UsageError("resume needs the run's folder; give the Trainer out=")
        with (
            self._using_folder(files, bool(resume)),
            Startup(self).started(length, resume, will_train=True) as (scheduler, stepper),
        ):
            stepper.log_engine()
            try:
                first_step = self.counters.step
                with self._keeping_records():
                    train(stepper, scheduler, self.batcher, self.counters, length.steps, length.epochs)
                    self.mode.note_last_step()
                    self._finish(scheduler, has_stepped=self.counters.step > first_step)
            finally:
                self.rng_state = self.closing.take_rng_state() or get_state()
                self.last_cell = current_cell()
        if files:
            self.journaling.note_end()

    @contextmanager
    def replaying(
        self, point: RecordedPoint, last_step: int, files: RunFiles, witness: Witness | None = None
    ) -> Iterator[Scheduler]:
        """Makes the steps from `point` to `last_step` again, and then runs the block. No hook of a run's end is run."""
        self.recovery.is_allowed = False
        build = build_after(point.events[: point.checkpoint.header.get("events", 0)])
        totals = point.checkpoint.header["values"]
        length = RunLength.from_list(build.get("length") or [totals["run.total_steps"], totals["run.total_epochs"]])
        with (
            self._using_folder(files, True),
            Startup(self).started(length, point, will_train=True) as (scheduler, stepper),
        ):
            torch.set_num_threads(build.get("threads", torch.get_num_threads()))
            scheduler.witness = witness
            with self._keeping_records():
                train(stepper, scheduler, self.batcher, self.counters, last_step, math.inf)
            self.step.strategy.gather()
            yield scheduler

    def has_failed_in_training(self, error: Exception) -> bool:
        """Returns whether an error of the last `fit` came from a step or from its numbers, and not from the machine."""
        is_in_step = any(frame.f_code is Stepper.train.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
        is_ours = isinstance(error, RunError) and self.status.phase != "setup" and self.counters.step > 0
        return (is_in_step or is_ours) and not isinstance(error, SaveError | LostWorkerError)

    def describe(self, steps: float, epochs: float, pattern: str | None) -> Description:
        """Goes through all that precedes step 1, and returns what would run."""
        with (
            Startup(self).started(RunLength(steps, epochs), resume=False, will_train=False) as (scheduler, stepper),
            preserve_attributes(self.user_attributes(is_thorough=True), is_thorough=True),
        ):
            stepper.dry_run()
            return describe(self.step, self.prepared.sets, self.engine_choice, scheduler.order, self.registry, pattern)

    def without_hooks(self) -> "Session":
        """Returns another run on the same network, optimizers and data, which has made no step and has no hook."""
        other = Session(self.step, self.prepared, self.options, self.workers)
        other.outputs.config = self.outputs.config
        other.configuration.config_facts = self.configuration.config_facts
        other.configuration.overrides = self.configuration.overrides
        return other

    @contextmanager
    def training(self, length: RunLength, steps: int, files: RunFiles | None) -> Iterator[None]:
        """Makes the first `steps` of a run of that `length`, and then runs the block. No hook of a run's end is run."""
        with (
            self._using_folder(files, False),
            Startup(self).started(length, False, will_train=True) as (scheduler, stepper),
        ):
            train(stepper, scheduler, self.batcher, self.counters, steps, math.inf)
            self.step.strategy.gather()
            yield

    @contextmanager
    def _using_folder(self, files: RunFiles | None, resume: bool) -> Iterator[None]:
        """Directs the run's output into its folder, which the first worker locks."""
        status = self.status
        with ExitStack() as stack:
            if files and self.workers.rank == 0:
                continues = resume or status.has_started
                if not continues and current_cell():
                    move_run_aside(files.folder)
                stack.enter_context(claim_folder(files.folder, continues, lambda: status.has_started))
            self.outputs.files = files
            self.outputs.folder = files.folder if files else None
            self.outputs.metrics.write_into(self.outputs.folder)
            yield

    @contextmanager
    def _keeping_records(self) -> Iterator[None]:
        """Writes the journal and each step's loss. Until now, a run that is refused has left its folder as it was."""
        journal = self.outputs.journal
        files = self.outputs.files if self.workers.rank == 0 else None
        folder = files.folder if files else None
        step = self.counters.step
        self.step_log.begin(folder, step, self.earlier_steps)
        self.earlier_steps = None
        if files:
            files.go_on_from(step, self.earlier_events)
            self.journaling.copy_sources()
        journal.write_into(folder)
        self.registry[keys.METRICS].write_steps = self.write_steps
        try:
            yield
        finally:
            self.registry[keys.METRICS].write_steps = None
            self.write_steps()
            journal.flush()

    def _finish(self, scheduler: Scheduler, has_stepped: bool) -> None:
        """Checks the trained weights, and runs the hooks of the run's end."""
        self.step.strategy.gather()
        self._check_finite(has_stepped)
        check_weights_changed(self.step.network, self.counters, self.status, self.workers, self.scale)
        scheduler.end(self.closing)
        self._warn_of_relapse(has_stepped)
        self.closing.note_end()
        self._check_finite(has_stepped=False)  # A hook may have chosen other weights.

    def _warn_of_relapse(self, has_stepped: bool) -> None:
        """Warns if the run ends far above its best loss. Several losses may be adversaries, which rise by design."""
        if not has_stepped or self.workers.rank or len(self.step.updates) > 1:
            return
        self.losses.update_step_log()
        if relapse := describe_relapse(self.step_log.whole()[:, 0]):
            files = self.outputs.files
            logger.warning(f"{relapse}. {files.how_to_explain()}" if files else relapse)

    def _check_finite(self, has_stepped: bool) -> None:
        check_weights_finite(self.non_finite, self.counters.step, self.batcher, self.losses, has_stepped)
