"""The hooks of a run by name, with the helpers that they require."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.names import check_name, snake_case, suggestion
from trainer.core.randomness import make_generator
from trainer.registry.nodes import Branch, Entry, Link, RegistryNode, is_plain
from trainer.registry.tree import Registry
from trainer.scheduling.background import BackgroundResult
from trainer.scheduling.hook import OPTIONS, FunctionHook, Hook
from trainer.scheduling.options import option
from trainer.scheduling.scheduled_hook import HookView, ScheduledHook


def _identity(scheduled: ScheduledHook) -> tuple[Any, ...]:
    """Returns a value that is equal for hooks of the same class, arguments and schedule."""
    arguments = {
        name: value if is_plain(value) or _is_empty(value) else _SafeEquality(value)
        for name, value in vars(scheduled.hook).items()
        if name not in (*OPTIONS, "_overrides")
    }
    parsed = scheduled.options
    every = sorted((interval.size, interval.unit) for interval in parsed.every)
    schedule = [every, parsed.after, parsed.until, parsed.times, parsed.phase]
    options = [option(scheduled.hook, name) for name in ("when", "priority", "background", "scope")]
    return type(scheduled.hook), arguments, schedule, options


def _is_empty(value: object) -> bool:
    return hasattr(value, "__len__") and not hasattr(value, "shape") and len(value) == 0


class _SafeEquality:
    """Compares by value where `==` gives a bool, and otherwise, as for tensors, by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SafeEquality) and (self.value is other.value or (self.value == other.value) is True)


class HookList(Branch):
    """The hooks of a run, in the order in which they were added. It is also the registry's `hooks` branch."""

    def __init__(self, seed: int, rank: int) -> None:
        self._seed = seed
        self._rank = rank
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
        function = getattr(hook, "func", hook)  # A `functools.partial` is named after its function.
        label = getattr(function, "__name__", type(hook).__name__)
        hook = hook if isinstance(hook, Hook) else FunctionHook(hook)
        if hook.name in self._hooks and self._hooks[hook.name].hook is hook:
            raise UsageError(f"this hook is already attached as {hook.name}; make another")
        name = name or self._unused_name(type(hook).name or snake_case(label) or "hook")
        if check_name(name, "a hook") in self._hooks and name not in self._defaults:
            raise UsageError(f"there is already a hook named {name}; remove it, or give this one another name")
        scheduled = ScheduledHook(hook.scheduled(**options), name)
        identity = _identity(scheduled)
        self._add_required(hook)
        if name in self._hooks and name not in self._defaults:  # A hook that it requires has taken the name.
            scheduled.name = name = self._unused_name(name)
        hook.name = name
        # Only a hook that runs on each worker by itself draws other numbers on each.
        rank = self._rank if scheduled.options.scope == "worker" else 0
        hook.generator = make_generator(self._seed, name, rank)
        self._hooks[name] = scheduled
        self._identities[name] = identity
        if default:
            self._defaults.add(name)
        else:
            self._defaults.discard(name)
        return hook

    def remove(self, name: str) -> None:
        if name not in self._hooks:
            raise UsageError(f"there is no hook {name!r}; {suggestion(name, self._hooks)}")
        scheduled = self._hooks.pop(name)
        del self._identities[name]
        scheduled.hook.scheduled(enabled=False)  # The hooks that it required see this, and stop acting for it.

    def _add_required(self, hook: Hook) -> None:
        """Attaches the hooks that `hook` requires, and puts the attached ones in its `requires`."""
        helpers = option(hook, "requires")
        helpers = helpers if isinstance(helpers, list | tuple) else [helpers]
        if helpers:
            on_class = "requires" not in vars(hook)
            hook.scheduled(requires=tuple(self._require(helper, on_class) for helper in helpers))

    def _require(self, helper: Any, on_class: bool) -> Hook:
        """Returns an attached hook that equals `helper`, and attaches it if there is none.

        A helper that is listed on a class is copied, or every run of that class would share it.
        """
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

    def _unused_name(self, base: str) -> str:
        name = base
        number = 1
        while name in self._hooks:
            number += 1
            name = f"{base}_{number}"
        return name

    def entries(self) -> dict[str, Entry]:
        """Returns the entries of `run.*` that describe the background hooks."""
        return {"late": Entry(self._delivered_results), "awaited_step": Entry(self._awaited_step)}

    def reads_of(self, name: str) -> tuple[str, ...]:
        """Returns the patterns that a hook reads, with those of its condition."""
        self._hooks[name].reread_options()
        return self._hooks[name].options.reads

    def _delivered_results(self) -> dict[str, BackgroundResult]:
        results = [each.job.delivered for each in self if each.job and each.job.delivered]
        return {path: result for result in results for path in result.values}

    def _awaited_step(self) -> int | None:
        return min((each.job.running.step for each in self if each.job and each.job.running), default=None)

    def get(self) -> dict[str, Hook]:
        return {name: scheduled.hook for name, scheduled in self._hooks.items()}

    def names(self) -> Iterable[str]:
        return list(self._hooks)

    def child(self, name: str) -> tuple[RegistryNode, Link | None] | None:
        scheduled = self._hooks.get(name)
        return (HookView(scheduled), (self._hooks, name, scheduled)) if scheduled else None
