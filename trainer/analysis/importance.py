"""Permutation importance, by the columns of the table as the user gave it."""

from contextlib import closing

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.randomness import generator
from trainer.data.sets import Arrays
from trainer.registry.tree import Registry

_MOST_ROWS = 10_000


def permutation_importance(registry: Registry, on: str = "validation", repeats: int = 3) -> dict[str, float]:
    """How much a run's loss on the set `on` rises when a column is shuffled, largest first.

    All the features that were made of a column are shuffled together. With no `repeats`, it only checks that it could.
    """
    data, pipeline = registry[f"data.{on}.self"], registry["preprocess.self"]
    if not (isinstance(data, Arrays) and isinstance(data.inputs, Tensor) and data.inputs.ndim == 2):
        raise UsageError(
            f"importance needs a table, or an array with a column for each feature, and data.{on} is neither"
        )
    if pipeline.schema and not pipeline.made_of:
        raise UsageError("the preprocessing rearranges the table's columns, so they cannot be shuffled one by one")
    features: dict[str, list[int]] = {}
    for position, name in enumerate(pipeline.made_of or map(str, range(data.inputs.shape[1]))):
        features.setdefault(name, []).append(position)
    random = generator(registry["run.seed"], "importance")
    rows = data.take(torch.randperm(data.size, generator=random)[:_MOST_ROWS])

    def loss(inputs: Tensor) -> float:
        (shuffled := Arrays(inputs, rows.targets)).spec, shuffled.device = data.spec, data.device
        with closing(registry["run.evaluate"](registry["network.self"], shuffled)) as batches:
            sums = torch.tensor(
                [[float(batch.loss), float(batch.weight)] for batch in batches], dtype=torch.float64
            ).sum(0)
        return float(sums[0] / sums[1])

    if not repeats:
        return {}
    plain, found = loss(rows.inputs), dict.fromkeys(features, 0.0)
    for _ in range(repeats):
        order = torch.randperm(rows.rows, generator=random).to(data.device)
        for name, positions in features.items():
            (inputs := rows.inputs.clone())[:, positions] = rows.inputs[:, positions][order]
            found[name] += (loss(inputs) - plain) / repeats
    return dict(sorted(found.items(), key=lambda item: -item[1]))
