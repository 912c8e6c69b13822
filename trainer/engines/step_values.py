"""What exists only inside a step: the values behind `batch.*`, `grads.*` and `activations.*`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trainer.core.errors import UnknownKeyError, UsageError
from trainer.registry.nodes import Entry
from trainer.registry.tree import Registry
from trainer.registry.views import copy_into
from trainer.scheduling.state import Status

BATCH_KEYS = ("inputs", "targets", "outputs", "loss")


class StepValues:
    def __init__(self, status: Status) -> None:
        self.batch: dict[str, Any] = {}
        self.fetch: Callable[[str], Any] | None = None  # supplies the batch values that the engine has not handed over
        self.tree: dict[str, dict[str, Any]] = {"grads": {}, "activations": {}}
        self.loss_name: str | None = None  # the name of the loss that is being computed, if it has one
        self._status = status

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
            if self._status.phase not in ("batch", "loss"):
                raise UsageError(f'batch.{key} is writable only in phase "batch" or "loss"')
            self.batch[key] = value

        return Entry(read, write, clock="step")

    def publish_gradients(self, gradients: dict[str, Tensor]) -> None:
        registry = Registry(self.tree["grads"])
        for name, gradient in gradients.items():
            registry[name] = _in_place_entry(gradient, f"grads.{name}")

    def publish_activations(self, activations: dict[str, Any]) -> None:
        registry = Registry(self.tree["activations"])
        for name in sorted(activations, key=lambda name: -name.count(".")):
            # If a layer inside a block has been published, the block's own output becomes `<block>.self`.
            is_block = isinstance(registry.get(name), dict)
            registry[f"{name}.self" if is_block else name] = Entry.constant(activations[name])

    def detach_from_engine(self) -> None:
        """Takes the batch values that the engine still has, so that it can be freed."""
        if self.fetch:
            self.batch |= {key: self.fetch(key) for key in BATCH_KEYS if key not in self.batch}
        self.fetch = None

    def clear(self) -> None:
        """Drops the published gradients and activations."""
        for kept in self.tree.values():
            kept.clear()


def _in_place_entry(tensor: Tensor, name: str) -> Entry:
    """Returns an entry that copies what is written to it into `tensor`."""
    return Entry(lambda: tensor, lambda value: copy_into(tensor, value, name))


def step_keys(network: nn.Module) -> Registry:
    """Returns a registry of all the keys that can exist inside a step, for the check before step 1."""
    values = StepValues(Status())
    values.publish_gradients(dict(network.named_parameters(remove_duplicate=False)))
    values.publish_activations({name: None for name, _ in network.named_modules() if name})
    return Registry({"batch": dict.fromkeys(BATCH_KEYS), **values.tree})
