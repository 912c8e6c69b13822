"""The stages that precede step 1 of each `fit`: the checks, the hooks' setup and a resume."""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from trainer import keys
from trainer.core.errors import TroubleError, UsageError
from trainer.core.log import logger
from trainer.core.names import counted
from trainer.core.notebook import current_cell
from trainer.core.randomness import derive_seed, fork_rng, set_state
from trainer.distributed.coordinator import RankCoordinator
from trainer.engines.active_engine import ActiveEngine
from trainer.engines.guard import FiniteGuard
from trainer.engines.handover import Handover
from trainer.engines.logged_steps import SHORT_EPOCH
from trainer.engines.loss_curve import LossCurveLogger
from trainer.engines.step_recorder import StepRecorder
from trainer.engines.step_values import step_keys
from trainer.engines.stepper import Stepper
from trainer.engines.updater import Updater
from trainer.networks.description import settings_in_training
from trainer.optim.phases import check_phases
from trainer.optim.state import create_state
from trainer.registry.nodes import Entry
from trainer.scheduling.clock_events import ClockEvents
from trainer.scheduling.coordination import Coordinator, SingleProcessCoordinator
from trainer.scheduling.scheduler import Scheduler
from trainer.scheduling.state import INSIDE_STEP, INTERRUPTED
from trainer.storage.attribute_snapshots import preserve_attributes
from trainer.storage.run_journal import build_after, read_journal
from trainer.storage.tensors import dense_tensors
from trainer.training.checkpointer import ResumeChanges
from trainer.training.hook_states import preserve_hook_states
from trainer.training.length import RunLength
from trainer.training.parts import RunParts
from trainer.training.planned_events import PlannedEvents
from trainer.training.recorded_point import RecordedPoint, newest_point
from trainer.training.resume_checks import check_data_accepted
from trainer.training.shared_values import shared_values
from trainer.training.startup_checks import check_hook_intervals, check_step, check_unaugmented, declare_loss_parts
from trainer.training.startup_warnings import hook_warnings, network_warnings
from trainer.training.user_state import external_tensors


class Startup:
    """Makes a run ready for the loop. Its stages stand in the order in which `started` calls them."""

    def __init__(self, run: RunParts) -> None:
        self._run = run

    @contextmanager
    def started(
        self, length: RunLength, resume: bool | RecordedPoint, will_train: bool
    ) -> Iterator[tuple[Scheduler, Stepper]]:
        """Runs the stages that precede step 1. On leaving, it tears the hooks down and restores the process's state.

        The order matters. A hook's `setup` must see the first weights and the run's length. Saved state is loaded
        after `setup`, which would reset it. The hooks are checked last, against the run as it will go on.
        """
        run = self._run
        self._reset_status()
        is_recorded = isinstance(resume, RecordedPoint)
        is_journalled = will_train and bool(run.outputs.files) and not is_recorded
        is_further_fit = is_journalled and run.status.has_started and not resume
        changes = run.journaling.changes_since_end() if is_further_fit else (ResumeChanges({}, {}, set()), False)
        scheduler = self._make_scheduler(self._may_have_planned_events(resume))
        with ExitStack() as stack:
            guard = self._enter_run_context(stack, scheduler)
            self._prepare_network(length)
            if will_train and not is_recorded:
                self._check_length(length, bool(resume))
                run.closing.undo_values()
            self._apply_length(length)
            self._set_up_hooks(stack, scheduler)
            with self._recording_failure():
                if will_train:
                    run.closing.undo_hook_states()
                self._record_initial_state()
                if point := self._point_to_go_on_from(resume):
                    changes = (self._restore(point, is_recorded), False)
                    self._check_length(length, True)
                run.earlier_events = len(run.outputs.journal.past)
                if is_journalled:
                    self._apply_length(run.journaling.begin(length, *changes, run.outputs.config_text()))
                elif point:
                    self._apply_length(
                        RunLength.from_list(build_after(run.outputs.journal.past).get("length") or length.as_list())
                    )
                check_phases([each.phase for each in run.step.optimizers], run.counters)
                self._check_hooks(scheduler)
                self._log_warnings(length)
                if run.outputs.folder:
                    run.checkpointer.check_saveable()
                optimizers = [each.optimizer for each in run.step.optimizers]
                stack.enter_context(run.step.strategy.training(run.step.network, optimizers))
                yield scheduler, stack.enter_context(closing(self._stepper(guard)))

    def _reset_status(self) -> None:
        run = self._run
        run.status.phase = "setup"
        run.status.paused = False
        run.status.stop_reason = None
        run.status.failure = None
        run.outputs.exported = None
        run.recovery.spike_step = None
        run.goes_back = False

    def _point_to_go_on_from(self, resume: bool | RecordedPoint) -> RecordedPoint | None:
        """Returns the given point or, to resume, the newest checkpoint of the run's folder, if it has one."""
        run = self._run
        if isinstance(resume, RecordedPoint):
            return resume
        files = run.outputs.files
        return newest_point(files, run.workers, run.step.strategy.is_sharded) if resume and files else None

    def _may_have_planned_events(self, resume: bool | RecordedPoint) -> bool:
        run = self._run
        if resume is not True:
            return bool(resume or run.outputs.journal.planned)
        events = read_journal(run.outputs.folder) if run.outputs.folder and run.workers.rank == 0 else []
        return bool(run.workers.broadcast(any(event.get("planned") for event in events)))

    def _make_scheduler(self, may_have_planned_events: bool) -> Scheduler:
        run = self._run
        counters = run.counters
        status = run.status
        journal = run.outputs.journal
        hooks = list(run.hooks)
        is_replay = not run.recovery.is_allowed
        planned = PlannedEvents(
            run.registry,
            counters,
            run.configuration,
            self._apply_length,
            run.step.strategy.gather,
            is_replay,
            run.stops_to_rebuild,
        )
        if may_have_planned_events:
            hooks += planned.hooks()
        coordinator: Coordinator = SingleProcessCoordinator(status)
        if run.workers.count > 1:
            optimizers = [each.optimizer for each in run.step.optimizers]
            coordinator = RankCoordinator(
                run.workers, hooks, run.registry, counters, status, optimizers, run.step.strategy
            )
        in_step = step_keys(run.step.network)
        clock = ClockEvents(journal, run.registry)
        scheduler = Scheduler(hooks, run.registry, counters, status, coordinator, in_step, run.capture, clock, run.mode)
        planned.make_due = scheduler.make_due
        return scheduler

    def _enter_run_context(self, stack: ExitStack, scheduler: Scheduler) -> FiniteGuard:
        """Gives the run its own threads, random generators and gradient mode until `stack` closes."""
        run = self._run
        run.hook_seconds |= {each.name: Entry.attribute(each, "seconds") for each in run.hooks}
        stack.enter_context(run.hook_table.following(scheduler))
        stack.enter_context(run.torch_settings())
        seed = run.options.seed
        rank = run.workers.rank
        stack.enter_context(fork_rng(derive_seed(seed, rank) if rank else seed))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(settings_in_training(run.step.network))
        stack.callback(run.batcher.close)
        guard = FiniteGuard(run.step, run.batcher, run.counters, run.losses)
        stack.enter_context(run.losses.on_read_back(guard.resolve_pending))
        return guard

    def _prepare_network(self, length: RunLength) -> None:
        """Puts the network in training mode, tries it on a few rows, and gives all workers the same first weights."""
        run = self._run
        network = run.step.network
        run.mode.enter(is_first_fit=not run.status.has_started)
        with preserve_attributes(run.user_attributes()):
            check_step(run.step, run.prepared.sets, run.batcher, run.hooks, length.steps)
        run.unfrozen.track_frozen()
        if not run.status.has_started:
            weights = dense_tensors(network.state_dict())
            run.workers.broadcast_tensors([*weights.values(), *external_tensors(run.step)])

    def _check_length(self, length: RunLength, resume: bool) -> None:
        """Raises if there is nothing left to train. A notebook cell that is merely run again gets a warning."""
        run = self._run
        problem = length.find_problem(run.counters, resume)
        if problem is None:
            return
        cell = current_cell()
        is_cell_run_again = cell is not None and cell != run.last_cell
        if resume or not is_cell_run_again:
            raise UsageError(problem)
        logger.warning(f"nothing is trained: {problem}")

    def _apply_length(self, length: RunLength) -> None:
        run = self._run
        length.apply(run.counters, run.batcher, run.step.optimizers)

    def _set_up_hooks(self, stack: ExitStack, scheduler: Scheduler) -> None:
        """Calls each hook's `setup`. Their `teardown` follows when `stack` closes."""
        run = self._run
        if run.given_values is None:
            run.given_values = shared_values(run.registry)
        with ExitStack() as during_setup:
            if run.status.has_started:
                drifted = run.configuration.drifted_settings()
                during_setup.enter_context(preserve_hook_states(run.hooks, run.registry, drifted))
            # A hook may evaluate the network in `setup`, which must not change the user's attributes.
            evaluate = run.registry[keys.EVALUATE]
            during_setup.enter_context(evaluate.inside(lambda: preserve_attributes(run.user_attributes())))
            stack.enter_context(scheduler.set_up())

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """Puts an exception into `run.failure`, where the hooks find it when they are torn down."""
        run = self._run
        try:
            yield
        except KeyboardInterrupt:
            run.status.failure = INTERRUPTED
            raise
        except BaseException as error:
            run.goes_back = isinstance(error, TroubleError) and run.recovery.may_go_back
            run.status.failure = INTERRUPTED if run.goes_back else f"{type(error).__name__}: {error}"
            raise

    def _record_initial_state(self) -> None:
        """Takes up the random state of the last `fit`, and notes what later changes will be told by."""
        run = self._run
        if run.rng_state:
            set_state(run.rng_state)
        run.passes.attributes = run.checkpointer.record_initial_state().training_attributes
        if run.outputs.folder:
            run.first_attributes.record_new()

    def _restore(self, point: RecordedPoint, as_recorded: bool) -> ResumeChanges:
        run = self._run
        workers = run.workers
        checkpoint = point.checkpoint
        run.outputs.journal.go_to(point.events, checkpoint.header.get("events", 0))
        changes = run.checkpointer.restore(checkpoint, as_recorded)
        # A replay checks each of its losses instead, and a rollback is to go on with whatever batches there are.
        run.batcher.check_place_with(None if as_recorded else functools.partial(check_data_accepted, run.configuration))
        run.unfrozen.track_frozen()
        run.earlier_steps = point.steps
        run.status.has_started = True
        saved_count = len(checkpoint.state["workers"])
        if saved_count != workers.count:
            logger.warning(
                f"the checkpoint is from {counted(saved_count, 'worker')} and this run has {workers.count}: a step now "
                f"takes {run.batcher.samples_per_step} samples, the epoch goes on from "
                f"sample {run.counters.epoch_samples}, and results will differ from an unbroken run's"
            )
        return changes

    def _check_hooks(self, scheduler: Scheduler) -> None:
        """Raises if a hook reads a key that nothing writes, could never be due, or would score augmented data."""
        run = self._run
        with preserve_attributes(run.user_attributes()):
            declare_loss_parts(run.step, run.prepared.sets["train"], run.batcher, run.hooks, run.registry, run.losses)
            scheduler.check()
            check_hook_intervals(run.hooks, run.prepared.sets["train"], run.counters)
            if not run.options.allow_augmented_validation:
                check_unaugmented(run.prepared.sets)

    def _log_warnings(self, length: RunLength) -> None:
        run = self._run
        optimized = {parameter for each in run.step.optimizers for parameter in each.parameters()}
        warnings = list(network_warnings(run.step.network, optimized, is_saved=run.outputs.folder is not None))
        if not run.status.has_started and length.steps and length.epochs and run.recovery.is_allowed:  # and no trial
            steps = run.counters.total_steps or length.steps
            warnings += hook_warnings(run.hooks, steps, length.epochs, run.batcher.steps_after(0))
        for text in warnings:
            if text not in run.logged_warnings and run.workers.rank == 0:
                run.logged_warnings.add(text)
                logger.warning(text)

    def _stepper(self, guard: FiniteGuard) -> Stepper:
        run = self._run
        for each in () if run.step.strategy.is_sharded else run.step.optimizers:
            create_state(each.optimizer)
        phases = {h.name: h.options.phase for h in run.hooks if h.options.enabled and h.options.phase in INSIDE_STEP}
        is_short = (run.batcher.steps_after(0) or math.inf) <= SHORT_EPOCH
        curve = LossCurveLogger(run.outputs.metrics, run.counters, run.losses, run.step.optimizers)
        logs_curve = run.workers.rank == 0 and not is_short
        recorder = StepRecorder(run.step, run.counters, run.losses, run.values, curve if logs_curve else None)
        engine = ActiveEngine(run.step, run.batcher, run.engine_choice, phases, run.counters, run.unfrozen)
        state = run.checkpointer.user_state
        may_hand_over = len(run.step.updates) > 1 and run.batcher.accumulate > 1
        handover = Handover(state.in_passes.values()) if state and may_hand_over else None
        updater = Updater(run.step, engine, recorder, run.scale, guard, run.workers, handover)
        stepper = Stepper(run.step, run.batcher, engine, updater, recorder, run.workers)
        if state:  # A hook may set an attribute back before validation can see that the steps change it.
            stepper.after_first_step = state.training_attributes.catch_up
        if run.workers.count > run.step.strategy.replicas.count:
            recovery = run.recovery
            stepper.goes_on_after_trouble = lambda: recovery.may_go_back or not recovery.is_allowed
        return stepper
