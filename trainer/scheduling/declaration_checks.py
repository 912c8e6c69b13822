"""Checks before step 1 that each key which a hook declares exists, or is written by another hook."""

from collections.abc import Mapping

from trainer.core.errors import UsageError, error_context
from trainer.registry.nodes import Entry
from trainer.registry.patterns import overlap, parse
from trainer.registry.tree import OPEN_NAMESPACES, Registry, nodes_of
from trainer.scheduling.options import HookOptions
from trainer.scheduling.ordering import PatternIndex

_WRITABLE_IN = {"batch": ("batch", "loss"), "grads": ("gradients",), "activations": ()}  # by top-level key
_MISSING_IN = {"batch": ("grads", "activations", "batch.outputs", "batch.loss"), "loss": ("grads",)}  # by phase


def check_hooks(hooks: Mapping[str, HookOptions], registry: Registry, step_keys: Registry) -> None:
    """Raises if a hook's options or declared keys cannot work. `step_keys` has the keys that exist only in a step."""
    enabled = {name: options for name, options in hooks.items() if options.enabled}
    declared = [pattern for options in enabled.values() for pattern in options.writes if _is_publishable(pattern)]
    provided = PatternIndex(declared)
    for name, options in enabled.items():
        with error_context(f"hook {name}"):
            _check_options(options)
            for pattern in options.writes:
                _check_write(options, pattern, registry, step_keys)
            for pattern in options.reads:
                # A wildcard under scores or shared means "whatever is there".
                if pattern in ("scores.**", "shared.**") or provided.overlapping(pattern):
                    continue
                if not (nodes_of(registry, pattern) or step_keys.select(pattern)):
                    raise _missing_key_error(pattern, declared, registry, step_keys)


def _is_publishable(pattern: str) -> bool:
    """Returns whether `pattern` reaches a part of the registry where hooks can make new keys."""
    return any(overlap(pattern, top) for top in OPEN_NAMESPACES)


def _missing_key_error(pattern: str, declared: list[str], registry: Registry, step_keys: Registry) -> UsageError:
    """Returns the error for reading `pattern`, which suggests the nearest keys that exist or are declared."""
    if not _is_publishable(pattern):
        known = step_keys if pattern.split(".")[0] in step_keys else registry
        return UsageError(f"it reads {pattern}, but {known.no_match(pattern)}")
    expected = Registry({top: {} for top in OPEN_NAMESPACES})
    for path in sorted([*declared, *registry.select("{shared,scores}.**")], key=len, reverse=True):
        if parse(path).is_literal and path not in expected:
            expected[path] = None
    return UsageError(f"it reads {pattern}, which no hook declares that it writes: {expected.no_match(pattern)}")


def _check_write(options: HookOptions, pattern: str, registry: Registry, step_keys: Registry) -> None:
    if _is_publishable(pattern):
        return
    if options.background:
        raise UsageError(f"in the background it can write only shared.* and scores.*, not {pattern}")
    top = pattern.split(".")[0]
    if options.phase not in _WRITABLE_IN.get(top, (options.phase,)):
        phases = " or ".join(_WRITABLE_IN[top])
        raise UsageError(f"{pattern} is " + (f"writable only in phase {phases}" if phases else "read-only"))
    known = step_keys if top in _WRITABLE_IN else registry
    nodes = nodes_of(known, pattern).values()
    if not nodes:
        raise UsageError(f"it writes {pattern}, but {known.no_match(pattern)}")
    is_changed_in_place = pattern.endswith(".self") or pattern == "run.saves"
    if not is_changed_in_place and all(isinstance(node, Entry) and node.write is None for node in nodes):
        raise UsageError(f"it writes {pattern}, which is read-only")


def _check_options(options: HookOptions) -> None:
    if options.background and not options.declared_reads:
        raise UsageError("a background hook sees only its reads; list them")
    if options.phase != "update" and (options.background or options.scope != "worker"):
        raise UsageError(f'in phase {options.phase} it needs scope = "worker", and no background')
    for pattern in options.reads:
        if pattern.startswith(_MISSING_IN.get(options.phase, ())):
            raise UsageError(f"{pattern} does not exist yet in phase {options.phase}; use a later one")
