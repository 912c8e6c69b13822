"""What the user's network, losses, data sets and hooks keep outside their `state_dict`."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from trainer.core.authorship import is_users
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.data.samples import Samples
from trainer.engines.step import Step
from trainer.networks.fingerprints import checksum
from trainer.networks.objective import BatchLoss
from trainer.registry.tree import Registry
from trainer.scheduling.hook_list import HookList
from trainer.storage.attributes import Attributes
from trainer.storage.packing import NETWORK, Packer
from trainer.training.constants import changed_constants, constants_of, restore_constants, saved_constants
from trainer.training.facts import without_folders

_TABLES = {"layers": ("network", "layers", "initialisers"), "loss": ("loss", "losses")}  # of a config, that make each


def packer_for(step: Step, outside: list[Tensor]) -> Packer:
    """`outside` are the tensors beside the network's that are saved already."""
    network = step.network
    known: dict[str, Any] = {f"layers.{name}": module for name, module in network.named_modules() if name}
    known |= {f"layers.{name}": tensor for name, tensor in network.state_dict(keep_vars=True).items()}
    known = {name: value for name, value in known.items() if not name.endswith("_extra_state")}
    known |= {f"outside.{position}": tensor for position, tensor in enumerate(outside)}
    known |= {f"optimizers.{each.name}.self": each.optimizer for each in step.optimizers}
    return Packer(known | {NETWORK: network})


def attributes_of(step: Step, registry: Registry, packer: Packer, only_users: bool = False) -> dict[str, Attributes]:
    """Returns the attributes of each layer, loss and `Dataset`, by its path. `only_users` omits libraries' layers."""
    layers = {f"layers.{name}".rstrip("."): module for name, module in step.network.named_modules()}
    owners = {
        path: Attributes(each, path, packer) for path, each in layers.items() if not only_users or is_users(type(each))
    }
    for update in step.updates:
        loss, path = update.objective.loss, f"losses.{update.name}" if update.name else "loss"
        owner = loss.function if isinstance(loss, BatchLoss) else loss
        if not type(owner).__module__.startswith(("torch.", "trainer.")):
            owners[path] = Attributes(owner, path, packer)
    for path, data in registry.select("data.*.self").items():
        if isinstance(data, Samples):
            owners[path.removesuffix(".self")] = Attributes(
                data.dataset, path.removesuffix(".self"), packer, only_small=True
            )
    return owners


def users_attributes(step: Step, registry: Registry, outside: Callable[[], list[Tensor]]) -> list[Attributes]:
    return list(attributes_of(step, registry, packer_for(step, outside()), only_users=True).values())


class UserState:
    """It is made when the run starts, after the hooks' setup."""

    def __init__(self, step: Step, registry: Registry, hooks: HookList, outside: list[Tensor]) -> None:
        self._packer = packer_for(step, outside)
        self._hooks, self._registry = hooks, registry
        self._owners = attributes_of(step, registry, self._packer)

    def follow_hooks(self) -> None:
        """Starts to follow the attributes of the hooks that have been set up since the last call."""
        self._packer.know({f"hooks.{each.name}.self": each.hook for each in self._hooks})
        for each in self._hooks:
            each.follow_attributes(self._packer)

    def _constants(self, saved: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """With `saved`, it leaves out those of a network or a loss whose config has been edited since."""
        found = constants_of(self._owners.values(), lambda value: id(value) in self._packer.names)
        edited = [part for part, mark in self._configs().items() if saved and saved["configs"][part] != mark]
        return {path: tensor for path, tensor in found.items() if not path.startswith(tuple(edited))}

    def _configs(self) -> dict[str, str]:
        config = self._registry["run.config"]
        texts = {part: json.dumps(list(map(config.get, tables)), default=str) for part, tables in _TABLES.items()}
        return {part: checksum(without_folders(text)) for part, text in texts.items()}

    def state_dict(self) -> dict[str, Any]:
        states = {path: owner.state_dict() for path, owner in self._owners.items()}
        return {
            "attributes": {path: state for path, state in states.items() if state["changed"] or state["lost"]},
            "constants": saved_constants(self._constants()),
            "configs": self._configs(),
        }

    def mismatches(self, saved: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Yields the path of each attribute that cannot be as it was, and the reason."""
        for path in changed_constants(self._constants(saved), saved["constants"]):
            yield path, f"{path} has other values than it had (if they are random, seed them or make them a buffer)"
        for owner, state in saved["attributes"].items():
            for path in state["lost"] if owner in self._owners else ():
                yield path, f"the checkpoint lacks {path}, which could not be saved"

    def load_state_dict(self, saved: Mapping[str, Any], is_accepted: Callable[[str], bool]) -> None:
        constants = {path: tensor for path, tensor in self._constants(saved).items() if not is_accepted(path)}
        for path, owner in self._owners.items():
            owner.load_state_dict(saved["attributes"].get(path, {"changed": []}), is_accepted)
        if restored := restore_constants(constants, saved["constants"]):
            logger.info(f"resuming with the values of {listed(restored)} that the weights were trained with")
