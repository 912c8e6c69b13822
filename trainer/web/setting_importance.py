"""Estimates which of a sweep's settings mattered, from the trials that it has made.

A smooth model of one setting at a time, added up, predicts each trial's rank from the other trials. A setting matters
by as much as those predictions get worse without it. A search that narrows all the settings at once makes each of them
go with the score, so looking at one setting alone would not do.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.storage.trials import Trial

_FEWEST_TRIALS = 10
_MOST_TRIALS = 300  # of a larger sweep, at even distances
_SMOOTHNESS = 0.4  # as a share of a setting's values
_NOISE = 0.2
Array = NDArray[np.float64]


def setting_importance(trials: Sequence[Trial], mode: str) -> list[dict[str, Any]] | None:
    """Returns each setting's `share` of the variation in rank, with its standard `error`, the largest first.

    It returns None if too few trials have ended, and for a population, whose scores rise with each round.
    """
    ended = [each for each in trials if each.state != "running" and not each.lineage]
    if len(ended) < _FEWEST_TRIALS:
        return None
    ended = ended[:: -(-len(ended) // _MOST_TRIALS)]
    # A pruned trial was behind the complete ones, and a failed one is the worst.
    places = [(("complete", "pruned", "failed").index(each.state), each.score or 0) for each in ended]
    ranks = _ranks([(state, score if mode == "min" else -score) for state, score in places])
    if not ranks.std():
        return None
    ranks = (ranks - ranks.mean()) / ranks.std()
    keys = dict.fromkeys(key for each in ended for key in each.settings)
    kernels = {key: _similarity([each.settings.get(key) for each in ended]) for key in keys}
    total = sum(kernels.values(), np.ones((len(ended), len(ended))))
    errors = _left_out_errors(total, ranks)
    rows = []
    for key, kernel in kernels.items():
        rises = _left_out_errors(total - kernel, ranks) - errors
        share = float(np.clip(rises.mean(), 0, 1))
        rows.append({"key": key, "share": share, "error": float(rises.std(ddof=1) / len(rises) ** 0.5)})
    return sorted(rows, key=lambda row: -row["share"])


def _ranks(values: Sequence[Any]) -> Array:
    """Returns each value's rank, from 0 to 1. Equal values get the middle of the ranks that they share."""
    return np.array([sum((other < each) + (other == each) / 2 for other in values) / len(values) for each in values])


def _similarity(values: list[Any]) -> Array:
    if all(isinstance(each, int | float) for each in values):
        ranks = _ranks(values)
        return np.exp(-(((ranks[:, None] - ranks) / _SMOOTHNESS) ** 2))
    texts = np.array([json.dumps(each, default=str) for each in values])
    return np.asarray(texts[:, None] == texts, float)


def _left_out_errors(kernel: Array, targets: Array) -> Array:
    """Returns the squared error for each target of a kernel ridge regression on all the others."""
    inverse = np.linalg.inv(kernel + _NOISE * np.eye(len(targets)))
    return np.asarray((inverse @ targets / inverse.diagonal()) ** 2)
