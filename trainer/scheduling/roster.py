"""The hooks of a run by name, with the helpers that they require."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.errors import UsageError
from trainer.names import snake_case, suggestion
from trainer.randomness import generator
from trainer.registry.nodes import Branch, Link, Node, is_plain
from trainer.registry.tree import Registry
from trainer.scheduling.hook import OPTIONS, FunctionHook, Hook
from trainer.scheduling.slot import Slot, SlotView


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise UsageError(f"{name!r} cannot name {what}; use letters, digits, _ and -")
    return name


def _identity(slot: Slot) -> tuple[Any, ...]:
    """Equal for hooks of the same class, arguments and schedule."""
    settings = {k: v for k, v in vars(slot.hook).items() if k not in (*OPTIONS, "_overrides")}
    schedule = [sorted(i[:2] for i in slot.every), slot.after, slot.until, slot.times, slot.phase]
    options = [slot.option(name) for name in ("when", "priority", "background", "scope")]
    comparable = {k: v if is_plain(v) or _is_empty(v) else _Same(v) for k, v in settings.items()}
    return type(slot.hook), comparable, schedule, options


def _is_empty(value: object) -> bool:
    return hasattr(value, "__len__") and not hasattr(value, "shape") and len(value) == 0


class _Same:
    """Compares by value where that gives a plain answer, and otherwise by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and (self.value is other.value or (self.value == other.value) is True)


class Roster(Branch):
    """Also the registry's `hooks` branch."""

    def __init__(self, seed: int, rank: int) -> None:
        self._seed, self._rank = seed, rank
        self._slots: dict[str, Slot] = {}
        self._identities: dict[str, tuple[Any, ...]] = {}
        self._defaults: set[str] = set()

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots.values())

    def add(
        self, hook: Hook | Callable[[Registry], object], name: str | None = None, default: bool = False, **options: Any
    ) -> Hook:
        """Attaches `hook`. It replaces a `default` one only if it is given that name."""
        if isinstance(hook, type) or not (isinstance(hook, Hook) or callable(hook)):
            raise UsageError(f"{hook!r} is not a hook; pass an instance of a Hook, or a function")
        label = getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__)
        hook = hook if isinstance(hook, Hook) else FunctionHook(hook)
        if hook.name in self._slots and self._slots[hook.name].hook is hook:
            raise UsageError(f"this hook is already attached as {hook.name}; make another")
        name = name or self._free(type(hook).name or snake_case(label) or "hook")
        if check_name(name, "a hook") in self._slots and name not in self._defaults:
            raise UsageError(f"there is already a hook named {name}; remove it, or give this one another name")
        slot = Slot(hook.scheduled(**options), name)
        identity = _identity(slot)
        helpers = slot.option("requires")
        helpers = helpers if isinstance(helpers, list | tuple) else [helpers]
        if helpers:
            on_class = "requires" not in vars(hook)
            hook.scheduled(requires=tuple(self._require(each, on_class) for each in helpers))
        if name in self._slots and name not in self._defaults:  # a helper has taken it
            slot.name = name = self._free(name)
        hook.name, hook.generator = (name, generator(self._seed, name, self._rank * (slot.scope == "worker")))
        self._slots[name], self._identities[name] = slot, identity
        (self._defaults.add if default else self._defaults.discard)(name)
        return hook

    def remove(self, name: str) -> None:
        if name not in self._slots:
            raise UsageError(f"there is no hook {name!r}; {suggestion(name, self._slots)}")
        slot = self._slots.pop(name)
        del self._identities[name]
        slot.hook.scheduled(enabled=False)  # for the helpers that act on its behalf

    def _require(self, helper: Any, on_class: bool) -> Hook:
        """A helper listed on a class is copied, or every run of that class would share it."""
        if not isinstance(helper, Hook):
            raise UsageError(f"requires takes instances of Hook, not {helper!r}")
        if helper.name in self._slots and self._slots[helper.name].hook is helper:
            return helper
        identity = _identity(Slot(helper, type(helper).__name__))
        for name, other in self._identities.items():
            if other == identity:
                return self._slots[name].hook
        attached = self.add(copy.deepcopy(helper) if on_class else helper)
        self._identities[attached.name] = identity
        return attached

    def _free(self, base: str) -> str:
        name, number = base, 1
        while name in self._slots:
            name = f"{base}_{(number := number + 1)}"
        return name

    def get(self) -> dict[str, Hook]:
        return {name: slot.hook for name, slot in self._slots.items()}

    def names(self) -> Iterable[str]:
        return list(self._slots)

    def child(self, name: str) -> tuple[Node, Link | None] | None:
        slot = self._slots.get(name)
        return (SlotView(slot), (self._slots, name, slot)) if slot else None
