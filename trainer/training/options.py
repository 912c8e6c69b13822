"""The `[run]` and `[distributed]` tables, which are also the `Trainer`'s keyword arguments."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch

from trainer.core.arguments import Count, Natural, Positive
from trainer.core.errors import UsageError
from trainer.core.names import counted
from trainer.core.notebook import current_cell
from trainer.core.randomness import default_seed, manual_seed
from trainer.storage.finding import checkpoints_in
from trainer.storage.headers import header_of

Seed = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
Allowance = Literal["augmented_validation"]  # what a run refuses, unless the user says that it is meant


@dataclass
class RunOptions:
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
    allow: Allowance | Sequence[Allowance] = ()
    accept_changes: str | Sequence[str] = ()

    def allows(self, what: Allowance) -> bool:
        return what == self.allow or (not isinstance(self.allow, str) and what in self.allow)


@dataclass
class DistributedOptions:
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
    """The seed of a run that is made in Python without one. A run that `folder` holds keeps its own."""
    for path in checkpoints_in(folder) if folder and not current_cell() else ():  # a notebook starts runs anew
        with suppress(UsageError):  # a damaged one is reported when the run resumes
            if isinstance(seed := (header_of(path) or {}).get("seed"), int):
                return seed
    shared = default_seed.get()
    return manual_seed() if shared is None else shared


def device_of(wanted: str | torch.device | None, network: torch.nn.Module) -> torch.device:
    """By default, where the network already is."""
    if wanted is None:
        return next((parameter.device for parameter in network.parameters()), torch.device("cpu"))
    found = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (found or torch.device("cpu")) if wanted == "auto" else torch.device(wanted)
    except RuntimeError:
        raise UsageError(f'device = {wanted!r} is not one; use "cpu", "cuda", "cuda:1" or "auto"') from None
    if device.type != "cpu" and (found is None or found.type != device.type):
        raise UsageError(f'device = {wanted!r} is not available here; use "auto" or "cpu"')
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    if device.type == "cuda" and device.index >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"{device} is not here, as this host has {counted(count, 'GPU')}; start one worker for each GPU"
        )
    return device
