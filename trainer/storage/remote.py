"""Keeps a local copy of a folder that lies at an fsspec address, such as s3://bucket/run.

Each address has a place in the user's cache, which holds the copy and a record of the files that both sides have.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from trainer.core.errors import TrainerError, UsageError
from trainer.core.log import logger
from trainer.core.paths import is_url, local_path
from trainer.storage.atomic import PARTIAL, atomic_write, write_text
from trainer.storage.leases import LEASE
from trainer.storage.locks import Lock, is_held

WRITER = ".writer"  # At the address, it names the copy that may write there.
_RECORD = ".record.json"
_ORIGIN = "origin.json"
_FOLLOW_SECONDS = 10
_CREDENTIALS = re.compile(r"://[^/]*:[^/]*@|\?")
_STAMP_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "hooktrainer"


def is_mirrored(name: str) -> bool:
    """Returns False for the files that concern only the processes of one machine."""
    parts = PurePosixPath(name).parts
    return not any(each in ("control", WRITER) or each.endswith((".lock", PARTIAL, LEASE)) for each in parts)


def remote_stamp(info: dict[str, Any]) -> str:
    return str([str(info.get(name)) for name in _STAMP_FIELDS])


def local_stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


class RemoteFolder:
    """An address, and its local copy in `folder`."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.home = _cache_folder() / hashlib.sha256(address.encode()).hexdigest()[:16]
        self.folder = self.home / (re.sub(r"[^\w.-]", "_", address.rpartition("/")[2]).lstrip(".") or "run")

    @classmethod
    def of(cls, folder: Path) -> "RemoteFolder | None":
        """Returns the remote folder of which that is the copy, if any."""
        folder = folder.resolve()
        if folder.parent.parent != _cache_folder():
            return None
        with suppress(OSError, ValueError, KeyError):
            found = cls(json.loads((folder.parent / _RECORD).read_bytes())["address"])
            return found if found.folder == folder else None
        return None

    @contextmanager
    def connected(self, error_class: type[TrainerError] = UsageError) -> Iterator[tuple[Any, str]]:
        """Yields the file system and the folder's path in it. It turns their errors into ours."""
        import fsspec

        try:
            system, root = fsspec.url_to_fs(self.address, use_listings_cache=False)
            yield system, root.rstrip("/")
        except TrainerError:
            raise
        except Exception as error:  # Each kind of store has errors of its own.
            reason = re.sub(r"\?\S+", "", f"{type(error).__name__}: {error}")  # A query may hold a signature.
            raise error_class(f"cannot use {self.address} ({reason[:300]})") from None

    @contextmanager
    def record(self) -> Iterator[dict[str, Any]]:
        """Yields the record, which no other process uses meanwhile. Its `files` have a remote and a local stamp."""
        self.home.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = Lock(self.home / ".record.lock")
        lock.acquire()
        try:
            record: dict[str, Any] = {"address": self.address, "files": {}}
            with suppress(OSError, ValueError):
                record = json.loads((self.home / _RECORD).read_bytes())
            try:
                yield record
            finally:
                self.save(record)
        finally:
            lock.release()

    def save(self, record: dict[str, Any]) -> None:
        write_text(self.home / _RECORD, json.dumps(record))

    def local_files(self) -> dict[str, list[int]]:
        found = {}
        for path in self.folder.rglob("*"):
            with suppress(FileNotFoundError):
                if path.is_file() and is_mirrored(name := path.relative_to(self.folder).as_posix()):
                    found[name] = local_stamp(path.stat())
        return found

    def _remote_files(self, system: Any, root: str) -> dict[str, str]:
        found = {}
        for path, info in system.find(root, detail=True).items():
            name = path.removeprefix(root + "/")
            is_inside = name != path and not {"", ".", ".."} & set(name.split("/")) and "\\" not in name
            if is_inside and info["type"] == "file" and is_mirrored(name):
                found[name] = remote_stamp(info)
        return found

    def pull(self, is_model: bool = False) -> None:
        """Brings the copy up to date. For a model, it leaves out the checkpoints of a run that has ended."""
        if is_held(self.folder / ".lock", shared=True):  # This machine trains into it, and so is ahead.
            return
        with self.connected() as (system, root), self.record() as record:
            remote = self._remote_files(system, root)
            if remote and not is_model and not any(PurePosixPath(name).name == _ORIGIN for name in remote):
                raise UsageError(f"{self.address} holds files that are not a run's; choose a new or empty folder")
            known = record["files"]
            local = self.local_files()
            is_unchanged = remote == {name: stamps[0] for name, stamps in known.items()}
            if is_unchanged and _ORIGIN in local and record.get("is_ahead"):  # A killed run has not sent it all.
                return
            unsent = [name for name in local if known.get(name, [0, 0])[1] != local[name]]
            if record.get("is_ahead") and _ORIGIN in local and any(each.endswith(".safetensors") for each in unsent):
                if not remote:  # This is the only copy, and a resume sends all of it.
                    known.clear()
                    return
                self._keep_aside()
            record["is_ahead"] = False
            for name in (local.keys() | known.keys()) - remote.keys():
                known.pop(name, None)
                (self.folder / name).unlink(missing_ok=True)
            for name, stamp in remote.items():
                if known.get(name) == [stamp, local.get(name)]:
                    continue
                known.pop(name, None)
                if is_model and _is_only_for_training(name, remote):
                    (self.folder / name).unlink(missing_ok=True)
                    continue
                with suppress(_FileGoneError, FileNotFoundError):  # A live run has pruned it.
                    self._download(system, f"{root}/{name}", self.folder / name)
                    known[name] = [stamp, local_stamp((self.folder / name).stat())]
            for path in sorted(self.folder.rglob("*"), reverse=True) if not remote else ():
                (Path.rmdir if path.is_dir() else Path.unlink)(path)

    def _keep_aside(self) -> None:
        aside = tempfile.mkdtemp(prefix="unsent-", dir=self.home)
        shutil.copytree(self.folder, aside, dirs_exist_ok=True)
        logger.warning(f"{self.address} has been changed elsewhere; what this machine had not sent is now in {aside}")

    @staticmethod
    def _download(system: Any, source: str, target: Path) -> None:
        with atomic_write(target) as partial:
            try:
                system.get_file(source, str(partial))
            except FileNotFoundError:
                raise _FileGoneError(source) from None

    def pull_file(self) -> None:
        """Does the same for an address of one file."""
        with self.connected() as (system, root), self.record() as record:
            stamp = remote_stamp(system.info(root))
            if not (self.folder.is_file() and record.get("file") == stamp):
                self._download(system, root, self.folder)
                record["file"] = stamp


class _FileGoneError(Exception):
    """A listed file has been deleted. It is no `OSError`, which `atomic_write` would take for a full disk."""


def _is_only_for_training(name: str, remote: dict[str, str]) -> bool:
    run, _, rest = f"/{name}".rpartition("/checkpoints/")
    has_ended = all(f"{run}/{each}"[1:] in remote for each in ("summary.json", "model.safetensors"))
    return "past" in name.split("/")[:-1] or (rest != f"/{name}" and has_ended)


def _checked_address(text: str, name: str) -> str:
    address = re.sub(r"^(\w+):/(?!/)", r"\1:///" if text.startswith("file:") else r"\1://", text).rstrip("/")
    if _CREDENTIALS.search(address):
        raise UsageError(
            f"{name} is an address with a password or a query in it, which would be shown and saved; leave that out, "
            "and give it in the store's own environment variables, or in fsspec's, such as FSSPEC_SFTP_PASSWORD"
        )
    if "://" not in address:  # fsspec would take what is left of `s3://` for a local folder.
        raise UsageError(f"{name} is the address {text}, which names no folder; give one such as s3://bucket/run")
    return address


def fetched_path(given: object, name: str = "the path", is_model: bool = False) -> Path:
    """Returns a local path as it is. For an address, it updates the local copy and returns that."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not (isinstance(text, str) and is_url(text)):
        return local_path(given, name)
    remote = RemoteFolder(_checked_address(text, name))
    with remote.connected() as (system, root):
        is_file = system.isfile(root)
        # A run's own file may need others of the run, as a checkpoint does its frozen weights.
        parents = [root.rsplit("/", depth)[0] for depth in (1, 2) if is_file and root.count("/") >= depth]
        run = next((each for each in parents if _is_there(system, f"{each}/{_ORIGIN}")), None)
    if run is not None:
        inside = root.removeprefix(run)
        remote = RemoteFolder(remote.address.removesuffix(inside))
        remote.pull(is_model and "/" not in inside[1:])
        return remote.folder / inside[1:]
    if is_file:
        remote.pull_file()
    else:
        remote.pull(is_model)
    return remote.folder


def follow_addresses(folders: Iterable[Path]) -> None:
    """Keeps those of the folders that are copies up to date, for as long as the process lives."""

    def follow(remote: RemoteFolder) -> None:
        while True:
            time.sleep(_FOLLOW_SECONDS)
            with suppress(TrainerError):  # The store may come back.
                remote.pull()

    for remote in filter(None, map(RemoteFolder.of, folders)):
        threading.Thread(target=follow, args=(remote,), daemon=True).start()


def _is_there(system: Any, path: str) -> bool:
    with suppress(OSError, ValueError):  # The user may be allowed to read only the one file.
        return bool(system.isfile(path))
    return False
