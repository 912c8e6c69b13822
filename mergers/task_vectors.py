"""Mergers of task vectors: what fine-tuning has added to a common base."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated

import pydantic
import torch
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.randomness import make_generator
from trainer.mergers.interpolation import weight_problems
from trainer.mergers.merger import Merger, Network

Density = Annotated[float, pydantic.Field(gt=0, le=1)]


class TaskArithmeticMerger(Merger):
    """Adds `scale` times the weighted sum of the task vectors to the base (Ilharco et al., 2023)."""

    needs_base = True
    is_elementwise = True
    reads_in_turn = True

    @checked
    def __init__(self, base: Network | None = None, weights: Sequence[float] | None = None, scale: float = 1.0) -> None:
        self.base = base
        self.weights = weights
        self.scale = scale

    def problems(self, count: int) -> list[str]:
        return [] if self.weights is None else weight_problems(self.weights, count, normalized=False)

    def _sparsify(self, vector: Tensor, position: int) -> Tensor:
        """Returns the task vector of the network at `position`, with any dropped elements set to zero."""
        return vector

    def _task_vectors(self, base: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, float]]:
        """Yields each sparsified task vector with its weight, one at a time to save memory."""
        for position, weight in enumerate(self.weights or [1.0] * (len(tensors) - 1)):
            if weight:
                tuned = tensors[position + 1]
                vector = (tuned - base).masked_fill_(tuned == base, 0)  # inf - inf would be NaN.
                del tuned
                yield self._sparsify(vector, position), weight

    def _merged_vector(self, base: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        total = torch.zeros_like(base)
        for vector, weight in self._task_vectors(base, tensors):
            total.add_(vector, alpha=weight)
        return total

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        base = tensors[0]
        return self._merged_vector(base, tensors).mul_(self.scale).add_(base)


class TiesMerger(TaskArithmeticMerger):
    """Keeps each tensor's largest changes, elects a sign, and averages those that have it.

    Yadav et al., 2023. `density` is the fraction that is kept.
    """

    is_elementwise = False

    @checked
    def __init__(
        self,
        base: Network | None = None,
        weights: Sequence[float] | None = None,
        scale: float = 1.0,
        density: Density = 0.2,
    ) -> None:
        super().__init__(base, weights, scale)
        self.density = density

    def problems(self, count: int) -> list[str]:
        problems = super().problems(count)
        if any(weight < 0 for weight in self.weights or ()):
            problems.append("ties takes no negative weight")
        return problems

    def _sparsify(self, vector: Tensor, position: int) -> Tensor:
        dropped = vector.numel() - math.ceil(self.density * vector.numel() - 1e-9)
        if not 0 < dropped < vector.numel():
            return vector
        magnitudes = vector.abs().flatten().cpu().numpy()
        magnitudes.partition(dropped)  # numpy works in place; torch would allocate an int64 for each element.
        threshold = float(magnitudes[dropped])
        del magnitudes
        return vector.masked_fill_((vector < threshold) & (vector > -threshold), 0)

    def _merged_vector(self, base: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        is_positive = super()._merged_vector(base, tensors) >= 0
        total = torch.zeros_like(base)
        weights = torch.zeros_like(base)
        for vector, weight in self._task_vectors(base, tensors):
            agrees = torch.where(is_positive, vector > 0, vector < 0)
            total.add_(vector.mul_(agrees), alpha=weight)
            weights.add_(agrees, alpha=weight)
        return total.div_(weights.masked_fill_(weights == 0, 1))


class DareMerger(TaskArithmeticMerger):
    """Keeps each change with the probability `density`, and scales it up to match (Yu et al., 2024)."""

    is_elementwise = False

    @checked
    def __init__(
        self,
        base: Network | None = None,
        weights: Sequence[float] | None = None,
        scale: float = 1.0,
        density: Density = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(base, weights, scale)
        self.density = density
        self.seed = seed

    def _sparsify(self, vector: Tensor, position: int) -> Tensor:
        random = make_generator(self.seed, self.path, position)
        kept = torch.empty(vector.shape, dtype=torch.bool).bernoulli_(self.density, generator=random)
        return vector.mul_(kept.to(vector.device)).div_(self.density)
