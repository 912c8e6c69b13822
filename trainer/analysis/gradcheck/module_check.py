"""The five parts of a gradient check, and the search for the layer at fault."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from trainer.analysis.gradcheck.jacobians import JacobianChecker, Variable
from trainer.analysis.gradcheck.perturbation import add_to_output
from trainer.analysis.gradcheck.report import Comparison, Report, Tolerance
from trainer.core.arguments import NonNegative, Positive, checked
from trainer.core.containers import find_nested, map_tensors
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of, freeze_spectral_norms
from trainer.core.randomness import fork_rng
from trainer.networks.activations import layers_matching, output_hooks
from trainer.registry.patterns import as_patterns
from trainer.registry.tensors import tensors_matching
from trainer.registry.tree import Registry
from trainer.registry.views import unwrap_module

_MAX_FULL_ELEMENTS = 5000  # A module with no more inputs and parameters than this gets full Jacobians.
_MAX_FULL_ACTIVATIONS = 128

Forward = Callable[..., Any]


def _call(module: nn.Module, *inputs: Any) -> Any:
    return module(*inputs)


def _as_float64_leaf(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.to(torch.float64, copy=True).requires_grad_() if tensor.is_floating_point() else tensor


class _GradientPresence(NamedTuple):
    parameters_with: list[str]
    parameters_without: list[str]
    inputs_without: list[str]


class _ModuleFunction:
    """A float64 module with its inputs, as a deterministic function: each call resets the seed and the buffers."""

    def __init__(self, module: nn.Module, inputs: Any, forward: Forward, seed: int) -> None:
        self.module = module
        self._forward = forward
        self._seed = seed
        self.inputs = map_tensors(_as_float64_leaf, inputs)
        self._buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        named = {f"inputs{keystr(path)}": t for path, t in tree_leaves_with_path(self.inputs) if isinstance(t, Tensor)}
        self.float_inputs = {name: tensor for name, tensor in named.items() if tensor.requires_grad and tensor.numel()}
        self.integer_inputs = [name for name, tensor in named.items() if not tensor.requires_grad]

    def __call__(self) -> Tensor:
        """Returns all the float outputs as one flat tensor."""
        torch.default_generator.manual_seed(self._seed)
        for buffer, saved in self._buffers:
            buffer.data.copy_(saved)
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # The forward pass may create tensors itself, such as noise.
        try:
            outputs = self._forward(self.module, *map_tensors(torch.clone, self.inputs))
        finally:
            torch.set_default_dtype(default_dtype)
        flat = [t.reshape(-1).double() for t in find_nested(outputs, Tensor) if t.is_floating_point()]
        return torch.cat(flat) if flat else torch.zeros(0)

    def gradient_presence(self, requires_grad: bool) -> _GradientPresence:
        """Runs a backward pass on a copy whose parameters all have `requires_grad`, and returns what got a gradient."""
        copy = _ModuleFunction(copy_of(self.module), self.inputs, self._forward, self._seed)
        parameters = {
            f"layers.{name}": parameter.requires_grad_(requires_grad)
            for name, parameter in copy.module.named_parameters()
            if parameter.is_floating_point()
        }
        outputs = copy()
        if outputs.requires_grad:
            outputs.backward(torch.ones_like(outputs))
        return _GradientPresence(
            parameters_with=[path for path, parameter in parameters.items() if parameter.grad is not None],
            parameters_without=[path for path, parameter in parameters.items() if parameter.grad is None],
            inputs_without=[name for name, tensor in copy.float_inputs.items() if tensor.grad is None],
        )


@checked
def check_gradients(
    module: nn.Module,
    *inputs: Any,
    feedback: bool = True,
    learning: bool = True,
    activations: bool = True,
    frozen: bool = True,
    alive: bool = True,
    parameters: str | Sequence[str] = "layers.**",
    layers: str | Sequence[str] = "activations.**",
    probe: Positive = 1e-5,
    relative_tolerance: NonNegative = 1e-5,
    absolute_tolerance: NonNegative = 1e-6,
    seed: int = 0,
    verbose: bool = False,
    forward: Forward = _call,
) -> Report:
    """Checks a float64 copy of `module` on `inputs`; `docs/gradients.md` explains each part.

    `forward(module, *inputs)` gives what is differentiated, such as a loss.

    >>> check_gradients(nn.Linear(3, 2), torch.randn(4, 3)).passed
    True
    """
    tolerance = Tolerance(probe, relative_tolerance, absolute_tolerance)
    with fork_rng(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        module = copy_of(unwrap_module(module)).cpu().double()
        module.zero_grad()
        freeze_spectral_norms(module)
        function = _ModuleFunction(module, inputs, forward, seed)
        report = Report(tolerance, verbose)
        report.skipped = [f"{name} holds whole numbers" for name in function.integer_inputs]
        chosen_inputs = function.float_inputs if feedback else {}
        chosen_parameters = _parameters_matching(module, parameters) if learning else {}
        chosen_layers = _layers_to_check(module, layers) if activations else {}
        size = sum(tensor.numel() for tensor in (*function.float_inputs.values(), *module.parameters()))
        is_small = size <= _MAX_FULL_ELEMENTS
        report.comparisons += _compare_tensors(function, chosen_inputs, chosen_parameters, tolerance, seed, is_small)
        report.comparisons += _compare_activations(function, chosen_layers, tolerance, seed, is_small)

        has_floats = bool(function.float_inputs) or any(p.is_floating_point() for p in module.parameters())
        has_derivatives = has_floats and len(function()) > 0
        if frozen and has_derivatives:
            found = function.gradient_presence(requires_grad=False)
            faults = {"gets a gradient though frozen": found.parameters_with, "gets no gradient": found.inputs_without}
            report.add_finding("frozen", faults)
        if alive and has_derivatives:
            found = function.gradient_presence(requires_grad=True)
            report.add_finding("alive", {"gets no gradient": found.parameters_without + found.inputs_without})
        if report.failures:
            report.culprits = list(dict.fromkeys(_find_faulty_layers(function, "layers", tolerance, seed)))
    return report


def _parameters_matching(module: nn.Module, patterns: str | Sequence[str]) -> dict[str, Tensor]:
    """Returns the non-empty float parameters that `patterns` match, and makes them require gradients."""
    matches: dict[str, Tensor] = {}
    if patterns == "layers.**":
        matches = {f"layers.{name}": parameter for name, parameter in module.named_parameters()}
    else:
        registry = Registry.of(module)
        for pattern in as_patterns(patterns):
            matches |= tensors_matching(registry, pattern)
    return {
        path: tensor.requires_grad_()
        for path, tensor in matches.items()
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.numel()
    }


def _layers_to_check(module: nn.Module, patterns: str | Sequence[str]) -> dict[str, nn.Module]:
    found = layers_matching(module, as_patterns(patterns))
    if not found and patterns != "activations.**":
        raise UsageError(f"layers = {patterns!r} matches no layer; write it like activations.hidden")
    return found


def _compare_tensors(
    function: _ModuleFunction,
    inputs: dict[str, Tensor],
    parameters: dict[str, Tensor],
    tolerance: Tolerance,
    seed: int,
    is_small: bool,
) -> list[Comparison]:
    """Compares the derivatives with respect to `inputs` and `parameters`."""
    variables = [Variable("feedback", name, tensor, is_small) for name, tensor in inputs.items()]
    variables += [Variable("learning", name, tensor, is_small) for name, tensor in parameters.items()]
    return list(JacobianChecker(function, tolerance, seed, is_small).compare(variables))


def _compare_activations(
    function: _ModuleFunction, layers: dict[str, nn.Module], tolerance: Tolerance, seed: int, is_small: bool
) -> list[Comparison]:
    """Compares the derivatives with respect to the outputs of `layers`, by probing zeros that are added to each."""
    if not layers:
        return []
    offsets: dict[tuple[str, torch.Size], Tensor] = {}

    def add_offset(name: str, output: Any) -> Any:
        def offset(tensor: Tensor) -> Tensor:
            zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, requires_grad=True)
            return offsets.setdefault((name, tensor.shape), zeros)

        return add_to_output(output, offset)

    with output_hooks(layers, add_offset):
        checker = JacobianChecker(function, tolerance, seed, is_small)  # Its first forward pass fills `offsets`.
        variables = []
        for (name, _), zeros in offsets.items():
            if zeros.numel():
                is_full = is_small and zeros.numel() <= _MAX_FULL_ACTIVATIONS
                variables.append(Variable("activations", f"activations.{name}", zeros, is_full))
        return list(checker.compare(variables))


def _child_layers(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yields a module's children with their paths, and looks inside `ModuleList` and `ModuleDict`."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _child_layers(child, f"{path}.{name}")
        else:
            yield f"{path}.{name}", child


def _first_calls(function: _ModuleFunction, path: str) -> dict[str, tuple[nn.Module, Any]]:
    """Runs a forward pass, and returns each child layer with the `(args, kwargs)` of its first call."""
    calls: dict[str, tuple[nn.Module, Any]] = {}
    with ExitStack() as stack, torch.no_grad():
        for name, child in _child_layers(function.module, path):

            def record(module: nn.Module, args: Any, kwargs: Any, name: str = name) -> None:
                calls.setdefault(name, (module, tree_map_only(Tensor, torch.clone, (args, kwargs))))

            stack.enter_context(child.register_forward_pre_hook(record, with_kwargs=True))
        function()
    return calls


def _find_faulty_layers(function: _ModuleFunction, path: str, tolerance: Tolerance, seed: int) -> Iterator[str]:
    """Yields the innermost layers that fail when checked alone, or the module itself if none of its layers does."""
    has_faulty_child = False
    for name, (child, arguments) in _first_calls(function, path).items():
        alone = _ModuleFunction(child, arguments, lambda layer, args, kwargs: layer(*args, **kwargs), seed)
        if not all(bool(tensor.isfinite().all()) for tensor in alone.float_inputs.values()):
            continue  # An earlier layer is at fault.
        parameters = _parameters_matching(child, "layers.**")
        comparisons = _compare_tensors(alone, alone.float_inputs, parameters, tolerance, seed, is_small=False)
        if any(comparison.failed.any() for comparison in comparisons):
            has_faulty_child = True
            yield from _find_faulty_layers(alone, name, tolerance, seed)
    if not has_faulty_child:
        yield path if path != "layers" else "network.self"
