"""A hook as attached to a run, and its part of the registry."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from trainer.core.errors import UsageError, error_context
from trainer.core.names import state_id
from trainer.registry.nodes import Entry, Link, RegistryNode, is_plain
from trainer.registry.views import Settings
from trainer.scheduling.background import BackgroundJob
from trainer.scheduling.hook import OPTIONS, RESERVED, FunctionHook, Hook, hook_named_in_errors
from trainer.scheduling.options import check_constructor, option, parse_options
from trainer.scheduling.triggers import Trigger
from trainer.storage.attribute_packing import Packer
from trainer.storage.attributes import AttributeKeys, AttributeTracker

_LIVE_OPTIONS = ("every", "after", "until", "times", "when", "enabled")


def _is_option_or_setting(keys: AttributeKeys, value: Any) -> bool:
    """Returns whether an attribute is checkpointed as an option or a setting, and so is not part of the state."""
    name = str(keys[0])
    is_option = name in (*RESERVED, "_overrides") or (name == "_function" and len(keys) == 2 and keys[1] in OPTIONS)
    return is_option or (len(keys) == 1 and name[0] != "_" and is_plain(value))


class ScheduledHook:
    """A hook with all that a run keeps for it: its name, parsed options, trigger and background job."""

    def __init__(self, hook: Hook, name: str) -> None:
        with error_context(f"hook {name}"):
            check_constructor(type(hook))
        self.hook = hook
        self.name = name
        self.options, condition = parse_options(hook, name)
        self.trigger = Trigger(self.options, condition)
        self.job: BackgroundJob | None = None
        self.is_set_up = False
        self.has_been_set_up = False  # in an earlier `fit`
        self.seconds = 0.0
        self.on_change: Callable[[], None] = lambda: None  # tells the scheduler of an edited option
        self.attributes: AttributeTracker | None = None

    @property
    def is_user_code(self) -> bool:
        return isinstance(self.hook, FunctionHook) or not type(self.hook).__module__.startswith("trainer.")

    def follow_attributes(self, packer: Packer) -> None:
        """Starts to treat the attributes that change as the state of a user's hook that has no `state_dict`."""
        if self.attributes is not None:
            return
        if (
            wrapped := getattr(self.hook, "_tracked", None)
        ) is not None:  # The hook stands for an object of the user's.
            self.attributes = AttributeTracker(wrapped, f"hooks.{self.name}", packer)
        elif self.is_user_code and type(self.hook).state_dict is Hook.state_dict:
            self.attributes = AttributeTracker(self.hook, f"hooks.{self.name}", packer, _is_option_or_setting)

    def reread_options(self) -> None:
        """Parses the options again, after the hook's `setup` or a write to the registry may have changed them."""
        self.options, condition = parse_options(self.hook, self.name)
        self.trigger.configure(self.options, condition)

    def set_option(self, name: str, value: Any) -> None:
        """Changes an option during a run. A refusal leaves it, and the history of the condition, as they were."""
        old = option(self.hook, name)
        condition = self.trigger.condition
        try:
            self.hook.scheduled(**{name: value})
            self.reread_options()
            self.on_change()
        except UsageError:
            self.hook.scheduled(**{name: old})
            self.trigger.condition = condition
            self.reread_options()
            self.on_change()
            raise

    def state_dict(self, with_attributes: bool = True) -> dict[str, Any]:
        job = self.job.state_dict() if self.job else None  # This comes first, as it waits for the hook's thread.
        with hook_named_in_errors(self.name, "saving its state"):
            own = self.hook.state_dict()
        state = {
            "type": state_id(self.hook),
            "hook": own,
            "generator": self.hook.generator.get_state(),
            "seconds": self.seconds,
            "job": job,
        }
        if self.attributes and with_attributes:
            state["attributes"] = self.attributes.state_dict()
        return state | self.trigger.state_dict()

    def can_load(self, state: dict[str, Any]) -> bool:
        """Returns whether a saved state belongs to this hook's class.

        A class without a `state_id` may have been renamed, and is then known by the keys of its state.
        """
        if state["type"] == state_id(self.hook):
            return True
        with hook_named_in_errors(self.name, "saving its state"):
            return "state_id" not in vars(type(self.hook)) and set(self.hook.state_dict()) == set(state["hook"])

    def load_state_dict(self, state: dict[str, Any], is_skipped: Callable[[str], bool] = lambda path: False) -> None:
        """Loads a saved state. An attribute whose path `is_skipped` keeps the value that it has."""
        self.seconds = state["seconds"]
        self.trigger.load_state_dict(state)
        self.hook.generator.set_state(state["generator"])
        if self.job and state["job"]:
            self.job.load_state_dict(state["job"])
        with hook_named_in_errors(self.name, "loading its state"):
            self.hook.load_state_dict(state["hook"])
        if self.attributes and "attributes" in state:  # Formats 1 and 2 have none.
            self.attributes.load_state_dict(state["attributes"], is_skipped)


class HookView(Settings):
    """The branch `hooks.<name>`, with the hook's own settings and the options that can change during a run."""

    def __init__(self, scheduled: ScheduledHook) -> None:
        super().__init__(scheduled.hook)
        self._scheduled = scheduled

    def names(self) -> Iterable[str]:
        return [*super().names(), *_LIVE_OPTIONS]

    def child(self, name: str) -> tuple[RegistryNode, Link | None] | None:
        if name not in _LIVE_OPTIONS:
            return super().child(name)
        read = functools.partial(option, self._scheduled.hook, name)
        write = functools.partial(self._scheduled.set_option, name)
        return Entry(read, write, labels=lambda: ("setting",)), None

    def _is_setting(self, name: str) -> bool:
        return name not in (*OPTIONS, "name") and super()._is_setting(name)
