"""Replaces a file whole or not at all."""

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
    if os.name == "nt" and path.is_dir():  # Windows syncs only files, and only those that are open for writing
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):  # which some file systems cannot
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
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
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file beside `path` to write, which is then synced and renamed over it."""
    with _beside(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # from the umask, which some writers ignore
        yield partial
        with suppress(OSError):  # Some mounts give all files one mode, and refuse to change it.
            partial.chmod(mode)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """The same for a folder of files, which never takes the place of one that holds any."""
    if path.is_file() or any(path.glob("*")):
        raise UsageError(f"{path} already exists; choose a new folder")
    with _beside(path) as partial:
        partial.mkdir()
        yield partial
        for file in partial.rglob("*"):
            sync(file)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
