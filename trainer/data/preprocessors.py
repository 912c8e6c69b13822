"""`Preprocessor`, and the built-in ones."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.data.source import Column

MOST_ONE_HOT = 1000
_CHUNK = 1 << 22  # elements whose statistics are taken at a time, in float64

Features = str | int | Sequence[str | int] | None
On = Literal["inputs", "targets"]


class Preprocessor:
    """A transform that is fitted on the training rows and saved with the model.

    Its methods get the chosen `features` of all rows at once, with the features on the last axis,
    and `columns` names them. Its public attributes, tensors included, are what is saved.
    """

    features: Features = None  # by default, all that are numbers
    on: On = "inputs"
    axis: int = -1
    columns: Sequence[Column] = ()

    def fit(self, values: Tensor) -> None:
        """Learns what `transform` needs."""

    def transform(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def inverse(self, values: Tensor) -> Tensor:
        """Back to the user's units. The default suits a transform that keeps them."""
        return values

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        """Whether `column` is chosen when `features` is not given."""
        return column.is_number

    def outputs(self, position: int) -> list[Column]:
        """The columns that `transform` makes of one of `columns`."""
        return [self.columns[position]]


def _rows(values: Tensor, per_feature: bool) -> list[Tensor]:
    flat = values.reshape(-1, values.shape[-1] if per_feature else 1)
    return list(flat.split(max(1, _CHUNK // flat.shape[1])))


def _mean(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Of the values that are present, and how many those are."""
    count = torch.stack([(part == part).sum(0) for part in parts]).sum(0).clamp(min=1)
    return torch.stack([part.nansum(0, dtype=torch.float64) for part in parts]).sum(0) / count, count


def _floating(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values.float()


def _each(value: float | Sequence[float], count: int, name: str) -> Tensor:
    given = torch.tensor(value, dtype=torch.float64).reshape(-1)
    if len(given) not in (1, count):
        raise UsageError(f"{name} has {len(given)} values for {count} features")
    return given


class Normalise(Preprocessor):
    """Maps `min` to `to[0]` and `max` to `to[1]`. An end that is not given is fitted."""

    @checked
    def __init__(
        self,
        min: float | Sequence[float] | None = None,
        max: float | Sequence[float] | None = None,
        to: tuple[float, float] = (0.0, 1.0),
        per_feature: bool = False,
        features: Features = None,
        on: On = "inputs",
        axis: int = -1,
    ) -> None:
        if to[0] == to[1]:
            raise UsageError(f"to = {list(to)} would make every value the same")
        self.min, self.max, self.to, self.per_feature = min, max, to, per_feature
        self.features, self.on, self.axis = features, on, axis

    def fit(self, values: Tensor) -> None:
        def end(given: Any, name: str, sign: int) -> Tensor:
            if given is not None:
                return _each(given, values.shape[-1], name)
            parts = (sign * _floating(part) for part in _rows(values, self.per_feature))
            return sign * torch.stack([p.nan_to_num(-math.inf).amax(0) for p in parts]).amax(0).double()

        self.low, self.high = end(self.min, "min", -1), end(self.max, "max", 1)
        if (self.min is not None or self.max is not None) and bool((self.low > self.high).any()):
            raise UsageError(f"min {self.low.tolist()} is above max {self.high.tolist()}")

    def transform(self, values: Tensor) -> Tensor:
        values = _floating(values)
        low, high = self.low.to(values), self.high.to(values)
        share = (values - low).div_(torch.where(high == low, 1, high - low))
        start, end = values.new_tensor(self.to)
        return share if self.to == (0, 1) else torch.lerp(start, end, share)  # exact at both ends

    def inverse(self, values: Tensor) -> Tensor:
        share = (values - self.to[0]) / (self.to[1] - self.to[0])
        return torch.lerp(self.low.to(values), self.high.to(values), share)


class Standardise(Preprocessor):
    """Gives zero mean and unit standard deviation."""

    @checked
    def __init__(self, per_feature: bool = True, features: Features = None, on: On = "inputs", axis: int = -1) -> None:
        self.per_feature, self.features, self.on, self.axis = per_feature, features, on, axis

    def fit(self, values: Tensor) -> None:
        parts = _rows(values, self.per_feature)
        self.mean, count = _mean(parts)
        squares = torch.stack([(part - self.mean).square_().nansum(0) for part in parts]).sum(0)
        deviation = (squares / count).sqrt()
        self.deviation = torch.where(deviation <= 1e-12 * self.mean.abs(), 1, deviation)

    def transform(self, values: Tensor) -> Tensor:
        values = _floating(values)
        return (values - self.mean.to(values)).div_(self.deviation.to(values))

    def inverse(self, values: Tensor) -> Tensor:
        return values * self.deviation.to(values) + self.mean.to(values)


class Impute(Preprocessor):
    """Fills missing values with `value`, or by `strategy`. Text gets its most frequent value.

    With `indicator`, a number that is missing in any training row gains a column that says where.
    Text is then left alone.
    """

    indicator = False
    flagged: Sequence[int] = ()

    @checked
    def __init__(
        self,
        strategy: Literal["mean", "median", "most_frequent"] = "mean",
        value: float | None = None,
        features: Features = None,
        indicator: bool = False,
    ) -> None:
        self.strategy, self.value, self.features, self.indicator = strategy, value, features, indicator

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        return not (self.indicator and column.categories is not None)

    def fit(self, values: Tensor) -> None:
        rows = _floating(values).reshape(-1, values.shape[-1])
        self.fill = torch.stack([self._fill(rows[:, i], c) for i, c in enumerate(self.columns)])
        self.flagged = rows.isnan().any(0).nonzero().flatten().tolist() if self.indicator else []

    def _fill(self, values: Tensor, column: Column) -> Tensor:
        if self.value is not None and column.categories is None:
            return torch.tensor(self.value, dtype=torch.float64)
        present = values[values == values].double()
        if not len(present) and self.indicator:
            return torch.tensor(0, dtype=torch.float64)
        if not len(present):
            raise UsageError(f"column {column.name} is empty in every training row; ignore it")
        if column.categories is not None or self.strategy == "most_frequent":
            kinds, counts = present.unique(return_counts=True)
            return kinds[counts.argmax()]  # type: ignore[no-any-return]
        if self.strategy == "mean":
            return present.mean()
        return (present.median() - (-present).median()) / 2  # torch gives the lower middle value

    def transform(self, values: Tensor) -> Tensor:
        filled = torch.where(values != values, self.fill.to(values), values)
        if not self.flagged:
            return filled
        flags = {position: len(self.columns) + n for n, position in enumerate(self.flagged)}
        order = [each for i in range(len(self.columns)) for each in (i, *([flags[i]] if i in flags else []))]
        return torch.cat([filled, (values != values)[..., list(self.flagged)].to(filled.dtype)], -1)[..., order]

    def inverse(self, values: Tensor) -> Tensor:
        kept = [i + sum(each < i for each in self.flagged) for i in range(len(self.columns))]
        return values[..., kept] if self.flagged else values

    def outputs(self, position: int) -> list[Column]:
        column = self.columns[position]
        return [column, *[column.making(".missing", is_flag=True)] * (position in self.flagged)]


class OneHot(Preprocessor):
    """A column for each value of each feature: the text ones by default, or all if none is text."""

    _is_typed = False  # whether it is fitted on a table with typed columns

    @checked
    def __init__(
        self,
        values: Sequence[float] | Sequence[str] | None = None,
        unknown: Literal["error", "zeros"] = "error",
        features: Features = None,
        on: On = "inputs",
    ) -> None:
        self.values, self.unknown, self.features, self.on = values, unknown, features, on

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        return column.categories is not None or all(other.is_number for other in among)

    def fit(self, values: Tensor) -> None:
        self.known = [self._values(values[..., i], c) for i, c in enumerate(self.columns)]

    def _values(self, values: Tensor, column: Column) -> list[Any]:
        if self.values is not None:
            return [v if column.categories is None else _text(v) for v in self.values]
        is_whole_file = column.categories is not None and self.unknown == "error"  # so that no split can lack one
        found = torch.arange(len(column.categories or ())) if is_whole_file else values[values == values].unique()
        embed = 'begin the network with a layer of type = "columns", which embeds it'
        if len(found) > MOST_ONE_HOT:
            remedy = f"list it in ignore, or {embed}" if column.categories else "choose columns with features = [...]"
            raise UsageError(
                f"column {column.name} has {len(found):,} different values, "
                f"and one-hot takes up to {MOST_ONE_HOT:,}; {remedy}"
            )
        if (size := 4 * len(found) * values.numel()) > 2**27 and column.categories:
            logger.warning(f"column {column.name} takes {size / 2**20:,.0f} MiB as one-hot; to save that, {embed}")
        return [column.categories[int(v)] if column.categories else v for v in found.tolist()]

    def _codes(self, position: int, like: Tensor) -> Tensor:
        categories, known = self.columns[position].categories, self.known[position]
        if categories is None and any(isinstance(value, str) for value in known):
            raise UsageError(f"feature {self.columns[position].name} holds numbers, not {known[0]!r}")
        places = {name: code for code, name in enumerate(categories or ())}
        return like.new_tensor([places.get(v, -1) for v in known] if categories else known)

    def transform(self, values: Tensor) -> Tensor:
        values, blocks = _floating(values), []
        for i, column in enumerate(self.columns):
            feature = values[..., i : i + 1]
            hits = feature == self._codes(i, values)
            is_stray = ~hits.any(-1, keepdim=True) & (feature == feature)
            if torch.compiler.is_exporting():  # a program cannot refuse, so it gives NaN
                is_missing = (feature != feature) | (is_stray & (self.unknown == "error"))
                blocks.append(torch.where(is_missing, math.nan, hits.to(feature.dtype)))
                continue
            strays = feature[is_stray]
            if len(strays) and self.unknown == "error":
                stray = column.categories[int(strays[0])] if column.categories else _text(strays[0].item())
                where = "[data.train] or one_hot" if column.categories else "one_hot"
                raise UsageError(
                    f"feature {column.name} has the value {stray!r}, which is not among "
                    f'{listed(map(_text, self.known[i]))}; mend it, or train with unknown = "zeros" under {where}'
                )
            blocks.append(torch.where(feature == feature, hits, feature))  # missing stays missing
        return torch.cat(blocks, -1)

    def inverse(self, values: Tensor) -> Tensor:
        blocks = values.split([len(known) for known in self.known], -1)
        return torch.stack([self._codes(i, values)[b.argmax(-1)] for i, b in enumerate(blocks)], -1)

    def used_categories(self, position: int) -> list[int]:
        """Returns the positions of the column's categories that have a column of their own."""
        known = set(self.known[position])
        return [place for place, value in enumerate(self.columns[position].categories or ()) if value in known]

    def outputs(self, position: int) -> list[Column]:
        is_flag = self.unknown == "zeros" and self._is_typed
        return [self.columns[position].making(f"={_text(v)}", is_flag=is_flag) for v in self.known[position]]


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class Rearrangement(Preprocessor):
    """Moves whole samples' elements about, so the columns lose their names."""


class Permute(Rearrangement):
    """Reorders each sample's axes, numbered from 0. With the batch's axis in front, from 1."""

    @checked
    def __init__(self, axes: Sequence[int], on: On = "inputs") -> None:
        self.axes, self.on = list(axes), on

    def fit(self, values: Tensor) -> None:
        axes, count = self.axes, values.ndim
        self.order = axes if len(axes) == count else [0, *(axis + 1 for axis in axes)]
        if sorted(self.order) != list(range(count)) or self.order[0] != 0:
            raise UsageError(
                f"axes = {axes} does not reorder samples of shape {tuple(values.shape[1:])}; "
                f"give each of 0 to {count - 2} once"
            )

    def transform(self, values: Tensor) -> Tensor:
        return values.permute(self.order).contiguous()

    def inverse(self, values: Tensor) -> Tensor:
        return values.permute([self.order.index(axis) for axis in range(values.ndim)])


class Reshape(Rearrangement):
    """Gives each sample another shape, such as [1, 8, 8] for a row of 64 pixels."""

    @checked
    def __init__(self, shape: Sequence[int], on: On = "inputs") -> None:
        self.shape, self.on = list(shape), on

    def fit(self, values: Tensor) -> None:
        self.before = list(values.shape[1:])
        try:
            values[0].reshape(self.shape)
        except RuntimeError:
            raise UsageError(f"samples of shape {self.before} cannot take the shape {self.shape}") from None

    def transform(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], *self.shape)

    def inverse(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], *self.before)


class Shuffle(Rearrangement):
    """Shuffles the training rows once, inputs and targets together. `seed` defaults to the run's."""

    @checked
    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed

    def transform(self, values: Tensor) -> Tensor:
        return values  # the rows are reordered where they are chosen; predictions keep their order
