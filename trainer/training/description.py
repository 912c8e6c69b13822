"""What `trainer describe` shows of a run that has passed its checks."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.core.containers import main_output
from trainer.core.modules import own_parameters
from trainer.core.names import listed
from trainer.data.batching.datasets import Data
from trainer.engines.choice import EngineChoice
from trainer.engines.step import Step
from trainer.engines.step_values import step_keys
from trainer.native import core
from trainer.networks.graph import Graph
from trainer.registry.tree import Registry, nodes_of
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.training.hook_table import hook_row


@dataclass
class Description:
    """The result of `Trainer.describe`."""

    layers: list[tuple[str, ...]]  # name, type, input, output, parameters
    data: str
    engine: str
    hooks: list[tuple[str, ...]]  # name, type, when it runs, what it writes; in their order
    keys: list[tuple[str, str]]  # each top-level key of the registry, and the names under it
    values: dict[str, Any]  # those that match the pattern that was asked for


def describe(
    step: Step,
    sets: Mapping[str, Data],
    engine: EngineChoice,
    hooks: Sequence[ScheduledHook],
    registry: Registry,
    pattern: str | None,
) -> Description:
    values = {}
    with _declared_keys_present(registry, hooks):
        if pattern:
            values = registry.describe(pattern + ".**")
            if not values:
                raise registry.no_match(pattern)
        keys = _key_rows(registry, step.network)
    data = ", ".join(f"{name} {each.size:,}" if each.size else name for name, each in sets.items())
    if labels := sets["train"].labels:
        data += f"; labels {listed(labels, 12)}"
    kernels = "" if engine.name == "torch" else f" ({core.instruction_set()} kernels)"
    return Description(
        layers=_layer_rows(step.network, _layer_shapes(step, sets["train"])),
        data=data,
        engine=f"{engine.name}{kernels}: {engine.reason}",
        hooks=[hook_row(hook) for hook in hooks],
        keys=keys,
        values=values,
    )


@contextmanager
def _declared_keys_present(registry: Registry, hooks: Sequence[ScheduledHook]) -> Iterator[None]:
    """Inside the block, the scores and shared values that hooks will write are in the registry, as None."""
    declared = [path for hook in hooks for path in hook.options.writes if path.startswith(("scores.", "shared."))]
    exact = [path for path in dict.fromkeys(declared) if set(path).isdisjoint("*{<")]
    absent = [path for path in exact if path not in registry]
    for path in absent:
        registry[path] = None
    try:
        yield
    finally:
        for path in reversed(absent):
            del registry[path]


def _layer_shapes(step: Step, data: Data) -> dict[str, Any]:
    """Returns the shapes of one sample's input and output for each layer, by its name."""
    network = step.network
    if isinstance(network, Graph):
        return network.shapes
    shapes: dict[str, Any] = {}
    if not data.is_repeatable:
        return shapes

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        shapes[name] = [_sample_shape(inputs), _sample_shape(output)]

    handles = [each.register_forward_hook(functools.partial(record, name)) for name, each in network.named_modules()]
    # The pass may fail if it takes a batch hook, or training mode, to make the batch fit the network.
    with suppress(Exception), torch.no_grad(), step.inspecting(), step.precision.autocast():
        batch = next(data.batches(2))  # One row would have no variance, and `squeeze` would drop its axis.
        for update in step.updates:
            update.objective.evaluate(network, batch.inputs, batch.targets)
    for handle in handles:
        handle.remove()
    return shapes


def _sample_shape(value: Any) -> tuple[int, ...] | None:
    tensor = main_output(value)
    return None if tensor is None else tuple(tensor.shape[1:])


def _layer_rows(network: nn.Module, shapes: Mapping[str, Any]) -> list[tuple[str, ...]]:
    if isinstance(network, Graph):
        layers = list(network.named_children())
    else:
        layers = [(name, module) for name, module in network.named_modules() if _is_listed(module)]
    rows = []
    for name, module in layers:
        kind = type(module).__name__
        activation = getattr(module, "activation", "none")
        if isinstance(activation, str) and activation != "none":
            kind += f", {activation}"
        input_and_output = [" x ".join(map(str, shape or ())) for shape in shapes.get(name, (None, None))]
        rows.append((name or "(network)", kind, *input_and_output, _parameter_count(module)))
    return [*rows, ("total", "", "", "", _parameter_count(network))]


def _is_listed(module: nn.Module) -> bool:
    """Returns whether a module gets a row: it has no children, or has parameters of its own."""
    return not module._modules or bool(own_parameters(module))


def _parameter_count(module: nn.Module) -> str:
    total = sum(each.numel() for each in module.parameters())
    frozen = sum(each.numel() for each in module.parameters() if not each.requires_grad)
    return f"{total:,} ({frozen:,} frozen)" if frozen else f"{total:,}"


def _key_rows(registry: Registry, network: nn.Module) -> list[tuple[str, str]]:
    """Lists the registry's keys. The many settings of layers, hooks and optimizers are shown by placeholders."""
    settings = registry.select("{layers,hooks,optimizer.groups,preprocess}.**<setting>")
    optimizer_keys = registry.select("optimizers.**")
    groups = defaultdict(list)
    for path in [*registry.select("**"), *nodes_of(registry, "train.*"), *step_keys(network).select("**")]:
        if path not in settings and path not in optimizer_keys and not path.startswith("run._"):
            top, _, rest = path.partition(".")
            groups[top].append(rest)
    groups["optimizers"] = [f"{name}.<as optimizer>" for name in registry["optimizers"]]
    groups["hooks"] = ["<name>.<setting>"]
    groups["layers"].append("<layer>.<setting>")
    return [(f"{top}.", listed(dict.fromkeys(names), 30)) for top, names in groups.items()]
