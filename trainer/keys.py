"""Registry keys that carry the types of their values, so that a type checker can follow a hook's look-ups.

`registry[keys.STEP]` is `registry["run.step"]`: at run time, each of these is that very string. docs/registry.md says
what the values mean.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from torch import nn

from trainer.analysis.diagnostics import Diagnostics
from trainer.data.batching.datasets import Data
from trainer.distributed.workers import Workers
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.evaluation import EvaluatedBatch, Evaluator
from trainer.engines.recovery import Recovery
from trainer.registry.typed_key import Key, typed_key
from trainer.scheduling.background import BackgroundResult
from trainer.scheduling.hook import Hook
from trainer.storage.checkpoints import CheckpointData
from trainer.storage.metrics import MetricsLog
from trainer.storage.run_files import RunFiles
from trainer.storage.run_journal import RunJournal

# Hooks cannot import these classes from their own packages, and annotate with these names.
ModelDiagnostics: TypeAlias = Diagnostics
StateToSave: TypeAlias = CheckpointData  # what a request in `run.saves` is called with
BatchToScore: TypeAlias = EvaluatedBatch  # what `run.evaluate` yields


class SweepInfo(Protocol):
    """What a trial's hooks know of the sweep around it."""

    goal: str
    mode: str | None

    def curves(self) -> list[list[float]]:
        """Returns the goal's values in order, for each complete trial."""


# How far the run has come
STEP: Key[int] = typed_key("run.step")
EPOCH: Key[int] = typed_key("run.epoch")
SAMPLES: Key[int] = typed_key("run.samples")
OWN_SAMPLES: Key[int] = typed_key("run.own_samples")
TRAIN_SECONDS: Key[float] = typed_key("run.train_seconds")
TOTAL_STEPS: Key[int | None] = typed_key("run.total_steps")
TOTAL_EPOCHS: Key[int | None] = typed_key("run.total_epochs")

# What it is doing
PHASE: Key[str] = typed_key("run.phase")
DUE: Key[tuple[str, ...]] = typed_key("run.due")
CONDITION_KEYS: Key[tuple[str, ...]] = typed_key("run.condition_keys")
PAUSED: Key[bool] = typed_key("run.paused")
STOP_REASON: Key[str | None] = typed_key("run.stop_reason")
FAILURE: Key[str | None] = typed_key("run.failure")
LATE: Key[dict[str, BackgroundResult]] = typed_key("run.late")
AWAITED_STEP: Key[int | None] = typed_key("run.awaited_step")

# What it is made of
NETWORK: Key[nn.Module] = typed_key("network.self")
HOOKS: Key[dict[str, Hook]] = typed_key("hooks")
BATCH_SIZE: Key[int] = typed_key("run.batch_size")
CONFIG: Key[dict[str, Any]] = typed_key("run.config")
SWEEP: Key[SweepInfo | None] = typed_key("run.sweep")

# What it writes
FOLDER: Key[Path | None] = typed_key("run.folder")
FILES: Key[RunFiles | None] = typed_key("run.files")
METRICS: Key[MetricsLog] = typed_key("run.metrics")
SAVES: Key[list[Callable[[StateToSave], None]]] = typed_key("run.saves")
LOGGED: Key[dict[str, Any]] = typed_key("run.logged")
EDITED: Key[list[str]] = typed_key("run.edited")
EXPORTED: Key[str | None] = typed_key("run.exported")
THRESHOLD: Key[float | None] = typed_key("run.threshold")

# What it can do for a hook
WORKERS: Key[Workers] = typed_key("run.workers")
EVALUATE: Key[Evaluator] = typed_key("run.evaluate")
DIAGNOSTICS: Key[Diagnostics] = typed_key("run.diagnostics")
FIND_NON_FINITE: Key[Callable[[], str | None]] = typed_key("run.find_non_finite")
HOOK_TABLE: Key[Callable[[], list[dict[str, Any]]]] = typed_key("run.hook_table")

# Private: only the built-in hooks use these, and they may change in any release
JOURNAL: Key[RunJournal] = typed_key("run._journal")
RECOVERY: Key[Recovery] = typed_key("run._recovery")
LOSSES: Key[EpochLosses] = typed_key("run._losses")
HOOK_READS: Key[Callable[[str], tuple[str, ...]]] = typed_key("run._hook_reads")
FINGERPRINT: Key[Callable[[nn.Module], int]] = typed_key("run._fingerprint")


def data(name: str) -> Key[Data]:
    """Returns the key of the data set called `name`, such as "train"."""
    return typed_key(f"data.{name}.self")


__all__ = [
    "AWAITED_STEP",
    "BATCH_SIZE",
    "CONDITION_KEYS",
    "CONFIG",
    "DIAGNOSTICS",
    "DUE",
    "EDITED",
    "EPOCH",
    "EVALUATE",
    "EXPORTED",
    "FAILURE",
    "FILES",
    "FIND_NON_FINITE",
    "FOLDER",
    "HOOKS",
    "HOOK_TABLE",
    "LATE",
    "LOGGED",
    "METRICS",
    "NETWORK",
    "OWN_SAMPLES",
    "PAUSED",
    "PHASE",
    "SAMPLES",
    "SAVES",
    "STEP",
    "STOP_REASON",
    "SWEEP",
    "THRESHOLD",
    "TOTAL_EPOCHS",
    "TOTAL_STEPS",
    "TRAIN_SECONDS",
    "WORKERS",
    "data",
]
