"""Permutation importance for the columns of a table, as they were before preprocessing."""

from contextlib import closing
from statistics import fmean
from typing import Literal, overload

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.randomness import make_generator
from trainer.data.batching.datasets import ArrayData
from trainer.registry.tree import Registry

_MAX_ROWS = 10_000


@overload
def permutation_importance(registry: Registry, on: str = ..., repeats: int = ...) -> dict[str, float]: ...


@overload
def permutation_importance(
    registry: Registry, on: str = ..., repeats: int = ..., *, by_repeat: Literal[True]
) -> dict[str, list[float]]: ...


def permutation_importance(
    registry: Registry, on: str = "validation", repeats: int = 3, *, by_repeat: bool = False
) -> dict[str, float] | dict[str, list[float]]:
    """Returns how much a run's loss on the set `on` rises when a column is shuffled, largest first.

    All the features that were made from one column are shuffled together. With `by_repeat`, a column has the rise
    of each shuffle in the place of their mean. With `repeats=0`, it only checks the data.
    """
    data = registry[f"data.{on}.self"]
    pipeline = registry["preprocess.self"]
    if pipeline.schema and not pipeline.made_of:
        raise UsageError(
            "the preprocessing rearranges the table's columns, so they cannot be shuffled one by one; "
            "use a reshape layer in place of such a step"
        )
    if not (isinstance(data, ArrayData) and isinstance(data.inputs, Tensor) and data.inputs.ndim == 2):
        raise UsageError(
            f"importance needs a table, or an array with a column for each feature, and data.{on} is neither"
        )
    features: dict[str, list[int]] = {}  # the positions of the features that each column became
    for position, name in enumerate(pipeline.made_of or map(str, range(data.inputs.shape[1]))):
        features.setdefault(name, []).append(position)
    random = make_generator(registry["run.seed"], "importance")
    rows = data.take(torch.randperm(data.size, generator=random)[:_MAX_ROWS])

    def loss(inputs: Tensor) -> float:
        dataset = ArrayData(inputs, rows.targets)
        dataset.spec = data.spec
        dataset.device = data.device
        with closing(registry["run.evaluate"](registry["network.self"], dataset)) as batches:
            by_batch = [[float(batch.loss), float(batch.weight)] for batch in batches]
        total, weight = torch.tensor(by_batch, dtype=torch.float64).sum(0)
        return float(total / weight)

    if not repeats:
        return {}
    baseline = loss(rows.inputs)
    rises: dict[str, list[float]] = {name: [] for name in features}
    for _ in range(repeats):
        order = torch.randperm(rows.rows, generator=random).to(data.device)
        for name, positions in features.items():
            shuffled = rows.inputs.clone()
            shuffled[:, positions] = rows.inputs[:, positions][order]
            rises[name].append(loss(shuffled) - baseline)
    rises = dict(sorted(rises.items(), key=lambda item: -fmean(item[1])))
    return rises if by_repeat else {name: fmean(each) for name, each in rises.items()}
