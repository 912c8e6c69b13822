"""The preprocessor that draws in the long tails of amounts."""

import torch
from torch import Tensor

from trainer.core.arguments import NonNegative, checked
from trainer.core.devices import to_float64_device
from trainer.data.preprocessing.preprocessor import Features, Preprocessor, as_floating, subsample
from trainer.native.tensors import is_eager


class Log(Preprocessor):
    """Takes `log(1 + x / unit)` of each column of amounts from 0 up whose skewness is above `skew`.

    The unit is the tenth percentile of its values above 0. A later value below 0 is mirrored.
    """

    @checked
    def __init__(self, skew: NonNegative = 1.5, features: Features = None) -> None:
        self.skew = skew
        self.features = features

    def fit(self, values: Tensor) -> None:
        units = []
        for feature in subsample(values.reshape(-1, values.shape[-1])).T:
            feature = feature[feature.isfinite()].double()
            centred = feature - feature.mean()
            is_skewed = (centred**3).mean() > self.skew * centred.square().mean() ** 1.5
            is_amount = is_skewed and feature.min() >= 0 and feature.max() > feature.min()
            units.append(float(feature[feature > 0].quantile(0.1)) if is_amount else 0.0)
        self.units = torch.tensor(units)  # A column whose unit is 0 stays as it is.

    def transform(self, values: Tensor) -> Tensor:
        values = as_floating(values)
        units = self.units.to(values)
        ratios = values.abs() / torch.where(units > 0, units, 1)
        # The last bit of torch's float32 logarithm depends on the processor, and a run's data must not.
        logarithms = (1 + (to_float64_device(ratios).double() if is_eager() else ratios)).log().to(values)
        return torch.where(units > 0, torch.where(values < 0, -logarithms, logarithms), values)

    def inverse(self, values: Tensor) -> Tensor:
        units = self.units.to(values)
        return torch.where(units > 0, values.sign() * values.abs().expm1() * units, values)
