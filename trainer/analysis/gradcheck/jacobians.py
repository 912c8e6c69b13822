"""Compares a function's Jacobians from autograd with those from central differences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.analysis.gradcheck.report import Comparison, Tolerance

_MAX_FULL_OUTPUTS = 256  # Above this, the outputs are projected onto a few random directions.
_OUTPUT_PROJECTIONS = 3
_SAMPLED_ELEMENTS = 6
_RANDOM_DIRECTIONS = 2

_Probe = int | Tensor  # the flat position of one element, or a direction of length 1


@dataclass
class Variable:
    """A tensor with respect to which the function is differentiated."""

    part: str  # the part of the check that it belongs to, such as "learning"
    name: str
    tensor: Tensor  # a leaf that the function reads
    is_full: bool  # If true, every element is probed, and otherwise a sample.


class JacobianChecker:
    """Checks the derivatives of `function`, which must return the same flat float64 tensor on each call."""

    def __init__(self, function: Callable[[], Tensor], tolerance: Tolerance, seed: int, is_small: bool) -> None:
        self._function = function
        self._tolerance = tolerance
        self._generator = torch.Generator().manual_seed(seed)
        size = len(function())
        is_projected = size > (_MAX_FULL_OUTPUTS if is_small else _OUTPUT_PROJECTIONS)
        self._projection = self._randn(_OUTPUT_PROJECTIONS, size) if is_projected else None

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64)

    def _outputs(self) -> Tensor:
        return self._function() if self._projection is None else self._projection @ self._function()

    def compare(self, variables: list[Variable]) -> Iterator[Comparison]:
        """Yields the comparison for each variable, or nothing if the function has no outputs."""
        outputs = self._outputs()
        if not len(outputs):
            return
        tensors = [variable.tensor for variable in variables]
        gradients: list[Sequence[Tensor]] = []  # [output][variable]
        for output in outputs:
            if outputs.requires_grad and tensors:
                gradients.append(torch.autograd.grad(output, tensors, retain_graph=True, materialize_grads=True))
            else:
                gradients.append([torch.zeros_like(tensor) for tensor in tensors])
        for position, variable in enumerate(variables):
            jacobian = torch.stack([row[position].to_dense().reshape(-1) for row in gradients])
            with torch.no_grad():
                yield self._compare(variable, jacobian, outputs.detach())

    def _probes(self, variable: Variable, jacobian: Tensor) -> list[_Probe]:
        """Returns all the elements, or else the steepest, a random few, and directions that reach all the others."""
        size = jacobian.shape[1]
        if variable.is_full or size <= _SAMPLED_ELEMENTS + _RANDOM_DIRECTIONS:
            return list(range(size))
        steepest = jacobian.abs().nan_to_num(torch.inf).amax(0).topk(_SAMPLED_ELEMENTS // 2).indices
        drawn = torch.randint(size, (_SAMPLED_ELEMENTS // 2,), generator=self._generator)
        directions = torch.nn.functional.normalize(self._randn(_RANDOM_DIRECTIONS, size))
        return [*dict.fromkeys([*steepest.tolist(), *drawn.tolist()]), *directions]

    def _outputs_either_side(self, tensor: Tensor, probe: _Probe, distance: float) -> tuple[Tensor, Tensor]:
        """Returns the outputs with `tensor` moved by `distance` along `probe`, and against it."""
        index: Any = ... if isinstance(probe, Tensor) else _unravel(probe, tensor.shape)
        direction = probe.view(tensor.shape) if isinstance(probe, Tensor) else 1
        original = tensor[index].clone()
        tensor[index] = original + distance * direction
        above = self._outputs()
        tensor[index] = original - distance * direction
        below = self._outputs()
        tensor[index] = original
        return above, below

    def _is_kink(self, tensor: Tensor, probe: _Probe, implemented: Tensor, measured: Tensor, outputs: Tensor) -> Tensor:
        """Returns, for each output, whether a kink such as ReLU's explains why the two derivatives differ.

        Near a kink, a shorter probe agrees. Exactly on one, the slopes on its two sides differ.
        """
        tolerance = self._tolerance
        is_near = torch.zeros_like(implemented, dtype=torch.bool)
        for distance in (tolerance.probe / 10, tolerance.probe / 100):
            above, below = self._outputs_either_side(tensor, probe, distance)
            is_near |= ~tolerance.fails(implemented, (above - below) / (2 * distance))
        slope_change = (above + below - 2 * outputs).abs() / distance  # at the shortest distance
        is_on = slope_change > ((implemented - measured).abs() / 10).clamp(min=tolerance.absolute)
        return is_near | is_on

    def _compare(self, variable: Variable, jacobian: Tensor, outputs: Tensor) -> Comparison:
        tolerance = self._tolerance
        tensor = variable.tensor
        probes = self._probes(variable, jacobian)
        columns = []
        for probe in probes:
            implemented = jacobian @ probe if isinstance(probe, Tensor) else jacobian[:, probe]
            above, below = self._outputs_either_side(tensor, probe, tolerance.probe)
            measured = (above - below) / (2 * tolerance.probe)
            fails = tolerance.fails(implemented, measured)
            if fails.any():
                is_kink = self._is_kink(tensor, probe, implemented, measured, outputs)
            else:
                is_kink = torch.zeros_like(fails)
            columns.append((implemented, measured, fails & ~is_kink, fails & is_kink))
        places = [None if isinstance(probe, Tensor) else _unravel(probe, tensor.shape) for probe in probes]
        is_full = len(probes) == tensor.numel() and None not in places and self._projection is None
        implemented, measured, failed, inconclusive = (torch.stack(each, 1) for each in zip(*columns, strict=True))
        return Comparison(variable.part, variable.name, is_full, places, implemented, measured, failed, inconclusive)


def _unravel(position: int, shape: torch.Size) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape)))
