"""The preprocessor that adds a piecewise-linear encoding of each number."""

import heapq
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.errors import UsageError
from trainer.core.feature_layout import FeatureBlocks, take_features
from trainer.data.preprocessing.preprocessor import Features, Preprocessor, subsample
from trainer.data.schema import Column

_MIN_ROWS_PER_BIN = 10


class Bins(Preprocessor):
    """Follows each number with ramps: features that rise from 0 to 1 between two of its values.

    With them a network can learn sharp steps. The values are those at which a decision
    tree with `count` leaves would cut the column to predict the targets.
    """

    _targets: Any = None  # The pipeline sets them for as long as `fit` runs.

    @checked
    def __init__(self, count: Annotated[int, Field(ge=2, le=1024)] = 16, features: Features = None) -> None:
        self.count = count
        self.features = features

    def fit(self, values: Tensor) -> None:
        targets = self._targets
        if not isinstance(targets, Tensor) or values.ndim != 2:
            raise UsageError("it needs rows of features, and one array of targets")
        if not targets.is_floating_point() and targets.ndim == 1:
            classes = targets.unique()
            if 2 < len(classes) <= 100:
                targets = targets[:, None] == classes  # The numbers of classes have no order, so they become one-hot.
        target_matrix = subsample(targets.reshape(len(targets), -1)).double().nan_to_num().numpy()
        edges = [_bin_edges(feature, target_matrix, self.count) for feature in subsample(values).numpy().T]
        self.ramps = [max(0, len(each) - 1) for each in edges]
        self.starts = torch.from_numpy(np.concatenate([each[:-1] for each in edges]))
        self.widths = torch.from_numpy(np.concatenate([np.diff(each) for each in edges]))

    def _ramps(self, values: Tensor) -> Tensor:
        sources = [position for position, count in enumerate(self.ramps) for _ in range(count)]
        return ((take_features(values, sources) - self.starts) / self.widths).clamp(0, 1)

    def transform(self, values: Tensor) -> Tensor:
        return self._in_blocks(values).take()

    def _in_blocks(self, values: Tensor) -> FeatureBlocks:
        blocks = FeatureBlocks(values)
        if ramps := sum(self.ramps):
            order = []  # Each feature's ramps go right after it.
            first_ramp = 0
            for feature, count in enumerate(self.ramps):
                order += [ramps + feature, *range(first_ramp, first_ramp + count)]
                first_ramp += count
            blocks.rearrange(FeatureBlocks(self._ramps(values)), range(len(self.ramps)), order)
        return blocks

    def inverse(self, values: Tensor) -> Tensor:
        widths = [1 + count for count in self.ramps]
        return values[:, np.cumsum([0, *widths[:-1]]).tolist()]

    def outputs(self, position: int) -> list[Column]:
        column = self.columns[position]
        return [column, *(column.derive(f".ramp_{n + 1}", is_flag=True) for n in range(self.ramps[position]))]


def _bin_edges(feature: NDArray[Any], targets: NDArray[Any], count: int) -> NDArray[Any]:
    """Returns the feature's two ends, and the cuts of a regression tree with `count` leaves.

    A cut beside a frequent value gives both its neighbours, so that the step can be sharp.
    """
    is_present = np.isfinite(feature)
    levels, level_of_row, level_rows = np.unique(feature[is_present], return_inverse=True, return_counts=True)
    if len(levels) < 3:  # Two values need no ramp.
        return levels[:0]
    if len(levels) <= count + 1:
        return levels
    # With running totals over the levels, the mean of any stretch of them is one subtraction.
    sums = _running_totals(np.stack([np.bincount(level_of_row, each[is_present]) for each in targets.T], 1))
    rows = _running_totals(level_rows)
    candidates: list[tuple[float, int, int, int]] = []  # a heap of (-gain, start, cut, end)

    def push_best_cut(start: int, end: int) -> None:
        left_rows = rows[start + 1 : end] - rows[start]
        right_rows = rows[end] - rows[start + 1 : end]
        left_means = (sums[start + 1 : end] - sums[start]) / left_rows[:, None]
        right_means = (sums[end] - sums[start + 1 : end]) / right_rows[:, None]
        gains = left_rows * right_rows / (left_rows + right_rows) * np.square(left_means - right_means).sum(1)
        gains *= np.minimum(left_rows, right_rows) >= _MIN_ROWS_PER_BIN
        if gains.size and gains.max() > 0:
            heapq.heappush(candidates, (-gains.max(), start, start + 1 + int(gains.argmax()), end))

    push_best_cut(0, len(levels))
    edges = [levels[0], levels[-1]]
    for _ in range(count - 1):
        if not candidates:
            break
        _, start, cut, end = heapq.heappop(candidates)
        neighbours = levels[cut - 1 : cut + 1]
        is_frequent = level_rows[cut - 1 : cut + 1].max() >= _MIN_ROWS_PER_BIN
        edges += list(neighbours) if is_frequent else [neighbours.mean()]
        push_best_cut(start, cut)
        push_best_cut(cut, end)
    return np.unique(np.array(edges, levels.dtype))


def _running_totals(values: NDArray[Any]) -> NDArray[Any]:
    """Returns the sum of the first n rows, for each n from 0 to all of them."""
    return np.concatenate([np.zeros_like(values[:1]), values.cumsum(0)])
