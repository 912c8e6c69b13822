"""Run folders: numbering them, and letting one process at a time train into each."""

import fcntl
import itertools
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.storage.atomic import PARTIAL

ORIGIN = "origin.json"
_LOCK = ".lock"
_LEFTOVERS = (f".*{PARTIAL}", ".tmp??????")  # of a killed save: ours, and the safetensors library's
_held: set[int] = set()


def _drop_inherited_locks() -> None:
    """A loader's forked process must not keep a killed run looking alive."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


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


def newest_run(root: Path, config: Path) -> Path | None:
    """The run that `config` made, also if the project, the config or the run has been moved or renamed since."""
    if config.name == "config.toml" and is_run(config.parent):
        return config.parent
    named = sorted((path.parent for path in root.glob(f"*/{ORIGIN}")), key=lambda run: (run / ORIGIN).stat().st_mtime)
    origins = {run: origin_of(run) for run in reversed([*named, *_numbered(root)])}
    homes = {
        run: [Path(origin["config"]), *([(run / origin["relative"]).resolve()] if origin.get("relative") else [])]
        for run, origin in origins.items()
        if isinstance(origin.get("config"), str)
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
    return any((path / name).exists() for name in (_LOCK, ORIGIN))


def is_alive(run: Path) -> bool:
    try:
        with (run / _LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def set_aside(run: Path) -> None:
    """An earlier run makes way, under the next free name of run.1, run.2 and so on."""
    if is_run(run) and not is_alive(run):
        run = run.resolve()
        names = (run.with_name(f"{run.name}.{number}") for number in itertools.count(1))
        logger.info(f"the earlier run in {run} is now in {run.rename(next(n for n in names if not n.exists()))}")


def _lock(path: Path) -> int:
    descriptor = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    for _ in range(20):  # `is_alive` holds it for an instant
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(0.02)
    os.close(descriptor)
    raise UsageError(f"another process is training into {path}; end it with: trainer stop {path}")


@contextmanager
def claimed(path: Path, continues: bool, has_started: Callable[[], bool]) -> Iterator[None]:
    """Holds the folder. One that was empty is removed if the run fails before it starts."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        was_empty = not any(path.iterdir())
        if not was_empty and not is_run(path):
            raise UsageError(f"{path} holds files that are not a run's; choose a new or empty folder")
        _held.add(descriptor := _lock(path))
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}; choose another run folder") from None
    try:
        if not was_empty and not continues:
            raise UsageError(f"{path} holds an earlier run; resume it (--resume, resume=True), or choose another")
        if not os.access(path, os.W_OK):
            raise UsageError(f"cannot write to {path}; choose another run folder")
        for leftover in [file for name in _LEFTOVERS for file in path.glob(f"**/{name}") if file.is_file()]:
            leftover.unlink()
        yield
    except BaseException:
        if was_empty and not has_started():
            shutil.rmtree(path, ignore_errors=True)
        raise
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)
