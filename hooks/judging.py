"""Hooks that look at the finished model: its best threshold, and the columns that it relies on."""

import itertools
import json
from collections.abc import Iterable
from contextlib import closing
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from trainer import Hook, Registry, UsageError, checked, logger, permutation_importance
from trainer.hooks.signals import is_signalled


class Threshold(Hook):
    """When the run ends, it finds the probability above which the positive class is best predicted on the set `on`.

    That is `run.threshold`, which the final scores and the saved model's labels follow.
    """

    state_id = "Threshold"
    every = "stop"
    always = ("start", "resume")
    priority = 60  # after the final weights are chosen
    writes = ("run.threshold",)

    @checked
    def __init__(self, goal: Literal["f1", "accuracy", "balanced_accuracy"] = "f1", on: str = "validation") -> None:
        self._goal, self._on = goal, on
        self.reads = (f"data.{on}.self",)

    @property
    def on(self) -> str:
        return self._on

    def invoke(self, registry: Registry) -> None:
        if is_signalled(registry):
            return
        is_check = not {"start", "resume"}.isdisjoint(registry["run.due"])
        registry["run.threshold"] = None
        with closing(registry["run.evaluate"](registry["network.self"], registry[f"data.{self._on}.self"])) as batches:
            cut = self.best_for(itertools.islice(batches, 1 if is_check else None))
        if not is_check:
            registry["run.threshold"] = cut
            logger.info(f"the threshold is {cut:.3g}, which gives the best {self._goal} on {self._on}")

    def best_for(self, batches: Iterable[Any]) -> float:
        """Returns the best threshold for some batches of `run.evaluate`."""
        rows = []
        for batch in batches:
            shares = batch.predictions(batch.class_axis).reshape(len(batch.targets), -1)
            if (batch.link, shares.shape[1]) not in (("sigmoid", 1), ("softmax", 2), ("exp", 2)):
                raise UsageError("a threshold is for a classifier with two labels; remove this hook")
            labels, weights = batch.targets.reshape(len(shares), -1)[:, -1], batch.sample_weights
            weights = torch.ones_like(labels) if weights is None else weights
            rows.append(torch.stack([each.cpu().double() for each in (shares[:, -1], labels > 0.5, weights)], 1))
        return self._best(*torch.cat(rows).T) if rows else 0.5

    def _best(self, shares: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> float:
        levels, place = shares.unique(return_inverse=True)
        # The weight of each class below each level, and below no level at all.
        missed, refused = (
            torch.zeros(len(levels) + 1, dtype=torch.float64).index_add_(0, place + 1, weights * side).cumsum(0)
            for side in (labels, 1 - labels)
        )
        positives, negatives = missed[-1], refused[-1]
        hits, alarms = positives - missed, negatives - refused
        scores = {
            "f1": 2 * hits / (2 * hits + missed + alarms),
            "accuracy": hits + refused,
            "balanced_accuracy": hits / positives + refused / negatives,
        }[self._goal].nan_to_num()
        edges = torch.cat([levels.new_zeros(1), levels, levels.new_ones(1)])
        cuts = (edges[:-1] + edges[1:]) / 2
        return float(min(cuts[scores == scores.max()], key=lambda cut: abs(cut - 0.5)))


class Importance(Hook):
    """When the run ends, it writes `permutation_importance` to importance.json, and logs the first few."""

    state_id = "Importance"
    every = "finish"
    always = ("start",)

    @checked
    def __init__(self, on: str = "validation", repeats: PositiveInt = 3) -> None:
        self._on, self.repeats = on, repeats
        self.reads = (f"data.{on}.self",)

    def invoke(self, registry: Registry) -> None:
        is_check = "start" in registry["run.due"]
        if is_signalled(registry) or not (
            found := permutation_importance(registry, self._on, self.repeats * (not is_check))
        ):
            return
        logger.info(
            "the loss rises most without " + ", ".join(f"{name} ({found[name]:.3g})" for name in list(found)[:5])
        )
        if files := registry["run.files"]:
            with files.writing("importance.json") as path:
                path.write_text(json.dumps(found, indent=2) + "\n")
