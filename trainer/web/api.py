"""The server's JSON API, which asks a run itself while it is alive, and otherwise reads its folder."""

import inspect
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from trainer.config.spec import parse_override
from trainer.core.errors import RunError, UsageError
from trainer.registry.formatting import plain_values
from trainer.storage.channel import is_listening
from trainer.storage.folders import is_alive, is_run
from trainer.storage.run_files import SETUP
from trainer.web import saved_views
from trainer.web.curves import curves, first_difference
from trainer.web.folders import Folder, Folders, Json
from trainer.web.jobs import Jobs
from trainer.web.live import Commands, PendingRequest, Queries
from trainer.web.models import model
from trainer.web.status import listing, status

_BUSY_SECONDS = 2
_MAX_ROWS = 300
_WAITING = {"waiting": True}  # On this reply, the page asks again.
_ENDPOINTS = (
    *("overview", "curves", "row", "difference", "model", "registry", "hooks", "experiment"),
    *("command", "explain", "profile", "fork"),
)


class Api:
    """Has a method for each endpoint, whose parameters are the keys of the request's JSON."""

    def __init__(self, folders: Folders, jobs: Jobs) -> None:
        self._folders = folders
        self._jobs = jobs
        self._queries = Queries()
        self._commands = Commands()
        self._last_status: dict[str, Json] = {}  # This has what each live run last reported.

    def handle(self, endpoint: str, arguments: Any) -> Json:
        """Calls an endpoint's method. Raises a `UsageError` if the endpoint or its arguments are unknown."""
        if endpoint not in _ENDPOINTS:
            raise UsageError(f"{endpoint!r:.60} is not something that the page asks")
        method: Callable[..., Json] = getattr(self, endpoint)
        try:
            inspect.signature(method).bind(**arguments)
        except TypeError as error:
            raise UsageError(f"{endpoint}: {error}") from None
        return method(**arguments)

    def _ask_live(self, folder: Folder, request: list[Any]) -> Json | None:
        """Returns the run's reply, `_WAITING` if it has not replied yet, or None if it is not alive."""
        if not is_alive(folder.path):
            return None
        pending = self._queries.send(folder.path, request)
        if not pending.is_answered():
            return _WAITING
        return _for_page(self._queries.take(pending))

    def overview(self, runs: list[str]) -> Json:
        """Returns all the folders, and the status of `runs`. Asking a run also makes it write its newest metrics."""
        known = self._folders.all()
        if not all(is_run(known[name].path) for name in map(str, runs) if name in known):
            known = self._folders.all(is_fresh=True)  # One has been moved or deleted.
        folders = [known[name] for name in map(str, runs) if name in known]
        alive_runs = [
            each for each in folders if each.kind == "run" and is_alive(each.path) and is_listening(each.path)
        ]
        asked = {each: self._queries.send(each.path, ["status", None]) for each in alive_runs}
        statuses = {each.name: self._status(each, asked.get(each)) for each in folders}
        return {"folders": listing(self._folders), "statuses": statuses, "awaited": self._folders.awaited()}

    def _status(self, folder: Folder, pending: PendingRequest | None) -> Json:
        is_answered = pending is not None and pending.is_answered()
        if pending and is_answered:
            self._last_status[folder.name] = (self._queries.take(pending) or {}).get("values", {})
        found = status(folder)
        if found["state"] != "alive":
            self._last_status.pop(folder.name, None)
            return found
        if folder.kind != "run":
            return found | {"state": "running"}
        if pending is None:
            return found | {"state": "starting"}
        reported = self._last_status.get(folder.name, {})
        waited = 0 if is_answered else monotonic() - pending.sent_at
        if waited > _BUSY_SECONDS:
            state = "busy"
        elif reported.get("paused"):
            state = "paused"
        else:
            state = "running"
        return found | reported | {"state": state, "waited": waited}

    def curves(self, run: str, first: float | None = None, last: float | None = None) -> Json:
        steps = (float(first or 0), math.inf if last is None else float(last))
        return curves(self._folders, self._folders[str(run)], *steps)

    def row(self, run: str, step: int) -> Json:
        """Returns the numbers that were logged for one step, which a thinned curve may lack."""
        row = self._folders[str(run)].history().row(int(step))
        return {"row": plain_values(row)}

    def difference(self, one: str, other: str) -> Json:
        return first_difference(self._folders[str(one)], self._folders[str(other)])

    def _with_newest_runs(self, name: str) -> Folder:
        """Returns a folder, with all the runs that are inside it now."""
        self._folders.all(is_fresh=self._folders[name].kind != "run" or not self._folders[name].json(SETUP))
        return self._folders[name]

    def model(self, run: str) -> Json:
        folder = self._with_newest_runs(str(run))
        live = self._ask_live(folder, ["diagnostics", None]) if folder.kind == "run" else None
        if live is None:
            return model(folder)
        if live is _WAITING:
            return live
        return model(folder, live["diagnostics"]) | {"seconds": live["seconds"]}

    def registry(self, run: str, pattern: str) -> Json:
        folder = self._folders[str(run)]
        pattern = str(pattern).strip() or "**"
        live = self._ask_live(folder, ["browse", [pattern, _MAX_ROWS, saved_views.BINS]])
        return live or saved_views.registry(folder, pattern, _MAX_ROWS)

    def hooks(self, run: str) -> Json:
        folder = self._folders[str(run)]
        return self._ask_live(folder, ["hooks", None]) or saved_views.hooks(folder)

    def experiment(self, run: str) -> Json:
        from trainer.web.experiments import experiment  # Optuna is slow to import.

        return experiment(self._with_newest_runs(str(run)))

    def command(self, id: str, run: str, command: str, key: str = "", text: str = "") -> Json:
        """Sends a command to a live run, only once however often the page repeats the same `id`."""
        if command not in ("pause", "continue", "save", "stop", "set"):
            raise UsageError(f"{command!r:.60} is not a command")
        argument = {str(key): parse_override(f"value={text}")[1]} if command == "set" else None
        pending = self._commands.send(str(id)[:100], self._folders[str(run)].path, [command, argument])
        if not pending.is_answered():
            return _WAITING
        if (reply := _for_page(pending.reply.result())) is None:
            raise RunError("the run is not alive, so nothing was changed")
        return reply

    def explain(self, id: str, run: str, step: int) -> Json:
        return self._jobs.explain(str(id), self._folders[str(run)], step) or _WAITING

    def profile(self, id: str, run: str) -> Json:
        return self._jobs.profile(str(id), self._folders[str(run)]) or _WAITING

    def fork(self, id: str, run: str, step: int, settings: Json) -> Json:
        return self._jobs.fork(str(id), self._folders[str(run)], step, settings) or _WAITING


def _for_page(reply: Json | None) -> Json | None:
    """Returns a run's reply in the shape that the page expects, or raises the error that it holds."""
    if reply and "error" in reply:
        raise UsageError(reply["error"])
    return reply and {"step": reply.get("step"), "seconds": reply.get("seconds"), **reply.get("values", {})}
