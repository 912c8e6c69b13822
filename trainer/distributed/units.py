"""Which parameters are sharded, and which are fetched together: those of one unit, for as long as it runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError, at
from trainer.registry.tree import Registry

_MOST_SHARE, _LEAST_SHARE, _ENOUGH = 1 / 8, 1 / 100, 2**20  # of the network's numbers; and a number


def sharded_parameters(network: nn.Module) -> list[nn.Parameter]:
    """The others are whole on each worker."""
    sparse = {p for module in network.modules() if getattr(module, "sparse", None) is True for p in module.parameters()}
    plain = (p for p in network.parameters() if type(p) is nn.Parameter and p.layout is torch.strided)
    # One row cannot be divided, and torch will not write in place to a shard of it.
    return [p for p in plain if p.ndim and len(p) > 1 and p.numel() and p.is_floating_point() and p not in sparse]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _by_size(module: nn.Module, total: int) -> Iterator[nn.Module]:
    for child in module.children():
        size = _size(child)
        # These read their children's parameters without calling them.
        is_one = isinstance(child, nn.MultiheadAttention) or nn.utils.parametrize.is_parametrized(child)
        has_parts = not is_one and any(map(_size, child.children()))
        if not _is_called(child) or (has_parts and size > _MOST_SHARE * total):
            yield from _by_size(child, total)
        elif size >= min(_ENOUGH, _LEAST_SHARE * total):
            yield child


def _by_pattern(network: nn.Module, patterns: Sequence[str]) -> Iterator[nn.Module]:
    registry = Registry.of(network)
    for pattern in patterns:
        with at("distributed.shard"):
            if not (matches := registry.select(pattern)):
                raise registry.no_match(pattern)
            if not (found := [each for each in matches.values() if isinstance(each, nn.Module) and _is_called(each)]):
                raise UsageError(f"{pattern} matches no layer that has a forward; did you mean {pattern}.*?")
        yield from found


def units_of(network: nn.Module, patterns: Sequence[str] | None) -> dict[nn.Module | None, list[nn.Parameter]]:
    """Units do not nest. What lies in none or in several is under None, and is fetched for a whole pass."""
    found = dict.fromkeys(_by_size(network, _size(network)) if patterns is None else _by_pattern(network, patterns))
    owners: dict[Tensor, set[nn.Module | None]] = defaultdict(set)

    def visit(module: nn.Module, unit: nn.Module | None) -> None:
        unit = module if unit is None and module in found else unit
        for parameter in module.parameters(recurse=False):
            owners[parameter].add(unit)
        for child in module.children():
            visit(child, unit)

    visit(network, None)
    units: dict[nn.Module | None, list[nn.Parameter]] = {None: []}
    for parameter in sharded_parameters(network):
        units.setdefault(owners[parameter].pop() if len(owners[parameter]) == 1 else None, []).append(parameter)
    return units
