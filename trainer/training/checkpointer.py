"""Captures a run's whole state, and restores it while keeping what the user has edited since."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from trainer import keys
from trainer.core import randomness
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.data.batching.dataset_fingerprint import DatasetFingerprint, dataset_fingerprints
from trainer.data.batching.map_style import MapStyleData
from trainer.distributed.fsdp import FullySharded
from trainer.distributed.workers import Workers
from trainer.engines.step import Step
from trainer.models.files import describe_model, frozen_names
from trainer.networks.description import remember_initial_settings
from trainer.optim.state import load_state, state_to_save
from trainer.registry.tree import Registry
from trainer.scheduling.hook import hook_named_in_errors
from trainer.scheduling.hook_list import HookList
from trainer.storage.checkpoints import CheckpointData
from trainer.storage.comparison import Change
from trainer.storage.encoding import decode, encode
from trainer.storage.run_journal import planned_configuration
from trainer.storage.tensors import split_state
from trainer.training.configuration import Configuration
from trainer.training.hook_states import SavedHooks
from trainer.training.param_groups import group_members, restore_groups
from trainer.training.provenance import changed_code, code_checksums
from trainer.training.resume_checks import Mismatch, check_accepted, check_same_run, code_mismatches, user_class_names
from trainer.training.settings import apply_settings, settings_of
from trainer.training.shared_values import (
    drop_other_shared_values,
    paths_on_accelerator,
    restore_shared_values,
    shared_values,
)
from trainer.training.user_state import UserState, external_tensors, load_external_tensors

# A checkpoint's header has these values, so that `trainer get` can show them without torch.
_HEADER_VALUES = "{{layers,hooks}.**<setting>,{run,train,optimizer,optimizers,loss,losses,scores,shared}.**}"


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class ResumeChanges(NamedTuple):
    """What the resuming program has changed."""

    settings: dict[str, Any]  # the new value of each
    configured: dict[str, Any]  # those of them that it configures otherwise, as opposed to setting them back
    overridden: set[str]  # the settings that an override names for the first time


class Checkpointer:
    """Turns a run into a checkpoint and back. The state has a common part, and a part for each worker."""

    def __init__(
        self,
        step: Step,
        hooks: HookList,
        registry: Registry,
        workers: Workers,
        configuration: Configuration,
        stateful: Mapping[str, Stateful],
    ) -> None:
        """`stateful` are the other things that each worker saves, by the key that they are stored under."""
        self._step = step
        self._hooks = hooks
        self._registry = registry
        self._workers = workers
        self._configuration = configuration
        self._stateful = stateful
        self.user_state: UserState | None = None
        self._row_checks: dict[str, DatasetFingerprint] | None = None
        self._disabled_hook_states: dict[str, dict[str, Any]] = {}  # carried from one checkpoint to the next
        self._reported_unsaved: set[str] = set()
        self._first_step = 0
        self.code = code_checksums(step, registry[keys.data("train")])

    def record_initial_state(self) -> UserState:
        """Records the settings, attributes and data rows that are new since the last call, to see later changes."""
        self._configuration.record_settings()
        remember_initial_settings(self._step.network)
        self.user_state = self.user_state or UserState(self._step, self._registry, self._hooks)
        self.user_state.track_hooks()
        if self._row_checks is None and self._registry["run.folder"]:  # A run without a folder is never resumed.
            self._row_checks = dataset_fingerprints(self._registry.select("data.*.self"))
        return self.user_state

    def check_saveable(self) -> None:
        """Raises if a checkpoint could not hold some state, so that the run fails before it trains."""
        for each in self._hooks:
            if each.is_set_up:
                with hook_named_in_errors(each.name, "saving its state"):
                    encode(each.hook.state_dict(), {}, "state_dict()")
        encode(self._registry.select("{shared,scores}.**"), {}, "the registry")
        encode([state_to_save(each.optimizer) for each in self._step.optimizers], {}, "the optimizer's state")
        encode(external_tensors(self._step), {}, "the loss's state")
        split_state(self._step.network.state_dict())
        encode(describe_model(self._registry), None, "the model's description")

    # Capturing.

    def capture(self) -> CheckpointData:
        """Returns the state of the run. All workers must call it together."""
        network = self._step.network
        registry = self._registry
        configuration = self._configuration
        hook_states = {each.name: each.state_dict() for each in self._hooks if each.is_set_up}
        settings = settings_of(registry)
        worker_states = self._gather(self._worker_state(hook_states, settings))
        state = {
            "facts": configuration.facts(),
            "classes": user_class_names(network),
            "code": self.code,
            "losses": configuration.losses,
            "overrides": configuration.overrides_to_save(),
            "settings": settings,
            "configured": {
                path: value for path, value in configuration.settings.items() if settings.get(path, value) != value
            },
            "optimizers": [
                {"rates": each.rates.state_dict(), "groups": group_members(each.optimizer, network)}
                for each in self._step.optimizers
            ],
            "workers": worker_states,
        }
        values = registry.plain(_HEADER_VALUES)
        header = describe_model(registry) | {"values": values, "events": len(registry[keys.JOURNAL].past)}
        return CheckpointData(
            header, network.state_dict(), state, registry[keys.FIND_NON_FINITE](), frozen_names(network)
        )

    def _worker_state(self, hook_states: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the state that may differ from one worker to the next."""
        unsaved = [path for state in hook_states.values() for path in state.get("attributes", {}).get("lost", ())]

        def can_save(path: str, value: Any) -> bool:
            # One value that cannot be saved must not cost the run all the rest.
            try:
                encode(value, {}, path)
            except UsageError as error:
                if path not in self._reported_unsaved:
                    logger.error(f"checkpoints leave this out: {error}")
                self._reported_unsaved.add(path)
                unsaved.append(path)
                return False
            return True

        has_trained = self._registry["run.step"] > self._first_step
        state: dict[str, Any] = {}
        state["settings"] = {path: value for path, value in settings.items() if _hook_in(path) in hook_states}
        state |= {key: part.state_dict() for key, part in self._stateful.items()}
        state["random"] = randomness.get_state()
        state["outside"] = external_tensors(self._step)
        saveable_hooks = {name: each for name, each in hook_states.items() if can_save(f"hooks.{name}", each)}
        state["hooks"] = self._disabled_hook_states | saveable_hooks
        state["user"] = self.user_state.state_dict() if self.user_state else None
        self._report_lost(state["user"]["attributes"].values() if state["user"] else ())
        state["rows"] = {path: check.state_dict(has_trained) for path, check in (self._row_checks or {}).items()}
        values = shared_values(self._registry)
        state["values"] = [(parts, value) for parts, value in values if can_save(".".join(parts), value)]
        state["unsaved"] = unsaved
        state["on_device"] = paths_on_accelerator(state["values"])

        strategy = self._step.strategy
        optimizers = [each.optimizer for each in self._step.optimizers]
        if isinstance(strategy, FullySharded):
            optimizer_states = strategy.saved_state(optimizers)
        else:
            optimizer_states = list(map(state_to_save, optimizers))
        is_first = self._workers.rank == 0
        if is_first or strategy.replicas.count == 1:  # Workers that share gradients have the first one's weights.
            state["optimizers"] = optimizer_states
            state["weights"] = None if is_first else self._step.network.state_dict()
        return state

    def _report_lost(self, attributes: Iterable[Mapping[str, Any]]) -> None:
        """Warns now, once for each, of the attributes for which a resume would be refused."""
        for path in sorted({path for each in attributes for path in each["lost"]} - self._reported_unsaved):
            self._reported_unsaved.add(path)
            logger.warning(
                f"checkpoints leave out {path}, which has changed and is too large a list or no plain data, so the "
                "run cannot be resumed exactly; keep it in an array or a tensor if you can"
            )

    def _gather(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns `own`, followed by the state of each worker after the first."""
        # The state is sent encoded, since a live module may not pickle.
        tensors: dict[str, Tensor] = {}
        encoded = None if self._workers.rank == 0 else encode(own, tensors, "state")
        gathered = self._workers.gather((encoded, {name: tensor.cpu() for name, tensor in tensors.items()}))
        return [own, *(decode(*each) for each in gathered[1:])]

    # Restoring.

    def restore(self, checkpoint: CheckpointData, as_recorded: bool = False) -> ResumeChanges:
        """Loads a checkpoint into the run, or raises first if it is of another run. All workers must call it.

        `as_recorded` leaves out what this program configures otherwise, and drops what the run has gained since.
        """
        state = checkpoint.state
        configuration = self._configuration
        rank = self._workers.rank
        first = state["workers"][0]
        own = first | state["workers"][rank % len(state["workers"])]
        saved_hooks = SavedHooks(own["hooks"], state["configured"], self._hooks)
        check_same_run(checkpoint, self._step.network, self._registry, configuration)
        check_accepted(self._mismatches(checkpoint, own, saved_hooks), configuration)

        saved_settings = state["settings"] | own["settings"]
        edits: list[Change] = []
        resets: dict[str, Any] = {}
        overridden: set[str] = set()
        is_accepted = (lambda path: False) if as_recorded else configuration.is_accepted
        if as_recorded:
            configuration.take_recorded(state)
            self._drop_later_state(state, own)
        else:
            # What the journal is yet to configure is no edit of the user's, and must not come early.
            planned = planned_configuration(self._registry[keys.JOURNAL].planned, checkpoint.header["step"])
            expected = state | {"configured": state["configured"] | planned}
            edits = configuration.edits_since(expected)
            if change := configuration.loss_change(state, edits):
                check_accepted(saved_hooks.stale_losses(change.describe(), checkpoint.header["values"]), configuration)
            resets = configuration.settings_to_reset(expected, saved_settings, self._workers)
            overridden = configuration.newly_overridden(state)
            configuration.load_saved_overrides(state["overrides"])
        configured = {edit.key: edit.after for edit in edits}
        new_settings = configured | resets

        if self._step.strategy.replicas.count > 1:  # The checkpoint may be from workers that trained apart.
            own |= {"weights": first["weights"], "optimizers": first["optimizers"]}
        self._step.network.load_state_dict(own["weights"] or checkpoint.weights)
        self._load_optimizers(state["optimizers"], own["optimizers"])
        self._load_worker_state(own, checkpoint.header, is_accepted)
        # Settings go in before the hooks' state, since a hook's schedule decides what state it has.
        apply_settings(self._registry, saved_settings | new_settings)
        self._disabled_hook_states = saved_hooks.load(is_accepted)
        apply_settings(self._registry, new_settings)
        if rank < len(state["workers"]):
            randomness.set_state(own["random"])
        self._first_step = self._registry["run.step"]

        for edit in edits:
            logger.info(f"resuming with {edit.key} = {edit.after!r}, which was configured as {edit.before!r}")
        for path, value in resets.items():
            drifted = saved_settings[path]
            logger.info(f"resuming with {path} = {value!r}, which had been changed to {drifted!r} in the run")
        return ResumeChanges(new_settings, configured, overridden)

    def _drop_later_state(self, state: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        """Removes the shared values, hooks' settings and parameter groups that have come since the checkpoint."""
        for path in settings_of(self._registry).keys() - state["settings"].keys() - own["settings"].keys():
            if _hook_in(path) in own["hooks"] and path.count(".") == 2:
                vars(self._registry[keys.HOOKS][path.split(".")[1]]).pop(path.split(".")[2], None)
        drop_other_shared_values(self._registry, own["values"])
        for scheduled, saved in zip(self._step.optimizers, state["optimizers"], strict=True):
            del scheduled.optimizer.param_groups[len(saved["groups"]) :]

    def _mismatches(
        self, checkpoint: CheckpointData, own: dict[str, Any], saved_hooks: SavedHooks
    ) -> Iterator[Mismatch]:
        """Yields each difference from an unbroken run that the user may have meant."""
        yield from code_mismatches(checkpoint, self._step.network)
        for name in changed_code(checkpoint.state["code"], self._workers.broadcast(self.code)):  # It may read the rank.
            yield Mismatch("code", f"the code of {name} has changed")
        yield from saved_hooks.mismatches()
        if self.user_state and own["user"]:
            yield from self.user_state.mismatches(own["user"])
        enabled = {each.name for each in self._hooks if each.options.enabled}
        for path in own["unsaved"]:
            hook = _hook_in(path)
            if hook is None or hook in enabled:
                yield Mismatch(path, f"the checkpoint lacks {path}, which could not be saved")
        has_same_workers = len(checkpoint.state["workers"]) == self._workers.count  # Each may have data of its own.
        for path, saved_rows in own["rows"].items():
            check = (self._row_checks or {}).get(path)
            is_comparable = has_same_workers or isinstance(self._registry.get(f"{path}.self"), MapStyleData)
            if check and is_comparable and (difference := check.difference(saved_rows)):
                yield Mismatch(path, f"{path} {difference}")

    def _load_optimizers(self, common_states: list[dict[str, Any]], own_states: list[Any]) -> None:
        network = self._step.network
        strategy = self._step.strategy
        for scheduled, common, saved in zip(self._step.optimizers, common_states, own_states, strict=True):
            restore_groups(scheduled.optimizer, network, common["groups"])
            if isinstance(strategy, FullySharded):
                strategy.load_state(network, scheduled.optimizer, saved)
            else:
                load_state(scheduled.optimizer, saved)
            scheduled.rates.load_state_dict(common["rates"])

    def _load_worker_state(
        self, own: dict[str, Any], header: Mapping[str, Any], is_accepted: Callable[[str], bool]
    ) -> None:
        """Loads the loss's tensors, the `stateful` parts, the shared values and the user's attributes."""
        load_external_tensors(self._step, own["outside"])
        for key, part in self._stateful.items():
            part.load_state_dict(own[key])
        restore_shared_values(self._registry, own["values"], self._step.network, own["on_device"])
        self._step.updates[0].objective.recall(header.get("output"), header.get("class_axis"))
        if (threshold := header.get("threshold")) is not None:
            self._registry["run.threshold"] = threshold
        if self.user_state and own["user"]:
            self.user_state.load_state_dict(own["user"], is_accepted)


def _hook_in(path: str) -> str | None:
    """Returns the name of the hook that a registry path belongs to, if any."""
    return path.split(".")[1] if path.startswith("hooks.") else None
