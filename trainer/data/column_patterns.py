"""Finds the columns that the user means by a name, a pattern or a position."""

from collections.abc import Sequence

from trainer.core.errors import UsageError
from trainer.core.names import listed, normalize_name, suggestion
from trainer.registry.patterns import parse


def select_columns(wanted: str | int | Sequence[str | int], names: Sequence[str]) -> list[int]:
    """Returns the positions of the columns that are given by name (in any letter case), by pattern or by position."""
    exact = {name: position for position, name in enumerate(names)}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        loose.setdefault(normalize_name(name), []).append(position)

    def matches(item: str | int) -> list[int]:
        if isinstance(item, int):
            if not -len(names) <= item < len(names):
                raise UsageError(f"there is no feature {item}; they are numbered 0 to {len(names) - 1}")
            return [item % len(names)]
        if item in exact:
            return [exact[item]]
        if similar := loose.get(normalize_name(item)):
            found = [i for i in similar if names[i].casefold() == item.casefold()] or similar
            if len(found) > 1:
                candidates = listed(names[i] for i in found)
                raise UsageError(f"{item!r} may be any of the columns {candidates}; spell it exactly")
            return found
        if "*" in item or "{" in item:
            pattern = parse(_escape(item))
            return [i for i, name in enumerate(names) if pattern.matches(_escape(name))]
        return []

    positions: list[int] = []
    for item in [wanted] if isinstance(wanted, str | int) else wanted:
        found = matches(item)
        if not found:
            raise UsageError(f"there is no column {item!r}; {suggestion(str(item), names)}")
        positions += found
    return list(dict.fromkeys(positions))


def _escape(name: str) -> str:
    """Hides dots and angle brackets from the registry's patterns, since they mean nothing in a column's name."""
    return name.casefold().strip().translate({ord("."): "\0", ord("<"): "\1", ord(">"): "\2"})
