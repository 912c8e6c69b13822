"""Sends a run's folder to its address while the run goes on.

Whenever the uploads are cut off, the address holds a folder that a killed run could have left: each file is whole,
the logs reach at least as far as the checkpoints, and `summary.json` is there only once all else is.
"""

import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from trainer.core.errors import SaveError
from trainer.core.log import logger
from trainer.storage.atomic import PARTIAL
from trainer.storage.remote import WRITER, RemoteFolder, local_stamp, remote_stamp

_POLL_SECONDS = 0.5
_LOG_SECONDS = 10.0  # between two uploads that have no new checkpoint
_LAST_ATTEMPTS = 3
_RETRY_SECONDS = 2.0
_WHOLE_OR_ABSENT = {"s3", "gs", "gcs", "abfs", "az", "oss", "memory"}  # These stores never show a part of a file.
_WEIGHTS = (".safetensors", ".ckpt")  # They are never changed in place.
_STEP = re.compile(r"-(\d{9,})(?:\.model)?\.safetensors$")


class TakenOverError(SaveError):
    """Another machine has resumed the run."""


def _rank(name: str) -> tuple[int, int]:
    """Returns a file's place in the order of uploads."""
    if name.endswith("origin.json"):  # Without it, the address would look like someone else's folder.
        return -1, name.count("/")
    if name.endswith("summary.json"):
        return 4, -name.count("/")
    if found := _STEP.search(name):
        return 2, -int(found[1])
    return (0, 0) if not name.endswith(_WEIGHTS) else (1, 0) if "frozen/" in name else (3, 0)


def _is_superseded(name: str, local: dict[str, Any]) -> bool:
    """Returns whether a deleted file must stay at the address until its successor is there."""
    if not name.endswith(_WEIGHTS):
        return False
    run = name.rpartition("checkpoints/")[0]
    newest = max(
        (int(found[1]) for each in local if each.startswith(run) and (found := _STEP.search(each))), default=-1
    )
    return not (step := _STEP.search(name)) or int(step[1]) <= newest


def upload(remote: RemoteFolder) -> None:
    """Makes the address hold what the local folder holds now."""
    with remote.connected(SaveError) as (system, root), remote.record() as record:
        known = record["files"]
        local = remote.local_files()
        if "origin.json" not in local:
            raise SaveError(f"{remote.folder} has been deleted, so {remote.address} is left as it is")
        changed = [name for name, stamp in local.items() if known.get(name, [0, 0])[1] != stamp]
        deleted = sorted(known.keys() - local.keys())
        if not changed and not deleted:
            return
        if system.isfile(f"{root}/{WRITER}") and system.cat_file(f"{root}/{WRITER}").decode() != record["writer"]:
            raise TakenOverError(f"another process has resumed {remote.address}, so this one sends nothing more there")

        def delete(name: str) -> None:
            with suppress(FileNotFoundError):
                system.rm_file(f"{root}/{name}")
            del known[name]

        with tempfile.TemporaryDirectory(dir=remote.home, prefix=".sending-") as scratch:
            # The checkpoints have been listed by now, so the copies of the logs reach as far as those.
            staged = _stage(remote.folder, sorted(changed, key=_rank), Path(scratch))
            is_complete = len(staged) == len(changed)
            outdated = [each for each in changed if each in known and each.endswith("summary.json")]
            for name in outdated + [each for each in deleted if not _is_superseded(each, local)]:
                delete(name)
            for name, (path, stamp) in staged.items():
                _put(system, path, f"{root}/{name}")
                known[name] = [remote_stamp(system.info(f"{root}/{name}")), stamp]
                remote.save(record)
            for name in [each for each in deleted if each in known and is_complete]:
                delete(name)


def _stage(folder: Path, names: list[str], scratch: Path) -> dict[str, tuple[Path, list[int]]]:
    """Returns a copy of each file that is still there, which the run cannot change meanwhile, with its stamp."""
    staged = {}
    for number, name in enumerate(names):
        copy = scratch / str(number)
        with suppress(FileNotFoundError):
            stamp = local_stamp((folder / name).stat())
            with suppress(OSError):
                if name.endswith(_WEIGHTS):
                    os.link(folder / name, copy)
            if not copy.exists():
                shutil.copyfile(folder / name, copy)
            staged[name] = (copy, stamp)
    return staged


def _put(system: Any, source: Path, target: str) -> None:
    protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
    if protocols & _WHOLE_OR_ABSENT:
        return system.put_file(str(source), target)  # type: ignore[no-any-return]
    system.makedirs(target.rpartition("/")[0], exist_ok=True)
    system.put_file(str(source), target + PARTIAL)
    system.mv(target + PARTIAL, target)


def upload_all(remote: RemoteFolder) -> None:
    """Uploads, and tries again a few times before it raises."""
    for attempts_left in reversed(range(_LAST_ATTEMPTS)):
        try:
            return upload(remote)
        except SaveError as error:
            if attempts_left and not isinstance(error, TakenOverError):
                sleep(_RETRY_SECONDS)
                continue
            error.args += (f"The run is whole in {remote.folder}. Resume it on this machine to send the rest",)
            raise


def _claim(remote: RemoteFolder) -> None:
    """Shows before step 1 that the address can be written, and makes any earlier writer stop."""
    with remote.connected() as (system, root), remote.record() as record:
        record["is_ahead"] = True
        record.setdefault("writer", secrets.token_hex(8))
        for leftover in remote.home.glob(".sending-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            (token := Path(scratch) / WRITER).write_text(record["writer"])
            _put(system, token, f"{root}/{WRITER}")


def _keep_uploading(remote: RemoteFolder, has_started: Callable[[], bool], has_ended: threading.Event) -> None:
    sent: object = None
    due = 0.0
    is_failing = False
    while not has_ended.wait(_POLL_SECONDS):
        weights = {name: stamp for name, stamp in remote.local_files().items() if name.endswith(_WEIGHTS)}
        if not has_started() or (monotonic() < due and (weights == sent or is_failing)):
            continue
        try:
            upload(remote)
        except SaveError as error:
            if not is_failing:
                logger.error(f"{error}; the run goes on in {remote.folder}")
            is_failing = True
        else:
            is_failing = False
            sent = weights
        due = monotonic() + _LOG_SECONDS


@contextmanager
def uploading(folder: Path, has_started: Callable[[], bool]) -> Iterator[None]:
    """If the folder is the copy of a remote one, it is uploaded from a thread inside the block, and wholly after it."""
    if (remote := RemoteFolder.of(folder)) is None:
        yield
        return
    _claim(remote)
    logger.info(f"the run's folder is mirrored to {remote.address}")
    has_ended = threading.Event()
    thread = threading.Thread(target=_keep_uploading, args=(remote, has_started, has_ended), daemon=True)
    thread.start()
    try:
        yield
    except Exception:
        has_ended.set()
        try:
            if has_started():
                upload(remote)
        except SaveError as error:
            logger.error(str(error))
        raise
    finally:
        has_ended.set()
    thread.join()
    if has_started():
        upload_all(remote)
