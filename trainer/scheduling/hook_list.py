"""The hooks of a run by name, with the helpers that they require."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.names import check_name, snake_case, suggestion
from trainer.core.randomness import generator
from trainer.registry.nodes import Branch, Entry, Link, Node, is_plain
from trainer.registry.tree import Registry
from trainer.scheduling.background import LateResult
from trainer.scheduling.hook import OPTIONS, FunctionHook, Hook
from trainer.scheduling.options import option
from trainer.scheduling.scheduled import HookView, ScheduledHook


def _identity(scheduled: ScheduledHook) -> tuple[Any, ...]:
    """Equal for hooks of the same class, arguments and schedule."""
    settings = {k: v for k, v in vars(scheduled.hook).items() if k not in (*OPTIONS, "_overrides")}
    parsed = scheduled.options
    schedule = [sorted(i[:2] for i in parsed.every), parsed.after, parsed.until, parsed.times, parsed.phase]
    options = [option(scheduled.hook, name) for name in ("when", "priority", "background", "scope")]
    comparable = {k: v if is_plain(v) or _is_empty(v) else _Same(v) for k, v in settings.items()}
    return type(scheduled.hook), comparable, schedule, options


def _is_empty(value: object) -> bool:
    return hasattr(value, "__len__") and not hasattr(value, "shape") and len(value) == 0


class _Same:
    """Compares by value where that gives a plain answer, and otherwise by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and (self.value is other.value or (self.value == other.value) is True)


class HookList(Branch):
    """Also the registry's `hooks` branch."""

    def __init__(self, seed: int, rank: int) -> None:
        self._seed, self._rank = seed, rank
        self._hooks: dict[str, ScheduledHook] = {}
        self._identities: dict[str, tuple[Any, ...]] = {}
        self._defaults: set[str] = set()

    def __iter__(self) -> Iterator[ScheduledHook]:
        return iter(self._hooks.values())

    def add(
        self, hook: Hook | Callable[[Registry], object], name: str | None = None, default: bool = False, **options: Any
    ) -> Hook:
        """Attaches `hook`. It replaces a `default` one only if it is given that name."""
        if isinstance(hook, type) or not (isinstance(hook, Hook) or callable(hook)):
            raise UsageError(f"{hook!r} is not a hook; pass an instance of a Hook, or a function")
        label = getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__)
        hook = hook if isinstance(hook, Hook) else FunctionHook(hook)
        if hook.name in self._hooks and self._hooks[hook.name].hook is hook:
            raise UsageError(f"this hook is already attached as {hook.name}; make another")
        name = name or self._free(type(hook).name or snake_case(label) or "hook")
        if check_name(name, "a hook") in self._hooks and name not in self._defaults:
            raise UsageError(f"there is already a hook named {name}; remove it, or give this one another name")
        scheduled = ScheduledHook(hook.scheduled(**options), name)
        identity = _identity(scheduled)
        helpers = option(scheduled.hook, "requires")
        helpers = helpers if isinstance(helpers, list | tuple) else [helpers]
        if helpers:
            on_class = "requires" not in vars(hook)
            hook.scheduled(requires=tuple(self._require(each, on_class) for each in helpers))
        if name in self._hooks and name not in self._defaults:  # a helper has taken it
            scheduled.name = name = self._free(name)
        hook.name, hook.generator = (
            name,
            generator(self._seed, name, self._rank * (scheduled.options.scope == "worker")),
        )
        self._hooks[name], self._identities[name] = scheduled, identity
        (self._defaults.add if default else self._defaults.discard)(name)
        return hook

    def remove(self, name: str) -> None:
        if name not in self._hooks:
            raise UsageError(f"there is no hook {name!r}; {suggestion(name, self._hooks)}")
        scheduled = self._hooks.pop(name)
        del self._identities[name]
        scheduled.hook.scheduled(enabled=False)  # for the helpers that act on its behalf

    def _require(self, helper: Any, on_class: bool) -> Hook:
        """A helper listed on a class is copied, or every run of that class would share it."""
        if not isinstance(helper, Hook):
            raise UsageError(f"requires takes instances of Hook, not {helper!r}")
        if helper.name in self._hooks and self._hooks[helper.name].hook is helper:
            return helper
        identity = _identity(ScheduledHook(helper, type(helper).__name__))
        for name, other in self._identities.items():
            if other == identity:
                return self._hooks[name].hook
        attached = self.add(copy.deepcopy(helper) if on_class else helper)
        self._identities[attached.name] = identity
        return attached

    def _free(self, base: str) -> str:
        name, number = base, 1
        while name in self._hooks:
            name = f"{base}_{(number := number + 1)}"
        return name

    def entries(self) -> dict[str, Entry]:
        """What `run.*` shows of the background hooks."""
        return {"late": Entry(self._late), "awaited_step": Entry(self._awaited_step)}

    def _late(self) -> dict[str, LateResult]:
        results = [each.job.delivered for each in self if each.job and each.job.delivered]
        return {path: result for result in results for path in result.values}

    def _awaited_step(self) -> int | None:
        return min((each.job.running.step for each in self if each.job and each.job.running), default=None)

    def get(self) -> dict[str, Hook]:
        return {name: scheduled.hook for name, scheduled in self._hooks.items()}

    def names(self) -> Iterable[str]:
        return list(self._hooks)

    def child(self, name: str) -> tuple[Node, Link | None] | None:
        scheduled = self._hooks.get(name)
        return (HookView(scheduled), (self._hooks, name, scheduled)) if scheduled else None
