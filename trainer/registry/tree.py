"""The registry: look-ups, writes and pattern searches on a live tree."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, overload

from trainer.core.errors import UnknownKeyError, UsageError
from trainer.core.names import canonical_spelling, listed
from trainer.registry.formatting import describe_value, format_value, plain_values
from trainer.registry.nodes import Branch, DictBranch, DictEntry, Entry, Link, RegistryNode, is_plain, kind_like
from trainer.registry.patterns import parse
from trainer.registry.search import MAX_DEPTH, find_nodes, no_match_error
from trainer.registry.typed_key import Key

if TYPE_CHECKING:
    import torch

OPEN_NAMESPACES = ("shared", "scores")  # where a run's hooks can make new keys
_BRANCHING = (RegistryNode, dict)
_ABSENT = object()
_T = TypeVar("_T")
# The links to a path's node, the node, its dict and key if it is a plain value, and the path. Look-ups unpack a plain
# tuple faster than a named one.
_Route = tuple[tuple[Link, ...], Any, Any, str, str]


class Registry:
    """A tree of live values, addressed by dotted paths and by patterns.

    >>> registry = Registry({"a": {"b": 1, "c": 2}})
    >>> registry["a.b"] += 4
    >>> registry.select("a.*")
    {'a.b': 5, 'a.c': 2}

    With `open_under`, new keys can be made only below those top-level names.
    """

    def __init__(self, tree: dict[str, Any] | None = None, *, open_under: Collection[str] | None = None) -> None:
        self._root = DictBranch({} if tree is None else tree)
        self._open_under = open_under
        self._routes: dict[str, _Route] = {}  # the cache of look-ups, by path
        self._listeners: list[Callable[[str], None]] = []
        for key in [key for key in self._root.names() if "." in key]:
            self[key] = self._root.items.pop(key)

    @classmethod
    def of(cls, *objects: "torch.nn.Module | torch.optim.Optimizer") -> "Registry":
        """Returns a live view of a module under `layers`, an optimizer under `optimizer`, or both."""
        import torch  # It is imported here, since commands that only read a run's folder do without it.

        from trainer.registry.learning_rates import LearningRates
        from trainer.registry.optimizers import Clipping, optimizer_entries
        from trainer.registry.views import ModuleView, unwrap_module

        tree: dict[str, Any] = {"shared": {}, "scores": {}}
        for item in objects:
            if isinstance(item, torch.nn.Module):
                tree |= {"layers": ModuleView(unwrap_module(item)), "network": {"self": Entry.constant(item)}}
            elif isinstance(item, torch.optim.Optimizer):
                tree["optimizer"] = optimizer_entries(item, LearningRates(item), Clipping())
            else:
                raise UsageError(f"expected a module or an optimizer, not {type(item).__name__}")
        return cls(tree, open_under=OPEN_NAMESPACES)

    @overload
    def __getitem__(self, path: Key[_T]) -> _T: ...
    @overload
    def __getitem__(self, path: str) -> Any: ...
    def __getitem__(self, path: Any) -> Any:
        # This repeats `_find_cached` without its call, because hooks look up several keys in every step.
        try:
            links, node, table, key, _ = self._routes[path]
            for holder, name, child in links:
                if holder[name] is not child:
                    break
            else:
                if table is None:
                    return node.read() if type(node) is Entry else node.get()
                value = table[key]
                if not isinstance(value, _BRANCHING):
                    return value
        except KeyError:
            pass
        return self._find(path)[0].get()

    @overload
    def __setitem__(self, path: Key[_T], value: _T) -> None: ...
    @overload
    def __setitem__(self, path: str, value: Any) -> None: ...
    def __setitem__(self, path: Any, value: Any) -> None:
        try:
            node, path = self._find_cached(path) or self._find(path)
        except UnknownKeyError as missing:
            self._create(path, value, missing)
        else:
            self._write(path, node, value)
        self._notify(path)

    def __delitem__(self, path: str) -> None:
        path = self._find(path)[1]
        del self._parent_table(path)[path.rpartition(".")[2]]
        self._notify(path)

    def __contains__(self, path: str) -> bool:
        return self.get(path, _ABSENT) is not _ABSENT

    def __iter__(self) -> Iterator[str]:
        return iter(self.select("**"))

    def __repr__(self) -> str:
        return f"<Registry of {listed(self._root.names(), 16)}>"

    def get(self, path: str, default: Any = None) -> Any:
        try:
            return self[path]
        except UnknownKeyError:
            return default

    def select(self, pattern: str | Sequence[str]) -> dict[str, Any]:
        """Returns every match of one pattern or several by its path, depth first, in insertion order."""
        found = {}
        is_single = isinstance(pattern, str) or not isinstance(pattern, Sequence)
        texts: Sequence[Any] = [pattern] if is_single else pattern
        for text in texts:
            for path, node in self._nodes(text):
                try:
                    found[path] = node.get()
                except UnknownKeyError:  # The entry has no value yet.
                    continue
        return found

    def plain(self, pattern: str | Sequence[str]) -> dict[str, Any]:
        """Returns the matches that JSON can hold: numbers, text and short lists. NaN and infinity become None."""
        return plain_values(self.select(pattern))

    def describe(self, pattern: str | Sequence[str], *, bins: int = 0) -> dict[str, Any]:
        """Returns every match as JSON can hold it: a tensor as its shape and statistics, and an object as its type.

        With `bins`, a tensor also has a histogram.
        """
        return {path: describe_value(value, bins) for path, value in self.select(pattern).items()}

    def format(self, pattern: str | Sequence[str]) -> dict[str, str]:
        """Returns every match as a short text, for a log line."""
        return {path: format_value(value) for path, value in self.select(pattern).items()}

    def assign(self, pattern: str, value: Any) -> list[str]:
        """Sets every match and returns the paths. A refusal leaves all of them as they were."""
        return self.update({pattern: value})

    def update(self, values: Mapping[str, Any], *, keep_types: bool = False) -> list[str]:
        """Sets every match of several patterns and returns the paths. A refusal leaves all of them as they were.

        With `keep_types`, a value under `shared` or `scores` must stay the kind of plain value that it is.
        """
        replaced: list[tuple[str, Any]] = []
        try:
            for pattern, value in values.items():
                if not (found := self._nodes(pattern)):
                    raise self.no_match(pattern)
                for path, node in found:
                    old = self.get(path)
                    if keep_types and path.startswith(OPEN_NAMESPACES):
                        _check_same_kind(path, old, value)
                    if hasattr(old, "detach"):  # A tensor is written in place.
                        old = old.detach().clone()
                    self._write(path, node, value)
                    replaced.append((path, old))
                    self._notify(path)
        except UsageError:
            for path, old in reversed(replaced):
                with suppress(UsageError):
                    self[path] = old
            raise
        return [path for path, _ in replaced]

    def check(self, values: Mapping[str, Any]) -> None:
        """Refuses the keys and types that `update` would, and changes nothing."""
        for pattern, value in values.items():
            if not (found := self._nodes(pattern)):
                raise self.no_match(pattern)
            for path, node in found:
                if not isinstance(node, Entry):
                    raise UsageError(f"{path} cannot be replaced; set the entries under it")
                node.checked(path, value)

    def declare(self, path: str, value: Any, kind: Any = None, *, read_only: bool = False) -> None:
        """Adds an entry that takes only values of `kind`, which is a type annotation, or that is `read_only`."""
        cell = DictEntry({"": None}, "")
        Entry(cell.read, cell.write, kind).set(path, value)
        self[path] = Entry(cell.read, None if read_only else cell.write, kind)

    def tags(self, path: str) -> frozenset[str]:
        return frozenset(self._find(path)[0].tags())

    def subscribe(self, listener: Callable[[str], None]) -> Callable[[], None]:
        """Calls `listener(path)` after each write or removal, until the result is called."""
        self._listeners.append(listener)
        return lambda: self._listeners.remove(listener)

    def no_match(self, pattern: str) -> UnknownKeyError:
        """Returns the error for a pattern that matches nothing, which suggests the nearest names."""
        return no_match_error(self._root, pattern)

    def _notify(self, path: str) -> None:
        for listener in self._listeners:
            listener(path)

    def _find_cached(self, path: str) -> tuple[RegistryNode, str] | None:
        """Returns what `_find` would, if the path's route is cached and still valid."""
        links, node, table, key, canonical = self._routes.get(path, ((), None, None, "", ""))
        for holder, name, child in links:
            if holder.get(name, _ABSENT) is not child:
                return None
        if node is None or (table is not None and isinstance(table.get(key, {}), _BRANCHING)):
            return None
        return node, canonical

    def _find(self, path: str) -> tuple[RegistryNode, str]:
        """Returns the one node at `path` and its path in our spelling, and caches the route to it."""
        if not parse(path).is_literal:
            matches = self._nodes(path)
            if len(matches) == 1:
                return matches[0][1], matches[0][0]
            if not matches:
                raise UnknownKeyError(_LazyMessage(self, path))
            names = listed(name for name, _ in matches)
            raise UsageError(f"{path} matches {names}; use select() or assign() for several")
        node: RegistryNode = self._root
        links = []
        canonical = []
        for name in path.split("."):
            found = None
            if isinstance(node, Branch):
                found = node.child(name)
                if found is None:
                    name = canonical_spelling(name)
                    found = node.child(name)
            if found is None:
                raise UnknownKeyError(_LazyMessage(self, path))
            node = found[0]
            links.append(found[1])
            canonical.append(name)
        table, key = (node.table, node.key) if isinstance(node, DictEntry) else (None, "")
        needed = links if table is None else links[:-1]
        # Another spelling is not remembered, because the absent name may appear.
        if ".".join(canonical) == path and all(needed):
            if len(self._routes) > 100_000:
                self._routes.clear()
            self._routes[path] = (tuple(filter(None, needed)), node, table, key, path)
        return node, ".".join(canonical)

    def _nodes(self, pattern: str) -> list[tuple[str, RegistryNode]]:
        return find_nodes(self._root, pattern)

    def _write(self, path: str, node: RegistryNode, value: Any) -> None:
        if isinstance(node, Entry) and not isinstance(value, RegistryNode):
            node.set(path, value)
        elif isinstance(node, DictBranch | Entry):
            self._parent_table(path)[path.rpartition(".")[2]] = value
        else:
            raise UsageError(f"{path} cannot be replaced; set the entries under it")

    def _parent_table(self, path: str) -> dict[str, Any]:
        """Returns the dict that holds `path`, and raises if that key may not be replaced or removed."""
        head = path.rpartition(".")[0]
        parent = self._find(head)[0] if head else self._root
        table = parent.table() if isinstance(parent, Branch) else None
        if table is None or not self._is_open(path):
            raise UsageError(f"{path} cannot be replaced or removed")
        return table

    def _is_open(self, path: str) -> bool:
        top, dot, _ = path.partition(".")
        return self._open_under is None or (top in self._open_under and bool(dot))

    def _create(self, path: str, value: Any, missing: UnknownKeyError) -> None:
        """Adds a new key with the groups above it. `missing` is the error to raise if that is not allowed."""
        if not parse(path).is_literal:
            raise missing from None
        if not self._is_open(path):
            places = " and ".join(f"{name}." for name in self._open_under or ())
            raise UnknownKeyError(f"{missing} (new keys go under {places})") from None
        *parents, last = path.split(".")
        if len(parents) >= MAX_DEPTH:
            raise UsageError(f"{path[:60]}… is nested over {MAX_DEPTH} deep; use a flatter name") from None
        table = self._root.items
        for depth, name in enumerate(parents):
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                holder = ".".join(parents[: depth + 1])
                raise UsageError(f"cannot make {path}: {holder} is a value, not a group") from None
        table[last] = value


class _LazyMessage:
    """An error's text, which is worked out only when it is read. Most such errors are caught by `get` and `in`."""

    def __init__(self, registry: Registry, path: str) -> None:
        self._registry = registry
        self._path = path

    def __str__(self) -> str:
        return str(self._registry.no_match(self._path))

    __repr__ = __str__


def _check_same_kind(path: str, old: Any, new: Any) -> None:
    """Raises unless `old` is a plain value, and `new` is of the same kind."""
    if not is_plain(old):
        raise UsageError(f"{path} is a {type(old).__name__}, which a command cannot replace")
    Entry(lambda: old, lambda _: None, kind_like(old)).set(path, new)


def nodes_of(registry: Registry, pattern: str) -> dict[str, RegistryNode]:
    """Returns the nodes that match, by path, for code that needs to know more of an entry than its value."""
    return dict(registry._nodes(pattern))
