"""Jacobians of one function, by autograd and by central differences."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.analysis.gradcheck.report import Comparison, Tolerance

MOST_OUTPUTS = 256  # of a full Jacobian; more are projected onto a few random directions
_PROJECTIONS, _ELEMENTS, _DIRECTIONS = 3, 6, 2


@dataclass
class Variable:
    part: str
    name: str
    tensor: Tensor  # a leaf that the function reads
    is_full: bool


class Differences:
    def __init__(self, function: Callable[[], Tensor], tolerance: Tolerance, seed: int, is_small: bool) -> None:
        """`function` gives a flat float64 tensor, the same each time."""
        self._whole, self._tolerance = function, tolerance
        self._random = torch.Generator().manual_seed(seed)
        size = len(function())
        self.is_projected = size > (MOST_OUTPUTS if is_small else _PROJECTIONS)
        self._projection = self._normal(_PROJECTIONS, size) if self.is_projected else None

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, dtype=torch.float64)

    def _function(self) -> Tensor:
        return self._whole() if self._projection is None else self._projection @ self._whole()

    def compare(self, variables: list[Variable]) -> Iterator[Comparison]:
        outputs, tensors = self._function(), [variable.tensor for variable in variables]
        rows = [
            torch.autograd.grad(output, tensors, retain_graph=True, materialize_grads=True)
            if outputs.requires_grad and tensors
            else [torch.zeros_like(tensor) for tensor in tensors]
            for output in outputs
        ]
        for position, variable in enumerate(variables if rows else ()):
            jacobian = torch.stack([row[position].to_dense().reshape(-1) for row in rows])
            with torch.no_grad():
                yield self._compare(variable, jacobian, outputs.detach())

    def _probes(self, variable: Variable, jacobian: Tensor) -> list[int | Tensor]:
        """Flat positions, and directions of length 1, which reach the elements that are not sampled."""
        size = jacobian.shape[1]
        if variable.is_full or size <= _ELEMENTS + _DIRECTIONS:
            return list(range(size))
        steepest = jacobian.abs().nan_to_num(torch.inf).amax(0).topk(_ELEMENTS // 2).indices
        drawn = torch.randint(size, (_ELEMENTS // 2,), generator=self._random)
        directions = torch.nn.functional.normalize(self._normal(_DIRECTIONS, size))
        return [*dict.fromkeys([*steepest.tolist(), *drawn.tolist()]), *directions]

    def _ends(self, tensor: Tensor, probe: int | Tensor, distance: float) -> list[Tensor]:
        place: object = ... if isinstance(probe, Tensor) else _index(probe, tensor.shape)
        along = probe.view(tensor.shape) if isinstance(probe, Tensor) else 1
        original, ends = tensor[place].clone(), []  # type: ignore[index]
        for sign in (1, -1):
            tensor[place] = original + sign * distance * along  # type: ignore[index]
            ends.append(self._function())
        tensor[place] = original  # type: ignore[index]
        return ends

    def _compare(self, variable: Variable, jacobian: Tensor, middle: Tensor) -> Comparison:
        tolerance, tensor = self._tolerance, variable.tensor
        probes, columns = self._probes(variable, jacobian), []
        for probe in probes:
            implemented = jacobian @ probe if isinstance(probe, Tensor) else jacobian[:, probe]
            above, below = self._ends(tensor, probe, tolerance.probe)
            measured = (above - below) / (2 * tolerance.probe)
            fails = tolerance.fails(implemented, measured)
            is_kink = torch.zeros_like(fails)
            for distance in (tolerance.probe / 10, tolerance.probe / 100) if fails.any() else ():
                # Near a kink, a shorter probe agrees. On one, the slopes on its two sides differ.
                above, below = self._ends(tensor, probe, distance)
                is_kink |= ~tolerance.fails(implemented, (above - below) / (2 * distance))
                bend = (above + below - 2 * middle).abs() / distance
            if fails.any():
                is_kink |= bend > ((implemented - measured).abs() / 10).clamp(min=tolerance.absolute)
            columns.append((implemented, measured, fails & ~is_kink, fails & is_kink))
        places = [None if isinstance(probe, Tensor) else _index(probe, tensor.shape) for probe in probes]
        is_full = len(probes) == tensor.numel() and None not in places and not self.is_projected
        return Comparison(
            variable.part, variable.name, is_full, places, *(torch.stack(c, 1) for c in zip(*columns, strict=True))
        )


def _index(position: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))
