"""Builds a config's `[optimizer]` and `[loss]`, or its `[optimizers.<name>]` and `[losses.<name>]`."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config.schedules import schedule_from
from trainer.config.sections import SectionBuilder
from trainer.config.updates import SETTINGS
from trainer.core.construction import checked_arguments, import_reference, resolve_type
from trainer.core.errors import UsageError, error_context
from trainer.core.names import listed, suggestion
from trainer.networks.objective import BatchLoss
from trainer.optim.groups import parameter_groups, parameters_matching
from trainer.optim.phases import Phase
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import Registry

_DEFAULT = "default"  # `[loss]` has this name when it stands beside `[losses.<name>]`.


def build_losses(builder: SectionBuilder) -> tuple[Any, Any]:
    """Returns the `loss` and `link` arguments of the `Trainer`."""
    if not (named := dict(builder.subtables("losses"))):
        section = builder.section("loss")
        with error_context("loss"):
            return _build_loss(builder, section), section.get("link")
    if "loss" in builder.tables:
        named = {_DEFAULT: builder.tables["loss"]} | named
    losses = {}
    for name, spec in named.items():
        with error_context("loss" if spec is builder.tables.get("loss") else f"losses.{name}"):
            losses[name] = _build_loss(builder, spec)
    return losses, {name: spec.get("link") for name, spec in named.items()}


def _build_loss(builder: SectionBuilder, spec: dict[str, Any]) -> Any:
    """Builds one loss. The other keys of a `batch` loss are arguments of its function, or of its class."""
    if resolve_type("loss", spec, builder.folder) is not BatchLoss or "function" not in spec:
        return builder.make("loss", spec, exclude=("link",), caller_args=2)
    if isinstance(function := spec["function"], str):
        function, spec["function"] = import_reference(function, builder.folder)
    arguments = {key: value for key, value in spec.items() if key not in ("type", "function", "link")}
    is_class = bool(inspect.isclass(function))
    values = checked_arguments(function, arguments, builder.folder, 0 if is_class else 2)
    spec |= arguments
    if is_class:
        return BatchLoss(function(**values))
    return BatchLoss(functools.partial(function, **values) if values else function)


def build_optimizers(builder: SectionBuilder, network: nn.Module) -> dict[str, dict[str, Any]]:
    """Returns the `optimizer` argument of the `Trainer`. Call it after the frozen parameters have been frozen."""
    named = dict(builder.subtables("optimizers"))
    if named and "optimizer" in builder.tables:
        raise UsageError("it needs either [optimizer] or [optimizers.<name>], and not both")
    specs = named or {"default": builder.section("optimizer")}
    owned = _assign_parameters(specs, network)
    tables = {}
    for name, spec in specs.items():
        with error_context(f"optimizers.{name}" if named else "optimizer"):
            table = tables[name] = {key: spec[key] for key in SETTINGS if key in spec}
            table["optimizer"] = _build_optimizer(builder, spec, network, owned[name])
            if "losses" in builder.tables and name not in builder.tables["losses"] and "loss" in builder.tables:
                table.setdefault("loss", _DEFAULT)
        if spec.get("schedule"):
            with error_context(f"optimizers.{name}.schedule" if named else "optimizer.schedule"):
                table["schedule"] = schedule_from(spec["schedule"], table["optimizer"], builder.folder)
        else:
            table.pop("schedule", None)
    return tables


def _assign_parameters(specs: dict[str, dict[str, Any]], network: nn.Module) -> dict[str, set[Tensor]]:
    """Returns each optimizer's parameters. One without `match` gets all that the others of its phase leave."""
    registry = Registry.of(network)
    paths = {parameter: f"layers.{name}" for name, parameter in network.named_parameters()}
    owned: dict[str, set[Tensor]] = {}
    for name, spec in specs.items():
        with error_context(f"optimizers.{name}.match"):
            if patterns := as_patterns(spec.get("match", ())):
                owned[name] = set(parameters_matching(registry, patterns))
    phases = {}
    for name, spec in specs.items():
        with error_context(f"optimizers.{name}"):
            phases[name] = Phase(spec.get("after"), spec.get("until"))
    rivals = {
        name: [other for other in specs if other != name and phases[name].overlaps(phases[other])] for name in specs
    }
    for name, other in [(each, rival) for each in specs for rival in rivals[each]]:
        if name not in owned and other not in owned:
            raise UsageError(f"the optimizers {name} and {other} have no match; only one can take the rest")
        shared = owned.get(name, set()) & owned.get(other, set())
        if path := next((path for parameter, path in paths.items() if parameter in shared), None):
            raise UsageError(f"{path} is matched by the optimizers {name} and {other}; leave it to one")

    owned |= {
        name: set[Tensor](paths).difference(*(owned[other] for other in rivals[name]))
        for name in specs
        if name not in owned
    }
    taken = set[Tensor]().union(*owned.values())
    if idle := [path for parameter, path in paths.items() if parameter not in taken and parameter.requires_grad]:
        raise UsageError(f"{listed(idle, 4)} would learn, but no optimizer matches it; match it, or list it in frozen")
    return owned


def _build_optimizer(
    builder: SectionBuilder, spec: dict[str, Any], network: nn.Module, owned: set[Tensor]
) -> Optimizer:
    groups = spec.get("groups", {})
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise UsageError('write each group as groups.<name> = { match = "…", … }')
    param_groups = []
    for group in parameter_groups(network, groups):
        if parameters := [parameter for parameter in group["params"] if parameter in owned]:
            param_groups.append(group | {"params": parameters})
    if not param_groups:
        raise UsageError("it has no parameters to train")
    optimizer: Optimizer = builder.make("optimizer", spec, param_groups, exclude=("groups", "match", *SETTINGS))
    for name, group in groups.items():
        for key in set(group) - {"match", "lr_scale", *optimizer.defaults}:
            raise UsageError(f"group {name}: unknown key {key!r}; {suggestion(key, ['lr_scale', *optimizer.defaults])}")
    return optimizer
