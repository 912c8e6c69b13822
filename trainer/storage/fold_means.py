"""Pools what several folds have measured. The commands and the page both use it, so it does not import torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.registry.formatting import plain_values

STD = "folds.std."  # In a summary, this comes before the key of a score's standard deviation over the folds.
ENSEMBLE = "folds.model."  # And this comes before the key of a score of the folds as one model.


def mean_scores(summaries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the mean of each number in the folds' summaries, and the standard deviation of each score."""
    means, stds = {}, {}
    for key in summaries[0] if summaries else ():
        if not key.startswith(("scores.", "shared.", "train.")):
            continue
        try:
            values = np.array([each.get(key) for each in summaries], dtype=float)  # None becomes NaN.
        except (ValueError, TypeError):
            continue
        means[key] = values.mean(0).tolist()
        if values.ndim == 1 and len(values) > 1 and key.startswith("scores."):
            stds[STD + key] = float(values.std(ddof=1))
    return plain_values(means | stds)


def mean_importance(per_fold: Sequence[Mapping[str, Any]]) -> dict[str, tuple[float, float | None]]:
    """Returns each column's mean importance, highest first, with its standard deviation over all the shuffles.

    A fold gives each column one number, or a list with one for each shuffle.
    """
    found = {}
    for name in dict.fromkeys(name for fold in per_fold for name in fold):
        rises = np.hstack([fold[name] for fold in per_fold if name in fold]).astype(float)
        found[name] = (float(rises.mean()), float(rises.std(ddof=1)) if len(rises) > 1 else None)
    return dict(sorted(found.items(), key=lambda item: -item[1][0]))
