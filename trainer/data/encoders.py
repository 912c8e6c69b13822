"""Preprocessors that make a table's columns easy for a network to learn from."""

import heapq
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from trainer.core.arguments import Count, Natural, Positive, checked
from trainer.core.devices import for_float64
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, listed
from trainer.data.preprocessors import Features, Preprocessor
from trainer.data.source import Column

_MOST_ROWS = 100_000  # that quantiles and bins are fitted on
_LEAST_IN_A_BIN = 10


def _spread_out(values: Tensor) -> Tensor:
    return values[:: -(-len(values) // _MOST_ROWS)]


class Codes(Preprocessor):
    """Numbers each text column's values for an embedding, or makes it one-hot if it has at most `max_one_hot`.

    Being missing is a value. Those in fewer than `min_count` training rows, and unseen ones, share the code 0.
    """

    @checked
    def __init__(self, min_count: Count = 2, max_one_hot: Natural = 0, features: Features = None) -> None:
        self.min_count, self.max_one_hot, self.features = min_count, max_one_hot, features

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        return column.categories is not None

    def fit(self, values: Tensor) -> None:
        if numbers := [column.name for column in self.columns if column.categories is None]:
            raise UsageError(f"column {numbers[0]} holds numbers; list it in categories under [data.train]")
        tables, rare, self.counts = [], [], []
        for column, feature in zip(self.columns, values.T, strict=True):
            # A place for each category, then one for the missing, which `NA` shares, and one for the unseen.
            size = len(column.categories or ())
            places = feature.nan_to_num(size).long()
            rows = places.masked_fill(places == (-1 if column.absent is None else column.absent), size).bincount(
                minlength=size + 2
            )
            table = (is_kept := rows >= self.min_count).cumsum(0) * is_kept
            if column.absent is not None:
                table[column.absent] = table[size]
            tables.append(table)
            self.counts.append(int(table.max()) + 1)
            rare += [f"{column.name} ({counted(count, 'row')})" for count in [int(rows[~is_kept].sum())] if count]
        self.table, self.sizes = torch.cat(tables).int(), [len(table) - 2 for table in tables]
        if rare:
            logger.info(f"values in fewer than {self.min_count} training rows are taken as one: {listed(rare)}")

    def transform(self, values: Tensor) -> Tensor:
        sizes = torch.tensor(self.sizes)
        places = torch.where(values != values, sizes, torch.where(values < sizes, values, sizes + 1)).long()
        codes = self.table[places + (sizes + 2).cumsum(0) - (sizes + 2)].float()
        made = [(i, code) for i in range(len(self.counts)) for code in self._flags(i) or [-1]]
        codes, wanted = codes[:, [i for i, _ in made]], torch.tensor([float(code) for _, code in made])
        return torch.where(wanted < 0, codes, (codes == wanted).float())

    def used_categories(self, position: int) -> list[int]:
        """Returns the positions of the column's categories that have a code of their own."""
        start = sum(self.sizes[:position]) + 2 * position
        codes: Tensor = self.table[start : start + self.sizes[position]]
        return codes.nonzero().flatten().tolist()

    def _flags(self, position: int) -> range:
        return range(1, self.counts[position]) if self.counts[position] <= self.max_one_hot + 1 else range(0)

    def outputs(self, position: int) -> list[Column]:
        column = self.columns[position]
        flags = [column.making(f"={code}", is_flag=True) for code in self._flags(position)]
        return flags or [column.making("", codes=self.counts[position])]

    def inverse(self, values: Tensor) -> Tensor:
        raise UsageError("codes cannot be turned back into a table's values")


class Robust(Preprocessor):
    """Subtracts the median, divides by the interquartile range, and bends the result to stay within `clip`.

    So an outlier moves neither the scale nor the prediction much.
    """

    @checked
    def __init__(self, clip: Positive = 3.0, features: Features = None) -> None:
        self.clip, self.features = clip, features

    def fit(self, values: Tensor) -> None:
        rows = _spread_out(values.reshape(-1, values.shape[-1])).double()
        shares = torch.tensor([0, 0.25, 0.5, 0.75, 1], dtype=torch.float64)
        low, first, middle, third, high = torch.stack([each.nanquantile(shares) for each in rows.T], 1).nan_to_num()
        scale = torch.where(third > first, third - first, (high - low) / 2)
        self.median, self.scale = middle, torch.where(scale > 0, scale, 1)

    def _centre(self, values: Tensor) -> Tensor:
        """Returns the median, which is rounded to float32 unless `values` are long numbers that this would shift."""
        if values.dtype is not torch.float64:
            return torch.as_tensor(self.median, dtype=torch.float32)
        is_long = (self.median - self.median.float()).abs() > self.scale / 1000
        return torch.where(is_long, self.median, self.median.float())

    def transform(self, values: Tensor) -> Tensor:
        scaled: Tensor = ((values - self._centre(values)) / self.scale.float()).clamp(-1e15, 1e15)
        # In float32 the root's last bit depends on the processor, and a run's data must not, or it could not be moved.
        return scaled / for_float64(1 + (scaled / self.clip).square()).double().sqrt().to(scaled)

    def inverse(self, values: Tensor) -> Tensor:
        scaled: Tensor = values / (1 - (values / self.clip).square()).clamp(min=1e-6).sqrt()
        return torch.addcmul(self._centre(values), scaled, self.scale.float())


class Bins(Preprocessor):
    """Follows each number with ramps: features that rise from 0 to 1 between two of its values.

    With them a network can learn sharp steps. The values are those at which a decision
    tree with `count` leaves would cut the column to predict the targets.
    """

    _targets: Any = None  # the pipeline lends them for `fit`

    @checked
    def __init__(self, count: Annotated[int, Field(ge=2, le=1024)] = 16, features: Features = None) -> None:
        self.count, self.features = count, features

    def fit(self, values: Tensor) -> None:
        if not isinstance(targets := self._targets, Tensor) or values.ndim != 2:
            raise UsageError("it needs rows of features, and one array of targets")
        if not targets.is_floating_point() and targets.ndim == 1 and 2 < len(kinds := targets.unique()) <= 100:
            targets = targets[:, None] == kinds
        rows, wanted = (
            _spread_out(values).numpy(),
            _spread_out(targets.reshape(len(targets), -1)).double().nan_to_num().numpy(),
        )
        edges = [_edges(feature, wanted, self.count) for feature in rows.T]
        self.ramps = [max(0, len(each) - 1) for each in edges]
        self.starts = torch.from_numpy(np.concatenate([each[:-1] for each in edges]))
        self.widths = torch.from_numpy(np.concatenate([np.diff(each) for each in edges]))

    def _ramps(self, values: Tensor) -> Tensor:
        sources = [position for position, count in enumerate(self.ramps) for _ in range(count)]
        return ((values[:, sources] - self.starts) / self.widths).clamp(0, 1)

    def transform(self, values: Tensor) -> Tensor:
        firsts = np.cumsum([len(self.ramps), *self.ramps]).tolist()
        order = [each for i in range(len(self.ramps)) for each in (i, *range(firsts[i], firsts[i + 1]))]
        return torch.cat([values, self._ramps(values)], 1)[:, order] if sum(self.ramps) else values

    def inverse(self, values: Tensor) -> Tensor:
        return values[:, np.cumsum([0, *(count + 1 for count in self.ramps[:-1])]).tolist()]

    def outputs(self, position: int) -> list[Column]:
        column = self.columns[position]
        return [column, *(column.making(f".ramp_{n + 1}", is_flag=True) for n in range(self.ramps[position]))]


def _edges(feature: NDArray[Any], targets: NDArray[Any], count: int) -> NDArray[Any]:
    """The ends and the cuts. A cut beside a frequent value is both its neighbours, so that the step can be sharp."""
    is_present = np.isfinite(feature)
    levels, place, rows = np.unique(feature[is_present], return_inverse=True, return_counts=True)
    if len(levels) <= count + 1:
        return levels[: 0 if len(levels) < 3 else None]  # two values need no ramp
    # Running totals over the levels, so that any stretch's mean is one subtraction.
    sums = np.stack([np.bincount(place, each[is_present]) for each in targets.T], 1)
    sums, rows = (np.concatenate([np.zeros_like(each[:1]), each.cumsum(0)]) for each in (sums, rows))
    waiting: list[tuple[float, int, int, int]] = []

    def offer(start: int, end: int) -> None:
        left, right = rows[start + 1 : end] - rows[start], rows[end] - rows[start + 1 : end]
        means = (
            (sums[start + 1 : end] - sums[start]) / left[:, None],
            (sums[end] - sums[start + 1 : end]) / right[:, None],
        )
        gains = left * right / (left + right) * np.square(means[0] - means[1]).sum(1)
        gains *= np.minimum(left, right) >= _LEAST_IN_A_BIN
        if gains.size and gains.max() > 0:
            heapq.heappush(waiting, (-gains.max(), start, start + 1 + int(gains.argmax()), end))

    offer(0, len(levels))
    chosen = [levels[0], levels[-1]]
    for _ in range(count - 1):
        if waiting:
            _, start, cut, end = heapq.heappop(waiting)
            is_frequent = np.diff(rows[cut - 1 : cut + 2]).max() >= _LEAST_IN_A_BIN
            chosen += list(levels[cut - 1 : cut + 1]) if is_frequent else [levels[cut - 1 : cut + 1].mean()]
            offer(start, cut)
            offer(cut, end)
    return np.unique(np.array(chosen, levels.dtype))
