"""A language model's perplexity."""

import math
from typing import Any

from torch.nn import functional

from trainer.core.containers import main_output
from trainer.core.errors import UsageError
from trainer.scorers.labels import labelled
from trainer.scorers.scorer import Summing


class Perplexity(Summing):
    """e to the power of the mean cross-entropy of all counted tokens. It takes logits or log-probabilities."""

    raw = True

    def __init__(self) -> None:
        self.reset()

    def update(self, predictions: Any, targets: Any) -> None:
        if (logits := main_output(predictions)) is None or logits.ndim < 2:
            raise UsageError("perplexity needs outputs with a logit for each token of the vocabulary")
        batch = labelled(logits, targets, self)
        surprises = functional.cross_entropy(batch.rows.float(), batch.labels, reduction="none")
        self._add(surprise=surprises.double().sum(), count=batch.labels.new_tensor(len(surprises)))

    def compute(self) -> float:
        return float((self._totals["surprise"] / self._totals["count"]).exp()) if self._totals else math.nan
