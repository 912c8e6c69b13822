"""Hooks with several workers: the first one decides, and tells the others at meetings.

Workers meet at epoch ends, at events, when a global hook is due, and every few tenths of a second.
Each meeting fixes the step of the next, so clocks and commands cannot make the workers disagree.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.fingerprints import fingerprint
from trainer.core.modules import copy_of
from trainer.distributed.sharding import FullySharded
from trainer.distributed.strategies import Strategy
from trainer.distributed.workers import Workers
from trainer.registry.patterns import overlap
from trainer.registry.tree import Registry
from trainer.registry.views import set_frozen
from trainer.scheduling.coordination import Dispatcher
from trainer.scheduling.options import HookOptions
from trainer.scheduling.ordering import names_weights
from trainer.scheduling.scheduled import ScheduledHook
from trainer.scheduling.state import Counters, Status
from trainer.scheduling.triggers import NEVER
from trainer.storage.encoding import SavedModule
from trainer.storage.tensors import differences

_MEETING_SECONDS = 0.4
_NOT_SENT = ("run.logged", "run.edited", "run.stop_reason", "run.paused")


class Meetings:
    """The scheduler's `Coordinator` when there are several workers."""

    def __init__(
        self, workers: Workers, hooks: Iterable[ScheduledHook], registry: Registry, counters: Counters, status: Status,
        optimizers: Sequence[Optimizer], strategy: Strategy,
    ) -> None:  # fmt: skip
        self._workers, self._hooks, self._registry = workers, {hook.name: hook for hook in hooks}, registry
        self._counters, self._status, self._optimizers = counters, status, optimizers
        self._network: nn.Module = registry["network.self"]
        self.leads = workers.rank == 0
        self.is_stopping = self.is_paused = False  # as agreed at the last meeting
        self._meeting = counters.step  # the step of the next one
        self._pace = (monotonic(), counters.step, 1)  # when and where the last was, and the stride
        self._in_meeting = self._is_previewing = False
        self._outbox: list[str] = []
        self._waiting: dict[ScheduledHook, list[str]] = {}  # for the next round
        self._sharding = strategy if isinstance(strategy, FullySharded) else None
        if self._sharding:
            self._sharding.is_watched = lambda: any(map(self._watches_weights, self._hooks.values()))

    def _sees_weights(self, options: HookOptions) -> bool:
        return not options.declared_reads or names_weights(self._registry, options.declared_reads)

    def _watches_weights(self, hook: ScheduledHook) -> bool:
        """Such a hook may be due on one worker alone, which could not gather them."""
        options = hook.options
        if not options.enabled or (options.scope != "worker" and options.phase == "update"):
            return False
        return self._sees_weights(options) or names_weights(self._registry, options.writes)

    @contextmanager
    def _asking(self, local: Dispatcher, is_allowed: bool) -> Iterator[None]:
        """Says whether the other workers await orders, so that the first can have them help to gather."""
        if (sharding := self._sharding) is None:
            yield
            return
        before, sharding.ask = sharding.ask, functools.partial(self._order, local, "serve") if is_allowed else None
        try:
            yield
        finally:
            sharding.ask = before

    def begin(self, written_in_setup: Iterable[str]) -> None:
        """What global hooks published in their setup is what the other workers lack."""
        own = [p for hook in self._hooks.values() if hook.options.scope != "global" for p in hook.options.writes]
        self.share(p for p in written_in_setup if p.startswith("shared.") and not any(overlap(p, o) for o in own))
        self._meeting = self._counters.step

    def share(self, paths: Iterable[str]) -> None:
        if self.leads:
            self._outbox += paths

    def due_step(self, scope: str, step: float, causes: Sequence[str]) -> float | None:
        if scope == "worker":
            return step
        if not self.leads:
            return None
        now = self._counters.step
        can_meet = self._in_meeting or self._meeting <= now or self._status.phase == "stop"
        is_now = step <= now and "write" not in causes  # an epoch's end or an event
        return step if can_meet or is_now else max(step, self._meeting)

    def moment(self, local: Dispatcher, is_certain: bool) -> float:
        status = self._status
        if is_certain or self._counters.step >= self._meeting:
            if self._workers.add_up(torch.tensor(int(status.stop_reason is not None))):
                status.stop_reason = next(filter(None, self._workers.gather(status.stop_reason)))
            self._in_meeting = True
            with self._asking(local, self.leads):
                self._lead(local) if self.leads else self._follow(local)
            self._in_meeting = False
        local.run_due()
        return self._meeting

    # The first worker's side.

    def _lead(self, local: Dispatcher) -> None:
        rounds, now = self._workers.rounds, self._counters.step
        local.run_due()
        if self._waiting and rounds and rounds.is_merged():
            waiting, self._waiting = self._waiting, {}
            for hook, causes in waiting.items():
                self.invoke(local, hook, causes)
            local.run_due()
        began, step, stride = self._pace
        if now > step:
            fitting = (now - step) * _MEETING_SECONDS / (monotonic() - began)
            self._pace = (monotonic(), now, stride := max(1, min(8 * stride, int(fitting))))
        due = [hook.trigger.due_at for hook in self._hooks.values() if hook.options.scope != "worker"]
        meeting = min(now + stride, *due, rounds.next_step() if rounds and self._waiting else NEVER)
        self._order(local, "end", (max(now + 1, int(meeting)), self._status.stop_reason, self._status.paused))

    def take_turn(self, local: Dispatcher, hook: ScheduledHook) -> None:
        if self._in_meeting and self.leads and hook.options.scope == "worker":
            self._order(local, "turn", hook.name)
        else:
            local.take_turn(hook)

    def invoke(self, local: Dispatcher, hook: ScheduledHook, causes: list[str]) -> None:
        options, registry = hook.options, self._registry
        if options.scope == "worker":
            return local.invoke(hook, causes)
        rounds, writes_weights = self._workers.rounds, names_weights(registry, options.writes)
        if writes_weights and rounds and not rounds.is_merged():
            self._waiting[hook] = causes
            return None
        may_differ = rounds or self._sharding or next(self._network.buffers(), None) is not None
        is_seen = self._sees_weights(options) or (writes_weights and self._sharding)
        if may_differ and is_seen and not self._is_previewing and not self._can_stay_sharded(hook):
            self._order(local, "preview")
        is_alone = options.scope == "global" and not hook.job
        may_write = is_alone and self._sees_weights(options)
        marks, flags, sent = self._marks(may_write), is_alone and self._flags(), len(self._outbox)
        moments = self._moment_marks() if is_alone else None
        if options.scope == "together" and not hook.job:
            self._order(local, "invoke", (hook.name, causes))
        else:
            unsubscribe = registry.subscribe(self._outbox.append)
            try:
                local.invoke(hook, causes)
            finally:
                unsubscribe()
        if writes_weights or self._weights_among(self._outbox[sent:]) or self._marks(may_write) != marks:
            self._order(local, "weights")
        if is_alone and self._flags() != flags:
            self._order(local, "flags", self._flags())
        if is_alone and self._moment_marks() != moments:
            self._share_optimizer_state(local, hook)
        return None

    def _can_stay_sharded(self, hook: ScheduledHook) -> bool:
        """Whether the hook only evaluates the network, and no other one wants the weights behind its scores."""
        others = (each for each in self._hooks.values() if each.options.enabled and each is not hook)
        following = (each.options for each in others if each.trigger.condition or each.options.follows_writes)
        only_evaluates = self._sharding and not hook.job and getattr(hook.hook, "only_evaluates", False)
        return bool(only_evaluates) and not any(map(self._sees_weights, following))

    def _moment_marks(self) -> list[tuple[int, int]]:
        """They change when a tensor of the optimizers' state is written, replaced or removed."""
        states = (state for optimizer in self._optimizers for state in optimizer.state.values())
        return [(id(each), each._version) for state in states for each in state.values() if isinstance(each, Tensor)]

    def _share_optimizer_state(self, local: Dispatcher, hook: ScheduledHook) -> None:
        if self._sharding or self._workers.rounds:
            raise UsageError(
                f"hook {hook.name} changed the optimizer's state on the first worker alone, and each worker has "
                'state of its own; give the hook scope = "together"'
            )
        states = [optimizer.state_dict()["state"] for optimizer in self._optimizers]
        self._order(local, "moments", map_tensors(Tensor.cpu, states))

    def _marks(self, with_values: bool) -> list[int]:
        """They change with the weights. A write through `.data` shows only in the values."""
        parameters = list(self._network.parameters())
        tensors = (*parameters, *self._network.buffers()) if with_values else ()
        plain = [each for each in tensors if type(each) in (Tensor, nn.Parameter)]  # A shard would be gathered.
        return [sum(parameter._version for parameter in parameters), fingerprint(plain)]

    def _flags(self) -> tuple[list[bool], list[bool]]:
        network = self._network
        return [each.requires_grad for each in network.parameters()], [each.training for each in network.modules()]

    def _weights_among(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if path.startswith("layers.") and isinstance(self._registry.get(path), Tensor)]

    def save(self, local: Dispatcher) -> None:
        if not self.leads:
            self._status.saves.clear()
        elif self._in_meeting:
            unsubscribe = self._registry.subscribe(self._outbox.append)  # an edit that cannot be saved is taken back
            try:
                self._order(local, "save")
            finally:
                unsubscribe()
            if self._outbox:
                self._order(local, "flags", self._flags())
                self._order(local, "weights")

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _is_like_network(self, value: Any) -> bool:
        if type(value) is not type(self._network) or value is self._network:
            return False
        return repr(value) == repr(self._network) and not differences(value.state_dict(), self._network.state_dict())

    def _plain(self, value: Any) -> Any:
        """A copy of the network goes as its weights, since a parametrised module does not pickle."""
        return SavedModule(value.state_dict()) if self._is_like_network(value) else value

    def _order(self, local: Dispatcher, action: str, argument: Any = None) -> None:
        """Sends what global hooks have written since the last order, and what to do now."""
        registry, paths, self._outbox = self._registry, dict.fromkeys(self._outbox), []
        weights = self._weights_among(paths)
        sent = [path for path in paths if path not in _NOT_SENT and path not in weights]
        values = {path: self._plain(registry[path]) for path in sent if path in registry}
        rates = [group.get("lr") for group in self._groups()]
        self._workers.broadcast((action, argument, values, [p for p in sent if p not in values], rates))
        self._act(local, action, argument)

    # The others' side, and what all do.

    def _follow(self, local: Dispatcher) -> None:
        action, registry = None, self._registry
        while action != "end":
            action, argument, values, removed, rates = self._workers.broadcast(None)
            for path in [path for path in removed if path in registry]:
                del registry[path]
            for path, value in values.items():
                if isinstance(value, SavedModule):
                    now, weights = registry.get(path), value.weights
                    (value := now if self._is_like_network(now) else copy_of(self._network)).load_state_dict(weights)
                registry[path] = value
            for group, rate in zip(self._groups(), rates, strict=True):
                group["lr"] = rate
            local.notice_writes()
            self._act(local, action, argument)

    def _act(self, local: Dispatcher, action: str, argument: Any) -> None:
        rounds, status = self._workers.rounds, self._status
        if action in ("turn", "save", "end") and self._is_previewing:
            self._is_previewing = False
            if rounds:
                rounds.go_on(keep=False)
        if self._sharding and (
            action in ("preview", "weights", "save")
            or (action == "turn" and self._watches_weights(self._hooks[argument]))
        ):
            self._sharding.gather()
        if action == "serve" and self._sharding:
            self._sharding.serve(argument)
        elif action == "preview":
            self._is_previewing = True
            rounds.preview() if rounds else self._workers.copy_from_first(self._network.buffers())
        elif action == "weights":
            self._workers.copy_from_first([*self._network.parameters(), *self._network.buffers()])
            if rounds:
                rounds.go_on(keep=True)
        elif action == "flags":
            local.has_run = True
            for parameter, learns in zip(self._network.parameters(), argument[0], strict=True):
                if parameter.requires_grad != learns:
                    set_frozen(parameter, not learns)
            for module, is_training in zip(self._network.modules(), argument[1], strict=True):
                module.training = is_training
        elif action == "moments" and not self.leads:
            local.has_run = True
            for optimizer, state in zip(self._optimizers, argument, strict=True):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        elif action == "turn" and self._hooks[argument].trigger.due_at <= self._counters.step:
            with self._asking(local, False):
                local.take_turn(self._hooks[argument])
        elif action == "invoke":
            with self._asking(local, False):
                local.invoke(self._hooks[argument[0]], argument[1])
        elif action == "save":
            local.save()
        elif action == "end":
            self._meeting, reason, self.is_paused = argument
            status.stop_reason, status.paused = reason or status.stop_reason, self.is_paused
            self.is_stopping = reason is not None
