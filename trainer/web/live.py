"""Asks live runs without ever waiting long for one."""

import json
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from trainer.core.errors import RunError, TrainerError
from trainer.storage.channel import ask

_WAIT, _FRESH = 0.35, 2.0  # seconds: of one call, and for which an answer that nobody has fetched is good
_MOST_PENDING = 64
_PATIENCE = 5.0  # seconds; a command that the page has not asked about for so long is withdrawn
_MOST_REMEMBERED = 10_000  # answered commands


@dataclass
class Question:
    answer: Future[dict[str, Any] | None] = field(default_factory=Future)
    began: float = field(default_factory=monotonic)
    ended: float = float("inf")
    wanted_until: float = float("inf")

    def is_answered(self) -> bool:
        """It waits a little for a new question, and not at all for one that the run is too busy for."""
        return not wait([self.answer], max(0, self.began + _WAIT - monotonic())).not_done


class Questions:
    """The page repeats a question that changes nothing until it is answered, and the run gets it once."""

    def __init__(self) -> None:
        self._pending: dict[tuple[Path, str], Question] = {}
        self._lock = threading.Lock()

    def put(self, run: Path, request: list[Any]) -> Question:
        with self._lock:
            self._pending = {key: each for key, each in self._pending.items() if monotonic() < each.ended + _FRESH}
            if (key := (run, json.dumps(request, default=str))) not in self._pending:
                if len(self._pending) >= _MOST_PENDING:
                    raise RunError("the run is busy, and has many requests waiting; try again when it answers")
                question = self._pending[key] = Question()
                threading.Thread(target=_ask, args=(run, request, question), daemon=True).start()
            return self._pending[key]

    def take(self, question: Question) -> dict[str, Any] | None:
        """The answer, or None if the run is not alive."""
        question.ended = -_FRESH
        return question.answer.result()


class Commands:
    """The page gives each command an identifier. However often it asks, the run gets that command once."""

    def __init__(self) -> None:
        self._known: dict[str, Question] = {}
        self._lock = threading.Lock()

    def put(self, identifier: str, run: Path, request: list[Any]) -> Question:
        with self._lock:
            if identifier not in self._known:
                answered = [key for key, each in self._known.items() if each.answer.done()]
                if len(self._known) - len(answered) >= _MOST_PENDING:
                    raise RunError("the run is busy, and has many commands waiting; try again when it answers")
                for key in answered[:-_MOST_REMEMBERED]:
                    del self._known[key]
                question = self._known[identifier] = Question()
                threading.Thread(target=_ask, args=(run, request, question), daemon=True).start()
            self._known[identifier].wanted_until = monotonic() + _PATIENCE
            return self._known[identifier]


def _ask(run: Path, request: list[Any], question: Question) -> None:
    try:
        reply = ask(run, request, is_wanted=lambda: monotonic() < question.wanted_until)
    except (TrainerError, ValueError) as error:
        reply = {"error": str(error)}
    question.ended = monotonic()
    question.answer.set_result(reply)
