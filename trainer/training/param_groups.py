"""Saves and restores which parameters are in each of an optimizer's groups, since hooks may change that."""

from torch import nn
from torch.optim import Optimizer

from trainer.core.errors import UsageError


def group_members(optimizer: Optimizer, network: nn.Module) -> list[list[str | None]]:
    """Returns the names of each group's parameters, with None for one that is not the network's."""
    names = {parameter: name for name, parameter in network.named_parameters()}
    return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def restore_groups(optimizer: Optimizer, network: nn.Module, saved: list[list[str]]) -> None:
    """Gives each group the parameters that `saved` names, and adds the groups that were added during the run."""
    parameters = dict(network.named_parameters())
    current = group_members(optimizer, network)
    for group, current_names, saved_names in zip(optimizer.param_groups, current, saved, strict=False):
        if current_names != saved_names:
            unnamed = (each for each, name in zip(group["params"], current_names, strict=True) if name is None)
            group["params"] = [parameters[name] if name else next(unnamed) for name in saved_names]
    for saved_names in saved[len(optimizer.param_groups) :]:
        if not all(saved_names):
            raise UsageError("cannot resume: add the optimizer's later groups again in your hook's setup")
        optimizer.add_param_group({"params": [parameters[name] for name in saved_names]})
