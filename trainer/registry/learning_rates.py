"""The learning rates of a torch optimizer, as a base rate and the factors on it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer


@dataclass
class GroupRate:
    """The parts of one parameter group's learning rate."""

    scale: float
    scaled: float  # base rate times scale, kept apart so that a rate given directly stays exact
    current: float  # what we last saw or put in the optimizer
    scheduled: tuple[float, float] | None = None  # a torch scheduler's rate, and its initial one
    has_scheduler: bool = True  # false until a torch scheduler has given the group an `initial_lr`

    def before_factor(self) -> float:
        """Returns the rate with a torch scheduler's effect, but without the factor of our own schedule."""
        if self.scheduled is None:
            return self.scaled
        now, initial = self.scheduled
        return now * (self.scaled / initial) if initial else now


class LearningRates:
    """Keeps each group's rate at the base rate, times the group's scale, times the schedule's factor.

    A write straight to `param_groups`, as from a user's own code, is taken as a new base rate, unless the run
    steps a torch scheduler.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._factor = 1.0
        # With this, such a write is taken as a scheduler's, so the next one replaces it and edits of the base stay.
        self.takes_writes_as_scheduled = False
        self._groups: list[GroupRate] = []
        first = optimizer.param_groups[0]
        self._base = float(first.get("initial_lr", first.get("lr", 0.0)))
        self._sync_from_optimizer()

    def _sync_from_optimizer(self) -> None:
        """Takes in the groups that were added to the optimizer, and the rates that were written straight to it."""
        groups = self._optimizer.param_groups
        if len(groups) == 1 == len(self._groups) and groups[0].get("lr") == self._groups[0].current:
            return  # This is the usual case, which hooks meet on every step.
        for group in groups[len(self._groups) :]:
            self._add_group(group)
        for group, rate in zip(groups, self._groups, strict=False):
            if group.get("lr", 0.0) != rate.current:
                self._take_outside_write(group, rate)

    def _add_group(self, group: dict[str, Any]) -> None:
        current = float(group.get("lr", 0.0))
        initial = float(group.get("initial_lr", current))
        lr_scale = group.pop("lr_scale", 1)
        scale_of_base = initial / self._base if self._base else 1.0
        rate = GroupRate(
            scale=scale_of_base * lr_scale,
            scaled=initial * lr_scale,
            current=current,
            scheduled=(current, initial) if current != initial else None,
            has_scheduler="initial_lr" in group,
        )
        self._groups.append(rate)
        self._write(group, rate)

    def _take_outside_write(self, group: dict[str, Any], rate: GroupRate) -> None:
        """Works out the base rate and the scales that explain a rate which other code has written."""
        written = float(group.get("lr", 0.0))
        if self.takes_writes_as_scheduled and rate.scaled:
            initial = rate.scheduled[1] if rate.scheduled else float(group.get("initial_lr", rate.scaled))
            rate.scheduled = (written / (rate.scaled / initial if initial else 1) / (self._factor or 1), initial)
            rate.current = written
            return
        if rate.scheduled is None and not rate.has_scheduler and "initial_lr" in group:
            # A torch scheduler was made after the run, and has set its first rate.
            rate.has_scheduler = True
            rate.scaled = float(group["initial_lr"])
            rate.scheduled = (written, rate.scaled)
        else:
            if rate.scheduled and not all(rate.scheduled):  # No base rate explains a write while that gives 0.
                rate.scheduled = None
            share = rate.scheduled[0] / rate.scheduled[1] if rate.scheduled else 1
            rate.scaled = written / (share * self._factor or 1)
        rate.current = written
        first = self._groups[0]
        if first.scale:
            self._base = first.scaled / first.scale
        if self._base:
            for each in self._groups:
                each.scale = each.scaled / self._base

    def _write(self, group: dict[str, Any], rate: GroupRate) -> None:
        lr = rate.before_factor() * self._factor
        if not math.isclose(lr, rate.current, rel_tol=1e-15):  # A rate that other code has written stays exact.
            group["lr"] = rate.current = lr

    def _write_all(self) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._groups, strict=False):
            self._write(group, rate)

    def base(self) -> float:
        self._sync_from_optimizer()
        return self._base

    def group(self, index: int) -> GroupRate:
        self._sync_from_optimizer()
        return self._groups[index]

    def before_factor(self) -> list[float]:
        self._sync_from_optimizer()
        return [group.before_factor() for group in self._groups]

    def set_factor(self, factor: float) -> None:
        self._sync_from_optimizer()
        self._factor = factor
        self._write_all()

    def set_base(self, base: float) -> None:
        self._sync_from_optimizer()
        self._base = base
        for group in self._groups:
            group.scaled = base * group.scale
        self._write_all()

    def set_scale(self, index: int, scale: float) -> None:
        group = self.group(index)
        group.scale = scale
        group.scaled = self._base * scale
        self._write_all()

    def set_scheduled(self, index: int, scheduled: tuple[float, float] | None) -> None:
        self.group(index).scheduled = scheduled
        self.takes_writes_as_scheduled |= scheduled is not None
        self._write_all()

    @contextmanager
    def as_scheduled(self) -> Iterator[None]:
        """Has a torch scheduler that is stepped inside the block see its own rates, without edits of the base."""
        self._sync_from_optimizer()
        pairs = list(zip(self._optimizer.param_groups, self._groups, strict=False))
        for group, rate in pairs:
            initial = float(group.get("initial_lr", rate.scaled))
            rate.scheduled = rate.scheduled or (initial, initial)
            group["lr"] = rate.scheduled[0]
        try:
            yield
        finally:
            for group, rate in pairs:
                assert rate.scheduled
                rate.scheduled = (float(group["lr"]), rate.scheduled[1])
                group["lr"] = rate.current
            self._write_all()

    def state_dict(self) -> dict[str, Any]:
        self._sync_from_optimizer()
        groups = [
            {"scale": group.scale, "rate": group.scaled, "written": group.current, "scheduled": group.scheduled}
            for group in self._groups
        ]
        return {"base": self._base, "groups": groups}

    def restore(self, state: dict[str, Any]) -> None:
        """Goes back to an earlier `state_dict`, and puts its rates in force."""
        for group, saved in zip(self._optimizer.param_groups, state["groups"], strict=False):
            group["lr"] = saved["written"]
        self.load_state_dict(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads the saved rates. Call it after the optimizer's own `load_state_dict`."""
        self._base = state["base"]
        self._groups = [
            GroupRate(group["scale"], group["rate"], group["written"], group["scheduled"]) for group in state["groups"]
        ]
