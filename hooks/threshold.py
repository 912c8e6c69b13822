"""The hook that chooses the decision threshold of a binary classifier."""

import itertools
from collections.abc import Iterable
from contextlib import closing
from typing import Literal

import torch

from trainer import Hook, Registry, UsageError, checked, keys, logger
from trainer.hooks import priorities
from trainer.hooks.signals import is_signalled


class Threshold(Hook):
    """Finds, when the run ends, the probability above which the positive class is best predicted on the set `on`.

    That is `run.threshold`, which the final scores and the saved model's labels follow.
    """

    state_id = "Threshold"
    every = "stop"
    always = ("start", "resume")
    priority = priorities.THRESHOLD
    writes = ("run.threshold",)

    @checked
    def __init__(self, goal: Literal["f1", "accuracy", "balanced_accuracy"] = "f1", on: str = "validation") -> None:
        self._goal = goal
        self._on = on
        self.reads = (f"data.{on}.self",)

    @property
    def on(self) -> str:
        return self._on

    def invoke(self, registry: Registry) -> None:
        if is_signalled(registry):
            return
        # Before training, one batch shows whether the network is a binary classifier.
        is_dry_run = not {"start", "resume"}.isdisjoint(registry[keys.DUE])
        registry[keys.THRESHOLD] = None
        with closing(registry[keys.EVALUATE](registry[keys.NETWORK], registry[keys.data(self._on)])) as batches:
            threshold = self.best_for(itertools.islice(batches, 1 if is_dry_run else None))
        if not is_dry_run:
            registry[keys.THRESHOLD] = threshold
            logger.info(f"the threshold is {threshold:.3g}, which gives the best {self._goal} on {self._on}")

    def best_for(self, batches: Iterable[keys.BatchToScore]) -> float:
        """Returns the best threshold for some batches of `run.evaluate`."""
        rows = []
        for batch in batches:
            probabilities = batch.predictions(batch.class_axis).reshape(len(batch.targets), -1)
            if (batch.link, probabilities.shape[1]) not in (("sigmoid", 1), ("softmax", 2), ("exp", 2)):
                raise UsageError("a threshold is for a classifier with two labels; remove this hook")
            labels = batch.targets.reshape(len(probabilities), -1)[:, -1]
            weights = torch.ones_like(labels) if batch.sample_weights is None else batch.sample_weights
            columns = (probabilities[:, -1], labels > 0.5, weights)
            rows.append(torch.stack([column.cpu().double() for column in columns], 1))
        return self._search(*torch.cat(rows).T) if rows else 0.5

    def _search(self, probabilities: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> float:
        """Tries a threshold between each two distinct probabilities. Of equally good ones, the nearest to 0.5 wins."""
        levels, level_of_row = probabilities.unique(return_inverse=True)

        def weight_below_each_threshold(is_in_class: torch.Tensor) -> torch.Tensor:
            totals = torch.zeros(len(levels) + 1, dtype=torch.float64)
            return totals.index_add_(0, level_of_row + 1, weights * is_in_class).cumsum(0)

        false_negatives = weight_below_each_threshold(labels)
        true_negatives = weight_below_each_threshold(1 - labels)
        positives = false_negatives[-1]
        negatives = true_negatives[-1]
        true_positives = positives - false_negatives
        false_positives = negatives - true_negatives
        scores = {
            "f1": 2 * true_positives / (2 * true_positives + false_negatives + false_positives),
            "accuracy": true_positives + true_negatives,
            "balanced_accuracy": true_positives / positives + true_negatives / negatives,
        }[self._goal].nan_to_num()
        edges = torch.cat([levels.new_zeros(1), levels, levels.new_ones(1)])
        thresholds = (edges[:-1] + edges[1:]) / 2
        return float(min(thresholds[scores == scores.max()], key=lambda threshold: abs(threshold - 0.5)))
