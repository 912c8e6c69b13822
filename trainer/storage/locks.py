"""Locks on files, which end with their process however that ends."""

import fcntl
import os
from pathlib import Path

_held: set["Lock"] = set()


class Lock:
    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, -1

    def acquire(self, wait: bool = True, shared: bool = False) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self._descriptor = descriptor
        _held.add(self)
        return True

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)


def is_held(path: Path, shared: bool = False) -> bool:
    """It takes the lock for an instant to find out. With `shared`, a shared one counts too."""
    try:
        with path.open("r+" if shared else "r") as file:
            fcntl.flock(file, (fcntl.LOCK_EX if shared else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _drop_inherited() -> None:
    """A loader's forked process must not keep a killed run looking alive."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_drop_inherited)
