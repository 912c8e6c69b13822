"""Runs hooks with several workers: the first worker decides, and sends commands to the others at sync points.

There is a sync point at each epoch's end, at events, when a global hook is due, and every few tenths of a second.
Each one fixes the step of the next, so clocks and signals cannot make the workers disagree.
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
from trainer.distributed.fsdp import FullySharded
from trainer.distributed.strategies import Strategy
from trainer.distributed.workers import Workers
from trainer.registry.patterns import overlap
from trainer.registry.tree import Registry
from trainer.registry.views import set_frozen
from trainer.scheduling.coordination import Dispatcher
from trainer.scheduling.options import HookOptions
from trainer.scheduling.ordering import matches_weights
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.state import Counters, Status
from trainer.scheduling.triggers import NEVER
from trainer.storage.encoding import SavedModule
from trainer.storage.tensors import weight_differences

_SYNC_SECONDS = 0.4
_NOT_SENT = ("run.logged", "run.edited", "run.stop_reason", "run.paused")


class RankCoordinator:
    """The scheduler's `Coordinator` when there are several workers."""

    def __init__(
        self,
        workers: Workers,
        hooks: Iterable[ScheduledHook],
        registry: Registry,
        counters: Counters,
        status: Status,
        optimizers: Sequence[Optimizer],
        strategy: Strategy,
    ) -> None:
        self._workers = workers
        self._hooks = {hook.name: hook for hook in hooks}
        self._registry = registry
        self._counters = counters
        self._status = status
        self._optimizers = optimizers
        self._network: nn.Module = registry["network.self"]
        self.is_leader = workers.rank == 0
        # These two are as the workers agreed at the last sync point.
        self.is_stopping = False
        self.is_paused = False
        self._next_sync = counters.step  # the step of the next sync point
        self._pace = (monotonic(), counters.step, 1)  # the time and step of the last one, and the steps between two
        self._in_sync = False
        self._is_previewing = False
        self._outbox: list[str] = []  # the keys that have been written here, and not sent yet
        self._waiting: dict[ScheduledHook, list[str]] = {}  # the hooks that wait for the next round, with their causes
        self._sharding = strategy if isinstance(strategy, FullySharded) else None
        if self._sharding:
            self._sharding.hooks_need_weights = lambda: any(map(self._needs_weights_alone, self._hooks.values()))

    def _may_read_weights(self, options: HookOptions) -> bool:
        """True if a hook says that it reads the weights, or does not say what it reads."""
        return not options.declared_reads or matches_weights(self._registry, options.declared_reads)

    def _needs_weights_alone(self, hook: ScheduledHook) -> bool:
        """True if the hook uses the weights and may be due on one worker alone, which could not gather them."""
        options = hook.options
        if not options.enabled or (options.scope != "worker" and options.phase == "update"):
            return False
        return self._may_read_weights(options) or matches_weights(self._registry, options.writes)

    @contextmanager
    def _gather_requests(self, local: Dispatcher, is_allowed: bool) -> Iterator[None]:
        """Lets this worker make the others gather sharded tensors, or forbids it, while this context lasts."""
        if (sharding := self._sharding) is None:
            yield
            return
        before = sharding.request_gather
        sharding.request_gather = functools.partial(self._send_command, local, "gather") if is_allowed else None
        try:
            yield
        finally:
            sharding.request_gather = before

    def begin(self, written_in_setup: Iterable[str]) -> None:
        """Queues what global hooks published in their setup, which the other workers lack."""
        on_every_worker = [hook for hook in self._hooks.values() if hook.options.scope != "global"]
        patterns = [pattern for hook in on_every_worker for pattern in hook.options.writes]
        shared = [path for path in written_in_setup if path.startswith("shared.")]
        self.share(path for path in shared if not any(overlap(path, pattern) for pattern in patterns))
        self._next_sync = self._counters.step

    def share(self, paths: Iterable[str]) -> None:
        if self.is_leader:
            self._outbox += paths

    def due_step(self, scope: str, step: float, causes: Sequence[str]) -> float | None:
        if scope == "worker":
            return step
        if not self.is_leader:
            return None
        now = self._counters.step
        can_sync = self._in_sync or self._next_sync <= now or self._status.phase == "stop"
        is_now = step <= now and "write" not in causes  # The cause is an epoch's end or an event.
        return step if can_sync or is_now else max(step, self._next_sync)

    def run_due_hooks(self, local: Dispatcher, all_workers_are_here: bool) -> float:
        status = self._status
        if all_workers_are_here or self._counters.step >= self._next_sync:
            if self._workers.all_reduce(torch.tensor(int(status.stop_reason is not None))):
                status.stop_reason = next(filter(None, self._workers.gather(status.stop_reason)))
            self._in_sync = True
            with self._gather_requests(local, self.is_leader):
                if self.is_leader:
                    self._lead(local)
                else:
                    self._follow(local)
            self._in_sync = False
        local.run_due()
        return self._next_sync

    # The first worker's side.

    def _lead(self, local: Dispatcher) -> None:
        """Runs the hooks that are due, and ends the sync point by announcing the step of the next."""
        rounds = self._workers.rounds
        now = self._counters.step
        local.run_due()
        if self._waiting and rounds and rounds.is_merged():
            waiting = self._waiting
            self._waiting = {}
            for hook, causes in waiting.items():
                self.invoke(local, hook, causes)
            local.run_due()
        began, step, stride = self._pace
        if now > step:
            fitting = (now - step) * _SYNC_SECONDS / (monotonic() - began)
            stride = max(1, min(8 * stride, int(fitting)))
            self._pace = (monotonic(), now, stride)
        due = [hook.trigger.due_at for hook in self._hooks.values() if hook.options.scope != "worker"]
        next_round = rounds.next_step() if rounds and self._waiting else NEVER
        next_sync = max(now + 1, int(min(now + stride, *due, next_round)))
        self._send_command(local, "end", (next_sync, self._status.stop_reason, self._status.paused))

    def take_turn(self, local: Dispatcher, hook: ScheduledHook) -> None:
        if self._in_sync and self.is_leader and hook.options.scope == "worker":
            self._send_command(local, "turn", hook.name)
        else:
            local.take_turn(hook)

    def invoke(self, local: Dispatcher, hook: ScheduledHook, causes: list[str]) -> None:
        """Runs a hook where its scope says, and sends the other workers whatever it changed on this one alone."""
        options = hook.options
        registry = self._registry
        if options.scope == "worker":
            local.invoke(hook, causes)
            return
        rounds = self._workers.rounds
        writes_weights = matches_weights(registry, options.writes)
        if writes_weights and rounds and not rounds.is_merged():
            self._waiting[hook] = causes
            return

        # The hook must see the run's network, and not this worker's own or a shard of it.
        workers_may_differ = rounds or self._sharding or next(self._network.buffers(), None) is not None
        sees_weights = self._may_read_weights(options) or (writes_weights and self._sharding)
        if workers_may_differ and sees_weights and not self._is_previewing and not self._can_stay_sharded(hook):
            self._send_command(local, "preview")

        runs_on_leader_only = options.scope == "global" and not hook.job
        may_write = runs_on_leader_only and self._may_read_weights(options)
        signature = self._weight_signature(may_write)
        flags = self._flags() if runs_on_leader_only else None
        queued = len(self._outbox)
        state_versions = self._optimizer_state_versions() if runs_on_leader_only else None
        if options.scope == "together" and not hook.job:
            self._send_command(local, "invoke", (hook.name, causes))
        else:
            unsubscribe = registry.subscribe(self._outbox.append)
            try:
                local.invoke(hook, causes)
            finally:
                unsubscribe()

        if (
            writes_weights
            or self._weights_among(self._outbox[queued:])
            or self._weight_signature(may_write) != signature
        ):
            self._send_command(local, "weights")
        if runs_on_leader_only and self._flags() != flags:
            self._send_command(local, "flags", self._flags())
        if runs_on_leader_only and self._optimizer_state_versions() != state_versions:
            self._share_optimizer_state(local, hook)

    def _can_stay_sharded(self, hook: ScheduledHook) -> bool:
        """True if the hook only evaluates the network, and no other one wants the weights behind its scores."""
        others = (each for each in self._hooks.values() if each.options.enabled and each is not hook)
        following = (each.options for each in others if each.trigger.condition or each.options.follows_writes)
        only_evaluates = self._sharding and not hook.job and getattr(hook.hook, "only_evaluates", False)
        return bool(only_evaluates) and not any(map(self._may_read_weights, following))

    def _optimizer_state_versions(self) -> list[tuple[int, int]]:
        """Returns values that change when a tensor of the optimizers' state is written, replaced or removed."""
        states = (state for optimizer in self._optimizers for state in optimizer.state.values())
        return [(id(each), each._version) for state in states for each in state.values() if isinstance(each, Tensor)]

    def _share_optimizer_state(self, local: Dispatcher, hook: ScheduledHook) -> None:
        if self._sharding or self._workers.rounds:
            raise UsageError(
                f"hook {hook.name} changed the optimizer's state on the first worker alone, and each worker has "
                'state of its own; give the hook scope = "together"'
            )
        states = [optimizer.state_dict()["state"] for optimizer in self._optimizers]
        self._send_command(local, "optimizer_state", map_tensors(Tensor.cpu, states))

    def _weight_signature(self, with_values: bool) -> list[int]:
        """Returns numbers that change with the weights. A write through `.data` shows only `with_values`."""
        parameters = list(self._network.parameters())
        tensors = (*parameters, *self._network.buffers()) if with_values else ()
        plain = [each for each in tensors if type(each) in (Tensor, nn.Parameter)]  # A shard would be gathered.
        return [sum(parameter._version for parameter in parameters), fingerprint(plain)]

    def _flags(self) -> tuple[list[bool], list[bool]]:
        """Returns each parameter's `requires_grad` and each module's `training`."""
        network = self._network
        return [each.requires_grad for each in network.parameters()], [each.training for each in network.modules()]

    def _weights_among(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if path.startswith("layers.") and isinstance(self._registry.get(path), Tensor)]

    def save(self, local: Dispatcher) -> None:
        if not self.is_leader:
            self._status.saves.clear()
        elif self._in_sync:
            # An edit that cannot be saved is taken back, and the other workers must learn of that.
            unsubscribe = self._registry.subscribe(self._outbox.append)
            try:
                self._send_command(local, "save")
            finally:
                unsubscribe()
            if self._outbox:
                self._send_command(local, "flags", self._flags())
                self._send_command(local, "weights")

    def _param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _is_like_network(self, value: Any) -> bool:
        if type(value) is not type(self._network) or value is self._network:
            return False
        return repr(value) == repr(self._network) and not weight_differences(
            value.state_dict(), self._network.state_dict()
        )

    def _picklable(self, value: Any) -> Any:
        """Returns `value`, or only the weights of a copy of the network, since a parametrised one does not pickle."""
        return SavedModule(value.state_dict()) if self._is_like_network(value) else value

    def _send_command(self, local: Dispatcher, action: str, argument: Any = None) -> None:
        """Sends what global hooks have written since the last command, and then has all the workers do `action`."""
        registry = self._registry
        paths = dict.fromkeys(self._outbox)
        self._outbox = []
        weights = self._weights_among(paths)
        sent = [path for path in paths if path not in _NOT_SENT and path not in weights]
        values = {path: self._picklable(registry[path]) for path in sent if path in registry}
        rates = [group.get("lr") for group in self._param_groups()]
        removed = [path for path in sent if path not in values]
        self._workers.broadcast((action, argument, values, removed, rates))
        self._execute(local, action, argument)

    # The other workers' side, and what all do.

    def _follow(self, local: Dispatcher) -> None:
        """Carries out the first worker's commands until it ends the sync point."""
        registry = self._registry
        action = None
        while action != "end":
            action, argument, values, removed, rates = self._workers.broadcast(None)
            for path in [path for path in removed if path in registry]:
                del registry[path]
            for path, value in values.items():
                registry[path] = self._as_network(path, value) if isinstance(value, SavedModule) else value
            for group, rate in zip(self._param_groups(), rates, strict=True):
                group["lr"] = rate
            local.notice_writes()
            self._execute(local, action, argument)

    def _as_network(self, path: str, saved: SavedModule) -> nn.Module:
        """Loads the weights into the copy of the network that is at `path`, or into a new one."""
        present = self._registry.get(path)
        network: nn.Module = present if self._is_like_network(present) else copy_of(self._network)
        network.load_state_dict(saved.weights)
        return network

    def _execute(self, local: Dispatcher, action: str, argument: Any) -> None:
        rounds = self._workers.rounds
        if action in ("turn", "save", "end") and self._is_previewing:
            self._is_previewing = False
            if rounds:
                rounds.discard_preview()
        if self._sharding and self._needs_whole_weights(action, argument):
            self._sharding.gather()

        if action == "gather" and self._sharding:
            self._sharding.gather_requested(argument)
        elif action == "preview":
            self._is_previewing = True
            if rounds:
                rounds.preview()
            else:
                self._workers.broadcast_tensors(self._network.buffers())
        elif action == "weights":
            self._workers.broadcast_tensors([*self._network.parameters(), *self._network.buffers()])
            if rounds:
                rounds.start_next_round()
        elif action == "flags":
            local.has_run = True
            self._set_flags(*argument)
        elif action == "optimizer_state" and not self.is_leader:
            local.has_run = True
            for optimizer, state in zip(self._optimizers, argument, strict=True):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        elif action == "turn" and self._hooks[argument].trigger.due_at <= self._counters.step:
            with self._gather_requests(local, False):
                local.take_turn(self._hooks[argument])
        elif action == "invoke":
            with self._gather_requests(local, False):
                name, causes = argument
                local.invoke(self._hooks[name], causes)
        elif action == "save":
            local.save()
        elif action == "end":
            self._next_sync, reason, self.is_paused = argument
            self.is_stopping = reason is not None
            self._status.stop_reason = reason or self._status.stop_reason
            self._status.paused = self.is_paused

    def _needs_whole_weights(self, action: str, argument: Any) -> bool:
        if action == "turn":
            return self._needs_weights_alone(self._hooks[argument])
        return action in ("preview", "weights", "save")

    def _set_flags(self, requires_grad: list[bool], training: list[bool]) -> None:
        for parameter, wanted in zip(self._network.parameters(), requires_grad, strict=True):
            if parameter.requires_grad != wanted:
                set_frozen(parameter, not wanted)
        for module, is_training in zip(self._network.modules(), training, strict=True):
            module.training = is_training
