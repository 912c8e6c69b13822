"""Reorders a network's hidden units to match another's (Ainsworth et al., "Git Re-Basin", 2023)."""

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError, import_extra
from trainer.networks.graph import Graph
from trainer.networks.layers import Dense
from trainer.registry.views import unwrap_module

# Permuting hidden units commutes with these layers, since they treat each unit alike and on its own.
_ELEMENTWISE_LAYERS = (
    nn.ReLU,
    nn.LeakyReLU,
    nn.Sigmoid,
    nn.Tanh,
    nn.GELU,
    nn.SiLU,
    nn.ELU,
    nn.Softplus,
    nn.Dropout,
    nn.Identity,
)
_MAX_ITERATIONS = 100


def _flatten_layers(name: str, module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Returns the layers of nested chains in order, each with its path."""
    is_chain = type(module) is nn.Sequential or (type(module) is Graph and module.is_chain)
    if not is_chain:
        return [(name, module)]
    layers = []
    for key, child in module._modules.items():
        if child is not None:
            layers += _flatten_layers(f"{name}.{key}", child)
    return layers


def _dense_chain(network: nn.Module) -> list[nn.Linear]:
    """Returns the network's dense layers, or raises if permuting their units could change its outputs."""
    layers = _flatten_layers("layers", unwrap_module(network))
    dense = [module for _, module in layers if isinstance(module, nn.Linear) and type(module) in (nn.Linear, Dense)]
    follows_dense = False
    for name, module in layers:
        if module in dense:
            follows_dense = True
            continue
        sees_hidden_units = follows_dense and module is not layers[-1][1]
        has_parameters = any(True for _ in module.parameters())
        if type(module) not in _ELEMENTWISE_LAYERS and (sees_hidden_units or has_parameters):
            what = "the network" if name == "layers" else name
            raise UsageError(
                f"cannot align: {what} is a {type(module).__name__}; only a chain of dense layers, "
                "with activations and dropout between them, can be aligned"
            )
    if len({id(layer.weight) for layer in dense}) < len(dense) or not dense:
        raise UsageError("cannot align: the network needs dense layers that share no weight")
    return dense


def _shapes(layers: list[nn.Linear]) -> list[tuple[int, ...]]:
    return [(*layer.weight.shape, layer.bias is not None) for layer in layers]


def _float64(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def align(network: nn.Module, reference: nn.Module) -> None:
    """Permutes `network`'s hidden units in place to match `reference`. Its outputs stay the same, to rounding."""
    solve_assignment = import_extra("scipy.optimize").linear_sum_assignment
    layers = _dense_chain(network)
    targets = _dense_chain(reference)
    if _shapes(layers) != _shapes(targets):
        raise UsageError(f"cannot align layers of (outputs, inputs, bias) {_shapes(layers)} with {_shapes(targets)}")
    weights = [_float64(layer.weight) for layer in layers]
    target_weights = [_float64(layer.weight) for layer in targets]
    if not all(bool(weight.isfinite().all()) for weight in target_weights + weights):
        raise UsageError("cannot align weights that are not finite")

    # permutations[i] orders the inputs of layer i. The network's own inputs and outputs stay in place.
    permutations = [torch.arange(weight.shape[1]) for weight in weights] + [torch.arange(len(weights[-1]))]
    for _ in range(_MAX_ITERATIONS):
        has_improved = False
        for i in range(1, len(layers)):
            incoming = target_weights[i - 1] @ weights[i - 1][:, permutations[i - 1]].T
            outgoing = target_weights[i].T @ weights[i][permutations[i + 1]]
            similarity = incoming + outgoing  # [the reference's unit, the network's unit]
            if layers[i - 1].bias is not None:
                similarity += _float64(targets[i - 1].bias).outer(_float64(layers[i - 1].bias))
            best = torch.from_numpy(solve_assignment(similarity.numpy(), maximize=True)[1])
            units = torch.arange(len(best))
            if similarity[units, best].sum() > similarity[units, permutations[i]].sum() + 1e-12:
                permutations[i] = best
                has_improved = True
        if not has_improved:
            break

    with torch.no_grad():
        for i, layer in enumerate(layers):
            layer.weight.copy_(layer.weight[permutations[i + 1]][:, permutations[i]])
            if layer.bias is not None:
                layer.bias.copy_(layer.bias[permutations[i + 1]])
