"""Commands to a live run, as JSON files in its folder. Neither end needs torch.

A request's file is renamed by the run that takes it, or removed by the asker that withdraws it, so exactly one of the
two happens. The asker holds a lock while it waits, and a request whose asker has died is dropped.
"""

import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.core.errors import RunError, UsageError
from trainer.storage.experiments import STOP, runs_in
from trainer.storage.folders import is_alive, is_run, kind_of
from trainer.storage.locks import Lock, is_held

Reply = dict[str, Any]  # the `step`, and either `values` or an `error`, which is the run's own fault if it `failed`

_FOLDER = "control"
_MOST_BYTES = 1 << 20
_SUFFIXES = (".request", ".taken", ".reply", ".draft", ".waiting")
_NAME = re.compile(r"\d{16,}-\w+")
_CHANGES_NOTHING = ("get", "status", "browse", "hooks", "diagnostics")
_ENDED = {
    "error": "the run ended while it was carrying out this command; `trainer get` shows what it had saved",
    "failed": True,
}


def _post(path: Path, message: Any) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(message, default=str))
    draft.replace(path)


def _remove(path: Path) -> None:
    """Removes all the files of one request."""
    for suffix in _SUFFIXES:
        with suppress(OSError):
            path.with_suffix(suffix).unlink()


def open_channel(run: Path) -> None:
    """Clears up after an earlier process. An asker that is still waiting gets its answer from this one."""
    try:
        (run / _FOLDER).mkdir(exist_ok=True)
        own = [path for path in (run / _FOLDER).iterdir() if path.suffix in _SUFFIXES and _NAME.fullmatch(path.stem)]
        for path in own:
            if not is_held(path.with_suffix(".waiting")):
                _remove(path)
            elif path.suffix == ".taken" and not path.with_suffix(".reply").exists():
                _post(path.with_suffix(".reply"), _ENDED)
    except OSError as error:
        raise UsageError(f"cannot take commands in {run / _FOLDER}: {error.strerror}; move that away") from None


def close_channel(run: Path) -> None:
    with suppress(OSError):  # not empty while a reply is on its way
        (run / _FOLDER).rmdir()


def is_listening(run: Path) -> bool:
    """Of a run that is alive."""
    return (run / _FOLDER).is_dir()


def requests(run: Path) -> Iterator[tuple[Any, Callable[[Reply], None]]]:
    """Each waiting request, oldest first, with the function that answers it."""
    try:
        names = sorted(name for name in os.listdir(run / _FOLDER) if name.endswith(".request"))
    except OSError:
        return
    for path in (run / _FOLDER / name for name in names):
        if not _NAME.fullmatch(path.stem):
            continue
        try:
            if path.with_suffix(".waiting").exists() and not is_held(path.with_suffix(".waiting")):
                _remove(path)
                continue
            taken = path.rename(path.with_suffix(".taken"))
        except OSError:  # it has been withdrawn
            continue
        request = None
        with suppress(OSError, ValueError, RecursionError), taken.open("rb") as file:
            request = json.loads(file.read(_MOST_BYTES))

        def answer(reply: Reply, taken: Path = taken) -> None:
            with suppress(OSError):
                taken.write_text(json.dumps(reply, default=str))  # a full disk still has this file's block
                taken.replace(taken.with_suffix(".reply"))

        yield request, answer


def _withdraw(path: Path) -> bool:
    """Returns False if the run has taken the request already."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    return True


def ask(
    run: Path, request: Any, on_slow: Callable[[], None] = lambda: None, is_wanted: Callable[[], bool] = lambda: True
) -> Reply | None:
    """Returns the run's reply, or None if it is not alive and never took the request.

    It waits as long as the run lives. If the request stops being wanted before the run takes it, it is withdrawn.
    """
    if not is_run(run):
        raise UsageError(f"{run} is not a run folder; give one such as runs/001")
    if kind_of(run):
        return _ask_experiment(run, request)
    path = run / _FOLDER / f"{time.time_ns()}-{secrets.token_hex(4)}.request"
    reply, waiting = path.with_suffix(".reply"), Lock(path.with_suffix(".waiting"))
    slow_at, is_posted, rest = time.monotonic() + 2, False, 0.01
    try:
        while True:
            was_alive = is_alive(run)
            if reply.exists():
                return dict(json.loads(reply.read_text()))
            if not was_alive:
                return _ENDED if is_posted and not _withdraw(path) and request[0] not in _CHANGES_NOTHING else None
            if not is_wanted() and (not is_posted or _withdraw(path)):
                return {"error": "the command was withdrawn before the run took it, so nothing was changed"}
            if not is_posted:
                is_posted = _post_request(path, request, waiting)
            if time.monotonic() > slow_at:
                slow_at, rest = float("inf"), 0.1
                on_slow()
            time.sleep(rest)
    except KeyboardInterrupt:
        if is_posted and not _withdraw(path) and request[0] not in _CHANGES_NOTHING:
            raise RunError("the run had already taken the command, and is carrying it out") from None
        raise
    except OSError as error:
        raise RunError(f"cannot reach the run in {run}: {error.strerror}") from None
    finally:
        _withdraw_quietly(path, waiting)


def _post_request(path: Path, request: Any, waiting: Lock) -> bool:
    """Returns False while the run is still starting."""
    try:
        waiting.acquire()
        _post(path, request)
    except FileNotFoundError:
        waiting.release()
        return False
    return True


def _withdraw_quietly(path: Path, waiting: Lock) -> None:
    with suppress(OSError):
        path.unlink()
    waiting.release()
    _remove(path)
    if not is_alive(path.parent.parent):  # the run could not remove the folder while this waited in it
        close_channel(path.parent.parent)


def _ask_experiment(folder: Path, request: Any) -> Reply | None:
    if request[0] == "get" or not is_alive(folder):
        return None
    if request[0] == "stop":
        (folder / STOP).touch()
    living = [run for run in runs_in(folder) if is_alive(run)]
    if request[0] != "stop":
        raise UsageError(f"{folder} holds several runs; name one" + "".join(f", such as {run}" for run in living[:1]))
    with ThreadPoolExecutor(max(1, len(living))) as pool:  # each answers only once it has saved
        replies = [reply for reply in pool.map(lambda run: ask(run, request), living) if reply]
    failed = (reply for reply in replies if "error" in reply)
    return next(failed, {"step": max((reply.get("step", 0) for reply in replies), default=0)})
