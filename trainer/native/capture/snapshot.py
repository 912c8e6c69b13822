"""Python state as it was, to notice a change and to take one back."""

import collections
import operator
import types
from collections.abc import Mapping
from typing import Any

from trainer.native import core

_MISSING = None  # a missing item and one that is None are both of no use to a forward pass


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Attributes(dict[str, Any]):
    """A class's own attributes, which can be read as a table but only be set one by one."""

    def __init__(self, kind: type) -> None:
        super().__init__(vars(kind))
        self._kind = kind
        self.get = vars(kind).get  # type: ignore[assignment, method-assign]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._kind, name, value)


class Snapshot:
    """It compares by identity, which takes nanoseconds an item."""

    def __init__(self) -> None:
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._sequences: list[tuple[Any, tuple[Any, ...]]] = []
        self._items: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._cells: list[tuple[types.CellType, Any]] = []
        self._watch: core.Watch | None = None

    def container(self, container: Any) -> None:
        if isinstance(container, dict):
            self._dicts.setdefault(id(container), (container, dict(container)))
        elif isinstance(container, list | set | collections.deque):
            self._sequences.append((container, tuple(container)))

    def item(self, table: Mapping[str, Any], name: str) -> Any:
        """Of a table whose other items may change, such as a module's globals."""
        return self._items.setdefault((id(table), name), (table, name, table.get(name)))[2]

    def cell(self, cell: types.CellType) -> Any:
        self._cells.append((cell, content := _content(cell)))
        return content

    def seal(self) -> None:
        self._watch = core.Watch([table for table, _ in self._dicts.values()], "")

    def has_changed(self) -> bool:
        assert self._watch
        for table, name, value in self._items.values():
            if table.get(name) is not value:
                return True
        for now, before in self._sequences:
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return True
        return self._watch.changed() or any(_content(cell) is not content for cell, content in self._cells)

    def restore(self) -> None:
        for table, before in self._dicts.values():
            if list(table) != list(before) or not all(map(operator.is_, table.values(), before.values())):
                table.clear()
                table.update(before)
        for now, items in self._sequences:
            now.clear()
            (now.update if isinstance(now, set) else now.extend)(items)
        for table, name, value in self._items.values():  # type: ignore[assignment]
            if table.get(name) is not value:
                table[name] = value
        for cell, content in self._cells:
            if _content(cell) is not content:
                cell.cell_contents = content
