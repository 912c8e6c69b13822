"""Preprocessors that move elements or rows without changing their values."""

from collections.abc import Sequence

from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.errors import UsageError
from trainer.data.preprocessing.preprocessor import On, Preprocessor


class Rearrangement(Preprocessor):
    """A preprocessor that moves a sample's elements about, so that the columns lose their names."""


class Permute(Rearrangement):
    """Reorders each sample's axes, numbered from 0. With the batch's axis in front, from 1."""

    @checked
    def __init__(self, axes: Sequence[int], on: On = "inputs") -> None:
        self.axes = list(axes)
        self.on = on

    def fit(self, values: Tensor) -> None:
        axes = self.axes
        count = values.ndim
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
        self.shape = list(shape)
        self.on = on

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
        return values  # Only the training rows are reordered, by `_shuffled_rows` in prepare.py.
