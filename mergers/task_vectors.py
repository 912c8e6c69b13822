"""Mergers of task vectors: what fine-tuning has added to a common base."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated

import pydantic
import torch
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.randomness import generator
from trainer.mergers.basic import weight_problems
from trainer.mergers.merger import Merger, Network

Density = Annotated[float, pydantic.Field(gt=0, le=1)]


class TaskArithmeticMerger(Merger):
    """The base plus `scale` times the weighted sum of the task vectors (Ilharco et al., 2023)."""

    needs_base = is_elementwise = reads_in_turn = True

    @checked
    def __init__(self, base: Network | None = None, weights: Sequence[float] | None = None, scale: float = 1.0) -> None:
        self.base, self.weights, self.scale = base, weights, scale

    def problems(self, count: int) -> list[str]:
        return [] if self.weights is None else weight_problems(self.weights, count, are_shares=False)

    def _thinned(self, vector: Tensor, position: int) -> Tensor:
        return vector

    def _vectors(self, base: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, float]]:
        for position, weight in enumerate(self.weights or [1.0] * (len(tensors) - 1)):
            if weight:
                tuned = tensors[position + 1]
                vector = (tuned - base).masked_fill_(tuned == base, 0)  # infinities too
                del tuned
                yield self._thinned(vector, position), weight

    def _change(self, base: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        total = torch.zeros_like(base)
        for vector, weight in self._vectors(base, tensors):
            total.add_(vector, alpha=weight)
        return total

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        base = tensors[0]
        return self._change(base, tensors).mul_(self.scale).add_(base)


class TiesMerger(TaskArithmeticMerger):
    """Keeps each tensor's largest changes, elects a sign, and averages those that have it.

    Yadav et al., 2023. `density` is the share kept.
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
        is_negative = any(weight < 0 for weight in self.weights or ())
        return super().problems(count) + ["ties takes no negative weight"] * is_negative

    def _thinned(self, vector: Tensor, position: int) -> Tensor:
        dropped = vector.numel() - math.ceil(self.density * vector.numel() - 1e-9)
        if not 0 < dropped < vector.numel():
            return vector
        sizes = vector.abs().flatten().cpu().numpy()
        sizes.partition(dropped)  # in place, where torch would add an int64 for each element
        least = float(sizes[dropped])
        del sizes
        return vector.masked_fill_((vector < least) & (vector > -least), 0)

    def _change(self, base: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        is_up = super()._change(base, tensors) >= 0
        total, weights = torch.zeros_like(base), torch.zeros_like(base)
        for vector, weight in self._vectors(base, tensors):
            agrees = torch.where(is_up, vector > 0, vector < 0)
            total.add_(vector.mul_(agrees), alpha=weight)
            weights.add_(agrees, alpha=weight)
        return total.div_(weights.masked_fill_(weights == 0, 1))


class DareMerger(TaskArithmeticMerger):
    """Keeps each change with the chance `density`, and scales it up to match (Yu et al., 2024)."""

    is_elementwise = False

    @checked
    def __init__(
        self, base: Network | None = None, weights: Sequence[float] | None = None, scale: float = 1.0,
        density: Density = 0.5, seed: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(base, weights, scale)
        self.density, self.seed = density, seed

    def _thinned(self, vector: Tensor, position: int) -> Tensor:
        random = generator(self.seed, self.path, position)
        kept = torch.empty(vector.shape, dtype=torch.bool).bernoulli_(self.density, generator=random)
        return vector.mul_(kept.to(vector.device)).div_(self.density)
