"""Which rows of the training data go to which set."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.randomness import generator


@dataclass(frozen=True)
class Split:
    """A share of `train`, drawn with the run's seed unless it has its own."""

    share: float
    seed: int | None = None


def split_rows(size: int, splits: Mapping[str, Split], seed: int, classes: Tensor | None) -> dict[str, Tensor]:
    """The row indices of each split, and of `train`. Each class is spread over them in proportion, to within a row."""
    counts = {name: round(split.share * size) if 0 < split.share < 1 else 0 for name, split in splits.items()}
    if min(counts.values()) < 1 or sum(counts.values()) >= size:
        given = ", ".join(f"data.{name}: split = {split.share}" for name, split in splits.items())
        raise UsageError(f"{given} must leave each set some of the {size} rows; use a share such as 0.2")
    random = generator(next((split.seed for split in splits.values() if split.seed is not None), seed), "split")
    order = torch.randperm(size, generator=random)
    if classes is not None:
        order = order[classes[order].argsort(stable=True)]
    rows = {}
    for name, count in counts.items():  # evenly spaced picks from rows that are grouped by class
        start = float(torch.rand((), generator=random))
        picks = ((torch.arange(count, dtype=torch.float64) + start) * (len(order) / count)).long()
        rest = torch.ones(len(order), dtype=torch.bool).index_fill_(0, picks, False)
        rows[name], order = order[picks].sort().values, order[rest]
    return rows | {"train": order.sort().values}
