"""Saves what the user's network, losses, data sets and hooks keep outside their `state_dict`."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.core.user_code import is_user_code
from trainer.data.batching.datasets import Data
from trainer.data.batching.streams import StreamData
from trainer.engines.step import Step
from trainer.networks.bytecode import checksum
from trainer.optim.state import with_inner_optimizers
from trainer.registry.tree import Registry
from trainer.scheduling.hook_list import HookList
from trainer.storage.attribute_packing import NETWORK, Packer, has_state_dict
from trainer.storage.attribute_slots import is_modest, is_plain_data, is_small_state
from trainer.storage.attributes import AttributeKeys, AttributeTracker
from trainer.storage.comparison import without_folders
from trainer.training.constant_tensors import constants_of, restore_constants, saved_constants, unrestorable_constants
from trainer.training.resume_checks import Mismatch
from trainer.training.training_attributes import TrainingAttributes

# For the paths that start with each key, these are the tables of a config that make the objects there.
_CONFIG_TABLES = {
    "layers": ("network", "layers", "initialisers"),
    "loss": ("loss", "losses"),
    "hooks": ("hooks", "augment"),
}
_CONTAINERS = (nn.Module, nn.ModuleDict, nn.ModuleList, nn.Sequential)  # Users keep attributes of their own on these.


def external_tensors(step: Step) -> list[Tensor]:
    """Returns the tensors that change in training and are not the network's, such as a loss's learnt temperature."""
    in_network = set(step.network.parameters())
    tensors = [each for optimizer in step.optimizers for each in optimizer.parameters() if each not in in_network]
    for update in step.updates:
        for loss in update.objective.modules():
            if not _is_library_object(loss):
                tensors += loss.buffers()
    return tensors


def load_external_tensors(step: Step, saved: list[Tensor]) -> None:
    tensors = external_tensors(step)
    if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in saved]:
        raise UsageError("cannot resume: the loss has other parameters or buffers than it had")
    for tensor, value in zip(tensors, saved, strict=True):
        tensor.detach().copy_(value)


def user_attributes(step: Step, registry: Registry, is_thorough: bool = False) -> list[AttributeTracker]:
    """Returns the attributes of the user's own layers, losses and data sets.

    If it `is_thorough`, it also has those of libraries' layers, and the arrays of data sets.
    """
    packer = _packer_for(step)
    trackers = list(_attributes_by_path(step, registry.select("data.*.self"), packer, for_snapshot=True).values())
    if is_thorough:
        datasets = [data.user_objects()[0] for data in registry.select("data.*.self").values()]
        others = [*(each for each in step.network.modules() if not _holds_user_state(each, step)), *datasets]
        trackers += [AttributeTracker(each, "", packer, has_baseline=False) for each in others if each is not None]
    streams = [data for data in registry.select("data.*.self").values() if isinstance(data, StreamData)]
    return trackers + [each for data in streams for each in data.attributes.for_snapshots]


def attributes_of(step: Step, owners: Iterable[Any]) -> list[AttributeTracker]:
    """Returns the attributes of some hooks, or the outer variables of their functions."""
    packer = _packer_for(step)
    return [AttributeTracker(each, "hooks", packer, has_baseline=False) for each in owners]


def attributes_in_passes(step: Step) -> dict[str, AttributeTracker]:
    """Returns those of the user's own layers and losses as they are now, for a run that has not been started."""
    return _in_passes(_attributes_by_path(step, {}, _packer_for(step), for_snapshot=True))


def attributes_in_step(step: Step, train: Data) -> list[AttributeTracker]:
    """Returns those that drawing a batch and making a pass may change."""
    return list(_attributes_by_path(step, {"data.train.self": train}, _packer_for(step), for_snapshot=True).values())


def _in_passes(owners: Mapping[str, AttributeTracker]) -> dict[str, AttributeTracker]:
    """Returns the layers and the losses, whose code runs in a pass."""
    return {path: each for path, each in owners.items() if path.startswith(("layers", "loss"))}


def _holds_user_state(module: nn.Module, step: Step) -> bool:
    return module is step.network or type(module) in _CONTAINERS or is_user_code(type(module))


def _is_library_object(value: Any) -> bool:
    return type(value).__module__.startswith(("torch.", "trainer."))


def _packer_for(step: Step) -> Packer:
    """Returns a packer that refers by name to the modules, tensors and optimizers that are saved anyway."""
    network = step.network
    known: dict[str, Any] = {f"layers.{name}": module for name, module in network.named_modules() if name}
    known |= {f"layers.{name}": tensor for name, tensor in network.state_dict(keep_vars=True).items()}
    known = {name: value for name, value in known.items() if not name.endswith("_extra_state")}
    known |= {f"outside.{position}": tensor for position, tensor in enumerate(external_tensors(step))}
    known |= {f"optimizers.{each.name}.self": each.optimizer for each in step.optimizers}
    return Packer(known | {NETWORK: network})


def _attributes_by_path(
    step: Step, sets: Mapping[str, Data], packer: Packer, for_snapshot: bool = False
) -> dict[str, AttributeTracker]:
    """Returns the attributes of each layer, loss, optimizer, `Dataset` and `collate_fn`, by its path.

    A snapshot leaves out the layers of libraries, and the arrays of data sets.
    """
    found = {}
    for name, module in step.network.named_modules():
        path = f"layers.{name}".rstrip(".")
        if not for_snapshot or _holds_user_state(module, step):
            found[path] = AttributeTracker(module, path, packer)
    for update in step.updates:
        path = f"losses.{update.name}" if update.name else "loss"
        owner = update.objective.function
        if not _is_library_object(owner):
            found[path] = AttributeTracker(owner, path, packer)
    # Copying the arrays of a data set or an optimizer would slow down each trial of the network, which changes none.
    follows = is_small_state if for_snapshot else is_plain_data
    data_tracker = functools.partial(AttributeTracker, packer=packer, follows=follows, samples_large_data=True)
    for each in step.optimizers:
        for position, optimizer in enumerate(with_inner_optimizers(each.optimizer)):
            path = f"optimizers.{each.name}" + f".inner_{position}" * bool(position)
            is_elsewhere = functools.partial(_is_optimizers_own, each.optimizer)
            is_followed = functools.partial(_is_optimizers_state, optimizer, for_snapshot)
            found[path] = AttributeTracker(optimizer, path, packer, is_elsewhere, is_followed)
    for key, data in sets.items():
        path = key.removesuffix(".self")
        dataset, collate = data.user_objects()
        if dataset is not None:
            found[path] = data_tracker(dataset, path)
        if collate not in (None, default_collate):
            found[f"{path}.collate_fn"] = data_tracker(collate, f"{path}.collate_fn")
        if isinstance(data, StreamData) and data.is_only_scored and not for_snapshot:
            found |= data.attributes.trackers_between_passes(path, packer)
    return found


def _is_optimizers_state(optimizer: Optimizer, for_snapshot: bool, value: Any) -> bool:
    """True for the values to track. Of torch's optimizers, that is only what a user adds, such as a scheduler."""
    if has_state_dict(value):
        return True
    if _is_library_object(optimizer):
        return False
    return is_small_state(value) if for_snapshot else is_user_code(type(optimizer)) or is_modest(value)


def _is_optimizers_own(optimizer: Optimizer, keys: AttributeKeys, value: Any) -> bool:
    """True for an attribute that `state_to_save` covers, or that torch has put there."""
    name = str(keys[0])
    if name in ("defaults", "param_groups", "step", "_opt_called") or name.startswith("_optimizer_"):
        return True
    return any(value is each or value is getattr(each, "state", each) for each in with_inner_optimizers(optimizer))


class UserState:
    """The attributes and constant tensors of a run's layers, losses and data sets.

    It is made after the hooks' `setup`, and takes the attributes of that moment as their initial values.
    """

    def __init__(self, step: Step, registry: Registry, hooks: HookList) -> None:
        self._hooks = hooks
        self._registry = registry
        self._packer = _packer_for(step)
        self._owners = _attributes_by_path(step, registry.select("data.*.self"), self._packer)
        self.in_passes = _in_passes(self._owners)
        self.training_attributes = TrainingAttributes(self.in_passes)

    def track_hooks(self) -> None:
        """Starts to track the attributes of the hooks that have been set up since the last call."""
        self._packer.register({f"hooks.{each.name}.self": each.hook for each in self._hooks})
        for each in self._hooks:
            each.follow_attributes(self._packer)

    def state_dict(self) -> dict[str, Any]:
        states = {path: owner.state_dict() for path, owner in self._owners.items()}
        return {
            "attributes": {path: state for path, state in states.items() if state["changed"] or state["lost"]},
            "of_training": self.training_attributes.state_dict(),
            "constants": saved_constants(self._constants()),
            "configs": self._config_checksums(),
        }

    def mismatches(self, saved: Mapping[str, Any]) -> Iterator[Mismatch]:
        """Yields a mismatch for each attribute that cannot be restored."""
        for path in unrestorable_constants(self._unedited_constants(saved), saved["constants"]):
            remedy = "if they are random, seed them or make them a buffer"
            yield Mismatch(path, f"{path} has other values than it had ({remedy})")
        for owner, state in saved["attributes"].items():
            if owner in self._owners:
                for path in state["lost"]:
                    yield Mismatch(path, f"the checkpoint lacks {path}, which could not be saved")

    def load_state_dict(self, saved: Mapping[str, Any], is_accepted: Callable[[str], bool]) -> None:
        """Restores the attributes and the constants. One whose path `is_accepted` keeps its current value."""
        constants = {path: each for path, each in self._unedited_constants(saved).items() if not is_accepted(path)}
        for path, owner in self._owners.items():
            owner.load_state_dict(saved["attributes"].get(path, {"changed": []}), is_accepted)
        self.training_attributes.load_state_dict(saved.get("of_training", {}))
        if restored := restore_constants(constants, saved["constants"]):
            logger.info(f"resuming with the values of {listed(restored)} that the weights were trained with")

    def _constants(self) -> dict[str, Tensor]:
        of_hooks = [each.attributes for each in self._hooks if each.attributes and not each.options.is_passive]
        return constants_of([*self.in_passes.values(), *of_hooks], lambda value: id(value) in self._packer.names)

    def _unedited_constants(self, saved: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the constants, except those of a part whose config has been edited since `saved`."""
        edited = tuple(
            prefix for prefix, now in self._config_checksums().items() if saved["configs"].get(prefix) != now
        )
        return {path: tensor for path, tensor in self._constants().items() if not path.startswith(edited)}

    def _config_checksums(self) -> dict[str, str]:
        config = self._registry["run.config"]
        checksums = {}
        for prefix, tables in _CONFIG_TABLES.items():
            text = json.dumps([config.get(table) for table in tables], default=str)
            checksums[prefix] = checksum(without_folders(text))
        return checksums
