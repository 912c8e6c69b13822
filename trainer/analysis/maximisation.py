"""Finds an input that makes a network give a wanted output."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer.core.arguments import Count, NonNegative, Positive, checked
from trainer.core.containers import main_output
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.core.names import listed
from trainer.data.pipeline import Pipeline
from trainer.models.model import Model
from trainer.networks.activations import layer_named, tapping
from trainer.networks.calling import call
from trainer.networks.objective import linked

_UNIT_STARTS = 32  # a ReLU unit has no gradient where it is off, so it gets the best of several


@dataclass
class Found:
    target: str
    success: bool
    cost: float  # of `input`; for a unit, minus its activation
    input: Tensor  # in the user's units
    network_input: Tensor
    reason: str | None = None  # why it failed


class _Goal:
    """The cost of each row of a batch of inputs, a row for each target."""

    def __init__(self, model: Model, target: Any, blank: Tensor) -> None:
        self._model = model
        with torch.no_grad():
            self._output = self._predictions(blank)[0]
        targets = self._listed(target)
        self.is_units = all(self._is_unit(each) for each in targets)
        self.names = [each if isinstance(each, str) else str(_plain(each)) for each in targets]
        if self.is_units:
            self._units = [self._unit(each, blank) for each in targets]
        else:
            self._wanted = torch.stack([self._vector(each) for each in targets])

    def _predictions(self, inputs: Tensor) -> Tensor:
        return linked(call(self._model.network, inputs), self._model.link, self._model.class_axis)  # type: ignore[no-any-return]

    def _classes(self) -> list[Any]:
        return self._model.labels or list(range(max(2, self._output.numel())))

    def _is_unit(self, target: Any) -> bool:
        return isinstance(target, str) and target.startswith("activations.") and target not in self._classes()

    def _listed(self, target: Any) -> list[Any]:
        if isinstance(target, str) and target == "all" and target not in self._classes():
            return self._classes()
        target = _plain(target)
        if not isinstance(target, list | tuple):
            return [target]
        if not target:
            raise UsageError("there is no target; give a class, a label or an output vector")
        is_vector = any(isinstance(each, float) for each in target) and self._output.numel() > 1
        is_shaped = self._output.ndim > 1 and torch.as_tensor(target).shape == self._output.shape
        return [target] if is_vector or is_shaped else list(target)

    def _vector(self, target: Any) -> Tensor:
        model, output = self._model, self._output
        is_regression = model.link in ("none", "rate") and output.numel() == 1 and not model.labels
        if isinstance(target, list | tuple | float | Tensor) or is_regression:
            try:
                kind = torch.float64 if "targets" in model.preprocess.long else output.dtype
                values = torch.as_tensor(float(target) if isinstance(target, str) else target, dtype=kind)
                return model.preprocess.targets(values.reshape(1, *output.shape))[0].to(output)  # type: ignore[no-any-return]
            except (RuntimeError, ValueError, TypeError):
                raise UsageError(
                    f"the target {target!r:.60} should be {output.numel()} numbers, one for each output"
                ) from None
        names = [str(label) for label in self._classes()]
        if str(target) not in names and not (str(target).isdecimal() and int(target) < len(names)):
            raise UsageError(f"the target {target!r} is no label or class; choose from {listed(names, 20)}")
        position = names.index(str(target)) if str(target) in names else int(target)
        if output.numel() == 1:
            return torch.full_like(output, position)
        if output.ndim != 1:
            raise UsageError(f"outputs have shape {tuple(output.shape)}, so the target must be a whole output")
        return nn.functional.one_hot(torch.tensor(position), len(output)).to(output)

    def _activations(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        """[row, unit]: a convolution's channels, or else the last axis, averaged over the rest."""
        seen: list[Any] = []
        with tapping({"": layer}, lambda _, output: seen.append(torch.clone(main_output(output)))):  # type: ignore[arg-type]
            call(self._model.network, inputs)
        if not seen:
            raise UsageError("that layer takes no part in the forward pass")
        values = seen[0].movedim(1, -1) if seen[0].ndim > 3 or isinstance(layer, nn.Conv1d) else seen[0]
        return values.reshape(len(values), -1, values.shape[-1]).mean(1)  # type: ignore[no-any-return]

    def _unit(self, target: str, blank: Tensor) -> tuple[nn.Module, int]:
        name, _, unit = target.rpartition(":")
        if not unit.isdecimal():
            raise UsageError(f"the target {target!r} needs a unit or channel, as in {target}:0")
        layer = layer_named(self._model.network, name)
        if int(unit) >= (count := self._activations(layer, blank).shape[1]):
            raise UsageError(f"{name} has units 0 to {count - 1}, not {unit}")
        return layer, int(unit)

    def costs(self, inputs: Tensor) -> Tensor:
        if not self.is_units:
            return (self._predictions(inputs) - self._wanted).square().flatten(1).sum(1)
        layers = {layer: self._activations(layer, inputs) for layer in {layer for layer, _ in self._units}}
        return -torch.stack([layers[layer][row, unit] for row, (layer, unit) in enumerate(self._units)])


def _plain(target: Any) -> Any:
    return target.tolist() if hasattr(target, "tolist") else target


def _penalty(inputs: Tensor, l2: float, total_variation: float) -> Tensor:
    """Variation is along an image's last two axes, a sequence's both, or a vector's one."""
    total = l2 * inputs.square().sum()
    for axis in range(max(1, inputs.ndim - 2), inputs.ndim) if total_variation else ():
        total = total + total_variation * inputs.diff(dim=axis).abs().sum()
    return total


@checked
def maximise(
    model: Model | nn.Module,
    target: Any,
    *,
    input_shape: Sequence[Count] | None = None,
    desired_cost: NonNegative = 0.05,
    max_steps: Count = 1024,
    attempts: Count = 2,
    lr: Positive | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
    bounds: Literal["data", "none"] | tuple[float, float] = "data",
    l2: NonNegative = 0.0,
    total_variation: NonNegative = 0.0,
    seed: int = 0,
) -> list[Found]:
    """Optimises a small random input for each target, on a copy of the network.

    A target is a class, a label, a whole output vector (of floats), or a unit such as
    "activations.hidden:3". Give one, a list, or "all". `bounds` are in the network's units.
    """
    model = model if isinstance(model, Model) else Model(model, Pipeline())
    if len(model._parts()) > 1:
        raise UsageError("it takes one network, and this is an ensemble; name one fold")
    network = copy_of(model.network).eval().requires_grad_(False)
    if not (shape := input_shape or model.input_shape):
        raise UsageError("the shape of an input is not known; give input_shape")
    if any(isinstance(module, nn.Embedding) for module in network.modules()):
        raise UsageError("the network embeds whole numbers, which have no gradient to follow")
    like = next(network.parameters(), torch.zeros(()))
    network.to(dtype := torch.promote_types(like.dtype, torch.float32))
    blank = torch.zeros(1, *shape, dtype=dtype, device=like.device)
    goal = _Goal(dataclasses.replace(model, network=network), target, blank)
    limits = {"data": model.input_range, "none": None}.get(bounds) if isinstance(bounds, str) else bounds
    low, high = (torch.as_tensor(end).to(blank) for end in limits or (-torch.inf, torch.inf))
    span = float((high - low).mean()) if limits else 1.0
    random, count = torch.Generator().manual_seed(seed), len(goal.names)

    def start(scale: float) -> Tensor:
        return (torch.randn(count, *shape, generator=random).to(blank) * scale * span).clamp(low, high)

    best, best_costs = start(0), blank.new_full((count,), torch.inf)
    has_slope = torch.zeros_like(best_costs, dtype=torch.bool)
    enough = -torch.inf if goal.is_units else desired_cost
    for _ in range(attempts):
        inputs = start(0.01)
        for trial in range(_UNIT_STARTS * goal.is_units):
            other = start((trial + 1) / _UNIT_STARTS)
            is_off = goal.costs(inputs) == 0
            inputs[is_off] = other[is_off]
        stepper = optimizer([inputs.requires_grad_()], lr=lr or 0.02 * span)
        for step in range(max_steps + 1):
            with torch.enable_grad():
                costs = goal.costs(inputs.clone())
                is_better = (costs < best_costs) & (best_costs > enough)
                best[is_better], best_costs[is_better] = (inputs.detach()[is_better], costs.detach()[is_better])
                if step == max_steps or bool((best_costs <= enough).all()) or not costs.requires_grad:
                    break
                (slope,) = torch.autograd.grad(costs.sum(), inputs)
                has_slope |= slope.flatten(1).any(1)
                inputs.grad = slope + torch.autograd.grad(_penalty(inputs, l2, total_variation), inputs)[0]
            stepper.step()
            inputs.detach().clamp_(low, high)
        if bool(has_slope.all() if goal.is_units else (best_costs <= enough).all()):
            break
    return _results(model, goal, best, has_slope, desired_cost, f"{attempts} attempts of {max_steps} steps")


def _results(model: Model, goal: _Goal, best: Tensor, has_slope: Tensor, desired: float, effort: str) -> list[Found]:
    restored = model.preprocess.restore_inputs(best.cpu())
    again = model.preprocess.inputs(restored).to(best)
    if not torch.allclose(again, best, atol=1e-4, rtol=1e-4):  # as when one-hot columns are rounded
        best = again
    found = []
    for row, (name, cost) in enumerate(zip(goal.names, goal.costs(best.clone()).tolist(), strict=True)):
        success, reason = bool(has_slope[row]) if goal.is_units else cost <= desired, None
        if not success and not has_slope[row]:
            reason = "the unit is dead: no input tried moves it" if goal.is_units else "no input tried moves the output"
        elif not success:
            reason = f"not reached: the cost is still {cost:.4g} after {effort}"
        found.append(Found(name, success, cost, restored[row], best[row].cpu(), reason))
    return found
