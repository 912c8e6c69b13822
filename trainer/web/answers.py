"""The server's answers to the page: from the run itself while it lives, and otherwise from its folder."""

import inspect
from collections.abc import Callable
from time import monotonic
from typing import Any

from trainer.config.spec import setting
from trainer.core.errors import RunError, UsageError
from trainer.storage.channel import is_listening
from trainer.storage.folders import is_alive
from trainer.web import views
from trainer.web.folders import Folder, Folders
from trainer.web.live import Commands, Question, Questions
from trainer.web.views import Json

_BUSY_SECONDS, _MOST_ROWS = 2, 300
_WAITING = {"waiting": True}  # the page asks again
_QUESTIONS = ("overview", "curves", "model", "registry", "hooks", "experiment", "command")


class Answers:
    def __init__(self, folders: Folders) -> None:
        self._folders, self._questions = folders, Questions()
        self._commands = Commands()
        self._said: dict[str, Json] = {}  # each live run's last status

    def to(self, question: str, arguments: Any) -> Json:
        if question not in _QUESTIONS:
            raise UsageError(f"{question!r:.60} is not something that the page asks")
        answer: Callable[..., Json] = getattr(self, question)
        try:
            inspect.signature(answer).bind(**arguments)
        except TypeError as error:
            raise UsageError(f"{question}: {error}") from None
        return answer(**arguments)

    def _live(self, folder: Folder, request: list[Any]) -> Json | None:
        """None if the run is not alive."""
        if not is_alive(folder.path):
            return None
        if not (question := self._questions.put(folder.path, request)).is_answered():
            return _WAITING
        return _for_page(self._questions.take(question))

    def overview(self, runs: list[str]) -> Json:
        """All the folders, and the status of `runs`. Asking a run also has it write its newest metrics."""
        folders = [folder for name in runs if (folder := self._folders.all().get(str(name)))]
        living = [each for each in folders if each.kind == "run" and is_alive(each.path) and is_listening(each.path)]
        asked = {each: self._questions.put(each.path, ["status", None]) for each in living}
        statuses = {each.name: self._status(each, asked.get(each)) for each in folders}
        return {"folders": views.listing(self._folders), "statuses": statuses}

    def _status(self, folder: Folder, question: Question | None) -> Json:
        is_answered = question is not None and question.is_answered()
        if question and is_answered:
            self._said[folder.name] = (self._questions.take(question) or {}).get("values", {})
        if (status := views.status(folder))["state"] != "alive":
            self._said.pop(folder.name, None)
            return status
        if folder.kind != "run":
            return status | {"state": "running"}
        if question is None:
            return status | {"state": "starting"}
        said = self._said.get(folder.name, {})
        waited = 0 if is_answered else monotonic() - question.began
        state = "busy" if waited > _BUSY_SECONDS else "paused" if said.get("paused") else "running"
        return status | said | {"state": state, "waited": waited}

    def curves(self, run: str, steps: list[float] | None = None, known: str | None = None) -> Json:
        """Nothing if the page has the version `known`, and that is still the newest."""
        folder = self._folders[str(run)]
        if known is not None and known == folder.history().version:
            return {"version": known}
        return views.curves(folder, *map(float, (steps or ())[:2]))

    def model(self, run: str) -> Json:
        folder = self._folders[str(run)]
        live = self._live(folder, ["diagnostics", None]) if folder.kind == "run" else None
        if live is None:
            return views.model(folder)
        return live if live is _WAITING else views.model(folder, live["diagnostics"]) | {"seconds": live["seconds"]}

    def registry(self, run: str, pattern: str) -> Json:
        folder, pattern = self._folders[str(run)], str(pattern).strip() or "**"
        return self._live(folder, ["browse", [pattern, _MOST_ROWS, views.BINS]]) or views.registry(
            folder, pattern, _MOST_ROWS
        )

    def hooks(self, run: str) -> Json:
        folder = self._folders[str(run)]
        return self._live(folder, ["hooks", None]) or views.hooks(folder)

    def experiment(self, run: str) -> Json:
        from trainer.web.experiments import experiment  # Optuna takes a while to import

        return experiment(self._folders[str(run)])

    def command(self, id: str, run: str, command: str, key: str = "", text: str = "") -> Json:
        if command not in ("pause", "continue", "save", "stop", "set"):
            raise UsageError(f"{command!r:.60} is not a command")
        argument = {str(key): setting(f"value={text}")[1]} if command == "set" else None
        question = self._commands.put(str(id)[:100], self._folders[str(run)].path, [command, argument])
        if not question.is_answered():
            return _WAITING
        if (reply := _for_page(question.answer.result())) is None:
            raise RunError("the run is not alive, so nothing was changed")
        return reply


def _for_page(reply: Json | None) -> Json | None:
    if reply and "error" in reply:
        raise UsageError(reply["error"])
    return reply and {"step": reply.get("step"), "seconds": reply.get("seconds"), **reply.get("values", {})}
