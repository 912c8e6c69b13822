"""Builds the parts of a run, and the registry that shows them."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainer.analysis.diagnostics import Diagnostics
from trainer.core.errors import error_context
from trainer.core.notebook import Cell
from trainer.core.randomness import lock_global_generators
from trainer.data.batching.dataset_caches import note_caches_that_matter
from trainer.data.batching.streams import StreamData
from trainer.data.prepare import PreparedData
from trainer.distributed.workers import Workers
from trainer.engines.choice import EngineChoice
from trainer.engines.diagnosis import FiniteWeights
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.evaluation import Evaluator
from trainer.engines.loss_scaling import LossScale
from trainer.engines.recovery import Recovery
from trainer.engines.step import Step
from trainer.engines.step_values import StepValues
from trainer.optim.unfreezing import UnfrozenParameters
from trainer.registry.nodes import Entry
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import OPEN_NAMESPACES, Registry
from trainer.scheduling.hook_list import HookList
from trainer.scheduling.state import Counters, Status
from trainer.storage.checkpoints import CheckpointData
from trainer.storage.step_log import StepRecords
from trainer.training.backend_flags import backend_flags
from trainer.training.builders import batcher_for
from trainer.training.checkpointer import Checkpointer, Stateful
from trainer.training.closing_changes import ClosingChanges
from trainer.training.configuration import Configuration
from trainer.training.first_attributes import FirstAttributes
from trainer.training.hook_table import HookTable
from trainer.training.journaling import Journaling
from trainer.training.options import RunOptions
from trainer.training.registry_entries import Outputs, data_entries, step_entries
from trainer.training.shared_values import SharedValue
from trainer.training.training_mode import TrainingMode
from trainer.training.user_state import user_attributes
from trainer.training.validation_passes import ValidationPasses


class RunParts:
    """Owns the parts of a run, and gives each the ones that it needs."""

    def __init__(self, step: Step, prepared: PreparedData, options: RunOptions, workers: Workers) -> None:
        self.step = step
        self.prepared = prepared
        self.options = options
        self.workers = workers
        if workers.count > 1:
            for name, data in prepared.sets.items():
                with error_context(f"data.{name}"):
                    data.compare(workers)
        for name, data in prepared.sets.items():
            if isinstance(data, StreamData):
                data.is_only_scored = name != "train"
            if (dataset := data.user_objects()[0]) is not None:
                note_caches_that_matter(dataset)

        self.batcher = batcher_for(prepared.sets["train"], options, workers)
        self.counters = Counters()
        self.status = Status()
        self.losses = EpochLosses(self.counters, workers.count > 1)
        self.losses.expect(update.name for update in step.updates if update.name)
        self.values = StepValues(self.status)
        self.engine_choice = EngineChoice(options.engine)
        self.passes = ValidationPasses(step, self.batcher, self.counters, is_alone=workers.count == 1)
        self.mode = TrainingMode(step.network)
        self.non_finite = FiniteWeights(step.network)
        self.unfrozen = UnfrozenParameters(step.network, step.optimizers)
        self.scale = LossScale(step.precision.name == "float16")

        self.outputs = Outputs()
        self.recovery = Recovery(self.losses, self.outputs.journal, workers, step.strategy.gather)
        self.hooks = HookList(options.seed, workers.rank)
        self.hook_table = HookTable(self.hooks, self.counters)
        self.hook_seconds: dict[str, Entry] = {}
        self.registry = self._make_registry(prepared)

        stateful: dict[str, Stateful] = {
            "counters": self.counters,
            "losses": self.losses,
            "engine": self.engine_choice,
            "batches": self.batcher,
            "scale": self.scale,
        }
        self.configuration = Configuration(step, self.registry, as_patterns(options.accept_changes))
        self.checkpointer = Checkpointer(step, self.hooks, self.registry, workers, self.configuration, stateful)
        self.user_attributes = functools.partial(user_attributes, step, self.registry)
        self.closing = ClosingChanges(step, self.hooks, self.registry, workers, self.user_attributes)

        self.journaling = Journaling(step, self.registry, self.hooks, self.checkpointer.code)
        self.first_attributes = FirstAttributes(self.user_attributes, self.hooks)
        self.step_log = self.losses.step_log
        self.stops_to_rebuild = False  # whether a fork stops where its parent was built anew
        self.goes_back = False  # True if the last `fit` has ended in trouble that a rollback is to mend

        self.given_values: list[SharedValue] | None = None  # what the program had shared before any hook was set up
        self.earlier_events = 0  # how many of the journal's had happened before this `fit`
        self.earlier_steps: StepRecords | None = None  # those before the checkpoint that has just been loaded
        self.rng_state: dict[str, Any] | None = None  # where the last `fit` left the global generators
        self.last_cell: Cell | None = None  # the notebook cell that made the last `fit`
        self.logged_warnings: set[str] = set()

    def _make_registry(self, prepared: PreparedData) -> Registry:
        step = self.step
        options = self.options
        batch_size = self.batcher.batch_size
        constants = {
            "seed": options.seed,
            "batch_size": batch_size,
            "workers": self.workers,
            "evaluate": Evaluator(
                step, prepared.pipeline, batch_size, options.seed, options.engine, self.passes.preserved
            ),
            "find_non_finite": self.non_finite,
            "diagnostics": Diagnostics(step, prepared.pipeline),
            "hook_table": self.hook_table,
            "_hook_reads": self.hooks.reads_of,
            "_recovery": self.recovery,
            "_losses": self.losses,
            "_fingerprint": step.strategy.fingerprint,
            "_outputs": tuple(each.objective.predicted_output for each in step.updates),
            "_state_in_passes": self.passes.state,
        }
        run = {
            **self.counters.entries(),
            "engine": Entry.attribute(self.engine_choice, "name"),
            **self.status.entries(),
            **self.scale.entries(),
            **self.outputs.entries(),
            **self.hooks.entries(),
            **{name: Entry.constant(value) for name, value in constants.items()},
            "loss_name": Entry.attribute(self.values, "loss_name"),
            "hook_seconds": self.hook_seconds,
        }
        tree = {
            "run": run,
            "train": self.losses.entries(),
            **step_entries(step),
            **data_entries(prepared),
            **self.values.entries(),
            "hooks": self.hooks,
            "scores": {},
            "shared": {},
        }
        return Registry(tree, open_under=OPEN_NAMESPACES)

    def capture(self) -> CheckpointData:
        """Returns the state of the run, once the records that it refers to are on disk."""
        self.losses.synchronise()
        self.write_steps()
        self.outputs.journal.flush(to_disk=True)
        return self.checkpointer.capture()

    def write_steps(self) -> None:
        self.losses.update_step_log()
        self.step_log.flush()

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
