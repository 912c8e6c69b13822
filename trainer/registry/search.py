"""Searches a registry's tree for a pattern, and explains a search that finds nothing."""

from collections.abc import Iterable

from trainer.core.errors import UnknownKeyError, UsageError
from trainer.core.names import canonical_spelling, suggestion
from trainer.registry.nodes import Branch, RegistryNode
from trainer.registry.patterns import Pattern, States, parse

MAX_DEPTH = 100
_Matches = list[tuple[str, RegistryNode]]


def find_nodes(root: Branch, text: str) -> _Matches:
    """Returns the path and the node of each match, depth first."""
    pattern = parse(text)
    found: _Matches = []
    _walk(pattern, pattern.start, root, "", found)
    return found


def _walk(pattern: Pattern, states: States, branch: Branch, prefix: str, found: _Matches) -> None:
    if prefix.count(".") > MAX_DEPTH:
        raise UsageError(f"{prefix[:60]}… is nested over {MAX_DEPTH} deep; does it contain itself?")
    wanted = pattern.wanted(states)
    if wanted is not None and len(wanted) <= 1:  # One name is looked up without listing the branch.
        names: Iterable[str] = dict.fromkeys([*wanted, *map(canonical_spelling, wanted)])
    else:
        names = branch.names()
    for name in names:
        child = branch.child(name)
        if child is None:
            continue
        node = child[0]
        reached = pattern.advance(states, name, node.tags, branch.child)
        if not reached:
            continue
        if pattern.accepts(reached, leaf=not isinstance(node, Branch)):
            found.append((prefix + name, node))
        if isinstance(node, Branch):
            _walk(pattern, reached, node, prefix + name + ".", found)


def no_match_error(root: Branch, pattern: str) -> UnknownKeyError:
    """Returns the error for a pattern that matches nothing, which suggests the nearest names."""
    parts = pattern.split(".")
    depth, names = _deepest_branch(root, parts)
    prefix = ".".join(parts[:depth])
    suffix = "".join("." + part for part in parts[depth + 1 :])
    hint = suggestion(parts[depth], names, prefix and prefix + ".", suffix)
    recursive = pattern.replace(".*.", ".**.", 1)
    if recursive != pattern and find_nodes(root, recursive):
        hint = f"* does not reach nested entries; did you mean {recursive}?"
    elif depth == 0 and parse(pattern).is_literal and (nested := find_nodes(root, f"*.{pattern[:99]}".rstrip("."))):
        hint = f"did you mean {nested[0][0]}?"
    elif depth == 0 and pattern.isidentifier() and find_nodes(root, f"**.{pattern[:99]}"):
        hint = f"did you mean **.{pattern}?"
    verb = "is no key" if parse(pattern).is_literal else "is no match for"
    return UnknownKeyError(f"there {verb} {pattern}; {hint}")


def _deepest_branch(root: Branch, parts: list[str]) -> tuple[int, list[str]]:
    """Returns how many of a pattern's first segments lead to a branch, and the names that exist there."""
    for depth in range(len(parts) - 1, 0, -1):
        try:
            parents = [node for _, node in find_nodes(root, ".".join(parts[:depth]))]
        except UsageError:  # The pattern was cut inside braces.
            continue
        names = [name for parent in parents if isinstance(parent, Branch) for name in parent.names()]
        if names or (parents and isinstance(parents[0], Branch)):
            return depth, names
    return 0, list(root.names())
