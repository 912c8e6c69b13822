"""A hook's scheduling options, parsed and checked."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from trainer.core.arguments import Natural, validated
from trainer.core.errors import UsageError, error_context
from trainer.registry.patterns import as_patterns, overlap
from trainer.scheduling.conditions import Condition
from trainer.scheduling.hook import RESERVED, Hook
from trainer.scheduling.intervals import Interval, interval, intervals


@dataclass(frozen=True)
class HookOptions:
    """A hook's options in the form that the scheduler uses. `docs/hooks.md` says what each means."""

    every: tuple[Interval, ...]
    always: frozenset[str]
    after: Interval | None
    until: Interval | None
    times: int | None
    condition_keys: tuple[str, ...]
    phase: str
    priority: float
    background: bool
    scope: str
    enabled: bool
    declared_reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_passive: bool

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The declared reads and the keys in the condition."""
        return self.declared_reads + self.condition_keys

    @cached_property
    def events(self) -> frozenset[str]:
        """The events among `every`."""
        return frozenset(each.unit for each in self.every if not each.size)

    @cached_property
    def watched(self) -> tuple[str, ...]:
        """The keys whose new values matter to its schedule."""
        return tuple(dict.fromkeys(self.reads)) if "write" in self.events else self.condition_keys

    @cached_property
    def follows_writes(self) -> bool:
        """True if a new value of a watched key makes the hook due."""
        return "write" in self.events or not self.every

    @cached_property
    def touches_gradients(self) -> bool:
        return self.touches("grads")

    @cached_property
    def activations(self) -> list[str]:
        """The patterns among the reads that ask for a layer's output."""
        return [pattern for pattern in self.reads if overlap(pattern, "activations")]

    @cached_property
    def looks_inside_step(self) -> bool:
        """True if the hook runs inside a step, or needs gradients or activations to be kept from it."""
        return self.phase != "update" or self.touches_gradients or bool(self.activations)

    @cached_property
    def has_timed_gate(self) -> bool:
        """True if the time decides whether it may fire when it is due."""
        has_window = any(each and each.unit == "seconds" for each in (self.after, self.until))
        return has_window or self.has_timed_condition

    @cached_property
    def has_timed_condition(self) -> bool:
        return any(key.startswith("run.") and "seconds" in key for key in self.condition_keys)

    @cached_property
    def is_timed(self) -> bool:
        """True if the time decides when it runs, and that may matter to the training."""
        return not self.is_passive and (self.has_timed_gate or any(each.unit == "seconds" for each in self.every))

    def touches(self, pattern: str) -> bool:
        """Returns whether the hook reads or writes anything that `pattern` could match."""
        return any(overlap(declared, pattern) for declared in self.reads + self.writes)


def option(hook: Hook, name: str) -> Any:
    """Returns one of a hook's options, unparsed. What the user gave wins over what the hook sets for itself."""
    return vars(hook).get("_overrides", {}).get(name, getattr(hook, name))


_signature: Callable[[Any], inspect.Signature] = functools.lru_cache(maxsize=256)(inspect.signature)


def check_constructor(kind: type[Hook]) -> None:
    """Raises if a hook class has no `invoke`, or if an argument of its constructor has a reserved name."""
    if kind.invoke is Hook.invoke:
        raise UsageError(f"{kind.__name__} needs an invoke(registry) method")
    if taken := [key for key in _signature(kind).parameters if key in RESERVED]:
        raise UsageError(
            f"{kind.__name__}'s constructor takes {taken[0]!r}, which is reserved for scheduling; rename that argument"
        )


def parse_options(hook: Hook, name: str) -> tuple[HookOptions, Condition | None]:
    """Returns a hook's checked options and its parsed `when`. `name` is for error messages."""

    def read(key: str, parse: Callable[[Any], Any]) -> Any:
        with error_context(f"hook {name}, {key}"):
            return None if option(hook, key) is None else parse(option(hook, key))

    def typed(key: str, kind: Any) -> Any:
        with error_context(f"hook {name}"):
            return validated(key, option(hook, key), kind)

    # A function given as a class attribute would otherwise arrive bound to the hook.
    if inspect.ismethod(when := option(hook, "when")) and not inspect.signature(when).parameters:
        hook.scheduled(when=when.__func__)
    condition = read("when", Condition)
    keys = tuple(condition.keys if condition else ())
    always = read("always", intervals) or ()
    if counted := [each.text for each in always if each.size]:
        raise UsageError(f"hook {name}: always takes only events, so put {counted[0]!r} in every")
    phase = typed("phase", Literal["batch", "loss", "gradients", "update"])
    scope = typed("scope", Literal["global", "worker", "together"] | None)
    options = HookOptions(
        every=read("every", intervals) or (() if keys else intervals("1 epoch")),
        always=frozenset(each.unit for each in always),
        after=read("after", interval),
        until=read("until", interval),
        times=typed("times", Natural | None),
        condition_keys=keys,
        phase=phase,
        priority=typed("priority", float),
        background=typed("background", bool),
        scope=scope or ("global" if phase == "update" else "worker"),
        enabled=typed("enabled", bool),
        declared_reads=read("reads", as_patterns) or (),
        writes=read("writes", as_patterns) or (),
        is_passive=hook.is_passive,
    )
    return options, condition
