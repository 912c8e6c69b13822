"""Collects what `self.log` is given, and reduces it over an epoch as Lightning does.

An epoch's totals are tensors that change in place. So they are a part of a recorded step, and a replay keeps them too.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.distributed.workers import Workers
from trainer.native.recording.recorder import unrecorded
from trainer.native.tracing.trace import ignore_module

ignore_module(__name__)

_STARTS = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}
_TAKEN_UNDER_TRAIN = ("loss", "losses", "epoch_loss", "outputs", "logits", "targets", "weight")


class LoggingFrom:
    """Tells `self.log`, inside the block, which method calls it. That decides its defaults."""

    def __init__(self, module: Any, method: str) -> None:
        self._fields = vars(module)
        self._method = method

    def __enter__(self) -> None:
        self._outer = self._fields["_current_fx_name"]
        self._fields["_current_fx_name"] = self._method

    def __exit__(self, *exception: object) -> None:
        self._fields["_current_fx_name"] = self._outer


@dataclass
class Series:
    """The values that one method logs under one name."""

    method: str
    name: str
    suffix: str  # It tells the loaders apart, if there are several.
    on_step: bool
    on_epoch: bool
    reduction: str
    is_shared: bool  # whether it is reduced over the workers
    metric: str | None  # the path of a torchmetrics object in the module, which then keeps the totals
    totals: list[Tensor] = field(default_factory=list)  # the reduced values, and their weight
    has_metric_values: bool = False

    def names(self, ending: str) -> list[str]:
        """Returns its names among `callback_metrics`. Loggers get the last."""
        both = [f"{self.name}_{ending}{self.suffix}"] if self.on_step and self.on_epoch else []
        return [self.name + self.suffix, *both]


@dataclass
class _Context:
    """What changes between calls. A trace does not look into it, since only this file's code does."""

    batch: Any = None
    loader: int | None = None
    is_counted: bool = True  # False while a step is only being tried
    latest: dict[str, Tensor] = field(default_factory=dict)  # by key, the step values that have not been taken yet
    step_names: dict[str, list[str]] = field(default_factory=dict)  # of each of those keys
    series: dict[tuple[str, str], Series] = field(default_factory=dict)
    owners: dict[str, str] = field(default_factory=dict)  # the logged name behind each key
    on_closing_value: Callable[[Series], None] | None = None


class LoggedValues:
    """Those of one stage. It takes the place of Lightning's result collection, which `LightningModule.log` calls."""

    def __init__(self, is_training: bool, batch_size_of: Callable[[Any], int]) -> None:
        self.context = _Context()
        self._is_training = is_training
        self._batch_size_of = batch_size_of
        self.metric_calls = 0  # A trace sees it change, so a step that logs a metric object is never replayed.

    def key(self, name: str) -> str:
        """Returns what a logged name is in the registry, where it is one part of a key."""
        key = re.sub(r"[^\w-]+", "_", name)
        if self._is_training and (key in _TAKEN_UNDER_TRAIN or not key.replace("-", "_").isidentifier()):
            key = f"logged_{key}"
        if self.context.owners.setdefault(key, name) != name:
            raise UsageError(f"{name!r} and {self.context.owners[key]!r} would both be logged as {key}; rename one")
        return key

    def begin_batch(self, batch: Any, loader: int | None = None, *, is_counted: bool = True) -> None:
        self.context.batch = batch
        self.context.loader = loader
        self.context.is_counted = is_counted

    def take_step_values(self) -> dict[str, Tensor]:
        latest = self.context.latest
        self.context.latest = {}
        return latest

    def log(self, method: str, name: str, value: Any, **options: Any) -> None:
        context = self.context
        series = self._series_for(method, name, options)
        if series.metric:
            self.metric_calls += 1
            series.has_metric_values |= context.is_counted
            value = value._forward_cache
        elif context.is_counted and (series.on_epoch or not self._is_training):
            self._add(series, value, options["batch_size"])
        if series.on_step and self._is_training and isinstance(value, Tensor):
            if value.numel() != 1:
                raise UsageError(f"the metric {name!r} has several values; log each under a name of its own")
            context.latest[key := self.key(name)] = value.detach()
            context.step_names[key] = series.names("step")
        if context.on_closing_value:
            context.on_closing_value(series)

    def _series_for(self, method: str, name: str, options: dict[str, Any]) -> Series:
        loader = self.context.loader
        suffix = f"/dataloader_idx_{loader}" if loader is not None and options["add_dataloader_idx"] else ""
        reduction = str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower().replace("avg", "mean")
        if reduction not in _STARTS:
            raise UsageError(f"self.log({name!r}) has reduce_fx = {reduction}; use mean, sum, min, max or a metric")
        flags = (bool(options["on_step"]), bool(options["on_epoch"]))
        if not any(flags):
            raise UsageError(f"self.log({name!r}) would log nothing; set on_step or on_epoch")
        is_shared = (method.endswith("_step") or options["sync_dist"]) and not options["rank_zero_only"]
        new = Series(method, name, suffix, *flags, reduction, is_shared, options["metric_attribute"])
        series = self.context.series.setdefault((method, name + suffix), new)
        if (series.on_step, series.on_epoch, series.reduction, series.metric) != (*flags, reduction, new.metric):
            raise UsageError(f"{method} logs {name!r} twice with different arguments; give one another name")
        return series

    def _add(self, series: Series, value: Tensor, batch_size: Any) -> None:
        if not series.totals:
            with unrecorded(), torch.inference_mode(False):
                dtype = torch.promote_types(value.dtype, torch.float32)  # as in Lightning
                series.totals = [
                    torch.full((), start, dtype=dtype, device=value.device) for start in (_STARTS[series.reduction], 0)
                ]
        total, weight = series.totals
        value = value.to(total)
        if series.reduction != "mean" or (batch_size is None and self.context.batch is None):
            batch_size = 1
        elif batch_size is None:
            with unrecorded():  # It follows from the batch's shapes.
                batch_size = self._batch_size_of(self.context.batch)
        if series.reduction in ("mean", "sum"):
            total.add_(value * batch_size)
        else:
            total.copy_(torch.maximum(total, value) if series.reduction == "max" else torch.minimum(total, value))
        weight.add_(batch_size)

    def reset(self, **_: Any) -> None:
        """Does nothing. `LightningModule.log` may call it, and `clear` does the work at each epoch's end."""

    # At an epoch's end.

    def epoch_value(self, series: Series, module: Any, others: list[list[float]] | None = None) -> Tensor | None:
        """Returns the series' value so far. `others` are the totals of all workers, in place of this one's."""
        if series.metric:
            if not (series.has_metric_values and series.on_epoch):
                return None
            value = module.get_submodule(series.metric).compute()
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise UsageError(f"the metric {series.name!r} has several values; log each under a name of its own")
            return value.detach().clone().reshape(())
        totals = [each for each in others or [[each.item() for each in series.totals]] if each and each[1]]
        if not totals:
            return None
        values, weights = zip(*totals, strict=True)
        if series.reduction in ("mean", "sum"):
            return torch.tensor(sum(values) / (sum(weights) if series.reduction == "mean" else 1))
        return torch.tensor(max(values) if series.reduction == "max" else min(values))

    def epoch_values(self, module: Any, workers: Workers, skip: list[Series]) -> list[tuple[Series, Tensor]]:
        """Returns the value of each series that has one, apart from those to `skip`. All workers must call it."""
        skipped = set(map(id, skip))
        own = {key: each for key, each in self.context.series.items() if id(each) not in skipped}
        shared = {key: [total.item() for total in each.totals] for key, each in own.items() if each.is_shared}
        by_worker = workers.gather(shared)
        found = []
        for key, series in own.items():
            others = [each.get(key, []) for each in by_worker] if series.is_shared else None
            if (value := self.epoch_value(series, module, others)) is not None:
                found.append((series, value))
        return found

    def clear(self, module: Any) -> None:
        for series in self.context.series.values():
            if series.metric and series.has_metric_values:
                module.get_submodule(series.metric).reset()
            series.has_metric_values = False
            for total, start in zip(series.totals, (_STARTS[series.reduction], 0), strict=False):
                total.fill_(start)
        self.begin_batch(None)

    def state_dict(self) -> dict[str, Any]:
        return {"series": [vars(each) for each in self.context.series.values()], "names": self.context.step_names}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        """Recorded steps refer to the totals that there are, so those are filled in place."""
        for series in self.context.series.values():
            series.has_metric_values = False
            for total, start in zip(series.totals, (_STARTS[series.reduction], 0), strict=False):
                total.fill_(start)
        for fields in state["series"]:
            saved = Series(**fields)
            saved.totals = [each.to(device, copy=True) for each in saved.totals]
            series = self.context.series.setdefault((saved.method, saved.name + saved.suffix), saved)
            series.has_metric_values = saved.has_metric_values
            series.totals = series.totals or saved.totals
            for total, value in zip(series.totals, saved.totals, strict=False):
                total.copy_(value)
        self.context.step_names |= state["names"]
