"""A schedule as a config's table, or the `Trainer`'s argument, gives it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer.core.construction import construct, resolve
from trainer.core.directions import mode_for
from trainer.core.errors import UsageError
from trainer.hooks import TorchSchedule
from trainer.optim.schedules import FunctionSchedule, Schedule
from trainer.scheduling.hook import Hook


def as_schedule(given: Any, optimizer: Optimizer) -> tuple[Schedule | None, Hook | None]:
    """Ours is a function of the step. One of torch's has state, and so is a hook."""
    if isinstance(given, Mapping):
        given = schedule_from(dict(given), optimizer, None)
    if isinstance(given, LRScheduler):
        given = TorchSchedule(given)
    if given is None or isinstance(given, Hook):
        return None, given
    if not isinstance(given, Schedule) and not callable(given):
        raise UsageError(f'{given!r} should be a table such as {{"type": "cosine"}}, a function or a torch scheduler')
    return given if isinstance(given, Schedule) else FunctionSchedule(given), None


def schedule_from(spec: dict[str, Any], optimizer: Optimizer, folder: Path | None) -> Any:
    maker = resolve("schedule", spec, folder)
    arguments = {key: value for key, value in spec.items() if key != "type"}
    if not isinstance(maker, type):
        return lambda step, total: maker(step, total, **arguments)
    if not issubclass(maker, LRScheduler):
        return construct(maker, arguments, folder)
    every, key = arguments.pop("every", None), arguments.pop("key", None)
    if issubclass(maker, ReduceLROnPlateau) and key and "mode" not in arguments:
        arguments["mode"] = mode_for(key, None)
    hook = TorchSchedule(construct(maker, arguments, folder, optimizer), key)
    return hook.scheduled(every=every) if every else hook
