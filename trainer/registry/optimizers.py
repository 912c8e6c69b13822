"""A live registry view of a torch optimizer: `optimizer.*`."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
from torch.optim import Optimizer

from trainer.core.arguments import NonNegative, Positive, Share
from trainer.registry.nodes import Branch, Entry, Link, Node, Table, is_plain, kind_like
from trainer.registry.rates import LearningRates

_BelowOne = Annotated[float, pydantic.Field(ge=0, lt=1)]
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("weight_decay", "eps", "momentum", "lr_decay", "alpha"), NonNegative),
    "rho": Share,
    "betas": tuple[_BelowOne, _BelowOne],
}
_OURS = ("params", "param_names", "name", "lr", "lr_scale", "initial_lr")
_FIXED = ("foreach", "fused", "capturable", "differentiable", "amsgrad", "centered")


@dataclass
class Clipping:
    norm: float | None = None
    value: float | None = None

    def __bool__(self) -> bool:
        return bool(self.norm or self.value)


def optimizer_entries(optimizer: Optimizer, rates: LearningRates, clipping: Clipping) -> dict[str, Any]:
    def read(key: str) -> Any:
        return optimizer.param_groups[0][key]

    def write(key: str, value: Any) -> None:
        """Groups that were given a value of their own keep it."""
        for group in [g for g in optimizer.param_groups if g.get(key) == read(key)]:
            group[key] = value

    clips = {f"clip_{name}": Entry.attribute(clipping, name, Positive | None) for name in ("norm", "value")}
    for entry in clips.values():
        entry.labels = _setting
    return {
        "self": Entry.constant(optimizer),
        "lr": Entry(rates.base, rates.set_base, NonNegative, _setting),
        "current_lr": Entry(lambda: rates.group(0).current, clock="step"),
        **clips,
        **_settings(optimizer.param_groups[0], read, write, tuple),
        "groups": _Groups(optimizer, rates),
    }


def _setting() -> tuple[str]:
    return ("setting",)


def _settings(
    group: dict[str, Any], read: Callable[[str], Any], write: Callable[[str, Any], None], labels: Any
) -> dict[str, Entry]:
    return {
        key: Entry(
            functools.partial(read, key),
            None if key in _FIXED else functools.partial(write, key),
            _KINDS.get(key) or kind_like(value),
            labels,
        )
        for key, value in group.items()
        if key not in _OURS and is_plain(value)
    }


class _Groups(Branch):
    def __init__(self, optimizer: Optimizer, rates: LearningRates) -> None:
        self._optimizer, self._rates = optimizer, rates

    def get(self) -> Any:
        return dict(zip(self.names(), self._optimizer.param_groups, strict=True))

    def names(self) -> Iterable[str]:
        groups = self._optimizer.param_groups
        return [str(g.get("name", i if len(groups) > 1 else "default")) for i, g in enumerate(groups)]

    def child(self, name: str) -> tuple[Node, Link | None] | None:
        names = list(self.names())
        if name not in names:
            return None
        link = (vars(self._optimizer), "param_groups", self._optimizer.param_groups)
        return Table(self._entries(names.index(name))), link

    def _entries(self, index: int) -> dict[str, Any]:
        optimizer, rates = self._optimizer, self._rates

        def read(key: str) -> Any:
            return optimizer.param_groups[index][key]

        def write(key: str, value: Any) -> None:
            optimizer.param_groups[index][key] = value

        set_scale, set_scheduled = (functools.partial(each, index) for each in (rates.set_scale, rates.set_scheduled))
        return {
            "lr_scale": Entry(lambda: rates.group(index).scale, set_scale, NonNegative, _setting),
            "current_lr": Entry(lambda: rates.group(index).current, clock="step"),
            "scheduled": Entry(lambda: rates.group(index).scheduled, set_scheduled, tuple[float, float] | None),
            **_settings(optimizer.param_groups[index], read, write, _setting),
        }
