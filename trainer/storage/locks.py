"""Locks on files, which end with their process however that ends."""

import os
from pathlib import Path
from typing import IO, Any

import portalocker
from portalocker import LockFlags

_held: dict["Lock", IO[bytes]] = {}


def _take(file: IO[Any], wait: bool, shared: bool) -> bool:
    flags = LockFlags.SHARED if shared else LockFlags.EXCLUSIVE
    try:
        portalocker.lock(file, flags if wait else flags | LockFlags.NON_BLOCKING)
    except portalocker.AlreadyLocked:
        return False
    except portalocker.LockException as error:
        raise OSError(0, f"its file system has no working locks ({error.__cause__})") from error
    return True


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path

    def acquire(self, wait: bool = True, shared: bool = False) -> bool:
        file = self.path.open("a+b")
        try:
            if _take(file, wait, shared):
                _held[self] = file
        finally:
            if self not in _held:
                file.close()
        return _held.get(self) is file

    def release(self) -> None:
        if file := _held.pop(self, None):
            file.close()


def is_held(path: Path, shared: bool = False) -> bool:
    """It takes the lock for an instant to find out. With `shared`, a shared one counts too."""
    try:
        with path.open("r+b" if shared else "rb") as file:
            return not _take(file, wait=False, shared=not shared)
    except FileNotFoundError:
        return False


def _drop_inherited() -> None:
    """A loader's forked process must not keep a killed run looking alive."""
    for lock in list(_held):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)
