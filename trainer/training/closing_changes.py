"""Undoes what hooks did after a run's last checkpoint, so that a further `fit` goes on as a resumed run would."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from trainer.core import randomness
from trainer.core.errors import UsageError
from trainer.core.fingerprints import fingerprint
from trainer.distributed.workers import Workers
from trainer.engines.step import Step
from trainer.registry.nodes import is_plain
from trainer.registry.patterns import overlap
from trainer.registry.tree import Registry
from trainer.scheduling.hook_list import HookList
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.storage.attribute_snapshots import AttributeSnapshot
from trainer.storage.attributes import AttributeKeys, AttributeTracker
from trainer.storage.comparison import MISSING, are_same
from trainer.storage.encoding import decode, encode, is_dense
from trainer.training.settings import apply_settings, settings_of

_SHARED_KEYS = "{{shared,scores}.**,run.threshold,{optimizer,optimizers.*}.groups.*.scheduled}"
_WEIGHT_KEYS = "{network.self,layers.**,optimizer.self,optimizers.*.self}"
_CLOSING_EVENTS = {"stop", "finish"}
_MAX_COPIED_BYTES = 2**28  # Larger tensors are copied only for a hook that declares that it writes them.


class _Values(NamedTuple):
    """The values other than tensors that a closing hook can change."""

    settings: dict[str, Any]
    shared: dict[str, Any]
    rates: dict[str, Any]  # the state of each optimizer's learning rates, by its name


class ClosingChanges:
    """The changes made by the closing validation, the hooks that follow its scores, and those of "stop" and "finish".

    The `note_*` methods record them as a `fit` ends, and the `undo_*` methods revert them as the next one starts.
    Whatever the user has changed between the two stays as the user left it.
    """

    def __init__(
        self,
        step: Step,
        hooks: HookList,
        registry: Registry,
        workers: Workers,
        user_attributes: Callable[[], Iterable[AttributeTracker]],
    ) -> None:
        """`user_attributes` returns the attributes of the user's layers, losses and data sets."""
        self._step = step
        self._hooks = hooks
        self._registry = registry
        self._workers = workers
        self._user_attributes = user_attributes
        # These hold the state at the last checkpoint.
        self._values_before: _Values | None = None
        self._tensors_before: list[Tensor] = []
        self._hook_states: dict[ScheduledHook, tuple[Any, dict[str, Tensor]]] = {}
        self._trigger_states: dict[ScheduledHook, dict[str, Any]] = {}
        self._attribute_snapshots: dict[AttributeTracker, AttributeSnapshot] = {}
        self._rng_state: dict[str, Any] | None = None
        # These hold the state at the end of the run, by which the user's later changes are recognised.
        self._values_after: _Values | None = None
        self._fingerprint_after = 0
        self._signatures_after: dict[AttributeTracker, dict[AttributeKeys, Any]] = {}
        self._hooks_that_ran: set[ScheduledHook] = set()

    def note_checkpoint(self) -> None:
        """Records the state that the last checkpoint holds, or would hold if the run had a folder."""
        self._values_before = self._values()
        self._values_after = None
        self._rng_state = randomness.get_state()
        self._trigger_states = {hook: copy.deepcopy(hook.trigger.state_dict()) for hook in self._hooks}
        self._hook_states = {}
        self._hooks_that_ran = set()
        for hook in self._hooks:
            if hook.is_set_up:
                state = hook.state_dict(with_attributes=False)
                tensors: dict[str, Tensor] = {}
                with suppress(UsageError):  # A state that cannot be saved does not reach a resumed run either.
                    self._hook_states[hook] = (encode(state, tensors, hook.name), tensors)
        self._attribute_snapshots = {each: AttributeSnapshot(each) for each in self._user_attributes()}
        self._tensors_before = []
        if self._workers.broadcast(self._may_change_tensors()):
            self._tensors_before = [tensor.to("cpu", copy=True) for tensor in self._tensors()]

    def note_hook(self, hook: ScheduledHook) -> None:
        """Copies the tensors of a hook's state just before it runs, since it may change them in place."""
        if hook not in self._hook_states or hook in self._hooks_that_ran:
            return
        self._hooks_that_ran.add(hook)
        # What a hook of "stop" or "finish" keeps in attributes is the program's record of each `fit`, and stays.
        if hook.attributes and not _CLOSING_EVENTS & hook.options.events:
            self._attribute_snapshots[hook.attributes] = AttributeSnapshot(hook.attributes)
        _, tensors = self._hook_states[hook]
        tensors.update({name: tensor.clone() for name, tensor in tensors.items()})

    def note_end(self) -> None:
        """Records the state after the last hook, and drops the copies of whatever has not changed."""
        self._values_after = self._values()
        self._hook_states = {hook: self._hook_states[hook] for hook in self._hooks_that_ran}
        self._signatures_after = {each: each.signatures() for each in self._attribute_snapshots}
        if self._tensors_before:
            self._fingerprint_after = fingerprint(self._tensors())
            if self._fingerprint_after == fingerprint(self._tensors_before):
                self._tensors_before = []

    def take_rng_state(self) -> dict[str, Any] | None:
        """Returns the state of the global generators at the last checkpoint, once."""
        state = self._rng_state
        self._rng_state = None
        return state

    def undo_values(self) -> None:
        """Restores attributes, weights, settings and shared values. It is called before the hooks' `setup`."""
        before = self._values_before
        after = self._values_after
        if before is None or after is None:
            return
        self._undo_attributes()
        current = self._values()
        self._undo_tensors()
        apply_settings(self._registry, _to_undo(before.settings, before.settings, after.settings, current.settings))
        for path, value in _to_undo(before.shared | after.shared, before.shared, after.shared, current.shared).items():
            if value is MISSING:
                del self._registry[path]
            else:
                self._registry[path] = value
        # Writing a setting may have rounded a group's rate, so the rates are restored exactly.
        for optimizer in self._step.optimizers:
            name = optimizer.name
            if before.rates[name] != after.rates[name] and after.rates[name] == current.rates[name]:
                optimizer.rates.restore(before.rates[name])
        self._values_before = None
        self._values_after = None
        self._tensors_before = []

    def undo_hook_states(self) -> None:
        """Restores the hooks' own state. It is called after their `setup`, as when a run resumes."""
        for hook in self._hooks:
            if hook.is_set_up and hook in self._hook_states:
                seconds = hook.seconds
                hook.load_state_dict(decode(*self._hook_states[hook]))
                hook.seconds = seconds
            elif hook in self._trigger_states:
                hook.trigger.load_state_dict(self._trigger_states[hook])
        self._hook_states = {}
        self._trigger_states = {}
        self._hooks_that_ran = set()

    def _undo_attributes(self) -> None:
        for attributes, snapshot in self._attribute_snapshots.items():
            at_end = self._signatures_after[attributes]
            untouched = {keys for keys, signature in attributes.signatures().items() if at_end.get(keys) == signature}
            snapshot.restore(only=untouched)
        self._attribute_snapshots = {}
        self._signatures_after = {}

    def _undo_tensors(self) -> None:
        if not self._tensors_before:
            return
        tensors = self._tensors()
        has_same_shapes = [each.shape for each in tensors] == [each.shape for each in self._tensors_before]
        if has_same_shapes and fingerprint(tensors) == self._fingerprint_after:
            for tensor, old in zip(tensors, self._tensors_before, strict=True):
                tensor.copy_(old)

    def _values(self) -> _Values:
        return _Values(
            settings=settings_of(self._registry),
            shared=self._registry.select(_SHARED_KEYS),
            rates={each.name: each.rates.state_dict() for each in self._step.optimizers},
        )

    def _tensors(self) -> list[Tensor]:
        """Returns the network's and the optimizers' tensors. Sharded state is left out, since no hook can reach it."""
        values = list(self._step.network.state_dict().values())
        if not self._step.strategy.is_sharded:
            for scheduled in self._step.optimizers:
                for state in scheduled.optimizer.state.values():
                    values += state.values()
        return [each.detach() for each in values if is_dense(each)]

    def _may_change_tensors(self) -> bool:
        hooks = list(_closing_hooks(self._hooks))
        if any(overlap(key, _WEIGHT_KEYS) for hook in hooks for key in hook.options.writes):
            return True
        has_undeclared_writes = any(hook.is_user_code and not hook.options.writes for hook in hooks)
        return has_undeclared_writes and sum(tensor.nbytes for tensor in self._tensors()) <= _MAX_COPIED_BYTES


def _closing_hooks(hooks: Iterable[ScheduledHook]) -> Iterator[ScheduledHook]:
    """Yields the hooks that may run after the last checkpoint, except one that exports weights and puts them back."""
    for hook in hooks:
        options = hook.options
        may_run = options.follows_writes or _CLOSING_EVENTS & (options.events | options.always)
        if options.enabled and may_run and "run.exported" not in options.writes:
            yield hook


def _to_undo(
    keys: Iterable[str], before: dict[str, Any], after: dict[str, Any], current: dict[str, Any]
) -> dict[str, Any]:
    """Returns the earlier value, or `MISSING`, of each key that changed at the end and has not changed since."""
    found = {}
    for key in keys:
        old = before.get(key, MISSING)
        at_end = after.get(key, MISSING)
        if not _is_same(old, at_end) and _is_same(at_end, current.get(key, MISSING)):
            found[key] = old
    return found


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (is_plain(first) and is_plain(second) and are_same(first, second))
