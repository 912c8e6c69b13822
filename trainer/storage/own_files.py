"""Tells a run's own files from others that lie in its folder, so that only its own are replaced or deleted."""

import itertools
import os
import re
import shutil
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.storage.atomic import PARTIAL, atomic_write
from trainer.storage.headers import FROZEN, PAST, header_of

_WRITTEN_IN_PLACE = ("log.txt", "metrics.jsonl", "steps.bin", "journal.jsonl", "journal.log")
_LEFTOVER = re.compile(rf"\..+\.\d+{re.escape(PARTIAL)}")


def is_leftover(path: Path) -> bool:
    """Returns whether a path is the partial file that a killed save left behind."""
    return _LEFTOVER.fullmatch(path.name) is not None and not path.is_dir()


def remove_leftovers(run: Path) -> None:
    for folder in (run, run / "checkpoints", run / "checkpoints" / FROZEN, run / PAST):
        for path in filter(is_leftover, folder.glob(".*")):
            path.unlink(missing_ok=True)


def refuse_links(run: Path, *names: str) -> None:
    """Raises if a file that the run writes in place is a symbolic link, since writing would change its target."""
    for path in (run / name for name in (*_WRITTEN_IN_PLACE, *names)):
        if path.is_symlink():
            raise UsageError(f"{path} is a link, and the run would write to {os.readlink(path)}; put a copy there")


def separate_hard_links(run: Path) -> None:
    """Gives the run its own copy of each file that it writes in place and shares with a backup, as from `cp -al`."""
    for path in (run / name for name in _WRITTEN_IN_PLACE):
        if path.is_file() and path.stat().st_nlink > 1:
            with atomic_write(path) as partial:
                shutil.copyfile(path, partial)


def signature_of(path: Path) -> dict[str, Any] | None:
    """Returns what all the models and checkpoints of one run have in common, or None for any other kind of file."""
    try:
        header = header_of(path) if path.is_file() and not path.is_symlink() else None
    except UsageError:
        return None
    if header is None:
        return None
    return {
        "seed": header.get("seed"),
        "input_shape": header.get("input_shape"),
        "layers": list(header.get("tags") or ()),
    }


def move_aside(path: Path, suffix: str) -> Path:
    """Renames a file by adding `suffix`, and a number if that name is taken. It returns the new path."""
    names = (path.with_name(f"{path.name}{suffix}{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def move_foreign_file_aside(path: Path) -> None:
    """Renames the file at `path` if it is not a model of ours, so that a checkpoint does not overwrite it."""
    if path.is_file() and not path.is_symlink() and signature_of(path) is None:
        logger.info(f"{path} is not this run's, and is now {move_aside(path, '.other').name}")
