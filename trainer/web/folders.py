"""The run folders that a page shows. The page reads their files only through these classes."""

import itertools
import json
import os
import threading
import tomllib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from trainer.core.errors import UsageError
from trainer.core.text import printable
from trainer.storage.experiments import SUMMARY
from trainer.storage.folders import ORIGIN, is_run
from trainer.storage.run_journal import JOURNAL, Event, read_journal
from trainer.storage.step_log import STEPS, StepRecords, no_steps, read_steps
from trainer.web.history import History

if TYPE_CHECKING:
    from trainer.storage.trials import Trial, TrialReader

Json = dict[str, Any]
_SEARCH_SECONDS = 2


class Folder:
    """A run, or a folder of folds or trials. Its readers notice when their files are replaced."""

    def __init__(self, path: Path, name: str, root: Path, parent: "Folder | None") -> None:
        self.path = path
        self.name = name
        self.parent = parent
        self._root = root
        self.children: list[Folder] = []
        self.origin: Json = {}  # Each search for folders reads it again.
        self._history: History | None = None
        self._trial_reader: TrialReader | None = None

    def holds(self, path: Path) -> bool:
        """True if `path` is inside the folder that the user gave, even after following links."""
        with suppress(OSError, RuntimeError):  # Links may form a loop.
            return path.resolve().is_relative_to(self._root)
        return False

    def file(self, name: str) -> Path | None:
        """Returns the path of one of its files, or None if that is missing or is a link that leads outside."""
        path = self.path / name
        return path if path.is_file() and self.holds(path) else None

    def json(self, name: str) -> Json:
        """Returns the content of a JSON file, or an empty dict if it is missing or damaged."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            if path := self.file(name):
                return dict(json.loads(path.read_bytes(), parse_constant=lambda _: None))
        return {}

    def toml(self, name: str) -> Json:
        with suppress(OSError, ValueError, RecursionError):
            if path := self.file(name):
                return tomllib.loads(path.read_text(encoding="utf-8"))
        return {}

    @property
    def kind(self) -> str:
        return self.origin["kind"] if self.origin.get("kind") in ("sweep", "folds") else "run"

    @property
    def top(self) -> "Folder":
        """The outermost experiment that it is in, or else the folder itself."""
        return self.parent.top if self.parent else self

    def version(self) -> str:
        """Returns a text that changes whenever a file directly in the folder does."""
        stamps = []
        with suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.name != "control" and not entry.name.startswith("."):  # Asking a run changes those.
                        status = entry.stat(follow_symlinks=False)
                        stamps.append((entry.name, status.st_ino, status.st_size, status.st_mtime_ns))
        return f"{zlib.crc32(repr(sorted(stamps)).encode()):08x}"

    def history(self) -> History:
        """Returns the run's metrics, after reading any that are new."""
        if not (path := self.file("metrics.jsonl")):
            return History(self.path)  # This one stays empty, since it is never updated.
        self._history = history = self._history or History(path)
        history.update()
        return history

    def events(self) -> list[Event]:
        return read_journal(self.path) if self.file(JOURNAL) else []

    def steps(self) -> StepRecords:
        return read_steps(self.path) if self.file(STEPS) else no_steps()

    def trials(self) -> list["Trial"]:
        from trainer.storage import trials  # Optuna is slow to import.

        if not (path := self.file(trials.JOURNAL)):
            return []
        self._trial_reader = self._trial_reader or trials.TrialReader(path)
        return self._trial_reader.trials()

    def folds(self) -> list["Folder"]:
        return [each for each in self.children if each.path.name.startswith("fold-")]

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

    def __init__(self, paths: Sequence[Path], may_wait: bool = False) -> None:
        """Raises if a path holds no runs. With `may_wait`, it may also be missing or empty, since a run may come."""
        self._names: dict[Path, Path] = {}  # by which the page knows each path
        self._found: dict[str, Folder] = {}
        self._searched_at = -float("inf")
        self._lock = threading.Lock()
        for path in sorted(dict.fromkeys(paths), key=_leaves_working_folder):
            is_unused = not path.exists() or (path.is_dir() and not any(path.iterdir()))
            if not (is_run(path) or _runs_in(path) or (may_wait and is_unused)):
                raise UsageError(f"{path} is not a run folder and holds none; give one such as runs/001")
            self._names[path] = self._short_name(path)
        self._names = {path: self._names[path] for path in paths}

    def _short_name(self, path: Path) -> Path:
        """Names a path that leaves the working folder by as few of its last parts as tell it from the others."""
        if not _leaves_working_folder(path):
            return path
        parts = Path(os.path.abspath(path)).parts[1:]
        tails = [Path(*parts[-count:]) for count in range(1, len(parts) + 1)]
        choices = itertools.chain(tails[:2], (Path(f"{path.name} ({number})") for number in itertools.count(2)))
        taken = {name.parts[:1] for name in self._names.values()}
        return next(name for name in choices if name.parts[:1] not in taken)

    def add(self, path: Path) -> None:
        """Shows one more run, unless it lies in a folder that is shown already."""
        with self._lock:
            if not any(path.parent.resolve() == each.resolve() for each in self._names):
                self._names[path] = self._short_name(path)

    def awaited(self) -> list[str]:
        """Returns the names of the paths that were given."""
        return [_as_text(name) for name in self._names.values()]

    def all(self, is_fresh: bool = False) -> dict[str, Folder]:
        """Returns the folders by name. Unless they must be fresh, the last search serves for a few seconds."""
        with self._lock:
            if is_fresh or not self._found or monotonic() > self._searched_at + _SEARCH_SECONDS:
                found: dict[str, Folder] = {}
                for path in self._names:
                    self._visit([path] if is_run(path) else _runs_in(path), path, None, found)
                self._found = found
                self._searched_at = monotonic()
            return self._found

    def _visit(self, paths: list[Path], top: Path, parent: Folder | None, found: dict[str, Folder]) -> list[Folder]:
        """Adds the folders at `paths`, and all inside them, to `found`. Returns those at `paths`."""
        visited = []
        for path in paths:
            name = _as_text(self._names[top] / path.relative_to(top))
            folder = self._found.get(name) or Folder(path, name, top.resolve(), parent)
            is_cycle = parent is not None and path.is_symlink() and parent.path.resolve().is_relative_to(path.resolve())
            if name not in found and not is_cycle and (name in self._found or folder.holds(path)):
                visited.append(found.setdefault(name, folder))
                folder.parent = parent
                folder.origin = folder.json(ORIGIN)
                folder.children = [] if folder.kind == "run" else self._visit(_runs_in(path), top, folder, found)
        return visited

    def name_of(self, path: Path) -> str | None:
        """Returns the name of the folder at that path, if it is among them."""
        return next(
            (
                name
                for name, each in self.all().items()
                if each.path.name == path.name and each.path.resolve() == path.resolve()
            ),
            None,
        )

    def __getitem__(self, name: str) -> Folder:
        if (folder := self.all().get(name)) is None:
            raise UsageError(f"{name} is not among this page's runs; it may have been moved or deleted")
        return folder


def _leaves_working_folder(path: Path) -> bool:
    return path.is_absolute() or ".." in path.parts


def _as_text(path: Path) -> str:
    return printable(str(path).encode(errors="replace").decode())


def _runs_in(folder: Path) -> list[Path]:
    """Returns the runs directly inside a folder, in the order of their numbers."""
    with suppress(OSError):
        runs = [path for path in folder.iterdir() if path.name[0] != "." and is_run(path)]
        return sorted(runs, key=lambda path: (path.name.rstrip("0123456789"), len(path.name), path.name))
    return []
