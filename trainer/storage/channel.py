"""Commands to a live run, as JSON files in its folder. Neither end needs torch."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.core.errors import RunError, UsageError
from trainer.storage.experiments import STOP, runs_in
from trainer.storage.folders import is_alive, is_run, kind_of

_FOLDER = "control"
_MOST_BYTES = 1 << 20


def _post(path: Path, message: Any) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(message, default=str))
    draft.replace(path)


def open_channel(run: Path) -> None:
    """Commands meant for an earlier process are dropped."""
    (run / _FOLDER).mkdir(exist_ok=True)
    for path in (run / _FOLDER).iterdir():
        path.unlink(missing_ok=True)


def close_channel(run: Path) -> None:
    with suppress(OSError):  # not empty while a reply is on its way
        (run / _FOLDER).rmdir()


def is_listening(run: Path) -> bool:
    """Of a run that is alive."""
    return (run / _FOLDER).is_dir()


def requests(run: Path) -> Iterator[tuple[Any, Callable[[dict[str, Any]], None]]]:
    """Each waiting request, oldest first, with the function that answers it."""
    try:
        names = sorted(name for name in os.listdir(run / _FOLDER) if name.endswith(".request"))
    except OSError:
        return
    for path in (run / _FOLDER / name for name in names):
        request = None
        with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
            request = json.loads(file.read(_MOST_BYTES))

        def answer(reply: dict[str, Any], path: Path = path) -> None:
            with suppress(OSError):
                _post(path.with_suffix(".reply"), reply)

        with suppress(OSError):
            path.unlink()
            yield request, answer


def ask(run: Path, request: Any, on_slow: Callable[[], None] = lambda: None) -> dict[str, Any] | None:
    """The run's reply, or None if it is not alive. It waits as long as the run lives."""
    if not is_run(run):
        raise UsageError(f"{run} is not a run folder; give one such as runs/001")
    if kind_of(run):
        return _ask_experiment(run, request)
    path = run / _FOLDER / f"{time.time_ns()}-{os.getpid()}.request"
    reply, slow_at, is_posted, rest = path.with_suffix(".reply"), time.monotonic() + 2, False, 0.01
    try:
        while True:
            was_alive = is_alive(run)
            if reply.exists():
                return dict(json.loads(reply.read_text()))
            if not was_alive:
                return None
            if not is_posted:
                with suppress(FileNotFoundError):  # the run is still starting
                    _post(path, request)
                    is_posted = True
            if time.monotonic() > slow_at:
                slow_at, rest = float("inf"), 0.1
                on_slow()
            time.sleep(rest)
    except OSError as error:
        raise RunError(f"cannot reach the run in {run}: {error.strerror}") from None
    finally:
        for file in (path, reply):
            with suppress(OSError):
                file.unlink()


def _ask_experiment(folder: Path, request: Any) -> dict[str, Any] | None:
    if request[0] == "get" or not is_alive(folder):
        return None
    if request[0] == "stop":
        (folder / STOP).touch()
    living = [run for run in runs_in(folder) if is_alive(run)]
    if request[0] != "stop":
        raise UsageError(f"{folder} holds several runs; name one" + "".join(f", such as {run}" for run in living[:1]))
    return {"step": max(((ask(run, request) or {}).get("step", 0) for run in living), default=0)}
