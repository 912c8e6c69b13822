"""Reorders a network's hidden units to match another's (Ainsworth et al., "Git Re-Basin", 2023)."""

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError, import_extra
from trainer.networks.graph import Graph
from trainer.networks.layers import Dense
from trainer.registry.views import unwrapped

_UNITWISE = (
    nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Softplus, nn.Dropout, nn.Identity,
)  # fmt: skip
_MOST_SWEEPS = 100


def _leaves(name: str, module: nn.Module) -> list[tuple[str, nn.Module]]:
    if type(module) is nn.Sequential or (type(module) is Graph and module.is_chain):
        parts = module._modules.items()
        return [leaf for key, inner in parts if inner is not None for leaf in _leaves(f"{name}.{key}", inner)]
    return [(name, module)]


def _dense_chain(network: nn.Module) -> list[nn.Linear]:
    leaves = _leaves("layers", unwrapped(network))
    dense = [module for _, module in leaves if isinstance(module, nn.Linear) and type(module) in (nn.Linear, Dense)]
    has_begun = False
    for name, module in leaves:
        has_begun = has_begun or module in dense
        is_inside = (has_begun and module is not leaves[-1][1]) or any(True for _ in module.parameters())
        if module not in dense and type(module) not in _UNITWISE and is_inside:
            what = "the network" if name == "layers" else name
            raise UsageError(
                f"cannot align: {what} is a {type(module).__name__}; only a chain of dense layers, "
                "with activations and dropout between them, can be aligned"
            )
    if len({id(layer.weight) for layer in dense}) < len(dense) or not dense:
        raise UsageError("cannot align: the network needs dense layers that share no weight")
    return dense


def align(network: nn.Module, reference: nn.Module) -> None:
    """Permutes `network`'s hidden units in place. Its outputs stay the same, to rounding."""
    solve = import_extra("scipy.optimize").linear_sum_assignment
    own, target = _dense_chain(network), _dense_chain(reference)
    shapes = [[(*layer.weight.shape, layer.bias is not None) for layer in chain] for chain in (own, target)]
    if shapes[0] != shapes[1]:
        raise UsageError(f"cannot align layers of (outputs, inputs, bias) {shapes[0]} with {shapes[1]}")

    def values(tensor: Tensor) -> Tensor:
        return tensor.detach().cpu().double()

    a, b = ([values(layer.weight) for layer in chain] for chain in (target, own))
    if not all(bool(weight.isfinite().all()) for weight in a + b):
        raise UsageError("cannot align weights that are not finite")
    # orders[i] lists the inputs of layer i; the network's own inputs and outputs stay in place.
    orders = [torch.arange(weight.shape[1]) for weight in b] + [torch.arange(len(b[-1]))]
    for _ in range(_MOST_SWEEPS):
        has_improved = False
        for i in range(1, len(own)):
            likeness = a[i - 1] @ b[i - 1][:, orders[i - 1]].T + a[i].T @ b[i][orders[i + 1]]
            if own[i - 1].bias is not None:
                likeness += values(target[i - 1].bias).outer(values(own[i - 1].bias))
            best = torch.from_numpy(solve(likeness.numpy(), maximize=True)[1])
            units = torch.arange(len(best))
            if likeness[units, best].sum() > likeness[units, orders[i]].sum() + 1e-12:
                orders[i], has_improved = best, True
        if not has_improved:
            break
    with torch.no_grad():
        for i, layer in enumerate(own):
            layer.weight.copy_(layer.weight[orders[i + 1]][:, orders[i]])
            if layer.bias is not None:
                layer.bias.copy_(layer.bias[orders[i + 1]])
