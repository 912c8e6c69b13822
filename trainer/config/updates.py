"""Turns the `Trainer`'s optimizers and losses, one or several, into the updates of a step."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from trainer.config.schedules import as_schedule
from trainer.core.arguments import Positive, validated
from trainer.core.errors import UsageError, error_context
from trainer.core.names import check_name, suggestion
from trainer.engines.step import Update
from trainer.networks.loss_result import RESERVED_PART_NAMES
from trainer.networks.objective import BatchLoss, Objective
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.scheduling.hook import Hook

SETTINGS = ("loss", "every", "after", "until", "schedule", "clip_norm", "clip_value")


@dataclass
class UpdatePlan:
    """A step's updates, and the hooks that step their torch schedulers, by the hooks' names."""

    updates: list[Update]
    schedulers: dict[str, Hook]


def takes_whole_batches(losses: Mapping[str, Any]) -> bool:
    """True if the losses are all a `BatchLoss`. Raises if only some are."""
    kinds = {isinstance(loss, BatchLoss) for loss in losses.values()}
    if len(kinds) > 1:
        raise UsageError("the losses share their batches, so either all are a BatchLoss or none is")
    return True in kinds


def named_losses(loss: Any) -> dict[str, Any]:
    """Returns the losses by name. A single loss has the empty name."""
    if not isinstance(loss, Mapping):
        return {"": loss}
    for name in loss:
        if check_name(name, "a loss") in RESERVED_PART_NAMES:
            raise UsageError(f"train.{name} means something else; give the loss {name} another name")
    return dict(loss)


def _argument_for(value: Any, name: str, optimizer: Optimizer, tables: Mapping[str, Any]) -> Any:
    """Returns what one optimizer gets of a `Trainer` argument such as `schedule` or `clip_norm`.

    An argument holds for every optimizer, unless it is a dict by their names or a scheduler of one of them.
    """
    if isinstance(value, Mapping) and "type" not in value and list(tables) != ["default"]:
        if unknown := [key for key in value if key not in tables]:
            raise UsageError(f"there is no optimizer {unknown[0]!r}; {suggestion(str(unknown[0]), tables)}")
        return value.get(name)
    owner = getattr(getattr(value, "_scheduler", value), "optimizer", optimizer)
    belongs_to_another = owner is not optimizer and any(owner is table["optimizer"] for table in tables.values())
    return None if belongs_to_another else value


def _optimizer_tables(optimizer: Any) -> dict[str, dict[str, Any]]:
    """Returns a table for each optimizer by name, with the object under `optimizer` and its settings beside it."""
    named = optimizer if isinstance(optimizer, Mapping) and optimizer else {"default": optimizer}
    tables = {}
    for name, given in named.items():
        table = dict(given) if isinstance(given, Mapping) else {"optimizer": given}
        tables[check_name(name, "an optimizer")] = table
        if not isinstance(table.get("optimizer"), Optimizer):
            found = type(table.get("optimizer")).__name__
            raise UsageError(
                f"a Trainer needs a torch optimizer, or a dict of them by name, not {found}. If that only sets the "
                "rate of one that it wraps, give the inner one, and the rule as schedule="
            )
        if unknown := [key for key in table if key not in ("optimizer", *SETTINGS)]:
            raise UsageError(f"optimizer {name}: unknown key {unknown[0]!r}; {suggestion(unknown[0], SETTINGS)}")
    if len({id(table["optimizer"]) for table in tables.values()}) < len(tables):
        raise UsageError("one optimizer is given under two names; make one for each")
    return tables


def plan_updates(optimizer: Any, losses: Mapping[str, Any], link: Any, **common: Any) -> UpdatePlan:
    """Makes one update for each loss, from the optimizers that follow it, in the order of their first optimizers."""
    tables = _optimizer_tables(optimizer)
    groups: dict[str, list[ScheduledOptimizer]] = {}  # The keys are the names of the losses.
    plan = UpdatePlan([], {})
    for name, table in tables.items():
        with error_context(f"optimizer {name}") if len(tables) > 1 else nullcontext():
            table = {
                key: _argument_for(value, name, table["optimizer"], tables) for key, value in common.items()
            } | table
            with error_context("schedule"):
                factors, scheduler = as_schedule(table["schedule"], table["optimizer"])
            scheduled = ScheduledOptimizer(table["optimizer"], factors, name)
            scheduled.set_every(table.get("every", "1 step"))
            scheduled.phase.set("after", table.get("after"))
            scheduled.phase.set("until", table.get("until"))
            for kind in ("norm", "value"):
                setattr(scheduled.clipping, kind, validated(f"clip_{kind}", table[f"clip_{kind}"], Positive | None))
            loss = table.get("loss", "" if "" in losses else name)
            if loss not in losses:
                raise UsageError(f"there is no loss {loss!r} for it; {suggestion(str(loss), filter(None, losses))}")
        groups.setdefault(loss, []).append(scheduled)
        if scheduler:
            plan.schedulers["schedule" if len(tables) == 1 else f"schedule_{name}"] = scheduler
    if idle := [name for name in losses if name not in groups]:
        raise UsageError(f"no optimizer follows the loss {idle[0]}; give it one, or remove it")
    for name, optimizers in groups.items():
        loss_link = link.get(name) if isinstance(link, Mapping) else link
        plan.updates.append(Update(Objective(losses[name], loss_link), tuple(optimizers), name))
    return plan
