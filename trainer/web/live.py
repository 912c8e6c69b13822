"""Sends requests to live runs from threads, so that a busy run never blocks the server."""

import json
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from trainer.core.errors import RunError, TrainerError
from trainer.storage.channel import ask

_WAIT_SECONDS = 0.35  # One call waits this long for a reply.
_FRESH_SECONDS = 2.0  # A reply that nobody has fetched stays valid for this long.
_WITHDRAW_SECONDS = 5.0  # A command that the page has not asked about for this long is withdrawn.
_MAX_PENDING = 64
_MAX_ANSWERED_COMMANDS = 10_000


@dataclass
class PendingRequest:
    """A request that a thread is delivering to a run. Its times are those of `monotonic`."""

    reply: Future[dict[str, Any] | None] = field(default_factory=Future)
    sent_at: float = field(default_factory=monotonic)
    answered_at: float = float("inf")
    wanted_until: float = float("inf")

    def is_answered(self) -> bool:
        """True once the reply is there. It waits briefly for a new request, and not at all for an overdue one."""
        timeout = max(0, self.sent_at + _WAIT_SECONDS - monotonic())
        return not wait([self.reply], timeout).not_done


class Queries:
    """Requests that change nothing. The page repeats one until it is answered, and the run gets it once."""

    def __init__(self) -> None:
        self._pending: dict[tuple[Path, str], PendingRequest] = {}
        self._lock = threading.Lock()

    def send(self, run: Path, request: list[Any]) -> PendingRequest:
        """Sends the request, unless the same one is still pending or has a fresh reply."""
        with self._lock:
            self._pending = {
                key: pending
                for key, pending in self._pending.items()
                if monotonic() < pending.answered_at + _FRESH_SECONDS
            }
            key = (run, json.dumps(request, default=str))
            if key not in self._pending:
                if len(self._pending) >= _MAX_PENDING:
                    raise RunError("the run is busy, and has many requests waiting; try again when it answers")
                self._pending[key] = _send_in_thread(run, request)
            return self._pending[key]

    def take(self, pending: PendingRequest) -> dict[str, Any] | None:
        """Returns the reply, or None if the run is not alive. The next equal request goes to the run again."""
        pending.answered_at = -_FRESH_SECONDS  # This expires the reply, so that `send` drops it.
        return pending.reply.result()


class Commands:
    """Requests that change a run. The page gives each an identifier, and the run gets each identifier once."""

    def __init__(self) -> None:
        self._known: dict[str, PendingRequest] = {}
        self._lock = threading.Lock()

    def send(self, identifier: str, run: Path, request: list[Any]) -> PendingRequest:
        """Sends the command if its identifier is new, and in any case notes that the page still wants it."""
        with self._lock:
            if identifier not in self._known:
                answered = [key for key, pending in self._known.items() if pending.reply.done()]
                if len(self._known) - len(answered) >= _MAX_PENDING:
                    raise RunError("the run is busy, and has many commands waiting; try again when it answers")
                for key in answered[:-_MAX_ANSWERED_COMMANDS]:
                    del self._known[key]
                self._known[identifier] = _send_in_thread(run, request)
            self._known[identifier].wanted_until = monotonic() + _WITHDRAW_SECONDS
            return self._known[identifier]


def _send_in_thread(run: Path, request: list[Any]) -> PendingRequest:
    pending = PendingRequest()

    def deliver() -> None:
        try:
            reply = ask(run, request, is_wanted=lambda: monotonic() < pending.wanted_until)
        except (TrainerError, ValueError) as error:
            reply = {"error": str(error)}
        pending.answered_at = monotonic()
        pending.reply.set_result(reply)

    threading.Thread(target=deliver, daemon=True).start()
    return pending
