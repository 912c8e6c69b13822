"""Locks on files, which end with their process however that ends."""

import errno
import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import portalocker
from portalocker import LockFlags

from trainer.storage.leases import Lease, living_leases, take_lease

_UNSUPPORTED_ERRORS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_held: dict["Lock", IO[bytes] | Lease] = {}


def _try_lock(file: IO[Any], wait: bool, shared: bool) -> bool | None:
    """Returns whether it got the lock, or None if the file system has no locks."""
    flags = LockFlags.SHARED if shared else LockFlags.EXCLUSIVE
    try:
        portalocker.lock(file, flags if wait else flags | LockFlags.NON_BLOCKING)
    except portalocker.AlreadyLocked:
        return False
    except portalocker.LockException as error:
        if getattr(error.__cause__, "errno", None) in _UNSUPPORTED_ERRORS:
            return None
        raise OSError(0, f"cannot lock it ({error.__cause__})") from error
    return True


class Lock:
    """A lock on a file. Where the file system has no locks, it takes a lease."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def acquire(self, wait: bool = True, shared: bool = False) -> bool:
        """Takes the lock, and returns whether it did. Only without `wait` can that fail."""
        with ExitStack() as stack:
            file = stack.enter_context(self.path.open("a+b"))
            is_taken = _try_lock(file, wait, shared)
            if is_taken:
                _held[self] = file
                stack.pop_all()
        if is_taken is None and (lease := take_lease(self.path, wait, shared)):
            _held[self] = lease
            return True
        return bool(is_taken)

    def release(self) -> None:
        if held := _held.pop(self, None):
            held.close()


def is_held(path: Path, shared: bool = False) -> bool:
    """Returns whether a file is locked, by taking the lock for an instant. With `shared`, a shared lock counts too."""
    try:
        with path.open("r+b" if shared else "rb") as file:
            is_taken = _try_lock(file, wait=False, shared=not shared)
    except FileNotFoundError:
        return False
    return bool(living_leases(path, shared)) if is_taken is None else not is_taken


def _drop_inherited() -> None:
    """Releases a forked child's locks, so that a loader's process does not keep a killed run looking alive."""
    for lock in list(_held):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)
