"""Divides a network into FSDP units: the modules whose parameters are gathered together, for as long as one runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError, error_context
from trainer.core.modules import own_parameters
from trainer.registry.tree import Registry

_MAX_SHARE = 1 / 8  # A module with more than this share of the network's elements is split into its children.
_MIN_SHARE = 1 / 100  # A module with less is no unit, unless it has `_ENOUGH_ELEMENTS`.
_ENOUGH_ELEMENTS = 2**20


def sharded_parameters(network: nn.Module) -> list[nn.Parameter]:
    """Returns the parameters that can be sharded. The others stay whole on each worker."""
    sparse = {p for module in network.modules() if getattr(module, "sparse", None) is True for p in module.parameters()}
    plain = (p for p in network.parameters() if type(p) is nn.Parameter and p.layout is torch.strided)
    # One row cannot be divided, and torch will not write in place to a shard of it.
    return [p for p in plain if p.ndim and len(p) > 1 and p.numel() and p.is_floating_point() and p not in sparse]


def _numel(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _by_size(module: nn.Module, total: int) -> Iterator[nn.Module]:
    for child in module.children():
        size = _numel(child)
        # These read their children's parameters without calling them.
        is_indivisible = isinstance(child, nn.MultiheadAttention) or nn.utils.parametrize.is_parametrized(child)
        has_parts = not is_indivisible and any(map(_numel, child.children()))
        if not _has_forward(child) or (has_parts and size > _MAX_SHARE * total):
            yield from _by_size(child, total)
        elif size >= min(_ENOUGH_ELEMENTS, _MIN_SHARE * total):
            yield child


def _by_pattern(network: nn.Module, patterns: Sequence[str]) -> Iterator[nn.Module]:
    registry = Registry.of(network)
    for pattern in patterns:
        with error_context("distributed.shard"):
            if not (matches := registry.select(pattern)):
                raise registry.no_match(pattern)
            found = [each for each in matches.values() if isinstance(each, nn.Module) and _has_forward(each)]
            if not found:
                raise UsageError(f"{pattern} matches no layer that has a forward; did you mean {pattern}.*?")
        yield from found


def units_of(network: nn.Module, patterns: Sequence[str] | None) -> dict[nn.Module | None, list[nn.Parameter]]:
    """Returns the sharded parameters of each unit. Units are chosen by `patterns`, or else by size, and do not nest.

    A parameter that lies in no unit or in several is listed under None, and is gathered for a whole pass.
    """
    found = dict.fromkeys(_by_size(network, _numel(network)) if patterns is None else _by_pattern(network, patterns))
    owners: dict[Tensor, set[nn.Module | None]] = defaultdict(set)

    def visit(module: nn.Module, unit: nn.Module | None) -> None:
        unit = module if unit is None and module in found else unit
        for parameter in own_parameters(module):
            owners[parameter].add(unit)
        for child in module.children():
            visit(child, unit)

    visit(network, None)
    units: dict[nn.Module | None, list[nn.Parameter]] = {None: []}
    for parameter in sharded_parameters(network):
        owner = owners[parameter].pop() if len(owners[parameter]) == 1 else None
        units.setdefault(owner, []).append(parameter)
    return units
