"""The five parts of a gradient check, and the search for the layer at fault."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from trainer.analysis.gradcheck.differences import Differences, Variable
from trainer.analysis.gradcheck.nudging import shifted
from trainer.analysis.gradcheck.report import Report, Tolerance
from trainer.core.arguments import NonNegative, Positive, checked
from trainer.core.containers import inside, map_tensors
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of, hold_spectral_norms
from trainer.core.randomness import fork_rng
from trainer.networks.activations import layers_matching, tapping
from trainer.registry.patterns import as_patterns
from trainer.registry.tensors import tensors_matching
from trainer.registry.tree import Registry
from trainer.registry.views import unwrapped

MOST_ELEMENTS = 5000  # in the inputs and parameters of a module that gets full Jacobians
_MOST_ACTIVATIONS = 128

Forward = Callable[..., Any]


def _call(module: nn.Module, *inputs: Any) -> Any:
    return module(*inputs)


def _leaf(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.to(torch.float64, copy=True).requires_grad_() if tensor.is_floating_point() else tensor


class _Subject:
    """A float64 module and inputs, as a function that gives the same numbers each time."""

    def __init__(self, module: nn.Module, inputs: Any, forward: Forward, seed: int) -> None:
        self.module, self._forward, self._seed = module, forward, seed
        self.inputs = map_tensors(_leaf, inputs)
        self._buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        named = {f"inputs{keystr(path)}": t for path, t in tree_leaves_with_path(self.inputs) if isinstance(t, Tensor)}
        self.floats = {name: tensor for name, tensor in named.items() if tensor.requires_grad and tensor.numel()}
        self.integers = [name for name, tensor in named.items() if not tensor.requires_grad]

    def __call__(self) -> Tensor:
        torch.default_generator.manual_seed(self._seed)
        for buffer, saved in self._buffers:
            buffer.data.copy_(saved)
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # for what the forward pass makes itself, such as noise
        try:
            outputs = self._forward(self.module, *map_tensors(torch.clone, self.inputs))
        finally:
            torch.set_default_dtype(usual)
        floats = [t.reshape(-1).double() for t in inside(outputs, Tensor) if t.is_floating_point()]
        return torch.cat(floats) if floats else torch.zeros(0)

    def backward(self, trains: bool) -> tuple[list[str], list[str], list[str]]:
        """Of a frozen or unfrozen copy: the parameters with a gradient and without, and the inputs without."""
        twin = _Subject(copy_of(self.module), self.inputs, self._forward, self._seed)
        parameters = {n: p.requires_grad_(trains) for n, p in twin.module.named_parameters() if p.is_floating_point()}
        if (outputs := twin()).requires_grad:
            outputs.backward(torch.ones_like(outputs))
        given = [f"layers.{name}" for name, parameter in parameters.items() if parameter.grad is not None]
        missed = [f"layers.{name}" for name, parameter in parameters.items() if parameter.grad is None]
        return given, missed, [name for name, tensor in twin.floats.items() if tensor.grad is None]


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
        twin = copy_of(unwrapped(module)).cpu().double()
        twin.zero_grad()
        hold_spectral_norms(twin)
        subject, report = _Subject(twin, inputs, forward, seed), Report(tolerance, verbose)
        report.skipped = [f"{name} holds whole numbers" for name in subject.integers]
        learnt = _chosen_parameters(twin, parameters) if learning else {}
        tapped = _chosen_layers(twin, layers) if activations else {}
        _compare(subject, report, subject.floats if feedback else {}, learnt, tapped, seed, may_be_full=True)
        has_tensors = bool(subject.floats) or any(p.is_floating_point() for p in twin.parameters())
        has_tensors = has_tensors and bool(len(subject()))  # with no output, there is no derivative to check
        if frozen and has_tensors:
            given, _, cut_off = subject.backward(trains=False)
            report.add_finding("frozen", {"gets a gradient though frozen": given, "gets no gradient": cut_off})
        if alive and has_tensors:
            _, missed, cut_off = subject.backward(trains=True)
            report.add_finding("alive", {"gets no gradient": missed + cut_off})
        if report.failures:
            report.culprits = list(dict.fromkeys(_culprits(subject, "layers", tolerance, seed)))
    return report


def _chosen_parameters(module: nn.Module, patterns: str | Sequence[str]) -> dict[str, Tensor]:
    if patterns == "layers.**":
        found: dict[str, Tensor] = {f"layers.{name}": p for name, p in module.named_parameters()}
    else:
        registry = Registry.of(module)
        found = {path: t for text in as_patterns(patterns) for path, t in tensors_matching(registry, text).items()}
    chosen = {
        path: t for path, t in found.items() if isinstance(t, nn.Parameter) and t.is_floating_point() and t.numel()
    }
    return {path: tensor.requires_grad_() for path, tensor in chosen.items()}


def _chosen_layers(module: nn.Module, patterns: str | Sequence[str]) -> dict[str, nn.Module]:
    found = layers_matching(module, as_patterns(patterns))
    if not found and patterns != "activations.**":
        raise UsageError(f"layers = {patterns!r} matches no layer; write it like activations.hidden")
    return found


def _compare(
    subject: _Subject, report: Report, inputs: dict[str, Tensor], learnt: dict[str, Tensor],
    tapped: dict[str, nn.Module], seed: int, may_be_full: bool,
) -> None:  # fmt: skip
    size = sum(tensor.numel() for tensor in (*subject.floats.values(), *subject.module.parameters()))
    is_small = may_be_full and size <= MOST_ELEMENTS
    variables = [Variable("feedback", name, tensor, is_small) for name, tensor in inputs.items()]
    variables += [Variable("learning", name, tensor, is_small) for name, tensor in learnt.items()]
    report.comparisons += Differences(subject, report.tolerance, seed, is_small).compare(variables)
    if not tapped:
        return
    shifts: dict[tuple[str, torch.Size], Tensor] = {}  # zeros added to each output, which are then probed

    def tap(name: str, output: Any) -> Any:
        return shifted(
            output,
            lambda t: shifts.setdefault((name, t.shape), torch.zeros(t.shape, dtype=t.dtype, requires_grad=True)),
        )

    with tapping(tapped, tap):
        differences = Differences(subject, report.tolerance, seed, is_small)
        report.comparisons += differences.compare([
            Variable("activations", f"activations.{name}", shift, is_small and shift.numel() <= _MOST_ACTIVATIONS)
            for (name, _), shift in shifts.items() if shift.numel()
        ])  # fmt: skip


def _parts(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """A module's children, with the lists and dicts that only hold others opened up."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child, f"{path}.{name}")
        else:
            yield f"{path}.{name}", child


def _culprits(subject: _Subject, path: str, tolerance: Tolerance, seed: int) -> Iterator[str]:
    """Checks each layer alone, on the inputs that it had. If all are sound, their parent is not."""
    calls: dict[str, tuple[nn.Module, Any]] = {}
    with ExitStack() as stack, torch.no_grad():
        for name, child in _parts(subject.module, path):

            def keep(module: nn.Module, args: Any, kwargs: Any, name: str = name) -> None:
                calls.setdefault(name, (module, tree_map_only(Tensor, torch.clone, (args, kwargs))))

            stack.enter_context(child.register_forward_pre_hook(keep, with_kwargs=True))
        subject()
    is_explained = False
    for name, (child, arguments) in calls.items():
        alone, report = (
            _Subject(child, arguments, lambda m, args, kwargs: m(*args, **kwargs), seed),
            Report(tolerance),
        )
        if all(bool(tensor.isfinite().all()) for tensor in alone.floats.values()):  # else the fault is earlier
            _compare(alone, report, alone.floats, _chosen_parameters(child, "layers.**"), {}, seed, may_be_full=False)
        if report.failures:
            is_explained = True
            yield from _culprits(alone, name, tolerance, seed)
    if not is_explained:
        yield path if path != "layers" else "network.self"
