"""Makes the registry's entries for a run's outputs, network, optimizers, losses and data."""

import copy
import functools
import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.core.arguments import Proportion, type_hints_of
from trainer.data.batching.datasets import Data
from trainer.data.prepare import PreparedData
from trainer.engines.step import Step
from trainer.networks.objective import BatchLoss, Objective
from trainer.registry.nodes import Entry, is_plain, kind_like
from trainer.registry.views import ModuleView, Settings
from trainer.storage.metrics import MetricsLog
from trainer.storage.run_files import RunFiles
from trainer.storage.run_journal import RunJournal

# These attributes say what kind of loss it is, so they are not offered as settings.
_FIXED_LOSS_ATTRIBUTES = ("training", "reduction", "ignore_index")


@dataclass
class Outputs:
    """The `run.*` keys for the run's files, and for what hooks tell each other about its results."""

    folder: Path | None = None
    files: RunFiles | None = None
    metrics: MetricsLog = field(default_factory=MetricsLog)
    journal: RunJournal = field(default_factory=RunJournal)
    exported: str | None = None
    edited: list[str] = field(default_factory=list)
    logged: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    sweep: Any = None
    threshold: float | None = None

    def config_text(self) -> str | None:
        return self.files.config if self.files else None

    def entries(self) -> dict[str, Entry]:
        return {
            "folder": Entry.attribute(self, "folder"),
            "files": Entry.attribute(self, "files"),
            "metrics": Entry.attribute(self, "metrics"),
            "_journal": Entry.attribute(self, "journal"),
            # An entry that is given a type can be written.
            "exported": Entry.attribute(self, "exported", str | None),
            "edited": Entry.attribute(self, "edited", list[str]),
            "logged": Entry.attribute(self, "logged", dict[str, Any]),
            "sweep": Entry.attribute(self, "sweep", Any),
            "threshold": Entry.attribute(self, "threshold", Proportion | None),
            "config": Entry(lambda: copy.deepcopy(self.config)),
        }


def step_entries(step: Step) -> dict[str, Any]:
    """Returns the entries of a step. `optimizer` and `loss` are the first of `optimizers` and `losses`."""
    optimizers = {}
    for update in step.updates:
        loss_name = {"loss": Entry.constant(update.name)} if update.name else {}
        for optimizer in update.optimizers:
            optimizers[optimizer.name] = optimizer.entries() | loss_name
    losses = {update.name: _loss_entries(update.objective) for update in step.updates}
    entries = {
        "layers": ModuleView(step.network),
        "network": {"self": Entry.constant(step.network)},
        "optimizer": next(iter(optimizers.values())),
        "optimizers": optimizers,
        "loss": next(iter(losses.values())),
    }
    if "" not in losses:  # A run's only loss may have no name.
        entries["losses"] = losses
    return entries


def _loss_entries(objective: Objective) -> dict[str, Any]:
    loss = objective.loss.function if isinstance(objective.loss, BatchLoss) else objective.loss
    settings: dict[str, Any] = {}
    if isinstance(loss, functools.partial):
        settings = _keyword_entries(loss)
    elif hasattr(loss, "__dict__") and not inspect.isroutine(loss):
        view = Settings(loss)
        settings = {name: child[0] for name in view.names() if (child := view.child(name))}
    return {
        **{name: entry for name, entry in settings.items() if name not in _FIXED_LOSS_ATTRIBUTES},
        "link": Entry.constant(objective.link),
        "class_axis": Entry(lambda: objective.class_axis),
        "self": Entry.constant(objective.loss),
    }


def _keyword_entries(function: functools.partial[Any]) -> dict[str, Entry]:
    """Returns a writable setting for each plain keyword argument that a `partial` binds."""
    keywords = function.keywords
    types = type_hints_of(function.func)
    entries = {}
    for name, value in keywords.items():
        if is_plain(value):
            read = functools.partial(keywords.__getitem__, name)
            write = functools.partial(keywords.__setitem__, name)
            entries[name] = Entry(read, write, types.get(name) or kind_like(value), lambda: ("setting",))
    return entries


def data_entries(prepared: PreparedData) -> dict[str, Any]:
    """Returns the entries under `data` and `preprocess`."""
    preprocessors = {name: _PreprocessorView(each) for name, each in prepared.pipeline.named().items()}
    return {
        "data": {name: _data_set_entries(data) for name, data in prepared.sets.items()},
        "preprocess": {"self": Entry.constant(prepared.pipeline), **preprocessors},
    }


class _PreprocessorView(Settings):
    """A preprocessor's settings and what it has learnt, all read-only."""

    def _is_setting(self, name: str) -> bool:
        return not name.startswith("_") and name != "columns" and name in vars(self.owner)

    def _is_writable(self, name: str) -> bool:
        return False


def _data_set_entries(data: Data) -> dict[str, Entry]:
    names = ("size", "labels", "shape", "range", "rows")
    return {"self": Entry.constant(data), **{name: Entry.attribute(data, name) for name in names}}
