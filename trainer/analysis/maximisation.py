"""Finds an input that makes a network give a wanted output."""

import dataclasses
import functools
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
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.models.model import Model
from trainer.networks.activations import layer_named, output_hooks
from trainer.networks.forward_calls import call_network

# A ReLU unit has no gradient where it is off, so up to this many starting points are tried for a unit.
_UNIT_STARTS = 32


@dataclass
class Found:
    """The best input that `maximise` found for one target."""

    target: str
    success: bool
    cost: float  # the squared error at `input` or, for a unit, minus its activation
    input: Tensor  # in the user's units
    network_input: Tensor  # after preprocessing
    reason: str | None = None  # why it failed


class _Targets:
    """The parsed targets of `maximise`: either wanted outputs, or hidden units whose activation is to be raised."""

    def __init__(self, model: Model, target: Any, zeros: Tensor) -> None:
        self._model = model
        with torch.no_grad():
            self._sample_output = self._predictions(zeros)[0]
        targets = self._as_list(target)
        self.are_units = all(self._is_unit(each) for each in targets)
        self.names = [each if isinstance(each, str) else str(_to_python(each)) for each in targets]
        if self.are_units:
            self._units = [self._parse_unit(each, zeros) for each in targets]
        else:
            self._target_outputs = torch.stack([self._output_for(each) for each in targets])

    def _predictions(self, inputs: Tensor) -> Tensor:
        return self._model._linked(call_network(self._model.network, inputs))  # type: ignore[no-any-return]

    def _classes(self) -> list[Any]:
        return self._model.labels or list(range(max(2, self._sample_output.numel())))

    def _is_unit(self, target: Any) -> bool:
        return isinstance(target, str) and target.startswith("activations.") and target not in self._classes()

    def _as_list(self, target: Any) -> list[Any]:
        """Returns the separate targets in the argument. A list of floats is one output vector, not several targets."""
        if isinstance(target, str) and target == "all" and target not in self._classes():
            return self._classes()
        target = _to_python(target)
        if not isinstance(target, list | tuple):
            return [target]
        if not target:
            raise UsageError("there is no target; give a class, a label or an output vector")
        is_vector = any(isinstance(each, float) for each in target) and self._sample_output.numel() > 1
        is_shaped = self._sample_output.ndim > 1 and torch.as_tensor(target).shape == self._sample_output.shape
        return [target] if is_vector or is_shaped else list(target)

    def _output_for(self, target: Any) -> Tensor:
        """Returns the network output that a target asks for: one-hot for a class, and preprocessed for numbers."""
        model = self._model
        output = self._sample_output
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
        if str(target) in names:
            position = names.index(str(target))
        elif str(target).isdecimal() and int(target) < len(names):
            position = int(target)
        else:
            raise UsageError(f"the target {target!r} is no label or class; choose from {listed(names, 20)}")
        if output.numel() == 1:
            return torch.full_like(output, position)
        if output.ndim != 1:
            raise UsageError(f"outputs have shape {tuple(output.shape)}, so the target must be a whole output")
        return nn.functional.one_hot(torch.tensor(position), len(output)).to(output)

    def _activations(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        """Returns [row, unit]. Units are a convolution's channels or else the last axis; other axes are averaged."""
        seen: list[Any] = []
        with output_hooks({"": layer}, lambda _, output: seen.append(torch.clone(main_output(output)))):  # type: ignore[arg-type]
            call_network(self._model.network, inputs)
        if not seen:
            raise UsageError("that layer takes no part in the forward pass")
        values = seen[0].movedim(1, -1) if seen[0].ndim > 3 or isinstance(layer, nn.Conv1d) else seen[0]
        return values.reshape(len(values), -1, values.shape[-1]).mean(1)  # type: ignore[no-any-return]

    def _parse_unit(self, target: str, zeros: Tensor) -> tuple[nn.Module, int]:
        """Returns the layer and the index that a target such as "activations.hidden:3" names."""
        name, _, unit = target.rpartition(":")
        if not unit.isdecimal():
            raise UsageError(f"the target {target!r} needs a unit or channel, as in {target}:0")
        layer = layer_named(self._model.network, name)
        count = self._activations(layer, zeros).shape[1]
        if int(unit) >= count:
            raise UsageError(f"{name} has units 0 to {count - 1}, not {unit}")
        return layer, int(unit)

    def costs(self, inputs: Tensor) -> Tensor:
        """Returns the cost of each row of `inputs`, which has a row for each target."""
        if not self.are_units:
            return (self._predictions(inputs) - self._target_outputs).square().flatten(1).sum(1)
        layers = {layer for layer, _ in self._units}
        activations = {layer: self._activations(layer, inputs) for layer in layers}
        return -torch.stack([activations[layer][row, unit] for row, (layer, unit) in enumerate(self._units)])


def _to_python(target: Any) -> Any:
    return target.tolist() if hasattr(target, "tolist") else target


def _penalty(inputs: Tensor, l2: float, total_variation: float) -> Tensor:
    """Returns the L2 and total-variation penalty. Variation is along a sample's last two axes, or its only one."""
    total = l2 * inputs.square().sum()
    if total_variation:
        for axis in range(max(1, inputs.ndim - 2), inputs.ndim):
            total = total + total_variation * inputs.diff(dim=axis).abs().sum()
    return total


class _Search:
    """Runs gradient descent on a batch of inputs, with a row for each target, and keeps the best of each row."""

    def __init__(self, targets: _Targets, zeros: Tensor, limits: Any, desired_cost: float, seed: int) -> None:
        self._targets = targets
        self._zeros = zeros
        self._low, self._high = (torch.as_tensor(end).to(zeros) for end in limits or (-torch.inf, torch.inf))
        self._generator = torch.Generator().manual_seed(seed)
        self._stop_cost = -torch.inf if targets.are_units else desired_cost  # No activation is ever high enough.
        self.span = float((self._high - self._low).mean()) if limits else 1.0  # the typical range of an input
        self.best = self._random_inputs(0)
        self._best_costs = zeros.new_full((len(targets.names),), torch.inf)
        self.had_gradient = torch.zeros_like(self._best_costs, dtype=torch.bool)

    def _random_inputs(self, scale: float) -> Tensor:
        noise = torch.randn(len(self._targets.names), *self._zeros.shape[1:], generator=self._generator)
        return (noise.to(self._zeros) * scale * self.span).clamp(self._low, self._high)

    def _all_reached(self) -> bool:
        return bool((self._best_costs <= self._stop_cost).all())

    def has_succeeded(self) -> bool:
        """Returns whether another attempt is needless: each output was reached, or each unit had a gradient."""
        return bool(self.had_gradient.all()) if self._targets.are_units else self._all_reached()

    def starting_inputs(self) -> Tensor:
        """Returns small random inputs. A unit that is off there gets larger and larger ones, until it is on."""
        inputs = self._random_inputs(0.01)
        if self._targets.are_units:
            for trial in range(_UNIT_STARTS):
                larger = self._random_inputs((trial + 1) / _UNIT_STARTS)
                is_off = self._targets.costs(inputs) == 0
                inputs[is_off] = larger[is_off]
        return inputs.requires_grad_()

    def descend(
        self, inputs: Tensor, optimizer: torch.optim.Optimizer, max_steps: int, penalty: Callable[[Tensor], Tensor]
    ) -> None:
        """Optimises `inputs` in place until every target is reached, or for `max_steps`."""
        for step in range(max_steps + 1):
            with torch.enable_grad():
                costs = self._targets.costs(inputs.clone())
                is_better = (costs < self._best_costs) & (self._best_costs > self._stop_cost)
                self.best[is_better] = inputs.detach()[is_better]
                self._best_costs[is_better] = costs.detach()[is_better]
                if step == max_steps or self._all_reached() or not costs.requires_grad:
                    return
                (gradient,) = torch.autograd.grad(costs.sum(), inputs)
                self.had_gradient |= gradient.flatten(1).any(1)
                inputs.grad = gradient + torch.autograd.grad(penalty(inputs), inputs)[0]
            optimizer.step()
            inputs.detach().clamp_(self._low, self._high)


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
    if len(model._weighted_members()) > 1:
        raise UsageError("it takes one network, and this is an ensemble; name one fold")
    network = copy_of(model.network).eval().requires_grad_(False)
    shape = input_shape or model.input_shape
    if not shape:
        raise UsageError("the shape of an input is not known; give input_shape")
    if any(isinstance(module, nn.Embedding) for module in network.modules()):
        raise UsageError("the network embeds whole numbers, which have no gradient to follow")
    like = next(iter(network.parameters()), torch.zeros(()))
    dtype = torch.promote_types(like.dtype, torch.float32)
    network.to(dtype)
    zeros = torch.zeros(1, *shape, dtype=dtype, device=like.device)
    targets = _Targets(dataclasses.replace(model, network=network), target, zeros)
    limits = {"data": model.input_range, "none": None}.get(bounds) if isinstance(bounds, str) else bounds
    search = _Search(targets, zeros, limits, desired_cost, seed)
    penalty = functools.partial(_penalty, l2=l2, total_variation=total_variation)
    for _ in range(attempts):
        inputs = search.starting_inputs()
        search.descend(inputs, optimizer([inputs], lr=lr or 0.02 * search.span), max_steps, penalty)
        if search.has_succeeded():
            break
    return _results(model, targets, search, desired_cost, f"{attempts} attempts of {max_steps} steps")


def _results(model: Model, targets: _Targets, search: _Search, desired_cost: float, effort: str) -> list[Found]:
    """Returns the best inputs in the user's units, each judged by what the network makes of it in that form."""
    best = search.best
    restored = model.preprocess.restore_inputs(best.cpu())
    round_trip = model.preprocess.as_rows(model.preprocess.inputs(restored)).to(best)
    if not torch.allclose(round_trip, best, atol=1e-4, rtol=1e-4):  # Restoring rounds one-hot columns, for example.
        best = round_trip
    costs = targets.costs(best.clone()).tolist()
    results = []
    for row, (name, cost) in enumerate(zip(targets.names, costs, strict=True)):
        had_gradient = bool(search.had_gradient[row])
        success = had_gradient if targets.are_units else cost <= desired_cost
        if success:
            reason = None
        elif had_gradient:
            reason = f"not reached: the cost is still {cost:.4g} after {effort}"
        elif targets.are_units:
            reason = "the unit is dead: no input tried moves it"
        else:
            reason = "no input tried moves the output"
        results.append(Found(name, success, cost, restored[row], best[row].cpu(), reason))
    return results
