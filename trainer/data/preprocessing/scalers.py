"""Preprocessors that bring numbers to a scale that a network learns well from."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.core.arguments import Positive, checked
from trainer.core.devices import to_float64_device
from trainer.core.errors import UsageError
from trainer.data.preprocessing.preprocessor import Features, On, Preprocessor, as_floating, subsample
from trainer.native.tensors import is_eager

_CHUNK_SIZE = 1 << 22  # elements whose statistics are taken at a time, in float64


def _row_chunks(values: Tensor, per_feature: bool) -> list[Tensor]:
    """Returns the values as chunks of [row, feature], with a single feature unless `per_feature`."""
    flat = values.reshape(-1, values.shape[-1] if per_feature else 1)
    return list(flat.split(max(1, _CHUNK_SIZE // flat.shape[1])))


def _mean(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the mean of each feature's values that are present, and how many those are."""
    count = torch.stack([(part == part).sum(0) for part in parts]).sum(0).clamp(min=1)
    return torch.stack([part.nansum(0, dtype=torch.float64) for part in parts]).sum(0) / count, count


def _per_feature(value: float | Sequence[float], count: int, name: str) -> Tensor:
    """Returns a setting as a tensor, and raises unless it has one value, or one for each of `count` features."""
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
        self.min = min
        self.max = max
        self.to = to
        self.per_feature = per_feature
        self.features = features
        self.on = on
        self.axis = axis

    def fit(self, values: Tensor) -> None:
        def end(given: Any, name: str, sign: int) -> Tensor:
            """Returns the end that is given, or else the maximum (`sign` = 1) or the minimum (`sign` = -1)."""
            if given is not None:
                return _per_feature(given, values.shape[-1], name)
            parts = (sign * as_floating(part) for part in _row_chunks(values, self.per_feature))
            return sign * torch.stack([p.nan_to_num(-math.inf).amax(0) for p in parts]).amax(0).double()

        self.low = end(self.min, "min", -1)
        self.high = end(self.max, "max", 1)
        if (self.min is not None or self.max is not None) and bool((self.low > self.high).any()):
            raise UsageError(f"min {self.low.tolist()} is above max {self.high.tolist()}")

    def transform(self, values: Tensor) -> Tensor:
        values = as_floating(values)
        low, high = self.low.to(values), self.high.to(values)
        share = (values - low).div_(torch.where(high == low, 1, high - low))
        start, end = values.new_tensor(self.to)
        return share if self.to == (0, 1) else torch.lerp(start, end, share)  # lerp is exact at both ends.

    def inverse(self, values: Tensor) -> Tensor:
        share = (values - self.to[0]) / (self.to[1] - self.to[0])
        return torch.lerp(self.low.to(values), self.high.to(values), share)


class Standardise(Preprocessor):
    """Gives zero mean and unit standard deviation. Without `centre`, it only divides, by the root mean square."""

    centre = True

    @checked
    def __init__(
        self,
        per_feature: bool = True,
        features: Features = None,
        on: On = "inputs",
        axis: int = -1,
        centre: bool = True,
    ) -> None:
        if not centre:  # It is saved only then, so that a run of an earlier version has the same settings.
            self.centre = centre
        self.per_feature = per_feature
        self.features = features
        self.on = on
        self.axis = axis

    def fit(self, values: Tensor) -> None:
        parts = _row_chunks(values, self.per_feature)
        mean, count = _mean(parts)
        self.mean = mean * self.centre
        squares = torch.stack([(part - self.mean).square_().nansum(0) for part in parts]).sum(0)
        deviation = (squares / count).sqrt()
        self.deviation = torch.where(deviation <= 1e-12 * self.mean.abs(), 1, deviation)

    def transform(self, values: Tensor) -> Tensor:
        values = as_floating(values)
        return (values - self.mean.to(values)).div_(self.deviation.to(values))

    def inverse(self, values: Tensor) -> Tensor:
        return values * self.deviation.to(values) + self.mean.to(values)


class Robust(Preprocessor):
    """Subtracts the median, divides by the interquartile range, and bends the result to stay within `clip`.

    So an outlier moves neither the scale nor the prediction much.
    """

    @checked
    def __init__(self, clip: Positive = 3.0, features: Features = None) -> None:
        self.clip = clip
        self.features = features

    def fit(self, values: Tensor) -> None:
        rows = subsample(values.reshape(-1, values.shape[-1])).double()
        shares = torch.tensor([0, 0.25, 0.5, 0.75, 1], dtype=torch.float64)
        quantiles = torch.stack([feature.nanquantile(shares) for feature in rows.T], 1)
        low, first, middle, third, high = quantiles.nan_to_num()
        scale = torch.where(third > first, third - first, (high - low) / 2)
        self.median = middle
        self.scale = torch.where(scale > 0, scale, 1)

    def _centre(self, values: Tensor) -> Tensor:
        """Returns the median, which is rounded to float32 unless `values` are long numbers that this would shift."""
        if values.dtype is not torch.float64:
            return torch.as_tensor(self.median, dtype=torch.float32)
        is_long = (self.median - self.median.float()).abs() > self.scale / 1000
        return torch.where(is_long, self.median, self.median.float())

    def transform(self, values: Tensor) -> Tensor:
        scaled: Tensor = ((values - self._centre(values)) / self.scale.float()).clamp(-1e15, 1e15)
        squares = 1 + (scaled / self.clip).square()
        # The last bit of torch's float32 root depends on the processor, and a run's data must not.
        return scaled / (to_float64_device(squares).double() if is_eager() else squares).sqrt().to(scaled)

    def inverse(self, values: Tensor) -> Tensor:
        scaled: Tensor = values / (1 - (values / self.clip).square()).clamp(min=1e-6).sqrt()
        return torch.addcmul(self._centre(values), scaled, self.scale.float())
