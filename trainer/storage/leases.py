"""Stands in for a lock on a file system that has none, such as Lustre without `flock` or NFS without `lockd`.

A lease is an empty file beside the locked one, whose name says which process holds it. On that process's host it ends
with the process. From other hosts, it has ended once its holder has not touched it for a minute.
"""

import glob
import os
import secrets
import socket
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

LEASE = ".lease"
_TOUCH_SECONDS = 10
_STALE_SECONDS = 60


def _host() -> str:
    """Returns an id for this host and PID namespace, since containers may share a host name but not their PIDs."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    identity = f"{socket.gethostname()} {namespace}"
    return f"{zlib.crc32(identity.encode()):08x}"


class Lease:
    """This process's lease on a file, from its construction until `close`."""

    def __init__(self, path: Path, shared: bool) -> None:
        self._pid = os.getpid()
        self._is_closed = threading.Event()
        holder = f"{_host()}-{self._pid}-{secrets.token_hex(4)}-{'shared' if shared else 'sole'}"
        self.file = path.with_name(f"{path.name}.{holder}{LEASE}")
        self.file.touch()

    def keep_alive(self) -> None:
        while not self._is_closed.wait(_TOUCH_SECONDS):
            with suppress(OSError):
                os.utime(self.file)

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child leaves its parent's lease alone.
            self._is_closed.set()
            self.file.unlink(missing_ok=True)


def _is_living(file: Path) -> bool:
    """Returns whether the process that holds a lease still exists."""
    host, pid, *_ = file.stem.rpartition(".")[2].split("-")
    try:
        touched = file.stat().st_mtime
        if host != _host():
            return time.time() - touched < _STALE_SECONDS
        process = psutil.Process(int(pid))
        is_pid_reused = process.create_time() > touched + _STALE_SECONDS
        return process.status() != psutil.STATUS_ZOMBIE and not is_pid_reused
    except (FileNotFoundError, psutil.NoSuchProcess):
        return False


def living_leases(path: Path, shared_too: bool) -> list[Path]:
    """Returns the leases on `path`, and removes those whose holders have died."""
    found = []
    for file in path.parent.glob(f"{glob.escape(path.name)}.*-*-*-*{LEASE}"):
        if not _is_living(file):
            with suppress(OSError):
                file.unlink()
        elif shared_too or file.stem.endswith("sole"):
            found.append(file)
    return found


def take_lease(path: Path, wait: bool, shared: bool) -> Lease | None:
    """Returns a lease on `path`. If another process has one, it waits for that to end, or else returns None."""
    while True:
        # The file is made before looking for others, so of two processes that try at once, one sees the other.
        lease = Lease(path, shared)
        if not set(living_leases(path, shared_too=not shared)) - {lease.file}:
            threading.Thread(target=lease.keep_alive, daemon=True).start()
            return lease
        lease.close()
        if not wait:
            return None
        time.sleep((1 + secrets.randbelow(50)) / 1000)
