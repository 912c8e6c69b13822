"""Copies of networks, and the state that norms keep beside their parameters."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from trainer.core.containers import inside

_Thing = TypeVar("_Thing")
_held: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the norms that are in evaluation mode because they are frozen


def copy_of(thing: _Thing) -> _Thing:
    """`deepcopy` refuses a module that keeps the result of a forward pass, as the older `weight_norm` does."""
    modules = thing.modules() if isinstance(thing, nn.Module) else ()
    kept = (t for module in modules for t in inside(list(vars(module).values()), Tensor, 3) if not t.is_leaf)
    return copy.deepcopy(thing, {id(tensor): tensor.detach().clone() for tensor in kept})


@contextmanager
def buffers_kept(*modules: nn.Module) -> Iterator[None]:
    """What runs inside works on copies of their buffers."""
    inner = [module for each in modules for module in each.modules()]
    buffers = [(module, name, buffer) for module in inner for name, buffer in module.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        module._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            module._buffers[name] = buffer


def hold_statistics(layer: nn.Module, is_held: bool) -> None:
    """Puts a batch norm in evaluation mode, where its running statistics stay as they are, or takes it out again."""
    if isinstance(layer, _NormBase) and layer.track_running_stats:
        layer.training = not is_held
        if is_held:
            _held.add(layer)
        else:
            _held.discard(layer)


def enter_training_mode(module: nn.Module) -> None:
    """Calls `train()`, but leaves out the norms whose statistics are held."""
    module.train()
    for layer in module.modules():
        if layer in _held and not any(parameter.requires_grad for parameter in layer.parameters()):
            layer.training = False


def spectral_norms(network: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Each one of either kind, after the module that holds its weight."""
    for module in network.modules():
        inner = module.children() if isinstance(module, nn.utils.parametrize.ParametrizationList) else ()
        for each in (*inner, *module._forward_pre_hooks.values()):
            if isinstance(each, _SpectralNorm | SpectralNorm):
                yield module, each


def renew_spectral_norm(owner: nn.Module, norm: Any, iterations: int) -> None:
    """Makes its estimate of the largest singular value that of the weight as it is now."""
    with torch.no_grad():
        for _ in range(iterations):
            if isinstance(norm, SpectralNorm):
                norm.compute_weight(owner, do_power_iteration=True)
            else:
                norm.train()
                owner()
                norm.eval()


def hold_spectral_norms(network: nn.Module) -> None:
    """Stops their estimates from moving in a forward pass, which autograd does not follow."""
    for _, norm in spectral_norms(network):
        norm.n_power_iterations = 0
