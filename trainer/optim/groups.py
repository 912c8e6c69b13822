"""Selects parameters, and makes an optimizer's groups of them, by patterns of their names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from trainer.core.arguments import NonNegative, validated
from trainer.core.errors import UsageError, error_context
from trainer.registry.optimizers import OWN_SETTINGS
from trainer.registry.patterns import as_patterns
from trainer.registry.tensors import log_coverage, tensors_matching
from trainer.registry.tree import Registry


def parameter_groups(network: nn.Module, groups: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns named parameter groups for any torch optimizer, after a `default` one for all the rest.

    Each of `groups` has `match` (patterns), and optionally `lr_scale` and the optimizer's own settings.
    A parameter that several groups match goes to the last of them.
    """
    registry = Registry.of(network)
    owners = dict.fromkeys(network.parameters(), "default")
    settings: dict[str, dict[str, Any]] = {"default": {}}
    for name, group in groups.items():
        with error_context(f"group {name}"):
            if "match" not in group:
                raise UsageError('it needs a pattern, such as match = "layers.**.bias"')
            if "lr" in group:
                raise UsageError("give lr_scale, a factor on the optimizer's lr, in place of lr")
            validated("lr_scale", group.get("lr_scale", 1), NonNegative)
            found = [tensors_matching(registry, text) for text in as_patterns(group["match"])]
        members = {tensor for each in found for tensor in each.values() if tensor in owners}
        owners |= dict.fromkeys(members, name)  # type: ignore[arg-type]
        settings[name] = {key: value for key, value in group.items() if key != "match"}
        if own_keys := tuple(key for key in settings[name] if key != "lr_scale"):
            settings[name][OWN_SETTINGS] = own_keys
        log_coverage(f"group {name}", len(members), registry, "INFO")
    made = [
        {"params": [p for p, owner in owners.items() if owner == name], "name": name, **own}
        for name, own in settings.items()
    ]
    return [group for group in made if group["params"]]


def parameters_matching(registry: Registry, patterns: Sequence[str]) -> Iterator[nn.Parameter]:
    """Yields the parameters that the patterns select, and raises if one matches no layer or parameter."""
    for pattern in patterns:
        found = [value for value in registry.select(pattern).values() if isinstance(value, nn.Module | nn.Parameter)]
        if not found:
            raise registry.no_match(pattern)
        for each in found:
            if isinstance(each, nn.Module):
                yield from each.parameters()
            else:
                yield each
