"""Makes and recognises run folders, and lets one process at a time train into each."""

import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.core.errors import SaveError, UsageError
from trainer.core.log import logger
from trainer.storage.headers import FORMAT, MODEL
from trainer.storage.leases import LEASE
from trainer.storage.locks import Lock, is_held
from trainer.storage.own_files import is_leftover, refuse_links, remove_leftovers, separate_hard_links
from trainer.storage.remote import RemoteFolder
from trainer.storage.uploads import uploading

ORIGIN = "origin.json"
LOCK = ".lock"
_KIND_NAMES = {None: "a single run", "folds": "folds", "sweep": "a sweep"}
_FILES_BEFORE_STEP_1 = (LOCK, ORIGIN, "log.txt", "control", ".journal.lock")


def _numbered_runs(root: Path) -> list[Path]:
    folders = [path for path in root.glob("*") if path.name.isdecimal()]
    return sorted(folders, key=lambda path: int(path.name))


def new_run(root: Path) -> Path:
    """Makes the next numbered folder."""
    while True:
        last_number = max((int(run.name) for run in _numbered_runs(root)), default=0)
        path = root / f"{last_number + 1:03d}"
        try:
            path.mkdir(parents=True)
        except FileExistsError:  # Another process has just taken that number.
            continue
        except OSError as error:
            raise UsageError(f"cannot make {path}: {error.strerror}; choose a folder with --out") from None
        return path


def origin_of(run: Path) -> dict[str, Any]:
    """Returns the content of a run's origin.json, which is empty if that is missing or damaged."""
    try:
        return dict(json.loads((run / ORIGIN).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def runs_newest_first(root: Path) -> list[Path]:
    """Returns the numbered runs in `root`, and then those that have been given a name."""
    named = sorted((path.parent for path in root.glob(f"*/{ORIGIN}")), key=lambda run: (run / ORIGIN).stat().st_mtime)
    return list(dict.fromkeys(reversed([*named, *_numbered_runs(root)])))


def is_run(path: Path) -> bool:
    """Returns whether a folder is a run's. Other programs have files called .lock and origin.json too."""
    origin = origin_of(path)
    if isinstance(origin.get("format"), int) and "config" in origin:
        return True
    if not os.path.lexists(path / LOCK):
        return False
    has_results = (path / "metrics.jsonl").exists() and any((path / name).exists() for name in (MODEL, "checkpoints"))
    return has_results or all(
        each.name in _FILES_BEFORE_STEP_1 or is_leftover(each) or each.suffix == LEASE for each in path.glob("*")
    )


def kind_of(folder: Path) -> str | None:
    """Returns "folds" or "sweep" for a folder of several runs, and None for any other."""
    return origin_of(folder).get("kind")


def is_alive(run: Path) -> bool:
    """Returns whether a process is training into the folder."""
    return is_held(run / LOCK, shared=kind_of(run) == "sweep")


def move_run_aside(run: Path) -> None:
    """Renames the folder of an ended run to the next free name of run.1, run.2 and so on, and leaves an empty one."""
    if is_run(run) and not is_alive(run) and not RemoteFolder.of(run):
        run = run.resolve()
        names = (run.with_name(f"{run.name}.{number}") for number in itertools.count(1))
        aside = run.rename(next(name for name in names if not os.path.lexists(name)))
        run.mkdir()  # A link may lead here.
        logger.info(f"the earlier run in {run} is now in {aside}")


def _lock_folder(path: Path, shared: bool) -> Lock:
    lock = Lock(path / LOCK)
    for _ in range(20):  # `is_alive` may be holding it for an instant.
        if lock.acquire(wait=False, shared=shared):
            return lock
        time.sleep(0.02)
    raise UsageError(f"another process is training into {path}; end it with: trainer stop {path}")


def _mark_as_run(path: Path, kind: str | None) -> None:
    """Writes a first origin.json, so that `is_run` holds whatever the hooks' setup writes into the folder."""
    with suppress(FileExistsError), (path / ORIGIN).open("x") as file:  # Another worker of a sweep may be first.
        json.dump({"format": FORMAT, "config": None} | ({"kind": kind} if kind else {}), file)


def _refuse_shared_checkpoints(path: Path) -> None:
    owner = (path / "checkpoints").resolve().parent
    if owner != path.resolve() and is_run(owner):
        raise UsageError(
            f"{path / 'checkpoints'} is a link into the run {owner}, whose files would go; put a copy there"
        )


def _empty(path: Path) -> None:
    """Removes everything in a folder except its lock."""
    for each in path.iterdir():
        if each.name == LOCK or each.suffix == LEASE:
            continue
        if each.is_dir() and not each.is_symlink():
            shutil.rmtree(each)
        else:
            each.unlink()


def _prepare_folder(path: Path, kind: str | None, was_empty: bool) -> None:
    """Makes a locked folder ready to be written, or raises if it cannot hold a run of this kind."""
    found = kind_of(path)
    if origin_of(path) and found != kind:
        raise UsageError(
            f"{path} holds {_KIND_NAMES.get(found, found)}, not {_KIND_NAMES[kind]}; choose another folder"
        )
    if not os.access(path, os.W_OK):
        raise UsageError(f"cannot write to {path}; choose another run folder")
    _refuse_shared_checkpoints(path)
    try:
        if was_empty:
            _mark_as_run(path, kind)
        separate_hard_links(path)
        if not kind:
            remove_leftovers(path)
    except OSError as error:
        raise SaveError(f"cannot write to {path}: {error.strerror}") from error


@contextmanager
def claim_folder(
    path: Path, continues: bool, has_started: Callable[[], bool], kind: str | None = None
) -> Iterator[None]:
    """Locks a run's folder inside the block. Only the workers of a sweep can share one.

    It raises if the folder holds a run already, unless this one `continues` it. If the block fails before the run
    `has_started`, a folder that was new or empty is left as it was.
    """
    is_shared = kind == "sweep"
    try:
        is_new = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        was_empty = not any(path.iterdir())
        if not was_empty and not is_run(path):
            raise UsageError(f"{path} holds files that are not a run's; choose a new or empty folder")
        refuse_links(path, LOCK)
        lock = _lock_folder(path, is_shared)
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}; choose another run folder") from None
    try:
        if not was_empty and not continues:
            place = getattr(RemoteFolder.of(path), "address", path)
            raise UsageError(f"{place} holds an earlier run; resume it (--resume, resume=True), or choose another")
        _prepare_folder(path, kind, was_empty)
        with uploading(path, has_started):
            yield
    except BaseException:
        if was_empty and not has_started():
            with suppress(OSError):
                _empty(path)
                lock.release()  # Windows deletes no file that is open.
                (path / LOCK).unlink()
                if is_new:
                    path.rmdir()
        raise
    finally:
        lock.release()
