"""Run folders: numbering them, and letting one process at a time train into each."""

import itertools
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.storage.atomic import PARTIAL
from trainer.storage.locks import Lock, is_held

ORIGIN = "origin.json"
LOCK = ".lock"
_KINDS = {None: "a single run", "folds": "folds", "sweep": "a sweep"}
_LEFTOVERS = (f".*{PARTIAL}", ".tmp??????")  # of a killed save: ours, and the safetensors library's


def _numbered(root: Path) -> list[Path]:
    folders = [path for path in root.glob("*") if path.name.isdecimal()]
    return sorted(folders, key=lambda path: int(path.name))


def new_run(root: Path) -> Path:
    """Makes the next numbered folder."""
    while True:
        last = _numbered(root)[-1:]
        path = root / f"{int(last[0].name) + 1 if last else 1:03d}"
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"cannot make {path}: {error.strerror}; choose a folder with --out") from None
        return path


def origin_of(run: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((run / ORIGIN).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def origin_for(run: Path, config: Path) -> dict[str, str]:
    """Three ways to know a config again: where it is, where it is from the run, and what it holds."""
    relative = os.path.relpath(config, run.resolve())
    return {"config": str(config), "relative": relative, "checksum": f"{zlib.crc32(config.read_bytes()):08x}"}


def newest_run(root: Path, config: Path, kind: str | None = None) -> Path | None:
    """The run that `config` made, also if the project, the config or the run has been moved or renamed since."""
    if config.name == "config.toml" and is_run(config.parent):
        return config.parent
    named = sorted((path.parent for path in root.glob(f"*/{ORIGIN}")), key=lambda run: (run / ORIGIN).stat().st_mtime)
    origins = {run: origin_of(run) for run in reversed([*named, *_numbered(root)])}
    homes = {
        run: [Path(origin["config"]), *([(run / origin["relative"]).resolve()] if origin.get("relative") else [])]
        for run, origin in origins.items()
        if isinstance(origin.get("config"), str) and origin.get("kind") == kind
    }
    if own := [run for run, places in homes.items() if config in places]:
        return own[0]
    lost = [run for run, places in homes.items() if not any(map(Path.exists, places))]
    checksum = origin_for(root, config)["checksum"]
    alike = [run for run in lost if origins[run].get("checksum") == checksum]
    alike += [run for run in lost if homes[run][0].name == config.name]
    if alike:
        logger.warning(f"{alike[0]} was made from {homes[alike[0]][0]}, which is gone; taking {config} to be that")
    return next(iter(alike), None)


def is_run(path: Path) -> bool:
    return any((path / name).exists() for name in (LOCK, ORIGIN))


def kind_of(folder: Path) -> str | None:
    """For a folder of several runs, "folds" or "sweep"."""
    return origin_of(folder).get("kind")


def is_alive(run: Path) -> bool:
    return is_held(run / LOCK, shared=kind_of(run) == "sweep")


def set_aside(run: Path) -> None:
    """An earlier run makes way, under the next free name of run.1, run.2 and so on."""
    if is_run(run) and not is_alive(run):
        run = run.resolve()
        names = (run.with_name(f"{run.name}.{number}") for number in itertools.count(1))
        logger.info(f"the earlier run in {run} is now in {run.rename(next(n for n in names if not n.exists()))}")


def _lock(path: Path, shared: bool) -> Lock:
    lock = Lock(path / LOCK)
    for _ in range(20):  # `is_alive` holds it for an instant
        if lock.acquire(wait=False, shared=shared):
            return lock
        time.sleep(0.02)
    raise UsageError(f"another process is training into {path}; end it with: trainer stop {path}")


@contextmanager
def claimed(path: Path, continues: bool, has_started: Callable[[], bool], kind: str | None = None) -> Iterator[None]:
    """Holds the folder, which only a sweep's workers share. One that was empty is removed if nothing starts in it."""
    is_shared = kind == "sweep"
    try:
        path.mkdir(parents=True, exist_ok=True)
        was_empty = not any(path.iterdir())
        if not was_empty and not is_run(path):
            raise UsageError(f"{path} holds files that are not a run's; choose a new or empty folder")
        lock = _lock(path, is_shared)
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}; choose another run folder") from None
    try:
        if not was_empty and not continues:
            raise UsageError(f"{path} holds an earlier run; resume it (--resume, resume=True), or choose another")
        if (path / ORIGIN).exists() and (found := kind_of(path)) != kind:
            raise UsageError(f"{path} holds {_KINDS.get(found, found)}, not {_KINDS[kind]}; choose another folder")
        if not os.access(path, os.W_OK):
            raise UsageError(f"cannot write to {path}; choose another run folder")
        for leftover in [file for name in _LEFTOVERS * (not kind) for file in path.glob(f"**/{name}")]:
            if leftover.is_file():
                leftover.unlink()
        yield
    except BaseException:
        if was_empty and not has_started():
            shutil.rmtree(path, ignore_errors=True)
        raise
    finally:
        lock.release()
