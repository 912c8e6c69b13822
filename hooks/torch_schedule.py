"""One of torch's learning-rate schedulers, as a hook."""

import copy
from collections import Counter
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer import Hook, Registry, UsageError


class TorchSchedule(Hook):
    """Steps `scheduler` after each update, or as `every` says.

    `ReduceLROnPlateau` is stepped with each new value of `key`. The scheduler works on its own copy
    of the rates, so it never erases a write to `optimizer.lr`.
    """

    state_id = "TorchSchedule"
    every = "1 step"
    priority = -200
    scope = "worker"
    reads = ("run.step",)
    writes = ("optimizer.groups.*.scheduled",)

    def __init__(self, scheduler: LRScheduler, key: str | None = None) -> None:
        self._scheduler = scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            self.every, self.priority, self.scope = "write", 0, "global"
            self.reads = (key or "scores.validation.loss",)
        elif key is not None:
            raise UsageError("key is only for ReduceLROnPlateau")
        # Its state holds its arguments too, so loading that would silently undo a changed one.
        made = {k: v for k, v in scheduler.state_dict().items() if k not in ("base_lrs", "_last_lr")}
        self._made = {k: copy.copy(v) for k, v in made.items() if _is_argument(v)}
        groups = scheduler.optimizer.param_groups
        self._rates = [(float(g["lr"]), float(g.get("initial_lr", g["lr"]))) for g in groups]

    def setup(self, registry: Registry) -> None:
        found = registry.select("{optimizer,optimizers.*}.self")
        if not (own := [path for path, optimizer in found.items() if optimizer is self._scheduler.optimizer]):
            raise UsageError("the scheduler was made for another optimizer")
        self.writes = (own[0].removesuffix("self") + "groups.*.scheduled",)
        self._paths = list(registry.select(self.writes[0]))
        vars(self._scheduler.optimizer)["_opt_called"] = True  # the native engine never calls `step`

    def invoke(self, registry: Registry) -> None:
        groups = self._scheduler.optimizer.param_groups
        in_force = [group["lr"] for group in groups]
        for group, (rate, _) in zip(groups, self._rates, strict=False):
            group["lr"] = rate
        try:
            self._scheduler.step(*(registry[key] for key in self.reads))
            self._rates = [(float(g["lr"]), initial) for g, (_, initial) in zip(groups, self._rates, strict=False)]
        finally:
            for group, rate in zip(groups, in_force, strict=True):
                group["lr"] = rate
        for path, pair in zip(self._paths, self._rates, strict=False):
            registry[path] = pair

    def state_dict(self) -> dict[str, Any]:
        return {"rates": self._rates, "scheduler": self._scheduler.state_dict(), "made": self._made}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["made"] != self._made:
            raise UsageError("its torch scheduler has other arguments than it had; undo that, or start a new run")
        self._rates = state["rates"]
        self._scheduler.load_state_dict(state["scheduler"])


def _is_argument(value: Any) -> bool:
    """Whether it can be compared with its saved copy, as a function or an inner scheduler's state cannot."""
    if isinstance(value, list | tuple):
        return len(value) <= 1000 and all(map(_is_argument, value))
    return value is None or isinstance(value, int | float | str | Counter)
