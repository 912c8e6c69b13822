"""Gives the state that a checkpoint holds of each hook to the hook of the same name, and keeps it over a `setup`."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainer.core.log import logger
from trainer.core.names import state_id
from trainer.registry.tree import Registry
from trainer.scheduling.hook import OPTIONS, Hook, blamed
from trainer.scheduling.hook_list import HookList
from trainer.scheduling.scheduled import ScheduledHook
from trainer.storage.attribute_snapshots import AttributeSnapshot
from trainer.training.settings import apply_settings


class SavedHooks:
    """`drifted` are the paths of the settings that had changed in the run, such as a hook's public counter."""

    def __init__(self, saved: Mapping[str, dict[str, Any]], drifted: Collection[str], hooks: HookList) -> None:
        self._saved, self._drifted = saved, drifted
        self._attached = {each.name: each for each in hooks}

    def _attribute_names(self, name: str) -> list[str]:
        public = [path.rpartition(".")[2] for path in self._drifted if path.rpartition(".")[0] == f"hooks.{name}"]
        others = [keys[0] for keys, _ in self._saved[name].get("attributes", {}).get("changed", ())]
        return [each for each in (*public, *others) if each not in OPTIONS]

    def _has_state(self, name: str) -> bool:
        return bool(self._saved[name]["hook"] or self._attribute_names(name))

    def _could_take(self, hook: ScheduledHook, name: str) -> bool:
        state, is_new = self._saved[name], hook.is_set_up and hook.name not in self._saved
        if not (is_new and hook.can_load(state)):
            return False
        is_alike = state["type"] == state_id(hook.hook) or bool(state["hook"])
        return is_alike or all(hasattr(hook.hook, each) for each in self._attribute_names(name))

    def mismatches(self) -> Iterator[tuple[str, str]]:
        """Yields the path of each hook whose state would be lost although the run still needs it, and the reason."""
        for name, state in self._saved.items():
            hook = self._attached.get(name)
            if not self._has_state(name):
                continue
            if hook is None:
                for other in (each for each in self._attached.values() if self._could_take(each, name)):
                    remedy = f"if it has been renamed, add it under the name {name}"
                    yield f"hooks.{name}", f"hook {name} is gone, and hook {other.name} would start afresh ({remedy})"
                    break
            elif hook.is_set_up and not hook.can_load(state):
                now = state_id(hook.hook)
                yield f"hooks.{name}", f"hook {name} was a {state['type']} and is now a {now}, which would start afresh"

    def load(self, is_accepted: Callable[[str], bool]) -> dict[str, dict[str, Any]]:
        """Returns the state of the hooks that are disabled, which later checkpoints keep for when they are enabled."""
        dormant = {}
        for name, state in self._saved.items():
            hook = self._attached.get(name)
            if hook is None or is_accepted(f"hooks.{name}"):
                if self._has_state(name):
                    logger.info(f"resuming without the saved state of hook {name}")
            elif hook.is_set_up and hook.can_load(state):
                hook.load_state_dict(state, is_accepted)
            elif not hook.is_set_up and not hook.options.enabled:
                dormant[name] = state
        return dormant


@contextmanager
def hook_states_kept(hooks: HookList, registry: Registry, drifted: Mapping[str, Any]) -> Iterator[None]:
    """Around the hooks' `setup` in a further `fit`: what that resets gets its value back, as it would in a resume.

    `drifted` are the settings that have changed in the run.
    """
    own = [each for each in hooks if each.is_users and each.has_been_set_up and type(each.hook).setup is not Hook.setup]
    changed = [(AttributeSnapshot(each.attributes), each.attributes.changed()) for each in own if each.attributes]
    states = {}
    for each in (each for each in own if not each.attributes):
        with blamed(each.name, "saving its state"):
            states[each] = copy.copy(each.hook.state_dict())
    yield
    for snapshot, keys in changed:
        snapshot.restore(set(filter(snapshot.was_reset, keys)).__contains__)
    for each, state in states.items():
        with blamed(each.name, "loading its state"):
            each.hook.load_state_dict(state)
    prefixes = tuple(f"hooks.{each.name}." for each in own)
    settings = {path: value for path, value in drifted.items() if path.startswith(prefixes)}
    apply_settings(
        registry, {path: value for path, value in settings.items() if path.rpartition(".")[2] not in OPTIONS}
    )
