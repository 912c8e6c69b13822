"""The parts of a run's registry that nothing else owns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.data.prepare import Prepared
from trainer.data.sets import Data
from trainer.engines.step import Step
from trainer.registry.nodes import Entry
from trainer.registry.views import ModuleView, Settings
from trainer.storage.metrics import MetricsLog
from trainer.storage.run_files import RunFiles


@dataclass
class Outputs:
    """Where hooks write, and what they tell each other of it."""

    folder: Path | None = None
    files: RunFiles | None = None
    metrics: MetricsLog = field(default_factory=MetricsLog)
    exported: str | None = None
    edited: list[str] = field(default_factory=list)
    logged: dict[str, Any] = field(default_factory=dict)

    def entries(self) -> dict[str, Entry]:
        kinds = {"exported": str | None, "edited": list[str], "logged": dict[str, Any]}
        return {name: Entry.attribute(self, name, kinds.get(name)) for name in ("folder", "files", "metrics", *kinds)}


def step_entries(step: Step) -> dict[str, Any]:
    objective = step.updates[0].objective
    loss = {"link": objective.link, "class_axis": objective.class_axis, "self": objective.loss}
    return {
        "layers": ModuleView(step.network),
        "network": {"self": Entry.constant(step.network)},
        "optimizer": step.optimizers[0].entries(),
        "loss": {name: Entry.constant(value) for name, value in loss.items()},
    }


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
