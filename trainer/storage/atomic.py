"""Writes files atomically, so that each is replaced whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from trainer.core.errors import SaveError, UsageError

PARTIAL = ".partial"


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows syncs only files, and only those that are open for writing.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _partial_path(path: Path) -> Iterator[Path]:
    """Yields a hidden path beside `path`, which is renamed over it if the block succeeds, and else removed."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        sync(partial)
        os.replace(partial, path)
        sync(path.parent)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SaveError(f"cannot write {path}: {reason}; earlier files are as they were") from error
    finally:
        with suppress(OSError):
            if partial.is_dir():
                shutil.rmtree(partial)
            else:
                partial.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a file beside `path` to write, which is then synced and renamed over it."""
    with _partial_path(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # This follows the umask, which some writers ignore.
        yield partial
        with suppress(OSError):  # Some mounts give all files one mode, and refuse to change it.
            partial.chmod(mode)


@contextmanager
def atomic_write_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which is then synced and renamed to `path`. It raises if `path` holds any file."""
    if path.is_file() or any(path.glob("*")):
        raise UsageError(f"{path} already exists; choose a new folder")
    with _partial_path(path) as partial:
        partial.mkdir()
        yield partial
        for file in partial.rglob("*"):
            sync(file)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")
