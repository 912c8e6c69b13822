"""The base class of preprocessors."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from trainer.data.schema import Column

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

    def _extend(self, values: Tensor) -> None:
        """Takes in a later table, for a run that starts from this one's model. What it gave so far must stay."""

    def transform(self, values: Tensor) -> Tensor:
        """Returns the values as the network should get them."""
        raise NotImplementedError

    def inverse(self, values: Tensor) -> Tensor:
        """Returns the values in the user's units again. The default suits a transform that keeps them."""
        return values

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        """True if `column` is chosen when `features` is not given."""
        return column.is_number

    def outputs(self, position: int) -> list[Column]:
        """Returns the columns that `transform` makes of the one at `position` in `columns`."""
        return [self.columns[position]]


def as_floating(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values.float()


_MAX_ROWS = 100_000


def subsample(values: Tensor) -> Tensor:
    """Returns evenly spaced rows, few enough to fit quantiles or bins on."""
    return values[:: math.ceil(len(values) / _MAX_ROWS)]
