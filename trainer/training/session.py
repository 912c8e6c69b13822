"""A run between construction and the loop: its parts, the stages before step 1, and each call of `fit`."""

import functools
import math
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from trainer import keys
from trainer.analysis.diagnostics import Diagnostics
from trainer.core.errors import RunError, SaveError, TroubleError, UsageError, error_context
from trainer.core.log import logger
from trainer.core.modules import enter_training_mode
from trainer.core.names import counted
from trainer.core.notebook import Cell, current_cell
from trainer.core.randomness import derive_seed, fork_rng, get_state, lock_global_generators, set_state
from trainer.data.prepare import PreparedData
from trainer.distributed.coordinator import RankCoordinator
from trainer.distributed.workers import LostWorkerError, Workers
from trainer.engines.active_engine import ActiveEngine
from trainer.engines.choice import EngineChoice
from trainer.engines.diagnosis import FiniteWeights
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.evaluation import Evaluator
from trainer.engines.guard import FiniteGuard
from trainer.engines.handover import Handover
from trainer.engines.logged_steps import SHORT_EPOCH
from trainer.engines.loss_curve import LossCurveLogger
from trainer.engines.loss_scaling import LossScale
from trainer.engines.recovery import Recovery
from trainer.engines.spikes import describe_relapse
from trainer.engines.step import Step
from trainer.engines.step_recorder import StepRecorder
from trainer.engines.step_values import StepValues, step_keys
from trainer.engines.stepper import Stepper
from trainer.engines.updater import Updater
from trainer.optim.phases import check_phases
from trainer.optim.state import create_state
from trainer.optim.unfreezing import UnfrozenParameters
from trainer.registry.nodes import Entry
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import OPEN_NAMESPACES, Registry
from trainer.scheduling.clock_events import ClockEvents
from trainer.scheduling.coordination import Coordinator, SingleProcessCoordinator
from trainer.scheduling.hook_list import HookList
from trainer.scheduling.scheduler import Scheduler, Witness
from trainer.scheduling.state import INSIDE_STEP, INTERRUPTED, Counters, Status
from trainer.storage.attribute_snapshots import preserve_attributes
from trainer.storage.checkpoints import CheckpointData
from trainer.storage.folders import claim_folder, move_run_aside
from trainer.storage.run_files import RunFiles
from trainer.storage.run_journal import build_after, read_journal
from trainer.storage.step_log import StepRecords
from trainer.storage.tensors import dense_tensors
from trainer.training.backend_flags import backend_flags
from trainer.training.builders import batcher_for
from trainer.training.checkpointer import Checkpointer, ResumeChanges, Stateful
from trainer.training.closing_changes import ClosingChanges
from trainer.training.configuration import Configuration
from trainer.training.description import Description, describe
from trainer.training.final_checks import check_weights_changed, check_weights_finite
from trainer.training.first_attributes import FirstAttributes
from trainer.training.hook_states import preserve_hook_states
from trainer.training.hook_table import HookTable
from trainer.training.journaling import Journaling
from trainer.training.length import RunLength
from trainer.training.loop import train
from trainer.training.options import RunOptions
from trainer.training.planned_events import PlannedEvents
from trainer.training.recorded_point import RecordedPoint, newest_point
from trainer.training.registry_entries import Outputs, data_entries, step_entries
from trainer.training.startup_checks import check_hook_intervals, check_step, check_unaugmented, declare_loss_parts
from trainer.training.startup_warnings import has_trainable_parameters, hook_warnings, network_warnings
from trainer.training.user_state import external_tensors, user_attributes


class Session:
    """Owns the parts of a run, and gives each the ones that it needs. It is not passed on itself."""

    def __init__(self, step: Step, prepared: PreparedData, options: RunOptions, workers: Workers) -> None:
        self.step = step
        self.prepared = prepared
        self.options = options
        self.workers = workers
        if workers.count > 1:
            for name, data in prepared.sets.items():
                with error_context(f"data.{name}"):
                    data.compare(workers)

        self.batcher = batcher_for(prepared.sets["train"], options, workers)
        self._counters = Counters()
        self._status = Status()
        self._losses = EpochLosses(self._counters, workers.count > 1)
        self._losses.expect(update.name for update in step.updates if update.name)
        self._values = StepValues(self._status)
        self._engine_choice = EngineChoice(options.engine)
        self._non_finite = FiniteWeights(step.network)
        self._unfrozen = UnfrozenParameters(step.network, step.optimizers)
        self._scale = LossScale(step.precision.name == "float16")

        self.outputs = Outputs()
        self.recovery = Recovery(self._losses, self.outputs.journal, workers, step.strategy.gather)
        self.hooks = HookList(options.seed, workers.rank)
        self._hook_table = HookTable(self.hooks, self._counters)
        self._hook_seconds: dict[str, Entry] = {}
        self.registry = self._make_registry(prepared)

        stateful: dict[str, Stateful] = {
            "counters": self._counters,
            "losses": self._losses,
            "engine": self._engine_choice,
            "batches": self.batcher,
            "scale": self._scale,
        }
        self.configuration = Configuration(step, self.registry, as_patterns(options.accept_changes))
        self._checkpointer = Checkpointer(step, self.hooks, self.registry, workers, self.configuration, stateful)
        self._user_attributes = functools.partial(user_attributes, step, self.registry)
        self._closing = ClosingChanges(step, self.hooks, self.registry, workers, self._user_attributes)

        self.journaling = Journaling(step, self.registry, self.hooks, self._checkpointer.code)
        self.first_attributes = FirstAttributes(self._user_attributes, self.hooks)
        self.step_log = self._losses.step_log
        self.stops_to_rebuild = False  # whether a fork stops where its parent was built anew
        self.goes_back = False  # True if the last `fit` has ended in trouble that a rollback is to mend

        self._earlier_events = 0  # how many of the journal's had happened before this `fit`
        self._earlier_steps: StepRecords | None = None  # those before the checkpoint that has just been loaded
        self._rng_state: dict[str, Any] | None = None  # where the last `fit` left the global generators
        self._last_cell: Cell | None = None  # the notebook cell that made the last `fit`
        self._logged_warnings: set[str] = set()

    def _make_registry(self, prepared: PreparedData) -> Registry:
        step = self.step
        options = self.options
        batch_size = self.batcher.batch_size
        constants = {
            "seed": options.seed,
            "batch_size": batch_size,
            "workers": self.workers,
            "evaluate": Evaluator(step, prepared.pipeline, batch_size, options.seed, options.engine),
            "find_non_finite": self._non_finite,
            "diagnostics": Diagnostics(step, prepared.pipeline),
            "hook_table": self._hook_table,
            "_hook_reads": self.hooks.reads_of,
            "_recovery": self.recovery,
            "_losses": self._losses,
            "_fingerprint": step.strategy.fingerprint,
        }
        run = {
            **self._counters.entries(),
            "engine": Entry.attribute(self._engine_choice, "name"),
            **self._status.entries(),
            **self._scale.entries(),
            **self.outputs.entries(),
            **self.hooks.entries(),
            **{name: Entry.constant(value) for name, value in constants.items()},
            "loss_name": Entry.attribute(self._values, "loss_name"),
            "hook_seconds": self._hook_seconds,
        }
        tree = {
            "run": run,
            "train": self._losses.entries(),
            **step_entries(step),
            **data_entries(prepared),
            **self._values.entries(),
            "hooks": self.hooks,
            "scores": {},
            "shared": {},
        }
        return Registry(tree, open_under=OPEN_NAMESPACES)

    def fit(self, length: RunLength, resume: bool | RecordedPoint, files: RunFiles | None) -> None:
        """Trains to that length in total. It goes on from a point as recorded, whatever is configured."""
        self.prepared.sets["train"].check_unspent()
        if resume and files is None:
            raise UsageError("resume needs the run's folder; give the Trainer out=")
        with (
            self._using_folder(files, bool(resume)),
            self._started(length, resume, will_train=True) as (scheduler, stepper),
        ):
            stepper.log_engine()
            try:
                first_step = self._counters.step
                with self._keeping_records():
                    train(stepper, scheduler, self.batcher, self._counters, length.steps, length.epochs)
                    self._finish(scheduler, has_stepped=self._counters.step > first_step)
            finally:
                self._rng_state = self._closing.take_rng_state() or get_state()
                self._last_cell = current_cell()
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
        with self._using_folder(files, True), self._started(length, point, will_train=True) as (scheduler, stepper):
            torch.set_num_threads(build.get("threads", torch.get_num_threads()))
            scheduler.witness = witness
            with self._keeping_records():
                train(stepper, scheduler, self.batcher, self._counters, last_step, math.inf)
            self.step.strategy.gather()
            yield scheduler

    def has_failed_in_training(self, error: Exception) -> bool:
        """Returns whether an error of the last `fit` came from a step or from its numbers, and not from the machine."""
        is_in_step = any(frame.f_code is Stepper.train.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
        is_ours = isinstance(error, RunError) and self._status.phase != "setup" and self._counters.step > 0
        return (is_in_step or is_ours) and not isinstance(error, SaveError | LostWorkerError)

    def _capture(self) -> CheckpointData:
        """Returns the state of the run, once the records that it refers to are on disk."""
        self._losses.synchronise()
        self._write_steps()
        self.outputs.journal.flush(to_disk=True)
        return self._checkpointer.capture()

    def _write_steps(self) -> None:
        self._losses.update_step_log()
        self.step_log.flush()

    @contextmanager
    def _keeping_records(self) -> Iterator[None]:
        """Writes the journal and each step's loss. Until now, a run that is refused has left its folder as it was."""
        journal = self.outputs.journal
        files = self.outputs.files if self.workers.rank == 0 else None
        folder = files.folder if files else None
        step = self._counters.step
        self.step_log.begin(folder, step, self._earlier_steps)
        self._earlier_steps = None
        if files:
            files.go_on_from(step, self._earlier_events)
            self.journaling.copy_sources()
        journal.write_into(folder)
        self.registry[keys.METRICS].write_steps = self._write_steps
        try:
            yield
        finally:
            self.registry[keys.METRICS].write_steps = None
            self._write_steps()
            journal.flush()

    def describe(self, steps: float, epochs: float, pattern: str | None) -> Description:
        """Goes through all that precedes step 1, and returns what would run."""
        with self._started(RunLength(steps, epochs), resume=False, will_train=False) as (scheduler, stepper):
            stepper.dry_run()
            return describe(self.step, self.prepared.sets, self._engine_choice, scheduler.order, self.registry, pattern)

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
        with self._using_folder(files, False), self._started(length, False, will_train=True) as (scheduler, stepper):
            train(stepper, scheduler, self.batcher, self._counters, steps, math.inf)
            self.step.strategy.gather()
            yield

    @contextmanager
    def torch_settings(self) -> Iterator[None]:
        """Applies the run's thread count and backend flags, which hold for the whole process, inside the block."""
        threads_before = torch.get_num_threads()
        with lock_global_generators(), backend_flags(self.options, self.step.precision.device):
            torch.set_num_threads(self.options.threads or threads_before)
            try:
                yield
            finally:
                torch.set_num_threads(threads_before)

    @contextmanager
    def _using_folder(self, files: RunFiles | None, resume: bool) -> Iterator[None]:
        """Directs the run's output into its folder, which the first worker locks."""
        status = self._status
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
    def _started(
        self, length: RunLength, resume: bool | RecordedPoint, will_train: bool
    ) -> Iterator[tuple[Scheduler, Stepper]]:
        """Runs the stages that precede step 1. On leaving, it tears the hooks down and restores the process's state.

        The order matters. A hook's `setup` must see the first weights and the run's length. Saved state is loaded
        after `setup`, which would reset it. The hooks are checked last, against the run as it will go on.
        """
        self._reset_status()
        is_recorded = isinstance(resume, RecordedPoint)
        is_journalled = will_train and bool(self.outputs.files) and not is_recorded
        is_further_fit = is_journalled and self._status.has_started and not resume
        changes = self.journaling.changes_since_end() if is_further_fit else (ResumeChanges({}, {}, set()), False)
        scheduler = self._make_scheduler(self._may_have_planned_events(resume))
        with ExitStack() as stack:
            guard = self._enter_run_context(stack, scheduler)
            self._prepare_network(length)
            if will_train and not is_recorded:
                self._check_length(length, bool(resume))
                self._closing.undo_values()
            self._apply_length(length)
            self._set_up_hooks(stack, scheduler)
            with self._recording_failure():
                if will_train:
                    self._closing.undo_hook_states()
                self._record_initial_state()
                if point := self._point_to_go_on_from(resume):
                    changes = (self._restore(point, is_recorded), False)
                    self._check_length(length, True)
                self._earlier_events = len(self.outputs.journal.past)
                if is_journalled:
                    self._apply_length(self.journaling.begin(length, *changes, self.outputs.config_text()))
                elif point:
                    self._apply_length(
                        RunLength.from_list(build_after(self.outputs.journal.past).get("length") or length.as_list())
                    )
                check_phases([each.phase for each in self.step.optimizers], self._counters)
                self._check_hooks(scheduler)
                self._log_warnings(length)
                if self.outputs.folder:
                    self._checkpointer.check_saveable()
                optimizers = [each.optimizer for each in self.step.optimizers]
                stack.enter_context(self.step.strategy.training(self.step.network, optimizers))
                yield scheduler, stack.enter_context(closing(self._stepper(guard)))

    # The stages of `_started`, in their order.

    def _reset_status(self) -> None:
        self._status.phase = "setup"
        self._status.paused = False
        self._status.stop_reason = None
        self._status.failure = None
        self.outputs.exported = None
        self.recovery.spike_step = None
        self.goes_back = False

    def _point_to_go_on_from(self, resume: bool | RecordedPoint) -> RecordedPoint | None:
        """Returns the given point or, to resume, the newest checkpoint of the run's folder, if it has one."""
        if isinstance(resume, RecordedPoint):
            return resume
        files = self.outputs.files
        return newest_point(files, self.workers, self.step.strategy.is_sharded) if resume and files else None

    def _may_have_planned_events(self, resume: bool | RecordedPoint) -> bool:
        if resume is not True:
            return bool(resume or self.outputs.journal.planned)
        events = read_journal(self.outputs.folder) if self.outputs.folder and self.workers.rank == 0 else []
        return bool(self.workers.broadcast(any(event.get("planned") for event in events)))

    def _make_scheduler(self, may_have_planned_events: bool) -> Scheduler:
        counters = self._counters
        status = self._status
        journal = self.outputs.journal
        hooks = list(self.hooks)
        is_replay = not self.recovery.is_allowed
        planned = PlannedEvents(
            self.registry,
            counters,
            self.configuration,
            self._apply_length,
            self.step.strategy.gather,
            is_replay,
            self.stops_to_rebuild,
        )
        if may_have_planned_events:
            hooks += planned.hooks()
        coordinator: Coordinator = SingleProcessCoordinator(status)
        if self.workers.count > 1:
            optimizers = [each.optimizer for each in self.step.optimizers]
            coordinator = RankCoordinator(
                self.workers, hooks, self.registry, counters, status, optimizers, self.step.strategy
            )
        in_step = step_keys(self.step.network)
        clock = ClockEvents(journal, self.registry)
        scheduler = Scheduler(hooks, self.registry, counters, status, coordinator, in_step, self._capture, clock)
        planned.make_due = scheduler.make_due
        return scheduler

    def _enter_run_context(self, stack: ExitStack, scheduler: Scheduler) -> FiniteGuard:
        """Gives the run its own threads, random generators and gradient mode until `stack` closes."""
        self._hook_seconds |= {each.name: Entry.attribute(each, "seconds") for each in self.hooks}
        stack.enter_context(self._hook_table.following(scheduler))
        stack.enter_context(self.torch_settings())
        seed = self.options.seed
        rank = self.workers.rank
        stack.enter_context(fork_rng(derive_seed(seed, rank) if rank else seed))
        stack.enter_context(torch.enable_grad())
        stack.callback(self.batcher.close)
        guard = FiniteGuard(self.step, self.batcher, self._counters, self._losses)
        stack.enter_context(self._losses.on_read_back(guard.resolve_pending))
        return guard

    def _prepare_network(self, length: RunLength) -> None:
        """Puts the network in training mode, tries it on a few rows, and gives all workers the same first weights."""
        network = self.step.network
        # Inside a network that is in training mode, a layer that the user has put in evaluation mode stays so.
        if not network.training:
            enter_training_mode(network)
        elif not self._status.has_started:
            kept = [each for each in network.modules() if not each.training]
            enter_training_mode(network)  # Its own `train` may do more than set the flags.
            for layer in kept:
                layer.training = False
        if not self._status.has_started:
            # A pretrained part is in evaluation mode only because `from_pretrained` leaves it so.
            for part in network.modules():
                if hasattr(type(part), "from_pretrained") and not part.training and has_trainable_parameters(part):
                    enter_training_mode(part)
        with preserve_attributes(self._user_attributes()):
            check_step(self.step, self.prepared.sets, self.batcher, self.hooks, length.steps)
        self._unfrozen.track_frozen()
        if not self._status.has_started:
            weights = dense_tensors(network.state_dict())
            self.workers.broadcast_tensors([*weights.values(), *external_tensors(self.step)])

    def _check_length(self, length: RunLength, resume: bool) -> None:
        """Raises if there is nothing left to train. A notebook cell that is merely run again gets a warning."""
        problem = length.find_problem(self._counters, resume)
        if problem is None:
            return
        cell = current_cell()
        is_cell_run_again = cell is not None and cell != self._last_cell
        if resume or not is_cell_run_again:
            raise UsageError(problem)
        logger.warning(f"nothing is trained: {problem}")

    def _apply_length(self, length: RunLength) -> None:
        length.apply(self._counters, self.batcher, self.step.optimizers)

    def _set_up_hooks(self, stack: ExitStack, scheduler: Scheduler) -> None:
        """Calls each hook's `setup`. Their `teardown` follows when `stack` closes."""
        with ExitStack() as during_setup:
            if self._status.has_started:
                drifted = self.configuration.drifted_settings()
                during_setup.enter_context(preserve_hook_states(self.hooks, self.registry, drifted))
            # A hook may evaluate the network in `setup`, which must not change the user's attributes.
            evaluate = self.registry[keys.EVALUATE]
            during_setup.enter_context(evaluate.inside(lambda: preserve_attributes(self._user_attributes())))
            stack.enter_context(scheduler.set_up())

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """Puts an exception into `run.failure`, where the hooks find it when they are torn down."""
        try:
            yield
        except KeyboardInterrupt:
            self._status.failure = INTERRUPTED
            raise
        except BaseException as error:
            self.goes_back = isinstance(error, TroubleError) and self.recovery.may_go_back
            self._status.failure = INTERRUPTED if self.goes_back else f"{type(error).__name__}: {error}"
            raise

    def _record_initial_state(self) -> None:
        """Takes up the random state of the last `fit`, and notes what later changes will be told by."""
        if self._rng_state:
            set_state(self._rng_state)
        self.registry[keys.EVALUATE].context = self._checkpointer.record_initial_state().training_attributes.preserved
        if self.outputs.folder:
            self.first_attributes.record_new()

    def _restore(self, point: RecordedPoint, as_recorded: bool) -> ResumeChanges:
        workers = self.workers
        checkpoint = point.checkpoint
        self.outputs.journal.go_to(point.events, checkpoint.header.get("events", 0))
        changes = self._checkpointer.restore(checkpoint, as_recorded)
        self._unfrozen.track_frozen()
        self._earlier_steps = point.steps
        self._status.has_started = True
        saved_count = len(checkpoint.state["workers"])
        if saved_count != workers.count:
            logger.warning(
                f"the checkpoint is from {counted(saved_count, 'worker')} and this run has {workers.count}: a step now "
                f"takes {self.batcher.samples_per_step} samples, the epoch goes on from "
                f"sample {self._counters.epoch_samples}, and results will differ from an unbroken run's"
            )
        return changes

    def _check_hooks(self, scheduler: Scheduler) -> None:
        """Raises if a hook reads a key that nothing writes, could never be due, or would score augmented data."""
        with preserve_attributes(self._user_attributes()):
            declare_loss_parts(
                self.step, self.prepared.sets["train"], self.batcher, self.hooks, self.registry, self._losses
            )
            scheduler.check()
            check_hook_intervals(self.hooks, self.prepared.sets["train"], self._counters)
            if not self.options.allow_augmented_validation:
                check_unaugmented(self.prepared.sets)

    def _log_warnings(self, length: RunLength) -> None:
        warnings = list(network_warnings(self.step.network, is_saved=self.outputs.folder is not None))
        if not self._status.has_started and length.steps and length.epochs:
            steps = self._counters.total_steps or length.steps
            warnings += hook_warnings(self.hooks, steps, length.epochs, self.batcher.steps_after(0))
        for text in warnings:
            if text not in self._logged_warnings and self.workers.rank == 0:
                self._logged_warnings.add(text)
                logger.warning(text)

    def _stepper(self, guard: FiniteGuard) -> Stepper:
        for each in () if self.step.strategy.is_sharded else self.step.optimizers:
            create_state(each.optimizer)
        phases = {h.name: h.options.phase for h in self.hooks if h.options.enabled and h.options.phase in INSIDE_STEP}
        is_short = (self.batcher.steps_after(0) or math.inf) <= SHORT_EPOCH
        curve = LossCurveLogger(self.outputs.metrics, self._counters, self._losses, self.step.optimizers)
        logs_curve = self.workers.rank == 0 and not is_short
        recorder = StepRecorder(self.step, self._counters, self._losses, self._values, curve if logs_curve else None)
        engine = ActiveEngine(self.step, self.batcher, self._engine_choice, phases, self._counters, self._unfrozen)
        state = self._checkpointer.user_state
        may_hand_over = len(self.step.updates) > 1 and self.batcher.accumulate > 1
        handover = Handover(state.in_passes.values()) if state and may_hand_over else None
        updater = Updater(self.step, engine, recorder, self._scale, guard, self.workers, handover)
        stepper = Stepper(self.step, self.batcher, engine, updater, recorder, self.workers)
        if self.workers.count > self.step.strategy.replicas.count:
            recovery = self.recovery
            stepper.goes_on_after_trouble = lambda: recovery.may_go_back or not recovery.is_allowed
        return stepper

    # After the last step.

    def _finish(self, scheduler: Scheduler, has_stepped: bool) -> None:
        """Checks the trained weights, and runs the hooks of the run's end."""
        self.step.strategy.gather()
        self._check_finite(has_stepped)
        check_weights_changed(self.step.network, self._counters, self._status, self.workers, self._scale)
        scheduler.end(self._closing)
        self._warn_of_relapse(has_stepped)
        self._closing.note_end()
        self._check_finite(has_stepped=False)  # A hook may have chosen other weights.

    def _warn_of_relapse(self, has_stepped: bool) -> None:
        """Warns if the run ends far above its best loss. Several losses may be adversaries, which rise by design."""
        if not has_stepped or self.workers.rank or len(self.step.updates) > 1:
            return
        self._losses.update_step_log()
        if relapse := describe_relapse(self.step_log.whole()[:, 0]):
            files = self.outputs.files
            logger.warning(f"{relapse}. {files.how_to_explain()}" if files else relapse)

    def _check_finite(self, has_stepped: bool) -> None:
        check_weights_finite(self._non_finite, self._counters.step, self.batcher, self._losses, has_stepped)
