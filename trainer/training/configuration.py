"""What the user has configured for a run, as opposed to what hooks and live edits have made of it since."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.core.names import counted, state_id
from trainer.distributed.workers import Workers
from trainer.engines.step import Step
from trainer.networks.bytecode import checksum
from trainer.networks.losses import is_standard_loss
from trainer.registry.formatting import flatten_config
from trainer.registry.patterns import parse
from trainer.registry.tree import Registry
from trainer.storage.comparison import Change, are_same, compare, without_folders
from trainer.training.param_groups import group_members
from trainer.training.settings import by_path, overridden_settings, settings_of

# Every resume resets these hooks' settings. Otherwise one live edit could lock the user out of the run for good.
_ALWAYS_RESET = ("hooks.control.", "hooks.signals.")


class Configuration:
    """A run as this program configures it, which a checkpoint records and a resumed run is compared with.

    A *fact* is something that a resumed run cannot change, such as its seed or its data. A *setting* is a registry
    value such as `optimizer.lr`. A setting has *drifted* if a hook or a live edit has changed it during the run.
    """

    def __init__(self, step: Step, registry: Registry, accepted: Sequence[str]) -> None:
        """`accepted` are the patterns of `accept_changes`: what the user has changed on purpose."""
        self._step = step
        self._registry = registry
        self._accepted = accepted
        self.settings: dict[str, Any] = {}  # each as it was when first seen
        self.losses: dict[str, str] = {}  # likewise
        self.overrides: Mapping[str, Any] = {}  # the config's, by dotted key
        self.command_keys: Sequence[str] = ()  # the keys of those overrides that the current command gave
        self.config_facts: dict[str, str] = {}  # further facts that only a config file has, by their description
        self._saved_overrides: dict[str, str] = {}  # the checksums in the checkpoint that the run resumed from
        # The groups are read here, because hooks may change them later.
        self._groups = [group for each in step.optimizers for group in group_members(each.optimizer, step.network)]

    def record_settings(self) -> None:
        """Records the value of each setting that has not been seen before."""
        self.settings = settings_of(self._registry) | self.settings
        self.losses = self.losses or self._describe_losses()

    def drifted_settings(self) -> dict[str, Any]:
        """Returns the current value of each setting that is new, or differs from its configured value."""
        return {
            path: value
            for path, value in settings_of(self._registry).items()
            if path not in self.settings or not are_same(self.settings[path], value)
        }

    def is_accepted(self, path: str) -> bool:
        """Returns whether `accept_changes` covers `path`."""
        return any(parse(pattern + ".**").matches(path) or pattern == path for pattern in self._accepted)

    def facts(self) -> dict[str, Any]:
        """Returns each fact by the words that name it in messages. Checkpoints store those words."""
        sets = self._registry.select("data.*.self")
        layer_paths = [f"layers.{name}".rstrip(".") for name, _ in self._step.network.named_modules()]
        return {
            **{path.removesuffix(".self"): data.digest for path, data in sets.items()},
            "the list of layers": f"{len(layer_paths) - 1} ({checksum(layer_paths)})",
            "the seed": self._registry["run.seed"],
            "the optimizer": " and ".join(state_id(each.optimizer) for each in self._step.optimizers),
            "the parameter groups": f"{counted(len(self._groups), 'group')} ({checksum(self._groups)})",
            **self.config_facts,
        }

    def _describe_losses(self) -> dict[str, str]:
        """Returns, as JSON texts, what the losses are beside their settings: their types and class weights."""
        config = self._registry["run.config"]
        found = flatten_config({name: config[name] for name in ("loss", "losses") if name in config}, "")
        found = {path: value for path, value in found.items() if not (path in self.settings or path.endswith(".link"))}
        for update in self._step.updates:
            loss = update.objective.loss
            for name, tensor in loss.named_buffers() if is_standard_loss(loss) else ():
                found[f"the checksum of {update.name or 'loss'}.{name}"] = checksum(tensor.tolist())
        return {path: json.dumps(value, default=str) for path, value in found.items()}

    def loss_change(self, state: Mapping[str, Any], edits: Sequence[Change]) -> Change | None:
        """Returns one way in which the losses are configured otherwise than the run that saved `state` had them."""
        changes = compare(state.get("losses", self.losses), self.losses, normalize=without_folders)
        for each in edits:
            # A loss object that is used again has the value which the run has given it.
            if each.key.startswith("loss") and not are_same(state["settings"].get(each.key), each.after):
                changes.append(each)
        return next(iter(changes), None)

    def overrides_to_save(self) -> dict[str, str]:
        """Returns a checksum of each override that the run has had, in this command or in an earlier one."""
        return self._saved_overrides | self._override_checksums()

    def load_saved_overrides(self, saved: dict[str, str] | None) -> None:
        self._saved_overrides = saved or {}

    def take_recorded(self, state: Mapping[str, Any]) -> None:
        """Takes the settings to be configured as they were in the run that saved `state`."""
        self.settings |= state["settings"] | state["configured"]

    def newly_overridden(self, state: Mapping[str, Any]) -> set[str]:
        """Returns the paths that an override sets, which the run that saved `state` did not have."""
        saved = state["overrides"] or {}
        new = {key: self.overrides[key] for key, text in self._override_checksums().items() if saved.get(key) != text}
        return set(by_path(self._registry, new))

    def _override_checksums(self) -> dict[str, str]:
        # The values themselves are not stored, since one may be a password.
        return {key: checksum(json.dumps(value, default=str)) for key, value in self.overrides.items()}

    def edits_since(self, state: Mapping[str, Any]) -> list[Change]:
        """Returns the settings that the user has configured otherwise than the run that saved `state`."""
        return compare(state["settings"] | state["configured"], self.settings, shared_only=True)

    def settings_to_reset(
        self, state: Mapping[str, Any], saved_settings: Mapping[str, Any], workers: Workers
    ) -> dict[str, Any]:
        """Returns the configured value of each setting that had drifted in the saved run, and must not stay so.

        All workers must call it together, since only the first can read the run's folder.
        """
        edited = {change.key for change in self.edits_since(state)}
        changes = compare(saved_settings, self.settings, shared_only=True)
        drifted = {change.key: change.after for change in changes if change.key not in edited}

        checksums = self._override_checksums()
        saved_checksums = checksums if state["overrides"] is None else state["overrides"]
        new = {key: value for key, value in self.overrides.items() if saved_checksums.get(key) != checksums[key]}
        repeated = {key: value for key, value in self.overrides.items() if key in self.command_keys}
        overridden = overridden_settings(self._registry, drifted, new, repeated) if workers.rank == 0 else None
        overridden_paths = set(workers.broadcast(overridden))
        return {
            path: value
            for path, value in drifted.items()
            if path in overridden_paths or self.is_accepted(path) or path.startswith(_ALWAYS_RESET)
        }
