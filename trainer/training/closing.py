"""Undoes what hooks did after a run's last checkpoint, so that a further `fit` goes on as a resumed run would."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor

from trainer.core import randomness
from trainer.core.errors import UsageError
from trainer.data.sets import checksum
from trainer.distributed.workers import Workers
from trainer.engines.step import Step
from trainer.registry.nodes import is_plain
from trainer.registry.patterns import overlap
from trainer.registry.tree import Registry
from trainer.scheduling.hook_list import HookList
from trainer.scheduling.scheduled import ScheduledHook
from trainer.storage.attribute_snapshots import AttributeSnapshot
from trainer.storage.attributes import Attributes, Keys
from trainer.storage.encoding import decode, encode, is_dense
from trainer.training.settings import apply_settings, are_same, settings_of

_VALUES = "{{shared,scores}.**,run.threshold,{optimizer,optimizers.*}.groups.*.scheduled}"
_WEIGHTS = "{network.self,layers.**,optimizer.self,optimizers.*.self}"
_MOST_BYTES = 2**28  # Larger tensors are copied only for a hook that declares that it writes them.
_ABSENT = object()


class ClosingChanges:
    """The closing validation, the hooks that follow its scores, and those of "stop" and "finish" make these changes.

    Whatever the user has changed since the run ended stays as the user left it.
    """

    def __init__(
        self,
        step: Step,
        hooks: HookList,
        registry: Registry,
        workers: Workers,
        attributes: Callable[[], Iterable[Attributes]],
    ) -> None:
        """`attributes` gives those of the user's layers, losses and data sets."""
        self._attributes = attributes
        self._step, self._hooks, self._registry, self._workers = step, hooks, registry, workers
        self._hook_states: dict[ScheduledHook, tuple[Any, dict[str, Tensor]]] = {}
        self._triggers: dict[ScheduledHook, dict[str, Any]] = {}
        self._have_run: set[ScheduledHook] = set()
        self._snapshots: dict[Attributes, AttributeSnapshot] = {}
        self._marks_after: dict[Attributes, dict[Keys, Any]] = {}
        self._before: dict[str, dict[str, Any]] = {}
        self._after: dict[str, dict[str, Any]] = {}
        self._tensors_before: list[Tensor] = []
        self._checksum_after = ""
        self.random: dict[str, Any] | None = None  # the state of the global generators

    def note_checkpoint(self) -> None:
        """Remembers the state that the last checkpoint holds, or would hold if the run had a folder."""
        self._before, self._after, self.random = self._values(), {}, randomness.get_state()
        self._triggers = {hook: copy.deepcopy(hook.trigger.state_dict()) for hook in self._hooks}
        self._hook_states, self._have_run = {}, set()
        for hook in (each for each in self._hooks if each.is_set_up):
            state, tensors = hook.state_dict(with_attributes=False), dict[str, Tensor]()
            with suppress(UsageError):  # a state that cannot be saved does not reach a resumed run either
                self._hook_states[hook] = encode(state, tensors, hook.name), tensors
        self._snapshots = {each: AttributeSnapshot(each) for each in self._attributes()}
        is_copied = self._workers.broadcast(self._may_change_tensors())
        self._tensors_before = [tensor.to("cpu", copy=True) for tensor in self._tensors()] if is_copied else []

    def note_hook(self, hook: ScheduledHook) -> None:
        """Called before `hook` runs, which may change the tensors of its state in place."""
        if hook in self._hook_states and hook not in self._have_run:
            self._have_run.add(hook)
            # What a hook of "stop" or "finish" keeps in attributes is the program's record of each `fit`, and stays.
            if hook.attributes and not {"stop", "finish"} & hook.options.events:
                self._snapshots[hook.attributes] = AttributeSnapshot(hook.attributes)
            tensors = self._hook_states[hook][1]
            tensors.update({name: tensor.clone() for name, tensor in tensors.items()})

    def note_end(self) -> None:
        self._after = self._values()
        self._hook_states = {hook: self._hook_states[hook] for hook in self._have_run}
        self._marks_after = {each: each.marks() for each in self._snapshots}
        if self._tensors_before:
            self._checksum_after = checksum(self._tensors())
            if self._checksum_after == checksum(self._tensors_before):
                self._tensors_before = []

    def undo_values(self) -> None:
        """Puts back weights, settings and published values. It comes before the hooks' `setup`."""
        if not self._after:
            return
        for attributes, snapshot in self._snapshots.items():
            at_end = self._marks_after[attributes]
            snapshot.restore(
                {keys for keys, mark in attributes.marks().items() if at_end.get(keys) == mark}.__contains__
            )
        self._snapshots, self._marks_after = {}, {}
        now, before, after = self._values(), self._before, self._after
        tensors = self._tensors() if self._tensors_before else []
        fits = [each.shape for each in tensors] == [each.shape for each in self._tensors_before]
        if fits and checksum(tensors) == self._checksum_after:
            for tensor, old in zip(tensors, self._tensors_before, strict=True):
                tensor.copy_(old)
        apply_settings(self._registry, _to_undo(before["settings"], after["settings"], now["settings"]))
        for path, value in _to_undo(before["published"], after["published"], now["published"], True).items():
            if value is _ABSENT:
                del self._registry[path]
            else:
                self._registry[path] = value
        for each in self._step.optimizers:  # exactly, where a setting's write may have rounded a group's rate
            if before["rates"][each.name] != after["rates"][each.name] == now["rates"][each.name]:
                each.rates.restore(before["rates"][each.name])
        self._before, self._after, self._tensors_before = {}, {}, []

    def undo_hook_states(self) -> None:
        """Comes after the hooks' `setup`, as it does when a run resumes."""
        for hook in self._hooks:
            if hook.is_set_up and hook in self._hook_states:
                seconds = hook.seconds
                hook.load_state_dict(decode(*self._hook_states[hook]))
                hook.seconds = seconds
            elif hook in self._triggers:
                hook.trigger.load_state_dict(self._triggers[hook])
        self._hook_states, self._triggers, self._have_run = {}, {}, set()

    def _values(self) -> dict[str, dict[str, Any]]:
        return {
            "settings": settings_of(self._registry),
            "published": self._registry.select(_VALUES),
            "rates": {each.name: each.rates.state_dict() for each in self._step.optimizers},
        }

    def _tensors(self) -> list[Tensor]:
        """The network's and the optimizers' tensors. Sharded state is left out, since no hook can reach it."""
        optimizers = () if self._step.strategy.is_sharded else self._step.optimizers
        states = [value for each in optimizers for state in each.optimizer.state.values() for value in state.values()]
        return [each.detach() for each in (*self._step.network.state_dict().values(), *states) if is_dense(each)]

    def _may_change_tensors(self) -> bool:
        hooks = list(_closing_hooks(self._hooks))
        if any(overlap(key, _WEIGHTS) for hook in hooks for key in hook.options.writes):
            return True
        is_undeclared = any(hook.is_users and not hook.options.writes for hook in hooks)
        return is_undeclared and sum(tensor.nbytes for tensor in self._tensors()) <= _MOST_BYTES


def _closing_hooks(hooks: Iterable[ScheduledHook]) -> Iterable[ScheduledHook]:
    """Those that may run after the last checkpoint. One that chooses the final weights puts them back by itself."""
    for hook in hooks:
        options = hook.options
        may_run = options.follows_writes or {"stop", "finish"} & (options.events | options.always)
        if options.enabled and may_run and "run.exported" not in options.writes:
            yield hook


def _to_undo(before: dict[str, Any], after: dict[str, Any], now: dict[str, Any], adds: bool = False) -> dict[str, Any]:
    """The earlier value of each key that changed at the end, and has not changed since."""

    def is_same(one: Any, two: Any) -> bool:
        return one is two or (is_plain(one) and is_plain(two) and are_same(one, two))

    return {
        key: before.get(key, _ABSENT)
        for key in (before | after if adds else before)
        if not is_same(before.get(key, _ABSENT), after.get(key, _ABSENT))
        and is_same(after.get(key, _ABSENT), now.get(key, _ABSENT))
    }
