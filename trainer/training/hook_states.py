"""Restores each hook's state: from a checkpoint, and after the `setup` of a further `fit`."""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainer.core.log import logger
from trainer.core.names import state_id
from trainer.registry.tree import Registry
from trainer.scheduling.hook import OPTIONS, Hook, hook_named_in_errors
from trainer.scheduling.hook_list import HookList
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.storage.attribute_snapshots import AttributeSnapshot
from trainer.training.resume_checks import Mismatch
from trainer.training.settings import apply_settings


class SavedHooks:
    """The hooks' states in a checkpoint, matched by name with the hooks of the run that resumes."""

    def __init__(self, saved: Mapping[str, dict[str, Any]], drifted: Collection[str], hooks: HookList) -> None:
        """`drifted` are the paths of the settings that had changed in the run, such as a hook's public counter."""
        self._saved = saved
        self._drifted = drifted
        self._hooks = {each.name: each for each in hooks}

    def mismatches(self) -> Iterator[Mismatch]:
        """Yields a mismatch for each hook whose state would be lost although the run still needs it."""
        for name, state in self._saved.items():
            if not self._has_state(name):
                continue
            hook = self._hooks.get(name)
            if hook is None:
                successor = next((each for each in self._hooks.values() if self._may_be_renamed(each, name)), None)
                if successor is not None:
                    remedy = f"if it has been renamed, add it under the name {name}"
                    text = f"hook {name} is gone, and hook {successor.name} would start afresh ({remedy})"
                    yield Mismatch(f"hooks.{name}", text)
            elif hook.is_set_up and not hook.can_load(state):
                text = f"hook {name} was a {state['type']} and is now a {state_id(hook.hook)}, which would start afresh"
                yield Mismatch(f"hooks.{name}", text)

    def stale_losses(self, change: str, saved_keys: Collection[str]) -> Iterator[Mismatch]:
        """Yields a mismatch for each hook that would hold a changed loss against the values of the earlier one."""
        scored = {each for each in saved_keys if re.fullmatch(r"scores\.\w+\.loss", each)}
        for name, state in self._saved.items():
            if (hook := self._hooks.get(name)) is None or not hook.is_set_up:
                continue
            remembered = [*(hook.options.declared_reads if state["hook"] and not hook.options.is_passive else ())]
            remembered += hook.options.condition_keys if state.get("condition") else ()
            if key := next((each for each in remembered if each in scored), None):
                yield Mismatch(f"hooks.{name}", f"{change}, so hook {name} must forget the earlier values of {key}")

    def load(self, is_accepted: Callable[[str], bool]) -> dict[str, dict[str, Any]]:
        """Loads each hook's state, and returns those of the disabled hooks for later checkpoints to keep."""
        disabled = {}
        for name, state in self._saved.items():
            hook = self._hooks.get(name)
            if hook is None or is_accepted(f"hooks.{name}"):
                if self._has_state(name):
                    logger.info(f"resuming without the saved state of hook {name}")
            elif hook.is_set_up and hook.can_load(state):
                hook.load_state_dict(state, is_accepted)
            elif not hook.is_set_up and not hook.options.enabled:
                disabled[name] = state
        return disabled

    def _changed_attributes(self, name: str) -> list[str]:
        """Returns the names of a saved hook's attributes that had changed, other than its scheduling options."""
        names = []
        for path in self._drifted:
            owner, _, attribute = path.rpartition(".")
            if owner == f"hooks.{name}":
                names.append(attribute)
        names += [keys[0] for keys, _ in self._saved[name].get("attributes", {}).get("changed", ())]
        return [each for each in names if each not in OPTIONS]

    def _has_state(self, name: str) -> bool:
        return bool(self._saved[name]["hook"] or self._changed_attributes(name))

    def _may_be_renamed(self, hook: ScheduledHook, saved_name: str) -> bool:
        """Returns whether `hook` is new to the run, and could take the state that was saved under `saved_name`."""
        state = self._saved[saved_name]
        is_new = hook.is_set_up and hook.name not in self._saved
        if not (is_new and hook.can_load(state)):
            return False
        if state["type"] == state_id(hook.hook) or state["hook"]:
            return True
        return all(hasattr(hook.hook, each) for each in self._changed_attributes(saved_name))


@contextmanager
def preserve_hook_states(hooks: HookList, registry: Registry, drifted: Mapping[str, Any]) -> Iterator[None]:
    """Restores what the `setup` of the user's hooks resets inside the block, as a resume would.

    `drifted` are the settings that have changed in the run.
    """
    with_setup = [
        each for each in hooks if each.is_user_code and each.has_been_set_up and type(each.hook).setup is not Hook.setup
    ]
    snapshots = []
    for each in with_setup:
        if each.attributes:
            snapshots.append((AttributeSnapshot(each.attributes), each.attributes.changed()))
    states = {}
    for each in with_setup:
        if not each.attributes:
            with hook_named_in_errors(each.name, "saving its state"):
                states[each] = copy.copy(each.hook.state_dict())
    yield
    for snapshot, changed in snapshots:
        snapshot.restore(only={keys for keys in changed if snapshot.was_reset(keys)})
    for each, state in states.items():
        with hook_named_in_errors(each.name, "loading its state"):
            each.hook.load_state_dict(state)
    prefixes = tuple(f"hooks.{each.name}." for each in with_setup)
    settings = {
        path: value
        for path, value in drifted.items()
        if path.startswith(prefixes) and path.rpartition(".")[2] not in OPTIONS
    }
    apply_settings(registry, settings)
