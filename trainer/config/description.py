"""What `trainer describe` shows of a run that has passed its checks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.config.build import build
from trainer.config.document import Config
from trainer.facade import Trainer
from trainer.loop.parts import Parts
from trainer.names import listed
from trainer.native import core
from trainer.networks.activations import evaluating, main_output
from trainer.networks.graph import Graph
from trainer.registry.tree import Registry
from trainer.scheduling.slot import Slot


@dataclass
class Description:
    layers: list[tuple[str, ...]]
    data: str
    engine: str
    hooks: list[tuple[str, ...]]
    keys: list[tuple[str, str]]
    known: Registry

    def select(self, pattern: str) -> dict[str, Any]:
        if not (found := self.known.select(pattern + ".**")):
            raise self.known.no_match(pattern)
        return found


@contextmanager
def described_run(config: Config) -> Iterator[Description]:
    # With a folder, the run has the hooks that `fit` would give it. It is never made.
    session = build(Trainer, config, "unused")._session
    lengths = [config.tables.get("run", {}).get(unit, math.inf) for unit in ("steps", "epochs")]
    with session.checked(*lengths) as (hooks, engines):
        registry, parts = session.registry, session.parts
        for path in (path for slot in hooks.order for path in slot.writes if path.startswith(("scores.", "shared."))):
            if not set(path) & set("*{<") and path not in registry:
                registry[path] = None
        sizes = ", ".join(f"{name} {data.size:,}" if data.size else name for name, data in session.sets.items())
        labels = session.sets["train"].labels
        kernels = f" ({core.instruction_set()} kernels)" * (parts.run.engine == "native")
        yield Description(
            _layers(parts),
            sizes + (f"; labels {listed(labels, 12)}" if labels else ""),
            f"{parts.run.engine}{kernels}: {engines.reason}",
            [_hook(slot) for slot in hooks.order],
            _keys(registry, parts),
            registry,
        )


def _shapes(parts: Parts) -> dict[str, Any]:
    network = parts.network
    if isinstance(network, Graph):
        return network.shapes
    shapes: dict[str, Any] = {}

    def note(name: str, inputs: Any, output: Any) -> None:
        shapes[name] = [t if (t := main_output(value)) is None else tuple(t.shape[1:]) for value in (inputs, output)]

    handles = [m.register_forward_hook(lambda _, i, o, n=n: note(n, i, o)) for n, m in network.named_modules()]
    with suppress(RuntimeError), torch.no_grad(), evaluating(network), parts.autocast():
        batch = next(parts.feed.data.batches(1))  # a batch hook may be needed to make it fit
        parts.objective(network, batch.inputs, batch.targets)
    for handle in handles:
        handle.remove()
    return shapes


def _layers(parts: Parts) -> list[tuple[str, ...]]:
    network, shapes = parts.network, _shapes(parts)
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


def _hook(slot: Slot) -> tuple[str, ...]:
    every = slot.option("every") or (() if slot.follows_writes else "1 epoch")
    runs = [every if isinstance(every, str) else ", ".join(every)]
    for option in ("when", "after", "until", "times"):
        if (value := slot.option(option)) is not None:
            runs.append(f"{option} {getattr(value, '__name__', value)}")
    runs += [f"phase {slot.phase}"] * (slot.phase != "update") + ["in the background"] * slot.background
    schedule = "; ".join(filter(None, runs)) if slot.enabled else "disabled"
    return slot.name, type(slot.hook).__name__, schedule, listed(slot.writes, 3)


def _keys(registry: Registry, parts: Parts) -> list[tuple[str, str]]:
    settings = registry.select("{layers,hooks,optimizer.groups,preprocess}.**<setting>")
    groups = defaultdict(list)
    for path in [*registry.select("**"), "train.loss", "train.epoch_loss", *parts.later_keys().select("**")]:
        if path not in settings:
            top, _, rest = path.partition(".")
            groups[top].append(rest)
    groups["hooks"] = ["<name>.<setting>"]
    groups["layers"].append("<layer>.<setting>")
    return [(f"{top}.", listed(dict.fromkeys(names), 30)) for top, names in groups.items()]
