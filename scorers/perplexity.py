"""A language model's perplexity."""

import math
from typing import Any

import torch
from torch.nn import functional

from trainer.core.containers import main_output
from trainer.core.errors import UsageError
from trainer.scorers.class_batch import as_class_batch
from trainer.scorers.scorer import SummingScorer


class Perplexity(SummingScorer):
    """Scores e to the power of the mean cross-entropy of the counted tokens. It takes logits or log-probabilities."""

    raw = True

    def __init__(self) -> None:
        self.reset()

    def update(self, predictions: Any, targets: Any) -> None:
        logits = main_output(predictions)
        if logits is None or logits.ndim < 2:
            raise UsageError("perplexity needs outputs with a logit for each token of the vocabulary")
        batch = as_class_batch(logits, targets, self)
        losses = functional.cross_entropy(batch.predictions.float(), batch.labels, reduction="none")
        # On an accelerator the ignored tokens stay in the batch, with the weight 0 and a loss that may be infinite.
        weighted = torch.where(batch.weights == 0, 0, losses.double() * batch.weights)
        self._add(loss=weighted.sum(), count=batch.weights.sum())

    def compute(self) -> float:
        return float((self._totals["loss"] / self._totals["count"]).exp()) if self._totals else math.nan
