"""Takes a run's whole state, and puts it back beside whatever the user has changed since."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from trainer.core import randomness
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, listed, state_id
from trainer.data.row_checks import RowCheck, row_checks_of
from trainer.data.samples import Samples
from trainer.distributed.sharding import FullySharded
from trainer.distributed.workers import Workers
from trainer.engines.step import Step
from trainer.models.files import describe_model, frozen_names
from trainer.networks.description import remember_initial_settings
from trainer.networks.fingerprints import checksum
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.optim.state import load_state
from trainer.registry.patterns import parse
from trainer.registry.tree import Registry
from trainer.scheduling.hook import blamed
from trainer.scheduling.hook_list import HookList
from trainer.storage.checkpoints import Snapshot
from trainer.storage.encoding import decode, encode
from trainer.storage.tensors import differences, split_state
from trainer.training.facts import class_names, layer_changes, name_changes, without_folders
from trainer.training.hook_states import SavedHooks
from trainer.training.published import on_accelerator, published, republish
from trainer.training.settings import apply_settings, are_same, is_fixed, settings_of, settings_to_set_back
from trainer.training.user_state import UserState

_ALWAYS_AS_CONFIGURED = ("hooks.control.", "hooks.signals.")  # or an edit could lock the user out of every resume


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpointer:
    def __init__(
        self, step: Step, hooks: HookList, registry: Registry, workers: Workers, stateful: Mapping[str, Stateful]
    ) -> None:
        """`stateful` are the other things that each worker saves, by the key that they are stored under."""
        self._step, self._hooks, self._registry = step, hooks, registry
        self._workers, self._stateful = workers, stateful
        self.accepted: Sequence[str] = ()  # patterns for what has changed on purpose, and is taken as it is now
        self.overrides: Mapping[str, Any] = {}  # the config's, by dotted key
        self.named: Sequence[str] = ()  # the keys among those that this very command gave
        self.config_facts: dict[str, str] = {}  # further things, by their description, that cannot change
        self._configured: dict[str, Any] = {}
        self._unsaved: set[str] = set()
        # As configured. Hooks may add to them and take from them.
        self._groups = [group for each in step.optimizers for group in self._members(each)]
        self._user_state: UserState | None = None
        self._row_checks: dict[str, RowCheck] | None = None
        self._earlier_overrides: dict[str, str] = {}
        self._dormant: dict[str, dict[str, Any]] = {}  # the saved state of hooks that are disabled
        self._first_step = 0

    def _facts(self) -> dict[str, Any]:
        registry, optimizers, members = self._registry, self._step.optimizers, self._groups
        paths = [f"layers.{name}".rstrip(".") for name, _ in self._step.network.named_modules()]
        return {
            **{path.removesuffix(".self"): data.digest for path, data in registry.select("data.*.self").items()},
            "the list of layers": f"{len(paths) - 1} ({checksum(paths)})",
            "the seed": registry["run.seed"],
            "the optimizer": " and ".join(state_id(each.optimizer) for each in optimizers),
            "the parameter groups": f"{counted(len(members), 'group')} ({checksum(members)})",
            **self.config_facts,
        }

    def _members(self, scheduled: ScheduledOptimizer) -> list[list[str | None]]:
        names = {parameter: name for name, parameter in self._step.network.named_parameters()}
        return [[names.get(p) for p in group["params"]] for group in scheduled.optimizer.param_groups]

    def outside(self) -> list[Tensor]:
        """What changes in training and is not the network's, such as a loss's learnt temperature."""
        own = set(self._step.network.parameters())
        tensors = [
            parameter for each in self._step.optimizers for parameter in each.parameters() if parameter not in own
        ]
        for loss in (module for update in self._step.updates for module in update.objective.modules()):
            if not type(loss).__module__.startswith(("torch.", "trainer.")):
                tensors += loss.buffers()
        return tensors

    def note_configuration(self) -> None:
        """Remembers each setting as the user gave it, the first time that it is seen."""
        self._configured = settings_of(self._registry) | self._configured
        remember_initial_settings(self._step.network)
        self._user_state = self._user_state or UserState(self._step, self._registry, self._hooks, self.outside())
        self._user_state.follow_hooks()
        if self._row_checks is None and self._registry["run.folder"]:  # no other run can be resumed
            self._row_checks = row_checks_of(self._registry.select("data.*.self"))

    def drifted_settings(self) -> dict[str, Any]:
        """Returns the settings that no longer have the values that the run started with."""
        found = settings_of(self._registry).items()
        return {
            key: value
            for key, value in found
            if key not in self._configured or not are_same(self._configured[key], value)
        }

    def _is_accepted(self, path: str) -> bool:
        return any(parse(pattern + ".**").matches(path) or pattern == path for pattern in self.accepted)

    def _override_texts(self) -> dict[str, str]:
        """Checksums, since a value may be a password."""
        return {key: checksum(json.dumps(value, default=str)) for key, value in self.overrides.items()}

    def check_saveable(self) -> None:
        for each in self._hooks:
            if each.is_set_up:
                with blamed(each.name, "saving its state"):
                    encode(each.hook.state_dict(), {}, "state_dict()")
        encode(self._registry.select("{shared,scores}.**"), {}, "the registry")
        encode([each.optimizer.state_dict() for each in self._step.optimizers], {}, "the optimizer's state")
        encode(self.outside(), {}, "the loss's state")
        split_state(self._step.network.state_dict())
        encode(describe_model(self._registry), None, "the model's description")

    def _saveable(self, values: Mapping[str, Any], lost: list[str], prefix: str = "") -> dict[str, Any]:
        """One value that cannot be saved must not cost the run all the rest."""
        kept = {}
        for name, value in values.items():
            try:
                encode(value, {}, prefix + name)
                kept[name] = value
            except UsageError as error:
                if prefix + name not in self._unsaved:
                    logger.error(f"checkpoints leave this out: {error}")
                self._unsaved.add(prefix + name)
                lost.append(prefix + name)
        return kept

    def capture(self) -> Snapshot:
        network, optimizers, registry = self._step.network, self._step.optimizers, self._registry
        is_first = self._workers.rank == 0
        hooks = {each.name: each.state_dict() for each in self._hooks if each.is_set_up}
        settings = settings_of(registry)
        lost = [path for state in hooks.values() for path in state.get("attributes", {}).get("lost", ())]
        has_trained = registry["run.step"] > self._first_step
        own: dict[str, Any] = {
            "settings": {k: v for k, v in settings.items() if k.startswith("hooks.") and k.split(".")[1] in hooks},
            **{key: thing.state_dict() for key, thing in self._stateful.items()},
            "random": randomness.get_state(),
            "outside": self.outside(),
            "hooks": self._dormant | self._saveable(hooks, lost, "hooks."),
            "user": self._user_state.state_dict() if self._user_state else None,
            "rows": {path: check.state_dict(has_trained) for path, check in (self._row_checks or {}).items()},
            "values": [entry for entry in published(registry) if self._saveable({".".join(entry[0]): entry[1]}, lost)],
            "unsaved": lost,
        }
        own["on_device"] = on_accelerator(own["values"])
        saved = self._step.strategy.saved_state([each.optimizer for each in optimizers])
        if is_first or self._step.strategy.replicas.count == 1:
            own["optimizers"] = saved
            own["weights"] = None if is_first else network.state_dict()
        tensors: dict[str, Tensor] = {}  # plain state is sent, since a live module may not pickle
        sent = None if is_first else encode(own, tensors, "state")
        others = [decode(*each) for each in self._workers.gather((sent, {n: t.cpu() for n, t in tensors.items()}))[1:]]
        state = {
            "facts": self._facts(),
            "classes": class_names(network),
            "overrides": self._earlier_overrides | self._override_texts(),
            "settings": settings,
            "configured": {k: v for k, v in self._configured.items() if settings.get(k, v) != v},
            "optimizers": [{"rates": each.rates.state_dict(), "groups": self._members(each)} for each in optimizers],
            "workers": [own, *others],
        }
        values = registry.plain(
            "{{layers,hooks}.**<setting>,{run,train,optimizer,optimizers,loss,losses,scores,shared}.**}"
        )
        header = describe_model(registry) | {"values": values}
        return Snapshot(header, network.state_dict(), state, registry["run.find_non_finite"](), frozen_names(network))

    def restore(self, snapshot: Snapshot) -> None:
        network, state, rank = self._step.network, snapshot.state, self._workers.rank
        before = state["settings"] | state["configured"]
        changed = {k: v for k, v in self._configured.items() if k in before and not are_same(before[k], v)}
        own, strategy = state["workers"][0] | state["workers"][rank % len(state["workers"])], self._step.strategy
        hooks = SavedHooks(own["hooks"], state["configured"], self._hooks)
        self._refuse_changes(snapshot, changed, before)
        self._refuse_unaccepted(snapshot, own, hooks)
        settings = state["settings"] | own["settings"]
        set_back = self._set_back(state, settings, changed)
        if strategy.replicas.count > 1:  # the checkpoint may be from workers that trained apart
            own |= {key: state["workers"][0][key] for key in ("weights", "optimizers")}
        network.load_state_dict(own["weights"] or snapshot.weights)
        for scheduled, common, saved in zip(self._step.optimizers, state["optimizers"], own["optimizers"], strict=True):
            self._regroup(scheduled, common["groups"])
            if isinstance(strategy, FullySharded):
                strategy.load_state(network, scheduled.optimizer, saved)
            else:
                load_state(scheduled.optimizer, saved)
            scheduled.rates.load_state_dict(common["rates"])
        self._load_outside(own["outside"])
        for key, thing in self._stateful.items():
            thing.load_state_dict(own[key])
        republish(self._registry, own["values"], network, own["on_device"])
        if (threshold := snapshot.header.get("threshold")) is not None:
            self._registry["run.threshold"] = threshold
        if self._user_state and own.get("user"):
            self._user_state.load_state_dict(own["user"], self._is_accepted)
        # First, since a hook's schedule decides what state it has.
        apply_settings(self._registry, settings | changed | set_back)
        self._dormant = hooks.load(self._is_accepted)
        apply_settings(self._registry, changed | set_back)
        if rank < len(state["workers"]):
            randomness.set_state(own["random"])
        self._earlier_overrides, self._first_step = state.get("overrides", {}), self._registry["run.step"]
        for path, value in changed.items():
            logger.info(f"resuming with {path} = {value!r}, which was configured as {before[path]!r}")
        for path, value in set_back.items():
            logger.info(f"resuming with {path} = {value!r}, which had been changed to {settings[path]!r} in the run")

    def _set_back(self, state: dict[str, Any], settings: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings that changed in the run and are to have their configured values again."""
        unedited = {path: value for path, value in self._configured.items() if path not in changed}
        drifted = {path: value for path, value in unedited.items() if not are_same(settings.get(path, value), value)}
        texts = self._override_texts()
        earlier = state.get("overrides", texts)  # formats 1 and 2 do not say
        new = {key: value for key, value in self.overrides.items() if earlier.get(key) != texts[key]}
        repeated = {key: value for key, value in self.overrides.items() if key in self.named}
        named = settings_to_set_back(self._registry, drifted, new, repeated) if self._workers.rank == 0 else None
        paths = set(self._workers.broadcast(named))
        paths.update(path for path in drifted if self._is_accepted(path) or path.startswith(_ALWAYS_AS_CONFIGURED))
        return {path: value for path, value in drifted.items() if path in paths}

    def _refuse_changes(self, snapshot: Snapshot, changed: dict[str, Any], before: dict[str, Any]) -> None:
        old, network = dict(snapshot.state["facts"]), self._step.network
        for path, data in self._registry.select("data.*.self").items():
            if data.old_digest and old.get(name := path.removesuffix(".self")) == data.old_digest:
                old[name] = data.digest
        found = differences(snapshot.weights, network.state_dict())
        found += [each.text for each in layer_changes(snapshot, network) if each.what != "code"]
        found += [
            f"{what} was {old[what]} and is now {now}"
            for what, now in self._facts().items()
            if without_folders(old.get(what, now)) != without_folders(now)
        ]
        found += name_changes(snapshot.header, describe_model(self._registry))
        found += [
            f"{path} was {before[path]} and is now {now}"
            for path, now in changed.items()
            if is_fixed(self._registry, path)
        ]
        if found:
            raise UsageError(
                f"cannot resume: {listed(found, 3)}. Undo that, or start a new run; "
                'the initialiser type = "saved" starts one from these weights'
            )

    def _mismatches(self, snapshot: Snapshot, own: dict[str, Any], hooks: SavedHooks) -> Iterator[tuple[str, str]]:
        """Yields each difference from an unbroken run that the user may mean: the name that accepts it, and a text."""
        yield from (("code", each.text) for each in layer_changes(snapshot, self._step.network) if each.what == "code")
        yield from hooks.mismatches()
        if self._user_state and own.get("user"):
            yield from self._user_state.mismatches(own["user"])
        enabled = {each.name for each in self._hooks if each.options.enabled}
        for path in own["unsaved"]:
            if not path.startswith("hooks.") or path.split(".")[1] in enabled:
                yield path, f"the checkpoint lacks {path}, which could not be saved"
        has_same_workers = len(snapshot.state["workers"]) == self._workers.count  # each may have data of its own
        for path, saved in own.get("rows", {}).items():
            check = (self._row_checks or {}).get(path)
            is_comparable = has_same_workers or isinstance(self._registry.get(f"{path}.self"), Samples)
            if check and is_comparable and (difference := check.difference(saved)):
                yield path, f"{path} {difference}"

    def _refuse_unaccepted(self, snapshot: Snapshot, own: dict[str, Any], hooks: SavedHooks) -> None:
        found = [(name, text) for name, text in self._mismatches(snapshot, own, hooks) if not self._is_accepted(name)]
        if found:
            names = list(dict.fromkeys(name for name, _ in found))
            value = json.dumps(names if len(names) > 1 else names[0])
            raise UsageError(
                f"cannot resume as an unbroken run would go on: {listed(dict.fromkeys(text for _, text in found), 3)}. "
                f"If that is meant, set accept_changes = {value} under [run], with --set or as the Trainer's argument"
            )

    def _load_outside(self, saved: list[Tensor]) -> None:
        own = self.outside()
        if [tensor.shape for tensor in own] != [tensor.shape for tensor in saved]:
            raise UsageError("cannot resume: the loss has other parameters or buffers than it had")
        for tensor, value in zip(own, saved, strict=True):
            tensor.detach().copy_(value)

    def _regroup(self, scheduled: ScheduledOptimizer, groups: list[list[str]]) -> None:
        """Adds the groups that were added in the run, and gives each the parameters that it had come to have."""
        optimizer, parameters = scheduled.optimizer, dict(self._step.network.named_parameters())
        for group, now, names in zip(optimizer.param_groups, self._members(scheduled), groups, strict=False):
            if now != names:
                others = (p for p, name in zip(group["params"], now, strict=True) if name is None)
                group["params"] = [parameters[name] if name else next(others) for name in names]
        for names in groups[len(optimizer.param_groups) :]:
            if not all(names):
                raise UsageError("cannot resume: add the optimizer's later groups again in your hook's setup")
            optimizer.add_param_group({"params": [parameters[name] for name in names]})
