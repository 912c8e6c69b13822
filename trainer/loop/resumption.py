"""Takes a run's whole state, and puts it back beside whatever the user has changed since."""

import copy
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn

from trainer import randomness
from trainer.errors import UsageError
from trainer.loop.optimizers import create_state
from trainer.loop.parts import Parts
from trainer.loop.published import published, republish
from trainer.names import counted, listed
from trainer.networks.graph import Graph
from trainer.registry.nodes import Entry, is_plain
from trainer.registry.plain import plain_values
from trainer.registry.tree import Registry, nodes_of
from trainer.registry.views import set_frozen
from trainer.scheduling.roster import Roster
from trainer.storage.checkpoints import Snapshot
from trainer.storage.encoding import encode
from trainer.storage.models import describe_model
from trainer.storage.tensors import differences


def _short(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


class Resumption:
    def __init__(self, parts: Parts, registry: Registry, roster: Roster, facts: dict[str, str]) -> None:
        """`facts` are further things, by their description, that a resumed run cannot change."""
        self._parts, self._registry, self._roster, self.extra_facts = parts, registry, roster, facts
        self._configured: dict[str, Any] = {}
        self._unsaved: set[str] = set()
        self._groups = len(parts.rates.optimizer.param_groups)  # any more are added during the run

    def _facts(self) -> dict[str, Any]:
        network, optimizer = self._parts.network, self._parts.rates.optimizer
        members = self._members()[: self._groups]
        kinds = {
            f"layers.{name}".rstrip("."): type(module).__name__
            + (f" wired as {_short([wire[:3] for wire in module._wires])}" if isinstance(module, Graph) else "")
            for name, module in network.named_modules()
        }
        sets = {path[:-5]: data.digest for path, data in self._registry.select("data.*.self").items()}
        return {
            **sets,
            **kinds,
            "the list of layers": f"{len(kinds) - 1} ({_short(list(kinds))})",
            "the seed": self._parts.seed,
            "the optimizer": type(optimizer).__name__,
            "the parameter groups": f"{counted(len(members), 'group')} ({_short(members)})",
            **self.extra_facts,
        }

    def _members(self) -> list[list[str | None]]:
        names = {parameter: name for name, parameter in self._parts.network.named_parameters()}
        return [[names.get(p) for p in group["params"]] for group in self._parts.rates.optimizer.param_groups]

    def _outside(self) -> list[Tensor]:
        """What changes in training and is not the network's, such as a loss's learnt temperature."""
        loss, own = self._parts.objective.loss, set(self._parts.network.parameters())
        learnt = [p for group in self._parts.rates.optimizer.param_groups for p in group["params"] if p not in own]
        is_users = isinstance(loss, nn.Module) and not type(loss).__module__.startswith(("torch.", "trainer."))
        return [*learnt, *(loss.buffers() if is_users else ())]

    def _settings(self) -> dict[str, Any]:
        found = self._registry.select("{layers,optimizer,hooks}.**<setting>")
        kept = {
            k: v for k, v in found.items() if is_plain(v) and not (k.startswith("layers.") and k.endswith(".frozen"))
        }
        frozen = {f"layers.{n}.frozen": not p.requires_grad for n, p in self._parts.network.named_parameters()}
        return copy.deepcopy(kept) | frozen

    def note_configuration(self) -> None:
        """Remembers each setting as the user gave it, the first time that it is seen."""
        self._configured = self._settings() | self._configured

    def check_saveable(self) -> None:
        for slot in self._roster:
            if slot.is_set_up:
                with slot.blamed("saving its state"):
                    encode(slot.hook.state_dict(), {}, "state_dict()")
        encode(self._registry.select("{shared,scores}.**"), {}, "the registry")
        encode(self._parts.rates.optimizer.state_dict(), {}, "the optimizer's state")
        describe_model(self._registry)

    def _saveable(self, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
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
        return kept

    def capture(self) -> Snapshot:
        parts, registry = self._parts, self._registry
        is_first = parts.workers.rank == 0
        hooks = {s.name: s.state_dict() for s in self._roster if s.is_set_up}
        settings = self._settings()
        own: dict[str, Any] = {
            "settings": {k: v for k, v in settings.items() if k.startswith("hooks.") and k.split(".")[1] in hooks},
            "run": parts.run.state_dict(),
            "random": randomness.get_state(),
            "outside": self._outside(),
            "hooks": self._saveable(hooks, "hooks."),
            "values": [entry for entry in published(registry) if self._saveable({".".join(entry[0]): entry[1]})],
        }
        if is_first or not parts.shares_gradients:
            own["optimizer"] = parts.rates.optimizer.state_dict()
            own["weights"] = None if is_first else parts.network.state_dict()
        others = parts.workers.gather(None if is_first else own)[1:]
        state = {
            "facts": self._facts(),
            "settings": settings,
            "configured": {k: v for k, v in self._configured.items() if settings.get(k, v) != v},
            "rates": parts.rates.state_dict(),
            "groups": self._members(),
            "workers": [own, *others],
        }
        values = plain_values(registry.select("{{layers,hooks}.**<setting>,{run,train,optimizer,scores,shared}.**}"))
        parameters = parts.network.named_parameters()
        broken = next((name for name, parameter in parameters if parameter.isnan().any()), None)
        header = describe_model(registry) | {"values": values}
        return Snapshot(header, parts.network.state_dict(), state, broken and f"layers.{broken} holds NaN")

    def restore(self, snapshot: Snapshot) -> None:
        parts, state = self._parts, snapshot.state
        before = state["settings"] | state["configured"]
        changed = {k: v for k, v in self._configured.items() if k in before and not _same(before[k], v)}
        self._refuse_changes(snapshot, changed, before)
        saved, count = state["workers"], parts.workers.count
        own = saved[0] | saved[parts.workers.rank % len(saved)]
        wanted = state["settings"] | own["settings"] | changed
        parts.network.load_state_dict(own["weights"] or snapshot.weights)
        self._load_optimizer(own["optimizer"], state["groups"])
        self._load_outside(own["outside"])
        parts.rates.load_state_dict(state["rates"])
        parts.run.load_state_dict(own["run"])
        republish(self._registry, own["values"], parts.network)
        self._apply(wanted)  # first, since a hook's schedule decides what state it has
        for slot in self._roster:
            kept = own["hooks"].get(slot.name)
            if slot.is_set_up and kept and kept["type"] == type(slot.hook).__name__:
                slot.load_state_dict(kept)
        self._apply(changed)
        create_state(parts.rates.optimizer)
        if parts.workers.rank < len(saved):
            randomness.set_state(own["random"])
        for path, value in changed.items():
            logger.info(f"resuming with {path} = {value!r}, which was configured as {before[path]!r}")
        if len(saved) != count:
            logger.warning(
                f"the checkpoint is from {counted(len(saved), 'worker')} and this run has {count}: a step now "
                f"takes {count * parts.feed.batch_size * parts.feed.accumulate} samples, the epoch goes on from "
                f"sample {parts.run.offset}, and results will differ from an unbroken run's"
            )

    def _refuse_changes(self, snapshot: Snapshot, changed: dict[str, Any], before: dict[str, Any]) -> None:
        old, new = snapshot.state["facts"], self._facts()
        found = differences(snapshot.weights, self._parts.network.state_dict())
        found += [f"{what} was {old[what]} and is now {now}" for what, now in new.items() if old.get(what, now) != now]
        for path, value in changed.items():
            if any(isinstance(n, Entry) and n.write is None for n in nodes_of(self._registry, path).values()):
                found.append(f"{path} was {before[path]} and is now {value}")
        if found:
            raise UsageError(
                f"cannot resume: {listed(found, 3)}. Undo that, or start a new run; "
                'the initialiser type = "saved" starts one from these weights'
            )

    def _load_outside(self, saved: list[Tensor]) -> None:
        own = self._outside()
        if [tensor.shape for tensor in own] != [tensor.shape for tensor in saved]:
            raise UsageError("cannot resume: the loss has other parameters or buffers than it had")
        for tensor, value in zip(own, saved, strict=True):
            tensor.detach().copy_(value)

    def _load_optimizer(self, saved: dict[str, Any], groups: list[list[str]]) -> None:
        optimizer, parameters = self._parts.rates.optimizer, dict(self._parts.network.named_parameters())
        for names in groups[len(optimizer.param_groups) :]:
            if not all(names):
                raise UsageError("cannot resume: add the optimizer's later groups again in your hook's setup")
            optimizer.add_param_group({"params": [parameters[name] for name in names]})
        optimizer.load_state_dict(copy.deepcopy(saved))
        for parameter, state in optimizer.state.items():
            for key, value in state.items():  # files are row-major, and fused kernels assume a match
                if isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim > 1:
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def _apply(self, settings: dict[str, Any]) -> None:
        now, parameters = self._settings(), dict(self._parts.network.named_parameters())
        hooks = self._roster.get()
        for path, value in settings.items():
            top, _, rest = path.partition(".")
            owner, _, name = rest.rpartition(".")
            if path in now and _same(now[path], value):
                continue
            if top == "layers" and name == "frozen" and owner in parameters:
                set_frozen(parameters[owner], value)
            elif isinstance(node := nodes_of(self._registry, path).get(path), Entry):
                if node.write and is_plain(node.get()):  # not over a function given as `when`
                    node.write(value)
            elif top == "hooks" and owner in hooks and is_plain(getattr(hooks[owner], name, None)):
                setattr(hooks[owner], name, value)  # an attribute that it made while running


def _same(one: Any, two: Any) -> bool:
    return bool(one == two or (one != one and two != two))
