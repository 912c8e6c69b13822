"""An optimizer's rates and settings: the values behind `optimizer.*`."""

import functools
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import pydantic
from torch.optim import Optimizer

from trainer.arguments import NonNegative, Positive, Share
from trainer.loop.schedules import Factor
from trainer.registry.nodes import Branch, Entry, Link, Node, Table, is_plain
from trainer.registry.views import kind_like

_BelowOne = Annotated[float, pydantic.Field(ge=0, lt=1)]
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("weight_decay", "eps", "momentum", "lr_decay", "alpha"), NonNegative),
    "rho": Share,
    "betas": tuple[_BelowOne, _BelowOne],
}
_OURS = ("params", "param_names", "name", "lr", "lr_scale", "initial_lr")
_FIXED = ("foreach", "fused", "capturable", "differentiable", "amsgrad", "centered")


@dataclass
class _Group:
    scale: float
    rate: float  # base rate times scale, kept apart so that a rate given directly stays exact
    written: float  # what we last saw or put in the optimizer
    scheduled: tuple[float, float] | None = None  # a torch scheduler's rate, and its initial one

    def unfactored(self) -> float:
        if self.scheduled is None:
            return self.rate
        now, initial = self.scheduled
        return now * (self.rate / initial) if initial else now


class Rates:
    """The rate in force in a group is base rate x its scale x the schedule's factor.

    A write straight to `param_groups`, as from a user's own code, is taken as a new base rate.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.factor: Factor | None = None
        self.clip_norm: float | None = None
        self.clip_value: float | None = None
        self._factor_now = 1.0
        self._groups: list[_Group] = []
        first = optimizer.param_groups[0]
        self._base = float(first.get("initial_lr", first.get("lr", 0.0)))
        self._adopt()

    def _adopt(self) -> None:
        groups = self.optimizer.param_groups
        if len(groups) == 1 == len(self._groups) and groups[0].get("lr") == self._groups[0].written:
            return  # the usual case, and one that hooks meet on every step
        for group in groups[len(self._groups) :]:
            written = float(group.get("lr", 0.0))
            rate, scale = float(group.get("initial_lr", written)), group.pop("lr_scale", 1)
            scale_of_base = rate / self._base if self._base else 1.0
            scheduled = (written, rate) if written != rate else None
            self._groups.append(_Group(scale_of_base * scale, rate * scale, written, scheduled))
            self._write(group, self._groups[-1])
        for group, mine in zip(groups, self._groups, strict=False):
            if (seen := group.get("lr", 0.0)) != mine.written:
                mine.rate = float(seen) / (mine.written / mine.rate if mine.written else 1)
                mine.written = float(seen)
                first = self._groups[0]
                self._base = first.rate / first.scale if first.scale else self._base
                for each in self._groups if self._base else ():
                    each.scale = each.rate / self._base

    def _write(self, group: dict[str, Any], mine: _Group) -> None:
        if (rate := mine.unfactored() * self._factor_now) != mine.written:
            group["lr"] = mine.written = rate

    def _write_all(self) -> None:
        for group, mine in zip(self.optimizer.param_groups, self._groups, strict=False):
            self._write(group, mine)

    def unfactored(self) -> list[float]:
        self._adopt()
        return [group.unfactored() for group in self._groups]

    def move_to(self, step: int) -> None:
        """Puts the rates for the update after `step` in force."""
        self._adopt()
        self._factor_now = self.factor(step) if self.factor else 1.0
        self._write_all()

    def _get(self, index: int | None, field: str) -> Any:
        self._adopt()
        return self._base if index is None else getattr(self._groups[index], field)

    def _set(self, index: int | None, field: str, value: Any) -> None:
        self._adopt()
        if index is None:
            self._base = value
        else:
            setattr(self._groups[index], field, value)
        if field != "scheduled":
            for group in self._groups if index is None else [self._groups[index]]:
                group.rate = self._base * group.scale
        self._write_all()

    def _entry(self, index: int | None, field: str, kind: Any = None, **more: Any) -> Entry:
        write = None if kind is None else functools.partial(self._set, index, field)
        return Entry(functools.partial(self._get, index, field), write, kind, **more)

    def group_entries(self, index: int) -> dict[str, Any]:
        def read(key: str) -> Any:
            return self.optimizer.param_groups[index][key]

        def write(key: str, value: Any) -> None:
            self.optimizer.param_groups[index][key] = value

        return {
            "lr_scale": self._entry(index, "scale", NonNegative, labels=_setting),
            "current_lr": self._entry(index, "written", clock="step"),
            "scheduled": self._entry(index, "scheduled", tuple[float, float] | None),
            **_settings(self.optimizer.param_groups[index], read, write, _setting),
        }

    def entries(self) -> dict[str, Any]:
        def read(key: str) -> Any:
            return self.optimizer.param_groups[0][key]

        def write(key: str, value: Any) -> None:
            """Groups that were given a value of their own keep it."""
            for group in [g for g in self.optimizer.param_groups if g.get(key) == read(key)]:
                group[key] = value

        clips = {n: Entry.attribute(self, n, Positive | None) for n in ("clip_norm", "clip_value")}
        for entry in clips.values():
            entry.labels = _setting
        return {
            "self": Entry.constant(self.optimizer),
            "lr": self._entry(None, "base", NonNegative, labels=_setting),
            "current_lr": self._entry(0, "written", clock="step"),
            **clips,
            **_settings(self.optimizer.param_groups[0], read, write, tuple),
            "groups": _Groups(self),
        }

    def state_dict(self) -> dict[str, Any]:
        self._adopt()
        return {"base": self._base, "groups": [asdict(group) for group in self._groups]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """To follow the optimizer's own `load_state_dict`."""
        self._base, self._groups = state["base"], [_Group(**group) for group in state["groups"]]


def _setting() -> tuple[str]:
    return ("setting",)


def _settings(group: dict[str, Any], read: Any, write: Any, labels: Any) -> dict[str, Entry]:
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


def group_names(optimizer: Optimizer) -> list[str]:
    groups = optimizer.param_groups
    return [str(g.get("name", i if len(groups) > 1 else "default")) for i, g in enumerate(groups)]


class _Groups(Branch):
    def __init__(self, rates: Rates) -> None:
        self._rates = rates

    def get(self) -> Any:
        return dict(zip(self.names(), self._rates.optimizer.param_groups, strict=True))

    def names(self) -> Iterable[str]:
        return group_names(self._rates.optimizer)

    def child(self, name: str) -> tuple[Node, Link | None] | None:
        names = list(self.names())
        if name not in names:
            return None
        optimizer = self._rates.optimizer
        link = (vars(optimizer), "param_groups", optimizer.param_groups)
        return Table(self._rates.group_entries(names.index(name))), link
