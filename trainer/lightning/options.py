"""Translates the arguments of Lightning's `Trainer` into ours, and refuses those that would have no effect."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from trainer.core.arguments import Count, Natural
from trainer.core.construction import construct
from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.training.options import RunOptions

_Share = Annotated[float, Field(ge=0, le=1)]
_RENAMED = {
    "max_epochs": "epochs",
    "max_steps": "steps",
    "accumulate_grad_batches": "accumulate",
    "accelerator": "device",
}
_PRECISIONS = {"32": "float32", "32-true": "float32", "bf16": "bfloat16", "bf16-mixed": "bfloat16"}
_PRECISIONS |= {"16": "float16", "16-mixed": "float16"}
_OURS = ("clip_norm", "clip_value", "distributed", *(each.name for each in dataclasses.fields(RunOptions)))
_HARMLESS = {  # These values ask for what happens anyway.
    "devices": (1, "auto"),
    "num_nodes": (1,),
    "strategy": ("auto",),
    "inference_mode": (True, False),
    "enable_model_summary": (False,),
    "reload_dataloaders_every_n_epochs": (0,),
}
_REFUSED = {
    "devices": 'give device, such as "cuda:1", and for several start the program with torchrun',
    "reload_dataloaders_every_n_epochs": "give a loader that changes by itself when it is iterated again",
    "num_nodes": "start the program with torchrun or srun",
    "strategy": 'give distributed = {"strategy": ...}',
    "default_root_dir": "give out",
    "enable_checkpointing": "a run with out always keeps checkpoints, and one without keeps none",
    "enable_progress_bar": 'to have none, set registry["hooks.progress.enabled"] = False',
    "enable_model_summary": "describe() gives a summary",
    "fast_dev_run": "call describe(), or fit(steps=1)",
    "max_time": 'add hooks.Stop() with every = "2 h"',
    "profiler": "call profile()",
    "detect_anomaly": "explain() finds the operation that made a NaN",
    "schedule": "configure_optimizers gives the schedulers",
}


@dataclass
class LoopOptions:
    """The arguments of Lightning's `Trainer` for which we have no names of our own. They mean what they do there."""

    min_epochs: Natural | None = None
    check_val_every_n_epoch: Count | None = 1
    val_check_interval: Count | _Share = 1.0
    limit_train_batches: Count | _Share = 1.0
    limit_val_batches: Natural | _Share = 1.0
    limit_test_batches: Natural | _Share = 1.0
    num_sanity_val_steps: Annotated[int, Field(ge=-1)] = 2
    log_every_n_steps: Count = 50
    logger: Any = None
    gradient_clip_val: Annotated[float, Field(ge=0)] | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None


def split_options(given: Mapping[str, Any]) -> tuple[dict[str, Any], LoopOptions]:
    """Returns the keyword arguments of our `Trainer`, and the rest. Clipping is among the rest, under either name."""
    loop_names = [each.name for each in dataclasses.fields(LoopOptions)]
    ours = {}
    for name, value in given.items():
        if name in _RENAMED and _RENAMED[name] in given:
            raise UsageError(f"{name} and {_RENAMED[name]} mean the same; give one")
        if name in _RENAMED:
            ours[_RENAMED[name]] = None if value == -1 else "cuda" if value == "gpu" else value
        elif name == "precision" and str(value).endswith("-true") and value not in _PRECISIONS:
            raise UsageError(f'precision = {value!r} is not supported; use "bf16-mixed", "16-mixed" or "32-true"')
        elif name in _OURS:
            ours[name] = _PRECISIONS.get(str(value), value) if name == "precision" else value
        elif name not in loop_names and value not in _HARMLESS.get(name, ()):
            remedy = _REFUSED.get(name) or suggestion(name, [*_OURS, *_RENAMED, *loop_names])
            raise UsageError(f"{name} is not supported for a Lightning module; {remedy}")
    loop = {name: given[name] for name in loop_names if given.get(name) is not None}
    if "check_val_every_n_epoch" in given:
        loop["check_val_every_n_epoch"] = given["check_val_every_n_epoch"]
    for algorithm in ("norm", "value"):
        if (limit := ours.pop(f"clip_{algorithm}", None)) is not None:
            if "gradient_clip_val" in loop:
                raise UsageError("give only one of clip_norm, clip_value and gradient_clip_val")
            loop |= {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    return ours, construct(LoopOptions, loop, None)
