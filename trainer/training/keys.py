"""The parts of a run's registry that nothing else owns."""

import copy
import functools
import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.core.arguments import Share, annotations
from trainer.data.prepare import Prepared
from trainer.data.sets import Data
from trainer.engines.step import Step
from trainer.networks.objective import BatchLoss, Objective
from trainer.registry.nodes import Entry, is_plain, kind_like
from trainer.registry.views import ModuleView, Settings
from trainer.storage.metrics import MetricsLog
from trainer.storage.run_files import RunFiles

_PART_OF_ITS_KIND = ("training", "reduction", "ignore_index")


@dataclass
class Outputs:
    """Where hooks write, and what they tell each other of it."""

    folder: Path | None = None
    files: RunFiles | None = None
    metrics: MetricsLog = field(default_factory=MetricsLog)
    exported: str | None = None
    edited: list[str] = field(default_factory=list)
    logged: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    sweep: Any = None
    threshold: float | None = None

    def entries(self) -> dict[str, Entry]:
        kinds: dict[str, Any] = {"exported": str | None, "edited": list[str], "logged": dict[str, Any], "sweep": Any}
        kinds["threshold"] = Share | None
        own = {name: Entry.attribute(self, name, kinds.get(name)) for name in ("folder", "files", "metrics", *kinds)}
        return own | {"config": Entry(lambda: copy.deepcopy(self.config))}


def step_entries(step: Step) -> dict[str, Any]:
    """`optimizer` and `loss` are the first of `optimizers` and `losses`."""
    optimizers = {
        each.name: each.entries() | ({"loss": Entry.constant(update.name)} if update.name else {})
        for update in step.updates
        for each in update.optimizers
    }
    losses = {update.name: _loss_entries(update.objective) for update in step.updates}
    return {
        "layers": ModuleView(step.network),
        "network": {"self": Entry.constant(step.network)},
        "optimizer": next(iter(optimizers.values())),
        "optimizers": optimizers,
        "loss": next(iter(losses.values())),
        **({} if "" in losses else {"losses": losses}),
    }


def _loss_entries(objective: Objective) -> dict[str, Any]:
    fixed = {"link": objective.link, "class_axis": objective.class_axis, "self": objective.loss}
    owner = objective.loss.function if isinstance(objective.loss, BatchLoss) else objective.loss
    settings: dict[str, Any] = {}
    if isinstance(owner, functools.partial):
        given, kinds = owner.keywords, annotations(owner.func)
        for name in (name for name, value in given.items() if is_plain(value)):
            read, write = (functools.partial(each, name) for each in (given.__getitem__, given.__setitem__))
            settings[name] = Entry(read, write, kinds.get(name) or kind_like(given[name]), lambda: ("setting",))
    elif hasattr(owner, "__dict__") and not inspect.isroutine(owner):
        view = Settings(owner)
        settings = {name: found[0] for name in view.names() if (found := view.child(name))}
    tunable = {name: entry for name, entry in settings.items() if name not in _PART_OF_ITS_KIND}
    return tunable | {name: Entry.constant(value) for name, value in fixed.items()}


def data_entries(prepared: Prepared) -> dict[str, Any]:
    steps = {name: _Fitted(step) for name, step in prepared.pipeline.named().items()}
    return {
        "data": {name: _set_entries(data) for name, data in prepared.sets.items()},
        "preprocess": {"self": Entry.constant(prepared.pipeline), **steps},
    }


class _Fitted(Settings):
    """A preprocessor's settings and what it has learnt, all read-only."""

    def _is_setting(self, name: str) -> bool:
        return name[:1] != "_" and name != "columns" and name in vars(self.owner)

    def _is_writable(self, name: str) -> bool:
        return False


def _set_entries(data: Data) -> dict[str, Entry]:
    names = ("size", "labels", "shape", "range", "rows")
    return {"self": Entry.constant(data), **{name: Entry.attribute(data, name) for name in names}}
