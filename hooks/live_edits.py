"""Applies edits to a live run, and takes back those that cannot be saved."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainer import Registry, UsageError, intervals, keys

_SCHEDULING_OPTIONS = ("every", "after", "until", "times", "when", "enabled")
# The hooks by which a user reaches a run and gets its results, by their classes' `state_id`.
_ESSENTIAL_HOOKS = {
    "Control": "takes commands",
    "Signals": "saves the run on a signal",
    "RunFiles": "writes the model",
    "MetricsFile": "writes the metrics",
}


def _is_finite(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


def _includes_stop(every: Any) -> bool:
    return any(interval.unit == "stop" for interval in intervals(every or ()))


def why_not_editable(registry: Registry, path: str, value: Any) -> str | None:
    """Returns why `path` cannot be given `value` in a live run, beyond what the registry itself refuses."""
    top, _, rest = path.partition(".")
    name, _, option = rest.partition(".")
    if path in ("run.exported", "run.edited", "run.logged", "run.sweep") or path.startswith("run.logged."):
        return f"{path} is for hooks to write"
    if top in ("layers", "optimizer", "optimizers", "loss", "losses") and not _is_finite(value):
        return f"{path} = {value} would end the run; give a finite number"
    if top != "hooks" or option not in _SCHEDULING_OPTIONS:
        return None
    duty = _ESSENTIAL_HOOKS.get(getattr(registry[keys.HOOKS][name], "state_id", ""))
    if name == "autosave" and not (option == "every" and _includes_stop(value)):
        return f'{path} cannot be edited in a live run, which must save when it stops; only its every can, with "stop"'
    return f"{path} cannot be edited in a live run, because that hook {duty}" if duty else None


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _requires_grad(registry: Registry) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in registry[keys.NETWORK].named_parameters()}


class Edit:
    """One `set` command. Making it applies all of its values, or none."""

    def __init__(self, registry: Registry, values: Mapping[str, Any]) -> None:
        registry.check(values)
        self._registry = registry
        self._requires_grad = _requires_grad(registry)
        self._before: dict[str, Any] = {}
        for pattern, value in values.items():
            for path, old in registry.select(pattern).items():
                is_same = not isinstance(old, Tensor) and type(old) is type(value) and (old == value) is True
                if not is_same and (refusal := why_not_editable(registry, path, value)):
                    raise UsageError(refusal)
                self._before.setdefault(path, _copy(old))
        self.changed = registry.describe(registry.update(values, keep_types=True))
        if any(self._requires_grad.values()) and not any(_requires_grad(registry).values()):
            self.undo()
            raise UsageError("that would freeze every layer; to hold the run, pause it")

    def undo(self) -> dict[str, Any]:
        """Puts the old values back, and returns them."""
        for path, old in reversed(self._before.items()):
            self._registry[path] = old
        for name, requires_grad in _requires_grad(self._registry).items():  # A layer may have been partly frozen.
            if requires_grad != self._requires_grad[name]:
                self._registry[keys.NETWORK].get_parameter(name).requires_grad_(self._requires_grad[name])
        return self._registry.describe(list(self._before))
