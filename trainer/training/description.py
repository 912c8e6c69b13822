"""What `trainer describe` shows of a run that has passed its checks."""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import torch
from torch import nn

from trainer.core.containers import main_output
from trainer.core.names import listed
from trainer.data.sets import Data
from trainer.engines.choice import EngineChoice
from trainer.engines.step import Step
from trainer.engines.values import step_keys
from trainer.native import core
from trainer.networks.activations import evaluating
from trainer.networks.graph import Graph
from trainer.registry.tree import Registry, nodes_of
from trainer.scheduling.options import option
from trainer.scheduling.scheduled import ScheduledHook
from trainer.scheduling.state import Counters


@dataclass
class Description:
    layers: list[tuple[str, ...]]  # name, type, input, output, parameters
    data: str
    engine: str
    hooks: list[tuple[str, ...]]  # name, type, when it runs, what it writes; in their order
    keys: list[tuple[str, str]]
    values: dict[str, Any]  # of the pattern that was asked for


def describe(
    step: Step, sets: Mapping[str, Data], engine: EngineChoice, hooks: Sequence[ScheduledHook], registry: Registry,
    pattern: str | None,
) -> Description:  # fmt: skip
    declared = (path for hook in hooks for path in hook.options.writes if path.startswith(("scores.", "shared.")))
    coming = [path for path in dict.fromkeys(declared) if not set(path) & set("*{<") and path not in registry]
    for path in coming:
        registry[path] = None
    try:
        if not (values := registry.describe(pattern + ".**") if pattern else {}) and pattern:
            raise registry.no_match(pattern)
        keys = _keys(registry, step.network)
    finally:
        for path in reversed(coming):
            del registry[path]
    sizes = ", ".join(f"{name} {data.size:,}" if data.size else name for name, data in sets.items())
    labels = sets["train"].labels
    kernels = "" if engine.name == "torch" else f" ({core.instruction_set()} kernels)"
    return Description(
        _layers(step.network, _shapes(step, sets["train"])),
        sizes + (f"; labels {listed(labels, 12)}" if labels else ""),
        f"{engine.name}{kernels}: {engine.reason}",
        list(map(_hook, hooks)),
        keys,
        values,
    )


def _shapes(step: Step, data: Data) -> dict[str, Any]:
    network = step.network
    if isinstance(network, Graph):
        return network.shapes
    shapes: dict[str, Any] = {}

    def note(name: str, inputs: Any, output: Any) -> None:
        shapes[name] = [t if (t := main_output(value)) is None else tuple(t.shape[1:]) for value in (inputs, output)]

    handles = [m.register_forward_hook(lambda _, i, o, n=n: note(n, i, o)) for n, m in network.named_modules()]
    with suppress(RuntimeError), torch.no_grad(), evaluating(network), step.precision.autocast():
        batch = next(data.batches(1))  # a batch hook may be needed to make it fit
        for update in step.updates:
            update.objective.observe(network, batch.inputs, batch.targets)
    for handle in handles:
        handle.remove()
    return shapes


def _layers(network: nn.Module, shapes: Mapping[str, Any]) -> list[tuple[str, ...]]:
    leaves = [
        (n, m) for n, m in network.named_modules() if not m._modules or next(m.parameters(False), None) is not None
    ]

    def count(module: nn.Module) -> str:
        frozen = sum(p.numel() for p in module.parameters() if not p.requires_grad)
        return f"{sum(p.numel() for p in module.parameters()):,}" + (f" ({frozen:,} frozen)" if frozen else "")

    rows = []
    for name, module in network.named_children() if isinstance(network, Graph) else leaves:
        activation = getattr(module, "activation", "none")
        kind = type(module).__name__ + (
            f", {activation}" if isinstance(activation, str) and activation != "none" else ""
        )
        ends = [" x ".join(map(str, shape or ())) for shape in shapes.get(name, (None, None))]
        rows.append((name or "(network)", kind, *ends, count(module)))
    return [*rows, ("total", "", "", "", count(network))]


def _hook(scheduled: ScheduledHook) -> tuple[str, ...]:
    hook, options = scheduled.hook, scheduled.options
    runs = [", ".join(each.text for each in options.every)]
    for name in ("when", "after", "until", "times"):
        if (value := option(hook, name)) is not None:
            runs.append(f"{name} {getattr(value, '__name__', value)}")
    runs += [f"phase {options.phase}"] * (options.phase != "update") + ["in the background"] * options.background
    schedule = "; ".join(filter(None, runs)) if options.enabled else "disabled"
    return scheduled.name, type(hook).__name__, schedule, listed(options.writes, 3)


def _upcoming(scheduled: ScheduledHook, done: Counters) -> str:
    """When a hook is next due. Its condition, if it has one, is only tested then."""
    options, trigger = scheduled.options, scheduled.trigger
    step, epoch, times = trigger.next_step(done.step), trigger.next_epoch(done.epoch), list[str]()
    if trigger.may_fire_after(done):
        times += [f"step {step:,}"] * (step <= (done.total_steps or sys.maxsize))
        times += [f"the end of epoch {epoch:,}"] * (epoch <= (done.total_epochs or sys.maxsize))
        times += [f"in {max(0, math.ceil(each - monotonic())):,} s" for each in sorted(trigger.deadlines.values())[:1]]
        if options.follows_writes and options.watched and not times:
            times.append(f"when {listed(options.watched, 2)} is written")
    if options.enabled and not times and {"stop", "finish"} & (options.events | options.always):
        times.append("the end of the run")
    return " or ".join(times) + ", if its condition holds" * bool(trigger.condition) if times else "not again"


def schedule_of(hooks: Sequence[ScheduledHook], done: Counters) -> list[dict[str, Any]]:
    """`run.hook_table`."""
    names = ("name", "type", "schedule", "writes")
    return [
        dict(zip(names, _hook(each), strict=True)) | {"next": _upcoming(each, done), "seconds": each.seconds}
        for each in hooks
    ]


def _keys(registry: Registry, network: nn.Module) -> list[tuple[str, str]]:
    settings = registry.select("{layers,hooks,optimizer.groups,preprocess}.**<setting>")
    several = registry.select("optimizers.**")
    groups = defaultdict(list)
    for path in [*registry.select("**"), *nodes_of(registry, "train.*"), *step_keys(network).select("**")]:
        if path not in settings and path not in several:
            top, _, rest = path.partition(".")
            groups[top].append(rest)
    groups["optimizers"] = [f"{name}.<as optimizer>" for name in registry["optimizers"]]
    groups["hooks"] = ["<name>.<setting>"]
    groups["layers"].append("<layer>.<setting>")
    return [(f"{top}.", listed(dict.fromkeys(names), 30)) for top, names in groups.items()]
