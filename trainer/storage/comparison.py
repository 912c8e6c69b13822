"""Lists the differences between two runs, each described by a flat dict of its settings or facts.

This one comparison decides whether a run or a sweep may resume, and whether a config fits an old model.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

MISSING: Any = object()  # stands for the value of a key that only the other side has


class Change(NamedTuple):
    """A key whose value differs between two runs. One of the two values may be `MISSING`."""

    key: str
    before: Any
    after: Any

    def describe(self, missing: str = "not set") -> str:
        """Returns a clause such as "optimizer.lr was 0.1 and is now 0.01"."""
        before = missing if self.before is MISSING else self.before
        after = missing if self.after is MISSING else self.after
        return f"{self.key} was {before} and is now {after}"


def compare(
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    *,
    shared_only: bool = False,
    ignore: Collection[str] = (),
    normalize: Callable[[Any], Any] = lambda value: value,
) -> list[Change]:
    """Returns a `Change` for each key whose values differ, in the order of `before` and then of `after`.

    With `shared_only`, a key that one side lacks is no change, and the order is that of `after`. Values are passed
    through `normalize` to compare them, and are reported as they were given.
    """
    keys = [key for key in after if key in before] if shared_only else list({**before, **after})
    changes = []
    for key in keys:
        if key in ignore:
            continue
        if key not in before or key not in after or not are_same(normalize(before[key]), normalize(after[key])):
            changes.append(Change(key, before.get(key, MISSING), after.get(key, MISSING)))
    return changes


def are_same(first: Any, second: Any) -> bool:
    """Returns whether two plain values are equal, or are both NaN."""
    return bool(first == second or (first != first and second != second))


def without_folders(value: Any) -> Any:
    """Cuts each absolute path in a JSON text down to its file name, so that a project may move."""
    return re.sub(r'"/[^"]*/', '"', value) if isinstance(value, str) else value
