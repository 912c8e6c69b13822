"""Copies modules, and controls the state that batch norms and spectral norms keep beside their parameters."""

import copy
import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from trainer.core.containers import find_nested

_T = TypeVar("_T")
# These norms are in evaluation mode because they are frozen.
_frozen_norms: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def copy_of(thing: _T) -> _T:
    """Returns a deep copy, even of a module that keeps a result of its forward pass, as the older `weight_norm` does.

    `copy.deepcopy` alone refuses such tensors, because they are not leaves of the autograd graph.
    """
    memo: dict[int, Any] = {}
    if isinstance(thing, nn.Module):
        for module in thing.modules():
            for tensor in find_nested(list(vars(module).values()), Tensor, depth=3):
                if not tensor.is_leaf:
                    memo[id(tensor)] = tensor.detach().clone()
    duplicate = copy.deepcopy(thing, memo)
    if isinstance(thing, nn.Module) and isinstance(duplicate, nn.Module):
        parts = {
            id(each): memo.get(id(each), each) for each in (*thing.modules(), *thing.parameters(), *thing.buffers())
        }
        for module in duplicate.modules():
            tables: list[dict[Any, Any]] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
            for table in tables:
                table.update({key: _rebound(each, parts) for key, each in table.items() if type(each) is FunctionType})
    return duplicate


def _rebound(function: FunctionType, parts: dict[int, Any]) -> FunctionType:
    """Returns a function that uses the copy's layers and weights where it refers to the original's."""
    cells = []
    for cell in function.__closure__ or ():
        cells.append(cell)
        with suppress(ValueError):  # The variable has no value yet.
            if id(cell.cell_contents) in parts:
                cells[-1] = CellType(parts[id(cell.cell_contents)])
    module = function.__globals__
    replaced = {name: parts[id(module[name])] for name in function.__code__.co_names if id(module.get(name)) in parts}
    if not replaced and all(map(operator.is_, cells, function.__closure__ or ())):
        return function
    variables = module | replaced if replaced else module
    rebound = FunctionType(function.__code__, variables, function.__name__, function.__defaults__, tuple(cells))
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound


@contextmanager
def preserve_buffers(*modules: nn.Module) -> Iterator[None]:
    """Swaps the modules' buffers for copies, so that whatever runs in this context leaves the originals unchanged."""
    submodules = [module for each in modules for module in each.modules()]
    buffers = [(module, name, buffer) for module in submodules for name, buffer in module.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        module._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            module._buffers[name] = buffer


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Returns a module's parameters without its layers'. A user's own `parameters` may take no `recurse`."""
    return list(nn.Module.parameters(module, recurse=False))


def is_derived_weight(module: nn.Module, name: str) -> bool:
    """Returns whether pruning or weight norm computes that attribute, from `<name>_orig` or `<name>_g`."""
    return any(name + end in module._parameters for end in ("_orig", "_g"))


def set_statistics_frozen(layer: nn.Module, is_frozen: bool) -> None:
    """Puts a batch norm in evaluation mode, where its running statistics stay as they are, or takes it out again."""
    if isinstance(layer, _NormBase) and layer.track_running_stats:
        layer.training = not is_frozen
        if is_frozen:
            _frozen_norms.add(layer)
            if _keep_statistics not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(_keep_statistics)
        else:
            _frozen_norms.discard(layer)


def _is_frozen_norm(layer: nn.Module) -> bool:
    return layer in _frozen_norms and not any(parameter.requires_grad for parameter in layer.parameters())


def _keep_statistics(layer: nn.Module, _: Any) -> None:
    """Takes a frozen norm out of training mode again, if the user's code has called `train()` on the network."""
    if layer.training and _is_frozen_norm(layer):
        layer.training = False


def enter_training_mode(module: nn.Module) -> None:
    """Calls `train()`, but leaves in evaluation mode the norms whose statistics are frozen."""
    module.train()
    for layer in module.modules():
        if _is_frozen_norm(layer):
            layer.training = False


def spectral_norms(network: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Yields `(owner, norm)` for each spectral norm, whether it is a parametrization or the older forward hook."""
    for module in network.modules():
        parametrizations = module.children() if isinstance(module, nn.utils.parametrize.ParametrizationList) else ()
        for candidate in (*parametrizations, *module._forward_pre_hooks.values()):
            if isinstance(candidate, _SpectralNorm | SpectralNorm):
                yield module, candidate


def refresh_spectral_norm(owner: nn.Module, norm: Any, iterations: int) -> None:
    """Runs power iterations, so that the norm's estimate of the largest singular value fits the current weight."""
    with torch.no_grad():
        for _ in range(iterations):
            if isinstance(norm, SpectralNorm):
                norm.compute_weight(owner, do_power_iteration=True)
            else:
                norm.train()
                owner()
                norm.eval()


def freeze_spectral_norms(network: nn.Module) -> None:
    """Turns off the power iteration that spectral norms make in a forward pass, which autograd does not follow."""
    for _, norm in spectral_norms(network):
        norm.n_power_iterations = 0
