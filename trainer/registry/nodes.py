"""What the registry's tree is made of. A plain dict is a branch, and any other value a leaf."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.core.errors import UsageError

# A (table, key, value) that keeps a cached look-up valid for as long as `table[key] is value`.
Link = tuple[Mapping[str, Any], str, Any]
_SCALARS = frozenset({bool, int, float, str, type(None)})


class RegistryNode:
    """A leaf or branch with behaviour of its own."""

    def get(self) -> Any:
        raise NotImplementedError

    def tags(self) -> Collection[str]:
        """Returns the tags that a pattern can ask for, in lower case and without separators."""
        return ()


@dataclass
class Entry(RegistryNode):
    """A leaf that is computed, typed or read-only."""

    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None
    kind: Any = None  # a type annotation that written values must meet
    labels: Callable[[], Collection[str]] = tuple  # gives its tags
    clock: str | None = None  # "step" or "epoch", for a value that the loop renews itself

    @classmethod
    def constant(cls, value: Any) -> "Entry":
        return cls(lambda: value)

    @classmethod
    def attribute(cls, owner: object, name: str, kind: Any = None, clock: str | None = None) -> "Entry":
        """Returns an entry for an attribute of `owner`, which is writable if it has a `kind`."""
        write = None if kind is None else lambda value: setattr(owner, name, value)
        return cls(lambda: getattr(owner, name), write, kind, clock=clock)

    def get(self) -> Any:
        return self.read()

    def tags(self) -> Collection[str]:
        return self.labels()

    def checked(self, path: str, value: Any) -> tuple[Callable[[Any], None], Any]:
        """Returns the function that writes, and the value as it would be written. It raises if that is refused."""
        if self.write is None:
            raise UsageError(f"{path} is read-only")
        if self.kind is None:
            return self.write, value
        from trainer.core.arguments import validated  # It is imported here, as pydantic is slow to load.

        return self.write, validated(path, value, self.kind)

    def set(self, path: str, value: Any) -> None:
        write, value = self.checked(path, value)
        write(value)


class Branch(RegistryNode):
    """A live view of an object's parts."""

    def names(self) -> Iterable[str]:
        raise NotImplementedError

    def child(self, name: str) -> tuple[RegistryNode, Link | None] | None:
        """Returns the child of that name, if there is one, with the link that allows it to be cached, or None."""
        raise NotImplementedError

    def table(self) -> dict[str, Any] | None:
        """Returns the dict in which children are added and removed, or None if they cannot be."""
        return None


class DictEntry(Entry):
    """A plain value in a dict."""

    def __init__(self, table: dict[str, Any], key: str) -> None:
        super().__init__(lambda: table[key], lambda value: table.__setitem__(key, value))
        self.table = table
        self.key = key


class DictBranch(Branch):
    """A dict of values, dicts and nodes."""

    def __init__(self, items: dict[str, Any]) -> None:
        self.items = items

    def get(self) -> Any:
        if not any(isinstance(item, RegistryNode) for item in self.items.values()):
            return self.items
        values = {}
        for name, item in self.items.items():
            try:
                values[name] = item.get() if isinstance(item, RegistryNode) else item
            except KeyError:  # The entry has no value yet.
                continue
        return values

    def names(self) -> Iterable[str]:
        return [name for name in self.items if isinstance(name, str)]

    def child(self, name: str) -> tuple[RegistryNode, Link | None] | None:
        if name not in self.items:
            return None
        item = self.items[name]
        if isinstance(item, RegistryNode):
            return item, (self.items, name, item)
        # Only the first key is looked at, since a dict may be large. An empty one is a branch.
        if isinstance(item, dict) and isinstance(next(iter(item), ""), str):
            return DictBranch(item), (self.items, name, item)
        return DictEntry(self.items, name), None

    def table(self) -> dict[str, Any]:
        return self.items


def is_plain(value: object) -> bool:
    """Returns whether JSON and TOML can hold `value`, which is so for a scalar or a short list of them."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return len(value) <= 1000 and (_SCALARS.issuperset(map(type, value)) or all(map(is_plain, value)))
    return value is None or isinstance(value, bool | int | float | str)


def kind_like(value: object) -> Any:
    """Returns the type that a setting without an annotation must keep, or None if it may have any."""
    if isinstance(value, bool | str):
        return type(value)
    if isinstance(value, int | float):
        return int | float
    if isinstance(value, tuple | list):
        return tuple if isinstance(value, tuple) else list
    return None
