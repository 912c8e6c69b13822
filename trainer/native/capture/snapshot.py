"""Python state as it was, to notice a change and to take one back."""

import collections
import operator
import types
from typing import Any

from trainer.native import core

Table = dict[str, Any] | type  # a class stands for its own attributes, without those that it inherits
_MISSING = object()


def contents(table: Table) -> Any:
    return vars(table) if isinstance(table, type) else table


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _rebind(owner: Any, name: str, value: Any) -> None:
    if value is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class Snapshot:
    """It compares by identity, which takes nanoseconds an item. Call `seal` once everything has been added."""

    def __init__(self) -> None:
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._sequences: list[tuple[Any, tuple[Any, ...]]] = []
        self._sizes: list[tuple[Any, int]] = []
        self._items: list[tuple[Table, str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._known: set[tuple[int, str]] = set()  # the owner and the name of each item and attribute
        self._cells: list[tuple[types.CellType, Any]] = []
        self._watch: core.Watch | None = None

    def container(self, container: Any) -> None:
        if isinstance(container, dict):
            self._dicts.setdefault(id(container), (container, dict(container)))
        elif isinstance(container, list | set | collections.deque):
            self._sequences.append((container, tuple(container)))

    def size(self, table: Table) -> None:
        """Watches for new items, whatever their names."""
        self._sizes.append((contents(table), len(contents(table))))

    def item(self, table: Table, name: str) -> Any:
        """Watches one item, or its absence, in a table whose others may change. Returns it, or None."""
        self._add(self._items, table, name, contents(table).get(name, _MISSING))
        return contents(table).get(name)

    def attribute(self, owner: Any, name: str) -> Any:
        """Watches and returns an attribute that no table holds, such as a function's code."""
        self._add(self._attributes, owner, name, value := getattr(owner, name))
        return value

    def _add(self, entries: list[tuple[Any, str, Any]], owner: Any, name: str, value: Any) -> None:
        if (id(owner), name) not in self._known:
            self._known.add((id(owner), name))
            entries.append((owner, name, value))

    def cell(self, cell: types.CellType) -> Any:
        self._cells.append((cell, content := _content(cell)))
        return None if content is _MISSING else content

    def seal(self) -> None:
        self._watch = core.Watch([table for table, _ in self._dicts.values()], "")

    def has_changed(self) -> bool:
        assert self._watch
        for now, before in self._sequences:
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        for table, size in self._sizes:
            if len(table) != size:
                return True
        for cell, content in self._cells:
            if _content(cell) is not content:
                return True
        return self._watch.changed() or core.any_rebound(self._items, self._attributes, _MISSING)

    def restore(self) -> None:
        for table, before in self._dicts.values():
            if list(table) != list(before) or not all(map(operator.is_, table.values(), before.values())):
                table.clear()
                table.update(before)
        for now, items in self._sequences:
            now.clear()
            (now.update if isinstance(now, set) else now.extend)(items)
        for owner, name, value in self._items:
            if contents(owner).get(name, _MISSING) is value:
                continue
            if isinstance(owner, type):
                _rebind(owner, name, value)
            elif value is _MISSING:
                del owner[name]
            else:
                owner[name] = value
        for owner, name, value in self._attributes:
            if getattr(owner, name) is not value:
                _rebind(owner, name, value)
        for cell, content in self._cells:
            if _content(cell) is not content:
                _rebind(cell, "cell_contents", content)
