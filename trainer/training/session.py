"""A run between construction and the loop: its registry, what precedes step 1, and each call of `fit`."""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from trainer.analysis.diagnostics import Diagnostics
from trainer.core.errors import RunError, UsageError, at
from trainer.core.log import logger
from trainer.core.modules import enter_training_mode
from trainer.core.names import counted
from trainer.core.notebook import Cell, current_cell
from trainer.core.randomness import derived, fork_rng, generators_held, get_state, set_state
from trainer.core.signals import STOP_SIGNALS
from trainer.data.prepare import Prepared
from trainer.distributed.meetings import Meetings
from trainer.distributed.workers import Workers
from trainer.engines.active_engine import ActiveEngine
from trainer.engines.choice import EngineChoice
from trainer.engines.curve import SHORT_EPOCH, Curve
from trainer.engines.diagnosis import FiniteWeights
from trainer.engines.divergence import describe_origin
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.evaluation import Evaluator
from trainer.engines.guard import Guard
from trainer.engines.scaling import LossScale
from trainer.engines.step import Step
from trainer.engines.step_recorder import StepRecorder
from trainer.engines.stepper import Stepper
from trainer.engines.updater import Updater
from trainer.engines.values import StepValues, step_keys
from trainer.optim.state import create_state
from trainer.optim.thawing import Thawing
from trainer.registry.nodes import Entry
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import OPEN, Registry, nodes_of
from trainer.scheduling.coordination import Alone, Coordinator
from trainer.scheduling.hook_list import HookList
from trainer.scheduling.scheduler import Scheduler
from trainer.scheduling.state import INSIDE_STEP, INTERRUPTED, Counters, Status
from trainer.storage.attribute_snapshots import attributes_kept
from trainer.storage.checkpoints import newest_checkpoint
from trainer.storage.folders import claimed, set_aside
from trainer.storage.run_files import RunFiles
from trainer.storage.tensors import dense_tensors
from trainer.training import cautions
from trainer.training.assembly import batcher_for
from trainer.training.backends import backends_set
from trainer.training.checkpointer import Checkpointer, Stateful
from trainer.training.checks import check_hook_intervals, check_last_batch, check_unaugmented, dry_run, parts_of_losses
from trainer.training.closing import ClosingChanges
from trainer.training.description import Description, describe
from trainer.training.hook_states import hook_states_kept
from trainer.training.hook_table import HookTable
from trainer.training.keys import Outputs, data_entries, step_entries
from trainer.training.loop import train
from trainer.training.options import RunOptions
from trainer.training.user_state import users_attributes

_BREAKS = (*(each.name for each in STOP_SIGNALS), "trainer stop")


class Session:
    """Owns the parts of a run, and gives each the ones that it needs. It is not passed on itself."""

    def __init__(self, step: Step, prepared: Prepared, options: RunOptions, workers: Workers) -> None:
        self._step, self._sets, self._options, self._workers = step, prepared.sets, options, workers
        for name, data in prepared.sets.items() if workers.count > 1 else ():
            with at(f"data.{name}"):
                data.compare(workers)
        self._batcher = batcher_for(prepared.sets["train"], options, workers)
        self._counters, self._status, self.outputs = Counters(), Status(), Outputs()
        self._losses, self._values = EpochLosses(self._counters), StepValues(self._status)
        self._engine = EngineChoice(options.engine, step.network)
        self._random: dict[str, Any] | None = None  # where the last fit left the generators
        self._hook_seconds: dict[str, Entry] = {}
        self._non_finite, self._thawing = FiniteWeights(step.network), Thawing(step.network, step.optimizers)
        self._scale = LossScale(step.precision.name == "float16")
        self._last_cell: Cell | None = None  # of a notebook, which made the last `fit`
        self._said: set[str] = set()
        self._losses.expect(update.name for update in step.updates if update.name)
        self.hooks = HookList(options.seed, workers.rank)
        self._hook_table = HookTable(self.hooks, self._counters)
        self.registry = self._registry(prepared)
        stateful: dict[str, Stateful] = {"counters": self._counters, "losses": self._losses, "engine": self._engine}
        stateful |= {"batches": self._batcher, "scale": self._scale}
        self.checkpointer = Checkpointer(step, self.hooks, self.registry, workers, stateful)
        self.checkpointer.accepted = as_patterns(options.accept_changes)
        self._attributes = attributes = functools.partial(
            users_attributes, step, self.registry, self.checkpointer.outside
        )
        self._closing = ClosingChanges(step, self.hooks, self.registry, workers, attributes)

    def _registry(self, prepared: Prepared) -> Registry:
        step, options, batch_size = self._step, self._options, self._batcher.batch_size
        evaluate = Evaluator(step, prepared.pipeline, batch_size, options.seed, options.engine)
        constants = {"seed": options.seed, "batch_size": batch_size, "workers": self._workers, "evaluate": evaluate}
        constants |= {"find_non_finite": self._non_finite, "diagnostics": Diagnostics(step, prepared.pipeline)}
        constants |= {"hook_table": self._hook_table, "fingerprint": step.strategy.fingerprint}
        run = {
            **self._counters.entries(),
            "engine": Entry.attribute(self._engine, "name"),
            **self._status.entries(),
            **self._scale.entries(),
            **self.outputs.entries(),
            **self.hooks.entries(),
            **{name: Entry.constant(value) for name, value in constants.items()},
            "loss_name": Entry.attribute(self._values, "loss_name"),
            "hook_seconds": self._hook_seconds,
        }
        tree = {"run": run, "train": self._losses.entries(), **step_entries(step), **data_entries(prepared)}
        tree |= {**self._values.entries(), "hooks": self.hooks, "scores": {}, "shared": {}}
        return Registry(tree, open_under=OPEN)

    def fit(self, steps: float, epochs: float, resume: bool, files: RunFiles | None) -> None:
        status, outputs = self._status, self.outputs
        if resume and files is None:
            raise UsageError("resume needs the run's folder; give the Trainer out=")
        with ExitStack() as stack:
            if files and self._workers.rank == 0:
                if not (resume or status.has_started) and current_cell():
                    set_aside(files.folder)
                stack.enter_context(claimed(files.folder, resume or status.has_started, lambda: status.has_started))
            outputs.folder, outputs.files = files.folder if files else None, files
            outputs.metrics.write_into(outputs.folder)
            scheduler, stepper = stack.enter_context(self._checked(steps, epochs, resume, trains=True))
            stepper.announce()
            try:
                began = self._counters.step
                train(stepper, scheduler, self._batcher, self._counters, steps, epochs)
                self._step.strategy.gather()
                self._check_weights(has_stepped=self._counters.step > began)
                self._check_learning()
                scheduler.end(self._closing)
                self._closing.note_end()
                self._check_weights(has_stepped=False)  # a hook may have chosen others
            finally:
                self._random, self._closing.random = self._closing.random or get_state(), None
                self._last_cell = current_cell()

    def _check_weights(self, has_stepped: bool) -> None:
        if fault := self._non_finite():
            step, text = self._counters.step, ""
            if has_stepped:
                text = f" The step had {self._batcher.place()}."
                text += describe_origin(self._losses.recent(), step, self._batcher, 0)
            raise RunError(f"{fault} after step {step}; try a lower lr.{text}")

    def _check_learning(self) -> None:
        """A run that has come to its end with its first weights has failed. One that was interrupted may go on."""
        steps = self._counters.step
        if not steps or self._status.stop_reason in _BREAKS or any(self._workers.gather(self._counters.has_learnt)):
            return
        if self._scale.skipped:
            cause = 'the gradients overflowed in float16 each time; train for longer, or use precision = "bfloat16"'
        elif not cautions.learns(self._step.network):
            cause = "every parameter is frozen; thaw those that should learn"
        else:
            cause = "no gradient reached an optimizer; look for a detach() or a no_grad() before the loss"
        raise RunError(f"none of the run's {counted(steps, 'step')} changed a weight, because {cause}")

    def describe(self, steps: float, epochs: float, pattern: str | None) -> Description:
        with self._checked(steps, epochs, resume=False, trains=False) as (scheduler, stepper):
            stepper.rehearse()
            return describe(self._step, self._sets, self._engine, scheduler.order, self.registry, pattern)

    @contextmanager
    def threaded(self) -> Iterator[None]:
        before = torch.get_num_threads()
        with generators_held(), backends_set(self._options, self._step.precision.device):
            torch.set_num_threads(self._options.threads or before)
            try:
                yield
            finally:
                torch.set_num_threads(before)

    @contextmanager
    def _checked(self, steps: float, epochs: float, resume: bool, trains: bool) -> Iterator[tuple[Scheduler, Stepper]]:
        """Everything up to step 1. On leaving, hooks are torn down and the host has its own back."""
        network, status, seed, rank = self._step.network, self._status, self._options.seed, self._workers.rank
        status.stop_reason = status.failure = self.outputs.exported = None
        status.phase, status.paused = "setup", False
        scheduler = self._scheduler()
        self._hook_seconds |= {each.name: Entry.attribute(each, "seconds") for each in self.hooks}
        with ExitStack() as stack:
            stack.enter_context(self._hook_table.following(scheduler))
            stack.enter_context(self.threaded())
            stack.enter_context(fork_rng(derived(seed, rank) if rank else seed))
            stack.enter_context(torch.enable_grad())
            stack.callback(self._batcher.close)
            guard = Guard(self._step, self._batcher, self._counters, self._losses)
            stack.enter_context(self._losses.heard_by(guard.hear))
            self._enter_training_mode()
            with attributes_kept(self._attributes()):
                self._check_step(steps)
            self._thawing.note_frozen()
            if not status.has_started:
                self._workers.copy_from_first(
                    [*dense_tensors(network.state_dict()).values(), *self.checkpointer.outside()]
                )
            if trains:
                self._check_length(steps, epochs, resume)
                self._closing.undo_values()
            self._set_length(steps, epochs)
            with (
                self._setup_undone(),
                self.registry["run.evaluate"].inside(lambda: attributes_kept(self._attributes())),
            ):
                stack.enter_context(scheduler.set_up())
            try:
                if trains:
                    self._closing.undo_hook_states()
                if self._random:
                    set_state(self._random)
                self.checkpointer.note_configuration()
                if resume and self.outputs.files:
                    self._resume(self.outputs.files)
                    self._set_length(steps, epochs)
                    self._check_length(steps, epochs, resume)
                with attributes_kept(self._attributes()):
                    self._expect_parts()
                    scheduler.check()
                    self._check_requests()
                self._caution(steps, epochs)
                if self.outputs.folder:
                    self.checkpointer.check_saveable()
                optimizers = [each.optimizer for each in self._step.optimizers]
                stack.enter_context(self._step.strategy.training(network, optimizers))
                yield scheduler, self._stepper(guard)
            except BaseException as error:
                is_interrupt = isinstance(error, KeyboardInterrupt)
                status.failure = INTERRUPTED if is_interrupt else f"{type(error).__name__}: {error}"
                raise

    def _setup_undone(self) -> AbstractContextManager[None]:
        if not self._status.has_started:
            return nullcontext()
        return hook_states_kept(self.hooks, self.registry, self.checkpointer.drifted_settings())

    def _enter_training_mode(self) -> None:
        """A layer that the user has put in evaluation mode stays so. A pretrained part is in it for having loaded."""
        network = self._step.network
        if not network.training:
            enter_training_mode(network)
        for part in () if self._status.has_started else network.modules():
            if hasattr(type(part), "from_pretrained") and not part.training and cautions.learns(part):
                enter_training_mode(part)

    def _scheduler(self) -> Scheduler:
        counters, status = self._counters, self._status
        coordinator: Coordinator = Alone(status)
        if self._workers.count > 1:
            optimizers = [each.optimizer for each in self._step.optimizers]
            coordinator = Meetings(
                self._workers, self.hooks, self.registry, counters, status, optimizers, self._step.strategy
            )
        keys = step_keys(self._step.network)
        return Scheduler(self.hooks, self.registry, counters, status, coordinator, keys, self.checkpointer.capture)

    def _stepper(self, guard: Guard) -> Stepper:
        for each in () if self._step.strategy.is_sharded else self._step.optimizers:
            create_state(each.optimizer)
        phases = {h.name: h.options.phase for h in self.hooks if h.options.enabled and h.options.phase in INSIDE_STEP}
        is_short = (self._batcher.steps_after(0) or math.inf) <= SHORT_EPOCH
        curve = Curve(self.outputs.metrics, self._counters, self._losses, self._step.optimizers)
        logs_curve = self._workers.rank == 0 and not is_short
        recorder = StepRecorder(self._step, self._counters, self._losses, self._values, curve if logs_curve else None)
        engine = ActiveEngine(self._step, self._batcher, self._engine, phases, self._counters, self._thawing)
        updater = Updater(self._step, engine, recorder, self._scale, guard, self._workers)
        return Stepper(self._step, self._batcher, engine, updater, recorder, self._workers)

    def _expect_parts(self) -> None:
        """A loss is tried for its parts only if a hook wants one, since the user's code may count its calls."""
        wanted = [key for hook in self.hooks for key in hook.options.reads if key.startswith("train.")]
        if unknown := [key for key in wanted if not nodes_of(self.registry, key)]:
            data = self._sets["train"]
            self._losses.expect(parts_of_losses(self._step, data, self._batcher.batch_size))
            self._losses.expect(key[6:] for key in unknown if key[6:].isidentifier() and not data.is_repeatable)

    def _check_requests(self) -> None:
        check_hook_intervals(self.hooks, self._sets["train"], self._counters)
        if not self._options.allows("augmented_validation"):
            check_unaugmented(self._sets)

    def _caution(self, steps: float, epochs: float) -> None:
        found = list(cautions.about_network(self._step.network, self.outputs.folder is not None))
        if not self._status.has_started and steps and epochs:
            total = self._counters.total_steps or steps
            found += cautions.about_hooks(self.hooks, total, epochs, self._batcher.steps_after(0))
        for text in found:
            if text not in self._said and self._workers.rank == 0:
                self._said.add(text)
                logger.warning(text)

    def _check_step(self, steps: float) -> None:
        step = self._step
        own = (each for each in self.hooks if not each.hook.keeps_shape)
        if not any(each.options.phase == "batch" for each in own):  # one may reshape the batch
            for update in step.updates:
                dry_run(step.network, update.objective, step.precision, self._sets, self._batcher.batch_size)
        if steps >= (self._batcher.steps_after(0) or 0):
            check_last_batch(step.network, step.updates[0].objective, step.precision, self._batcher)

    def _set_length(self, steps: float, epochs: float) -> None:
        """Works out the run's length, which schedules depend on."""
        done, batcher = self._counters, self._batcher
        per_epoch, total = batcher.steps_after(0), steps
        if per_epoch is not None and epochs < math.inf:
            rest = batcher.steps_after(done.epoch_samples) if done.mid_epoch else per_epoch
            rest = per_epoch - done.epoch_steps if rest is None else rest
            total = min(steps, max(done.step, done.step + rest + (epochs - done.epoch - 1) * per_epoch))
        done.total_steps = int(total) if total < math.inf else None
        done.total_epochs = int(epochs) if epochs < math.inf else None
        done.steps_per_epoch = per_epoch
        for optimizer in self._step.optimizers:
            optimizer.set_length(done.total_steps, per_epoch)
            optimizer.move_to(done.step)

    def _check_length(self, steps: float, epochs: float, resume: bool) -> None:
        done = self._counters
        if done.step > steps or done.epochs > epochs:
            problem = (
                f"the run is already at step {done.step:,} and epoch {done.epoch:,}, past the length given; "
                "epochs and steps are totals, so raise them"
            )
        elif done.step and not resume and (done.step == steps or done.epochs == epochs):
            more = f"steps={2 * steps:.0f}" if done.step == steps else f"epochs={2 * epochs:.0f}"
            problem = f"the run has that length already; epochs and steps are totals, so for as much again, fit({more})"
        else:
            return
        if resume or not self._is_cell_run_again():
            raise UsageError(problem)
        logger.warning(f"nothing is trained: {problem}")

    def _is_cell_run_again(self) -> bool:
        """Whether the last `fit` was made by an earlier execution of a notebook's cell, and not by a loop."""
        cell = current_cell()
        return cell is not None and cell != self._last_cell

    def _resume(self, files: RunFiles) -> None:
        workers, defers, folder = self._workers, self._step.strategy.is_sharded, files.folder
        if not (snapshot := workers.broadcast(newest_checkpoint(folder, defers) if workers.rank == 0 else None)):
            if not workers.broadcast(workers.rank == 0 and files.clear_for_restart()):
                raise UsageError(f"{folder} has a model but no checkpoint to resume from; train into a new folder")
            logger.info(f"there is no checkpoint in {folder}, so the run starts afresh")
            return
        self.checkpointer.restore(snapshot)
        self._status.has_started = True
        if (before := len(snapshot.state["workers"])) != workers.count:
            logger.warning(
                f"the checkpoint is from {counted(before, 'worker')} and this run has {workers.count}: a step now "
                f"takes {self._batcher.samples_per_step} samples, the epoch goes on from "
                f"sample {self._counters.epoch_samples}, and results will differ from an unbroken run's"
            )
