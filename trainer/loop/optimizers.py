"""Parameter groups by pattern, and the state of the optimizers that both engines know."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, Optimizer, RMSprop

from trainer.arguments import NonNegative, conformed
from trainer.errors import UsageError, at
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import Registry
from trainer.registry.views import log_coverage, tensors_matching


def parameter_groups(network: nn.Module, groups: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Named parameter groups for any torch optimizer, after a `default` one for all the rest.

    Each has `match` (patterns), and optionally `lr_scale` and the optimizer's own settings.
    A parameter that several groups match goes to the last of them.
    """
    registry = Registry.of(network)
    owners = dict.fromkeys(network.parameters(), "default")
    settings: dict[str, dict[str, Any]] = {"default": {}}
    for name, group in groups.items():
        with at(f"group {name}"):
            if "match" not in group:
                raise UsageError('it needs a pattern, such as match = "layers.**.bias"')
            if "lr" in group:
                raise UsageError("give lr_scale, a factor on the optimizer's lr, in place of lr")
            conformed("lr_scale", group.get("lr_scale", 1), NonNegative)
            found = [tensors_matching(registry, text) for text in as_patterns(group["match"])]
        members = {tensor for each in found for tensor in each.values() if tensor in owners}
        owners |= dict.fromkeys(members, name)  # type: ignore[arg-type]
        settings[name] = {key: value for key, value in group.items() if key != "match"}
        log_coverage(f"group {name}", len(members), registry, "INFO")
    made = [
        {"params": [p for p, owner in owners.items() if owner == name], "name": name, **own}
        for name, own in settings.items()
    ]
    return [group for group in made if group["params"]]


def state_names(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str | None] | None:
    """The state tensors in the order of the native kernels, or None for an unknown optimizer."""

    def used(name: str, option: str) -> str | None:
        return name if group[option] else None

    kind = type(optimizer)
    if kind is SGD:
        return [used("momentum_buffer", "momentum")]
    if kind in (Adam, AdamW):
        return ["exp_avg", "exp_avg_sq", used("max_exp_avg_sq", "amsgrad")]
    if kind is Adagrad:
        return ["sum"]
    if kind is Adadelta:
        return ["square_avg", "acc_delta"]
    if kind is RMSprop:
        return ["square_avg", used("momentum_buffer", "momentum"), used("grad_avg", "centered")]
    return None


def create_state(optimizer: Optimizer) -> None:
    """Makes what torch would make in the first update, so that hooks see it on either engine."""
    for group in optimizer.param_groups:
        names = state_names(optimizer, group)
        # With dampening, SGD's first update is not the one that a buffer of zeros gives.
        if names is None or not any(names) or group.get("dampening") or group.get("capturable"):
            continue
        for parameter in group["params"]:
            if not _is_plain(parameter):
                continue
            state = optimizer.state[parameter]
            if type(optimizer) is not SGD:
                state.setdefault("step", torch.tensor(0.0))
            for name in filter(None, names):
                if state.get(name) is None:
                    start = group["initial_accumulator_value"] if name == "sum" else 0
                    state[name] = torch.full_like(parameter.detach(), start)


def _is_plain(parameter: Tensor) -> bool:
    is_lazy = isinstance(parameter, nn.parameter.UninitializedParameter)
    return parameter.requires_grad and parameter.is_cpu and not is_lazy
