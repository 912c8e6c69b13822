"""The run folders that a page shows. The page reads their files only through these classes."""

import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.text import printable
from trainer.storage.experiments import SUMMARY
from trainer.storage.folders import ORIGIN, is_run
from trainer.web.history import History

_SEARCH_SECONDS = 2


class Folder:
    """A run, or a folder of folds or trials."""

    def __init__(self, path: Path, name: str, root: Path, parent: "Folder | None") -> None:
        self.path = path
        self.name = name
        self.parent = parent
        self._root = root
        self.children: list[Folder] = []
        self._history: History | None = None
        self._origin: dict[str, Any] = {}

    def holds(self, path: Path) -> bool:
        """True if `path` is inside the folder that the user gave, even after following links."""
        with suppress(OSError, RuntimeError):  # Links may form a loop.
            return path.resolve().is_relative_to(self._root)
        return False

    def file(self, name: str) -> Path | None:
        """Returns the path of one of its files, or None if that is missing or is a link that leads outside."""
        path = self.path / name
        return path if path.is_file() and self.holds(path) else None

    def json(self, name: str) -> dict[str, Any]:
        """Returns the content of a JSON file, or an empty dict if it is missing or damaged."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            if path := self.file(name):
                return dict(json.loads(path.read_bytes(), parse_constant=lambda _: None))
        return {}

    def toml(self, name: str) -> dict[str, Any]:
        with suppress(OSError, ValueError, RecursionError):
            if path := self.file(name):
                return tomllib.loads(path.read_text(encoding="utf-8"))
        return {}

    @property
    def kind(self) -> str:
        self._origin = self._origin or self.json(ORIGIN)
        return self._origin["kind"] if self._origin.get("kind") in ("sweep", "folds") else "run"

    def history(self) -> History:
        """Returns the run's metrics, after reading any that are new."""
        if not (path := self.file("metrics.jsonl")):
            return History(self.path)  # This one stays empty, since it is never updated.
        self._history = history = self._history or History(path)
        history.update()
        return history

    def best(self) -> "Folder | None":
        """Returns a sweep's best trial so far."""
        name = Path(str(self.json(SUMMARY).get("sweep.best.run"))).name
        return next((each for each in self.children if each.path.name == name), None)

    def runs(self) -> Iterator["Folder"]:
        """Yields the folder itself if it is a run, and otherwise all the runs inside it."""
        if self.kind == "run":
            yield self
        for child in self.children:
            yield from child.runs()


class Folders:
    """All the folders under some paths, each of which is a run, an experiment or a folder of those."""

    def __init__(self, paths: Sequence[Path], names: Mapping[Path, Path] | None = None) -> None:
        """Raises if a path holds no runs. `names` gives some of the paths another name on the page."""
        self._names = names or {}
        self._paths = list(dict.fromkeys(paths))
        self._found: dict[str, Folder] = {}
        self._searched_at = 0.0
        for path in self._paths:
            if not (is_run(path) or (path.is_dir() and any(map(is_run, path.iterdir())))):
                raise UsageError(f"{path} is not a run folder and holds none; give one such as runs/001")

    def all(self) -> dict[str, Folder]:
        """Returns the folders by name. It searches for new ones if the last search is a few seconds old."""
        if not self._found or monotonic() > self._searched_at + _SEARCH_SECONDS:
            found: dict[str, Folder] = {}
            for path in self._paths:
                self._visit([path] if is_run(path) else _runs_in(path), path, None, found)
            self._found = found
            self._searched_at = monotonic()
        return self._found

    def _visit(self, paths: list[Path], top: Path, parent: Folder | None, found: dict[str, Folder]) -> list[Folder]:
        """Adds the folders at `paths`, and all inside them, to `found`. Returns those at `paths`."""
        visited = []
        for path in paths:
            shown = self._names.get(top, top) / path.relative_to(top)
            name = printable(str(shown).encode(errors="replace").decode())
            folder = self._found.get(name) or Folder(path, name, top.resolve(), parent)
            is_cycle = parent is not None and path.is_symlink() and parent.path.resolve().is_relative_to(path.resolve())
            if name not in found and not is_cycle and (name in self._found or folder.holds(path)):
                visited.append(found.setdefault(name, folder))
                folder.children = [] if folder.kind == "run" else self._visit(_runs_in(path), top, folder, found)
        return visited

    def __getitem__(self, name: str) -> Folder:
        if (folder := self.all().get(name)) is None:
            raise UsageError(f"{name} is not among this page's runs; it may have been moved or deleted")
        return folder


def _runs_in(folder: Path) -> list[Path]:
    """Returns the runs directly inside a folder, in the order of their numbers."""
    with suppress(OSError):
        runs = [path for path in folder.iterdir() if path.name[0] != "." and is_run(path)]
        return sorted(runs, key=lambda path: (path.name.rstrip("0123456789"), len(path.name), path.name))
    return []
