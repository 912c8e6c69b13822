"""What the registry's tree is made of. A plain dict is a branch, and any other value a leaf."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.core.errors import UsageError

Link = tuple[Mapping[str, Any], str, Any]  # holds while table[key] is that object
_SCALARS = frozenset({bool, int, float, str, type(None)})


class Node:
    """A leaf or branch with behaviour of its own."""

    def get(self) -> Any:
        raise NotImplementedError

    def tags(self) -> Collection[str]:
        """In the form that `names.squashed` gives."""
        return ()


@dataclass
class Entry(Node):
    """A leaf that is computed, typed or read-only."""

    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None
    kind: Any = None  # a type annotation that written values must meet
    labels: Callable[[], Collection[str]] = tuple
    clock: str | None = None  # "step" or "epoch", for a value that the loop renews itself

    @classmethod
    def constant(cls, value: Any) -> "Entry":
        return cls(lambda: value)

    @classmethod
    def attribute(cls, owner: object, name: str, kind: Any = None, clock: str | None = None) -> "Entry":
        """An attribute, writable if it has a `kind`."""
        write = None if kind is None else lambda value: setattr(owner, name, value)
        return cls(lambda: getattr(owner, name), write, kind, clock=clock)

    def get(self) -> Any:
        return self.read()

    def tags(self) -> Collection[str]:
        return self.labels()

    def checked(self, path: str, value: Any) -> tuple[Callable[[Any], None], Any]:
        """What writes the value, and the value as it would be written."""
        if self.write is None:
            raise UsageError(f"{path} is read-only")
        if self.kind is None:
            return self.write, value
        from trainer.core.arguments import validated  # pydantic is slow to import

        return self.write, validated(path, value, self.kind)

    def set(self, path: str, value: Any) -> None:
        write, value = self.checked(path, value)
        write(value)


class Branch(Node):
    """A live view of an object's parts."""

    def names(self) -> Iterable[str]:
        raise NotImplementedError

    def child(self, name: str) -> tuple[Node, Link | None] | None:
        """The part of that name, and what must hold for it to stay so: None if that is unknown."""
        raise NotImplementedError

    def table(self) -> dict[str, Any] | None:
        """The dict in which children are added and removed, if they can be."""
        return None


class Item(Entry):
    """A plain value in a dict."""

    def __init__(self, table: dict[str, Any], key: str) -> None:
        super().__init__(lambda: table[key], lambda value: table.__setitem__(key, value))
        self.table, self.key = table, key


class Table(Branch):
    """A dict of values, dicts and nodes."""

    def __init__(self, items: dict[str, Any]) -> None:
        self.items = items

    def get(self) -> Any:
        if not any(isinstance(item, Node) for item in self.items.values()):
            return self.items
        values = {}
        for name, item in self.items.items():
            try:
                values[name] = item.get() if isinstance(item, Node) else item
            except KeyError:  # not there yet
                continue
        return values

    def names(self) -> Iterable[str]:
        return [name for name in self.items if isinstance(name, str)]

    def child(self, name: str) -> tuple[Node, Link | None] | None:
        if name not in self.items:
            return None
        item = self.items[name]
        if isinstance(item, Node):
            return item, (self.items, name, item)
        if isinstance(item, dict) and all(isinstance(key, str) for key in _first(item)):
            return Table(item), (self.items, name, item)
        return Item(self.items, name), None

    def table(self) -> dict[str, Any]:
        return self.items


def _first(table: dict[Any, Any]) -> Iterable[Any]:
    return [next(iter(table))] if table else []


def is_plain(value: object) -> bool:
    """Whether JSON and TOML can hold `value`: a scalar, or a short list of them."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return len(value) <= 1000 and (_SCALARS.issuperset(map(type, value)) or all(map(is_plain, value)))
    return value is None or isinstance(value, bool | int | float | str)


def kind_like(value: object) -> Any:
    """The type of a setting that has no annotation."""
    if isinstance(value, bool | str):
        return type(value)
    if isinstance(value, int | float):
        return int | float
    if isinstance(value, tuple | list):
        return tuple if isinstance(value, tuple) else list
    return None
