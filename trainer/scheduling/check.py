"""The check before step 1: everything that a hook declares must exist or be provided."""

from collections.abc import Mapping

from trainer.core.errors import UsageError, at
from trainer.registry.nodes import Entry
from trainer.registry.patterns import overlap, parse
from trainer.registry.tree import OPEN, Registry, nodes_of
from trainer.scheduling.options import HookOptions
from trainer.scheduling.ordering import PatternIndex

_WRITABLE_IN = {"batch": ("batch", "loss"), "grads": ("gradients",), "activations": ()}


def check_hooks(hooks: Mapping[str, HookOptions], registry: Registry, later: Registry) -> None:
    """`later` has the keys that exist only inside a step."""
    enabled = {name: options for name, options in hooks.items() if options.enabled}
    declared = [pattern for options in enabled.values() for pattern in options.writes if _is_new(pattern)]
    provided = PatternIndex(declared)
    for name, options in enabled.items():
        with at(f"hook {name}"):
            _check_options(options)
            for pattern in options.writes:
                _check_write(options, pattern, registry, later)
            for pattern in options.reads:
                # A wildcard under scores or shared means "whatever is there".
                if pattern in ("scores.**", "shared.**") or provided.overlapping(pattern):
                    continue
                if not (nodes_of(registry, pattern) or later.select(pattern)):
                    raise _unprovided(pattern, declared, registry, later)


def _is_new(pattern: str) -> bool:
    return any(overlap(pattern, top) for top in OPEN)


def _unprovided(pattern: str, declared: list[str], registry: Registry, later: Registry) -> UsageError:
    if not _is_new(pattern):
        known = later if pattern.split(".")[0] in later else registry
        return UsageError(f"it reads {pattern}, but {known.no_match(pattern)}")
    expected = Registry({top: {} for top in OPEN})
    for path in sorted([*declared, *registry.select("{shared,scores}.**")], key=len, reverse=True):
        if parse(path).is_literal and path not in expected:
            expected[path] = None
    return UsageError(f"it reads {pattern}, which no hook declares that it writes: {expected.no_match(pattern)}")


def _check_write(options: HookOptions, pattern: str, registry: Registry, later: Registry) -> None:
    if _is_new(pattern):
        return
    if options.background:
        raise UsageError(f"in the background it can write only shared.* and scores.*, not {pattern}")
    top = pattern.split(".")[0]
    if options.phase not in _WRITABLE_IN.get(top, (options.phase,)):
        phases = " or ".join(_WRITABLE_IN[top])
        raise UsageError(f"{pattern} is " + (f"writable only in phase {phases}" if phases else "read-only"))
    known = later if top in _WRITABLE_IN else registry
    nodes = nodes_of(known, pattern).values()
    if not nodes:
        raise UsageError(f"it writes {pattern}, but {known.no_match(pattern)}")
    is_object = pattern.endswith(".self") or pattern == "run.saves"  # changed in place
    if not is_object and all(isinstance(node, Entry) and node.write is None for node in nodes):
        raise UsageError(f"it writes {pattern}, which is read-only")


def _check_options(options: HookOptions) -> None:
    if options.background and not options.declared_reads:
        raise UsageError("a background hook sees only its reads; list them")
    if options.phase != "update" and (options.background or options.scope != "worker"):
        raise UsageError(f'in phase {options.phase} it needs scope = "worker", and no background')
    early = {"batch": ("grads", "activations", "batch.outputs", "batch.loss"), "loss": ("grads",)}
    for pattern in options.reads:
        if any(pattern.startswith(key) for key in early.get(options.phase, ())):
            raise UsageError(f"{pattern} does not exist yet in phase {options.phase}; use a later one")
