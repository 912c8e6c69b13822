"""The `[run]` and `[distributed]` tables, which are also the `Trainer`'s keyword arguments."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch

from trainer.core.arguments import Count, Natural, Positive
from trainer.core.errors import UsageError
from trainer.core.notebook import current_cell
from trainer.core.randomness import default_seed, last_manual_seed
from trainer.storage.headers import header_of
from trainer.storage.model_lookup import checkpoints_in

Seed = Annotated[int, pydantic.Field(ge=0, lt=2**63)]


@dataclass
class RunOptions:
    """The keys of a config's `[run]` table."""

    epochs: Natural | None = None
    steps: Natural | None = None
    batch_size: Count = 32
    seed: Seed = 0
    engine: Literal["auto", "native", "hybrid", "torch"] = "auto"
    device: str | torch.device | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    accumulate: Count = 1
    threads: Annotated[int, pydantic.Field(ge=1, le=1024)] | None = None
    compile: bool = False
    channels_last: bool | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    frozen: str | Sequence[str] = ()
    allow_augmented_validation: bool = False
    accept_changes: str | Sequence[str] = ()
    tf32: bool | None = None
    deterministic: bool | None = None


@dataclass
class DistributedOptions:
    """The keys of a config's `[distributed]` table."""

    strategy: Literal["ddp", "merge", "fsdp"] = "ddp"
    timeout: Positive = 600.0
    find_unused_parameters: bool = False
    every: str | None = None
    merger: Any = None
    only: str | Sequence[str] | None = None
    outer: Any = None
    shard: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        given = [name for name in ("every", "merger", "only", "outer") if getattr(self, name) is not None]
        if given and self.strategy != "merge":
            raise UsageError(f'{given[0]} is only for strategy = "merge"')
        if self.shard is not None and self.strategy != "fsdp":
            raise UsageError('shard is only for strategy = "fsdp"')


def seed_for(folder: Path | None) -> int:
    """Returns the seed for a run that is made in Python without one. A run that `folder` holds keeps its own."""
    if folder and not current_cell():  # A notebook starts its runs anew.
        for path in checkpoints_in(folder):
            with suppress(UsageError):  # A damaged checkpoint is reported when the run resumes.
                seed = (header_of(path) or {}).get("seed")
                if isinstance(seed, int):
                    return seed
    default = default_seed.get()
    return last_manual_seed() if default is None else default
