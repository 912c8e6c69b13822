"""The `[run]` and `[distributed]` tables, which are also the `Trainer`'s keyword arguments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
import torch

from trainer.core.arguments import Count, Natural, Positive
from trainer.core.errors import UsageError
from trainer.core.names import counted

Seed = Annotated[int, pydantic.Field(ge=0, lt=2**63)]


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
