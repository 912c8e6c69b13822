"""Builds a learning-rate schedule from a config's table or from the `Trainer`'s `schedule` argument."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer.core.construction import construct, resolve_type
from trainer.core.errors import UsageError
from trainer.core.score_modes import resolve_mode
from trainer.hooks import TorchSchedule
from trainer.optim.schedules import FunctionSchedule, Schedule
from trainer.scheduling.hook import Hook


def as_schedule(given: Any, optimizer: Optimizer) -> tuple[Schedule | None, Hook | None]:
    """Returns `given` as a `Schedule` or as a hook, and None in the other place.

    One of torch's schedulers has state, and so becomes a hook. Any other schedule is a function of the step.
    """
    if isinstance(given, Mapping):
        given = schedule_from(dict(given), optimizer, None)
    if isinstance(given, LRScheduler):
        given = TorchSchedule(given)
    if given is None or isinstance(given, Hook):
        return None, given
    if isinstance(given, Schedule):
        return given, None
    if not callable(given):
        raise UsageError(f'{given!r} should be a table such as {{"type": "cosine"}}, a function or a torch scheduler')
    return FunctionSchedule(given), None


def schedule_from(spec: dict[str, Any], optimizer: Optimizer, folder: Path | None) -> Any:
    """Returns what the table describes, in one of the forms that `as_schedule` takes."""
    maker = resolve_type("schedule", spec, folder)
    arguments = {key: value for key, value in spec.items() if key != "type"}
    if not isinstance(maker, type):
        return lambda step, total: maker(step, total, **arguments)
    if not issubclass(maker, LRScheduler):
        return construct(maker, arguments, folder)
    every = arguments.pop("every", None)
    key = arguments.pop("key", None)
    if issubclass(maker, ReduceLROnPlateau) and key and "mode" not in arguments:
        arguments["mode"] = resolve_mode(key, None)
    hook = TorchSchedule(construct(maker, arguments, folder, optimizer), key)
    return hook.scheduled(every=every) if every else hook
