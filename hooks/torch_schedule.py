"""One of torch's learning-rate schedulers, as a hook."""

import copy
from collections import Counter
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer import Hook, Registry, UsageError, usual_mode
from trainer.hooks import priorities
from trainer.hooks.schedule_preview import per_step_symptom


class TorchSchedule(Hook):
    """Steps `scheduler` after each update, or as `every` says.

    `ReduceLROnPlateau` is stepped with each new value of `key`. The scheduler sees the rates as they would be
    without writes to `optimizer.lr`, so it never erases one.
    """

    state_id = "TorchSchedule"
    every = "1 step"
    priority = priorities.LR_SCHEDULER
    scope = "worker"
    writes = ("optimizer.groups.*.scheduled",)

    def __init__(self, scheduler: LRScheduler, key: str | None = None) -> None:
        self._scheduler = scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            self.every = "write"
            self.priority = 0
            self.scope = "global"
            self.reads = (key or "scores.validation.loss",)
            _check_mode(scheduler, self.reads[0])
        elif key is not None:
            raise UsageError("key is only for ReduceLROnPlateau")
        # A scheduler's state holds its arguments too, so loading that would silently undo a changed one.
        self._initial_arguments = plain_arguments(scheduler.state_dict())
        groups = scheduler.optimizer.param_groups
        self._first_rates = [(float(group["lr"]), float(group.get("initial_lr", group["lr"]))) for group in groups]
        self._needs_preview = False

    def setup(self, registry: Registry) -> None:
        optimizers = registry.select("{optimizer,optimizers.*}.self")
        own = [path for path, optimizer in optimizers.items() if optimizer is self._scheduler.optimizer]
        if not own:
            raise UsageError("the scheduler was made for another optimizer")
        self.writes = (own[0].removesuffix("self") + "groups.*.scheduled",)
        self._paths = list(registry.select(self.writes[0]))
        # From here on, the scheduler sees a rate that is written straight to `param_groups`, as in a hand loop.
        for path, rates in zip(self._paths, self._rates(registry), strict=False):
            registry[path] = rates
        # The native engine never calls the optimizer's `step`, and torch would warn of that.
        vars(self._scheduler.optimizer)["_opt_called"] = True
        # A replay has a copy of the scheduler as the run has left it, until a checkpoint is loaded.
        first = self._initial_arguments.get("last_epoch")
        is_ahead = not registry["run.step"] and getattr(self._scheduler, "last_epoch", None) != first
        self._needs_preview = "every" not in vars(self) and self.every == "1 step" and not is_ahead
        if self._needs_preview:
            self._check_interval(registry)
        self._registry = registry

    def teardown(self, registry: Registry) -> None:
        del self._registry

    def _rates(self, registry: Registry) -> list[tuple[float, float]]:
        """Returns each group's scheduled rate and its initial one. Several schedulers of an optimizer share these."""
        return [registry[path] or first for path, first in zip(self._paths, self._first_rates, strict=False)]

    def _check_interval(self, registry: Registry) -> None:
        """Refuses a scheduler that seems to be meant for epochs, as soon as the length of an epoch is known."""
        done = registry["run.step"]
        per_epoch = registry["run.steps_per_epoch"]
        if per_epoch is None and not registry["run.epoch"]:
            return
        self._needs_preview = False
        per_epoch = per_epoch or done // registry["run.epoch"]
        total = registry["run.total_steps"] or per_epoch * (registry["run.total_epochs"] or 0)
        if symptom := per_step_symptom(self._scheduler, self._rates(registry), done, total, per_epoch):
            raise UsageError(
                f"stepped after each of the run's {total:,} batches, {type(self._scheduler).__name__} {symptom}. "
                'Say whether it counts epochs or steps: give the schedule every = "1 epoch" or every = "1 step"; in '
                'Python, schedule=hooks.TorchSchedule(scheduler).scheduled(every="1 epoch")'
            )

    def invoke(self, registry: Registry) -> None:
        rates = self._rates(registry)
        groups = self._scheduler.optimizer.param_groups
        in_force = [group["lr"] for group in groups]
        for group, (rate, _) in zip(groups, rates, strict=False):
            group["lr"] = rate
        try:
            if isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step(registry[self.reads[0]])
            else:
                self._scheduler.step()
            stepped = [float(group["lr"]) for group in groups]
        finally:
            for group, rate in zip(groups, in_force, strict=True):
                group["lr"] = rate
        for path, rate, (_, initial) in zip(self._paths, stepped, rates, strict=False):
            registry[path] = (rate, initial)
        if self._needs_preview:
            self._check_interval(registry)

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self._scheduler.state_dict(), "made": self._initial_arguments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if any(self._initial_arguments.get(name, value) != value for name, value in state["made"].items()):
            raise UsageError("its torch scheduler has other arguments than it had; undo that, or start a new run")
        saved = state["scheduler"]
        calls = saved.get("_step_count", 1) - self._initial_arguments.get("_step_count", 1)
        if "rates" in state and calls and saved["last_epoch"] > self._initial_arguments["last_epoch"] + calls:
            # Format 2 stored the run's step as the scheduler's epoch, so the right state is made anew.
            self._replay(calls)
        else:
            self._scheduler.load_state_dict(saved)

    def _replay(self, calls: int) -> None:
        """Steps the new scheduler `calls` times, starting from the first rates."""
        self._needs_preview = False
        for path, rates in zip(self._paths, self._first_rates, strict=False):
            self._registry[path] = rates
        for _ in range(calls):
            self.invoke(self._registry)


def _check_mode(scheduler: ReduceLROnPlateau, key: str) -> None:
    """Raises if the scheduler would maximise a score that should be low, or the reverse."""
    if (usual := usual_mode(key)) not in (None, scheduler.mode):
        raise UsageError(
            f'ReduceLROnPlateau has mode = "{scheduler.mode}", but follows {key}, which is best '
            f'{"low" if usual == "min" else "high"}; give it mode = "{usual}", or name another score as key '
            "(in Python, schedule=hooks.TorchSchedule(scheduler, key))"
        )


def plain_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the plain values in a new scheduler's state, with those of the schedulers inside it."""
    found = {name: copy.copy(value) for name, value in state.items() if _is_plain(value)}
    for position, inner in enumerate(state.get("_schedulers", ())):
        found |= {f"{position}.{name}": value for name, value in plain_arguments(inner).items()}
    return {name: value for name, value in found.items() if not name.endswith(("base_lrs", "_last_lr"))}


def _is_plain(value: Any) -> bool:
    """True if the value can be compared with its saved copy, as a function cannot."""
    if isinstance(value, list | tuple):
        return len(value) <= 1000 and all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | Counter)
