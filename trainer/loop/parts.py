"""What both engines work on."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.feed import Feed
from trainer.distributed.workers import Workers
from trainer.errors import UnknownKeyError, UsageError
from trainer.loop.rates import Rates
from trainer.loop.state import RunState
from trainer.networks.objective import Objective
from trainer.registry.nodes import Entry
from trainer.registry.tree import Registry
from trainer.registry.views import copy_into

BATCH_KEYS = ("inputs", "targets", "outputs", "loss")


class StepValues:
    """The values behind `batch.*`, `grads.*` and `activations.*`."""

    def __init__(self, run: RunState) -> None:
        self.batch: dict[str, Any] = {}
        self.fetch: Any = None  # makes a batch value that the native engine has not made yet
        self.tree: dict[str, dict[str, Any]] = {"grads": {}, "activations": {}}
        self._run = run

    def entries(self) -> dict[str, Any]:
        return {"batch": {key: self._batch_entry(key) for key in BATCH_KEYS}, **self.tree}

    def _batch_entry(self, key: str) -> Entry:
        def read() -> Any:
            if key not in self.batch and self.fetch:
                self.batch[key] = self.fetch(key)
            if self.batch.get(key) is None:
                raise UnknownKeyError(f"batch.{key} has no value at this point")
            return self.batch[key]

        def write(value: Any) -> None:
            if self._run.phase not in ("batch", "loss"):
                raise UsageError(f'batch.{key} is writable only in phase "batch" or "loss"')
            self.batch[key] = value

        return Entry(read, write, clock="step")

    def publish_gradients(self, gradients: dict[str, Tensor]) -> None:
        registry = Registry(self.tree["grads"])
        for name, gradient in gradients.items():
            registry[name] = _in_place(gradient, f"grads.{name}")

    def publish_activations(self, activations: dict[str, Any]) -> None:
        registry = Registry(self.tree["activations"])
        for name in sorted(activations, key=lambda name: -name.count(".")):
            # A block and a layer inside it: the block's own output is `<block>.self`.
            is_block = isinstance(registry.get(name), dict)
            registry[f"{name}.self" if is_block else name] = Entry.constant(activations[name])

    def forget(self) -> None:
        for kept in self.tree.values():
            kept.clear()


def _in_place(tensor: Tensor, name: str) -> Entry:
    return Entry(lambda: tensor, lambda value: copy_into(tensor, value, name))


@dataclass
class Parts:
    network: nn.Module
    objective: Objective
    rates: Rates
    feed: Feed
    run: RunState
    workers: Workers
    seed: int
    device: torch.device
    precision: str
    compile: bool
    shares_gradients: bool  # whether workers train one network together
    find_unused: bool
    values: StepValues = field(init=False)

    def __post_init__(self) -> None:
        self.values = StepValues(self.run)

    def gradients(self) -> dict[str, Tensor]:
        named = self.network.named_parameters(remove_duplicate=False)
        return {name: parameter.grad for name, parameter in named if parameter.grad is not None}

    def clip(self) -> None:
        if self.rates.clip_norm or self.rates.clip_value:
            trained = [p for group in self.rates.optimizer.param_groups for p in group["params"]]
            if self.rates.clip_norm:
                nn.utils.clip_grad_norm_(trained, self.rates.clip_norm)
            if self.rates.clip_value:
                nn.utils.clip_grad_value_(trained, self.rates.clip_value)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.precision == "bfloat16")

    def later_keys(self) -> Registry:
        """The keys that exist only inside a step, for the check before step 1."""
        values = StepValues(self.run)
        named = self.network.named_parameters(remove_duplicate=False)
        values.publish_gradients(dict(named))
        values.publish_activations({name: None for name, _ in self.network.named_modules() if name})
        return Registry({"batch": dict.fromkeys(BATCH_KEYS), **values.tree})
