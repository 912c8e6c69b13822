"""Sends commands to a live run, as JSON files in its folder. Neither end needs torch.

A request's file is renamed by the run that takes it, or removed by the client that withdraws it, so exactly one of the
two happens. The client holds a lock while it waits, and a request whose client has died is dropped.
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

# A reply has the `step`, and either `values` or an `error`. With `failed`, the error is the run's and not the user's.
Reply = dict[str, Any]

_FOLDER = "control"
_MAX_REQUEST_BYTES = 1 << 20
_SUFFIXES = (".request", ".taken", ".reply", ".draft", ".waiting")
_REQUEST_NAME = re.compile(r"\d{16,}-\w+")
_READ_ONLY_COMMANDS = ("get", "status", "browse", "hooks", "diagnostics")
_RUN_ENDED = {
    "error": "the run ended while it was carrying out this command; `trainer get` shows what it had saved",
    "failed": True,
}


def _post(path: Path, message: Any) -> None:
    """Writes a message under another name first, so that the other end never reads half of it."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(message, default=str))
    draft.replace(path)


def _remove(path: Path) -> None:
    """Removes all the files of one request."""
    for suffix in _SUFFIXES:
        with suppress(OSError):
            path.with_suffix(suffix).unlink()


def open_channel(run: Path) -> None:
    """Makes the folder for commands, and clears up after an earlier process. A waiting client gets its answer."""
    try:
        (run / _FOLDER).mkdir(exist_ok=True)
        for path in list((run / _FOLDER).iterdir()):
            if path.suffix not in _SUFFIXES or not _REQUEST_NAME.fullmatch(path.stem):
                continue
            if not is_held(path.with_suffix(".waiting")):
                _remove(path)
            elif path.suffix == ".taken" and not path.with_suffix(".reply").exists():
                _post(path.with_suffix(".reply"), _RUN_ENDED)
    except OSError as error:
        raise UsageError(f"cannot take commands in {run / _FOLDER}: {error.strerror}; move that away") from None


def close_channel(run: Path) -> None:
    with suppress(OSError):  # The folder is not empty while a reply is on its way.
        (run / _FOLDER).rmdir()


def is_listening(run: Path) -> bool:
    """Returns whether a run that is alive takes commands."""
    return (run / _FOLDER).is_dir()


def requests(run: Path) -> Iterator[tuple[Any, Callable[[Reply], None]]]:
    """Yields each waiting request, oldest first, with the function that answers it."""
    try:
        names = sorted(name for name in os.listdir(run / _FOLDER) if name.endswith(".request"))
    except OSError:
        return
    for path in (run / _FOLDER / name for name in names):
        if not _REQUEST_NAME.fullmatch(path.stem):
            continue
        try:
            if path.with_suffix(".waiting").exists() and not is_held(path.with_suffix(".waiting")):
                _remove(path)
                continue
            taken = path.rename(path.with_suffix(".taken"))
        except OSError:  # The client has withdrawn it.
            continue
        request = None
        with suppress(OSError, ValueError, RecursionError), taken.open("rb") as file:
            request = json.loads(file.read(_MAX_REQUEST_BYTES))

        def answer(reply: Reply, taken: Path = taken) -> None:
            with suppress(OSError):
                taken.write_text(json.dumps(reply, default=str))  # Even a full disk has room in this file's block.
                taken.replace(taken.with_suffix(".reply"))

        yield request, answer


def _withdraw(path: Path) -> bool:
    """Removes a request, or returns False if the run has taken it already."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    return True


def ask(
    run: Path, request: Any, on_slow: Callable[[], None] = lambda: None, is_wanted: Callable[[], bool] = lambda: True
) -> Reply | None:
    """Sends a request, and returns the run's reply, or None if the run is not alive and never took it.

    It waits as long as the run lives. If the request stops being wanted before the run takes it, it is withdrawn.
    """
    if not is_run(run):
        raise UsageError(f"{run} is not a run folder; give one such as runs/001")
    if kind_of(run):
        return _ask_experiment(run, request)
    path = run / _FOLDER / f"{time.time_ns()}-{secrets.token_hex(4)}.request"
    reply = path.with_suffix(".reply")
    waiting = Lock(path.with_suffix(".waiting"))
    slow_at = time.monotonic() + 2
    poll_seconds = 0.01
    is_posted = False

    def is_too_late() -> bool:
        """Withdraws the request, and returns True if the run has already taken it and it changes something."""
        return is_posted and not _withdraw(path) and request[0] not in _READ_ONLY_COMMANDS

    try:
        while True:
            was_alive = is_alive(run)  # This is read first, since a run may reply and then end.
            if reply.exists():
                return dict(json.loads(reply.read_text()))
            if not was_alive:
                return _RUN_ENDED if is_too_late() else None
            if not is_wanted() and (not is_posted or _withdraw(path)):
                return {"error": "the command was withdrawn before the run took it, so nothing was changed"}
            if not is_posted:
                is_posted = _post_request(path, request, waiting)
            if time.monotonic() > slow_at:
                slow_at = float("inf")
                poll_seconds = 0.1
                on_slow()
            time.sleep(poll_seconds)
    except KeyboardInterrupt:
        if is_too_late():
            raise RunError("the run had already taken the command, and is carrying it out") from None
        raise
    except OSError as error:
        raise RunError(f"cannot reach the run in {run}: {error.strerror}") from None
    finally:
        _clean_up(path, waiting)


def _post_request(path: Path, request: Any, waiting: Lock) -> bool:
    """Posts a request, or returns False if the run is still starting and has no folder for it."""
    try:
        waiting.acquire()
        _post(path, request)
    except FileNotFoundError:
        waiting.release()
        return False
    return True


def _clean_up(path: Path, waiting: Lock) -> None:
    with suppress(OSError):
        path.unlink()
    waiting.release()
    _remove(path)
    if not is_alive(path.parent.parent):  # The run could not remove the folder while this request was in it.
        close_channel(path.parent.parent)


def _ask_experiment(folder: Path, request: Any) -> Reply | None:
    """Passes "stop" on to each live run of a sweep or of folds. Other commands must name a single run."""
    if request[0] == "get" or not is_alive(folder):
        return None
    if request[0] == "stop":
        (folder / STOP).touch()
    living = [run for run in runs_in(folder) if is_alive(run)]
    if request[0] != "stop":
        example = f", such as {living[0]}" if living else ""
        raise UsageError(f"{folder} holds several runs; name one{example}")
    with ThreadPoolExecutor(max(1, len(living))) as pool:  # Each answers only once it has saved.
        replies = [reply for reply in pool.map(lambda run: ask(run, request), living) if reply]
    for reply in replies:
        if "error" in reply:
            return reply
    return {"step": max((reply.get("step", 0) for reply in replies), default=0)}
