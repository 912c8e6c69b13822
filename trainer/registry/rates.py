"""The learning rates of a torch optimizer, as a base rate and the factors on it."""

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer


@dataclass
class GroupRate:
    scale: float
    scaled: float  # base rate times scale, kept apart so that a rate given directly stays exact
    current: float  # what we last saw or put in the optimizer
    scheduled: tuple[float, float] | None = None  # a torch scheduler's rate, and its initial one
    has_scheduler: bool = True  # false until a torch scheduler has given the group an `initial_lr`

    def before_factor(self) -> float:
        if self.scheduled is None:
            return self.scaled
        now, initial = self.scheduled
        return now * (self.scaled / initial) if initial else now


class LearningRates:
    """The rate in force in a group is base rate x its scale x the schedule's factor.

    A write straight to `param_groups`, as from a user's own code, is taken as a new base rate.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._factor = 1.0
        self._groups: list[GroupRate] = []
        first = optimizer.param_groups[0]
        self._base = float(first.get("initial_lr", first.get("lr", 0.0)))
        self._adopt()

    def _adopt(self) -> None:
        groups = self._optimizer.param_groups
        if len(groups) == 1 == len(self._groups) and groups[0].get("lr") == self._groups[0].current:
            return  # the usual case, and one that hooks meet on every step
        for group in groups[len(self._groups) :]:
            current = float(group.get("lr", 0.0))
            rate, scale = float(group.get("initial_lr", current)), group.pop("lr_scale", 1)
            scale_of_base = rate / self._base if self._base else 1.0
            scheduled = (current, rate) if current != rate else None
            self._groups.append(
                GroupRate(scale_of_base * scale, rate * scale, current, scheduled, "initial_lr" in group)
            )
            self._write(group, self._groups[-1])
        for group, mine in zip(groups, self._groups, strict=False):
            if (seen := group.get("lr", 0.0)) != mine.current:
                if mine.scheduled is None and not mine.has_scheduler and "initial_lr" in group:
                    # A torch scheduler was made after the run, and has set its first rate.
                    mine.scaled, mine.has_scheduler = float(group["initial_lr"]), True
                    mine.scheduled = (float(seen), mine.scaled)
                else:
                    mine.scaled = float(seen) / (mine.current / mine.scaled if mine.current else 1)
                mine.current = float(seen)
                first = self._groups[0]
                self._base = first.scaled / first.scale if first.scale else self._base
                for each in self._groups if self._base else ():
                    each.scale = each.scaled / self._base

    def _write(self, group: dict[str, Any], mine: GroupRate) -> None:
        if (rate := mine.before_factor() * self._factor) != mine.current:
            group["lr"] = mine.current = rate

    def _write_all(self) -> None:
        for group, mine in zip(self._optimizer.param_groups, self._groups, strict=False):
            self._write(group, mine)

    def base(self) -> float:
        self._adopt()
        return self._base

    def group(self, index: int) -> GroupRate:
        self._adopt()
        return self._groups[index]

    def before_factor(self) -> list[float]:
        self._adopt()
        return [group.before_factor() for group in self._groups]

    def set_factor(self, factor: float) -> None:
        self._adopt()
        self._factor = factor
        self._write_all()

    def set_base(self, base: float) -> None:
        self._adopt()
        self._base = base
        for group in self._groups:
            group.scaled = base * group.scale
        self._write_all()

    def set_scale(self, index: int, scale: float) -> None:
        group = self.group(index)
        group.scale, group.scaled = scale, self._base * scale
        self._write_all()

    def set_scheduled(self, index: int, scheduled: tuple[float, float] | None) -> None:
        self.group(index).scheduled = scheduled
        self._write_all()

    def state_dict(self) -> dict[str, Any]:
        self._adopt()
        groups = [
            {"scale": g.scale, "rate": g.scaled, "written": g.current, "scheduled": g.scheduled} for g in self._groups
        ]
        return {"base": self._base, "groups": groups}

    def restore(self, state: dict[str, Any]) -> None:
        """Goes back to an earlier `state_dict`, and puts its rates in force."""
        for group, saved in zip(self._optimizer.param_groups, state["groups"], strict=False):
            group["lr"] = saved["written"]
        self.load_state_dict(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """To follow the optimizer's own `load_state_dict`."""
        self._base = state["base"]
        self._groups = [GroupRate(g["scale"], g["rate"], g["written"], g["scheduled"]) for g in state["groups"]]
