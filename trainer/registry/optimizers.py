"""A live registry view of a torch optimizer: `optimizer.*`."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
from torch.optim import Optimizer

from trainer.core.arguments import NonNegative, Positive, Proportion
from trainer.registry.learning_rates import LearningRates
from trainer.registry.nodes import Branch, DictBranch, Entry, Link, RegistryNode, is_plain, kind_like

_BelowOne = Annotated[float, pydantic.Field(ge=0, lt=1)]
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("weight_decay", "eps", "momentum", "lr_decay", "alpha"), NonNegative),
    "rho": Proportion,
    "betas": tuple[_BelowOne, _BelowOne],
}
# In a group, this lists the settings that have a value of their own, which the optimizer's may equal for a time.
OWN_SETTINGS = "own_settings"
_NOT_SETTINGS = ("params", "param_names", "name", "lr", "lr_scale", "initial_lr", OWN_SETTINGS)
_READ_ONLY = ("foreach", "fused", "capturable", "differentiable", "amsgrad", "centered")


@dataclass
class Clipping:
    """The limits on an optimizer's gradients. It is false if there are none."""

    norm: float | None = None
    value: float | None = None

    def __bool__(self) -> bool:
        return bool(self.norm or self.value)


def optimizer_entries(optimizer: Optimizer, rates: LearningRates, clipping: Clipping) -> dict[str, Any]:
    """Returns the branch `optimizer`, whose settings are those of the groups that have no value of their own."""

    def usual_group(key: str) -> dict[str, Any]:
        groups = [each for each in optimizer.param_groups if key in each and key not in each.get(OWN_SETTINGS, ())]
        defaults = getattr(optimizer, "defaults", {})  # An optimizer that wraps another may have none.
        at_default = (each for each in groups if is_plain(each[key]) and each[key] == defaults.get(key))
        return next(itertools.chain(at_default, groups, optimizer.param_groups))

    def read(key: str) -> Any:
        return usual_group(key)[key]

    def write(key: str, value: Any) -> None:
        """Changes a setting in all groups but those that were given a value of their own."""
        usual = usual_group(key)
        old = usual[key]
        for group in optimizer.param_groups:
            own = tuple(group.get(OWN_SETTINGS, ()))
            if group is usual or (key not in own and group.get(key) == old):
                group[key] = value
            elif key not in own:
                group[OWN_SETTINGS] = (*own, key)

    clips = {f"clip_{name}": Entry.attribute(clipping, name, Positive | None) for name in ("norm", "value")}
    for entry in clips.values():
        entry.labels = _setting_tags
    return {
        "self": Entry.constant(optimizer),
        "lr": Entry(rates.base, rates.set_base, NonNegative, _setting_tags),
        "current_lr": Entry(lambda: rates.group(0).current, clock="step"),
        **clips,
        **_setting_entries(optimizer.param_groups[0], read, write, tuple),
        "groups": _Groups(optimizer, rates),
    }


def _setting_tags() -> tuple[str]:
    return ("setting",)


def _setting_entries(
    group: dict[str, Any], read: Callable[[str], Any], write: Callable[[str, Any], None], labels: Any
) -> dict[str, Entry]:
    """Returns an entry for each plain setting of a parameter group."""
    return {
        key: Entry(
            functools.partial(read, key),
            None if key in _READ_ONLY else functools.partial(write, key),
            _KINDS.get(key) or kind_like(value),
            labels,
        )
        for key, value in group.items()
        if key not in _NOT_SETTINGS and is_plain(value)
    }


class _Groups(Branch):
    """The branch `optimizer.groups`. A group without a name goes by its position, or by "default" if it is alone."""

    def __init__(self, optimizer: Optimizer, rates: LearningRates) -> None:
        self._optimizer = optimizer
        self._rates = rates

    def get(self) -> Any:
        return dict(zip(self.names(), self._optimizer.param_groups, strict=True))

    def names(self) -> Iterable[str]:
        groups = self._optimizer.param_groups
        return [str(group.get("name", index if len(groups) > 1 else "default")) for index, group in enumerate(groups)]

    def child(self, name: str) -> tuple[RegistryNode, Link | None] | None:
        names = list(self.names())
        if name not in names:
            return None
        link = (vars(self._optimizer), "param_groups", self._optimizer.param_groups)
        return DictBranch(self._entries(names.index(name))), link

    def _entries(self, index: int) -> dict[str, Any]:
        optimizer = self._optimizer
        rates = self._rates

        def read(key: str) -> Any:
            return optimizer.param_groups[index][key]

        def write(key: str, value: Any) -> None:
            optimizer.param_groups[index][key] = value

        set_scale = functools.partial(rates.set_scale, index)
        set_scheduled = functools.partial(rates.set_scheduled, index)
        return {
            "lr_scale": Entry(lambda: rates.group(index).scale, set_scale, NonNegative, _setting_tags),
            "current_lr": Entry(lambda: rates.group(index).current, clock="step"),
            "scheduled": Entry(lambda: rates.group(index).scheduled, set_scheduled, tuple[float, float] | None),
            **_setting_entries(optimizer.param_groups[index], read, write, _setting_tags),
        }
