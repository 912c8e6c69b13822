"""Sends to an experiment tracker from a thread, so that a slow or absent server never holds up training."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from trainer import logger

Status = Literal["finished", "failed", "killed"]
Message = Callable[[], None]

_MAX_QUEUED = 16  # messages
_ATTEMPTS = 3  # of a message that a running server rejects
_RETRY_SECONDS = 5.0
_START_SECONDS = 10.0  # for which training waits to hear whether a server accepts the run
_NO_ANSWER = "its server does not answer"


class Connection(ABC):
    """One run in a tracker. Its methods are called on the sender's thread, and must not use the registry."""

    is_remote = True

    @abstractmethod
    def is_reachable(self) -> bool:
        """Returns, within a few seconds, whether the server answers. It may be called from either thread."""

    @abstractmethod
    def open(self) -> None:
        """Creates the run, or finds the one that is being resumed, and sends the settings."""

    @abstractmethod
    def send_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        """Sends lines of metrics.jsonl, leaving out the values that the tracker has already."""

    @abstractmethod
    def send_pictures(self, step: int, pictures: Mapping[str, list[Any]]) -> None:
        """Sends arrays of 8-bit pixels by their keys."""

    @abstractmethod
    def send_scores(self, scores: Mapping[str, float]) -> None:
        """Sends the scores of the run's model, once the run has ended."""

    @abstractmethod
    def send_file(self, path: Path) -> None: ...

    @abstractmethod
    def close(self, status: Status) -> None: ...


class Sender:
    """Delivers messages in order. During an outage they wait, and are delivered if it ends before the run does."""

    def __init__(self, connection: Connection, tracker: str, redact: Callable[[str], str]) -> None:
        self._connection = connection
        self._tracker = tracker
        self._redact = redact
        self._queue: queue.Queue[Message] = queue.Queue(_MAX_QUEUED)
        self._last_messages: Sequence[Message] = ()
        self._has_tried = threading.Event()
        self._is_closing = threading.Event()
        self._wake_up = threading.Event()
        self._is_abandoned = False
        self._last_error: str | None = None  # why the latest attempt failed
        self._drop_reason: str | None = None  # why a message was given up
        self._thread = threading.Thread(target=self._work, name=f"{tracker} sender", daemon=True)

    def start(self) -> str | None:
        """Opens the connection. Returns the reason if the tracker is running and rejects the run."""
        self._thread.start()
        self._has_tried.wait(_START_SECONDS if self._connection.is_remote else None)
        if self._last_error and self._connection.is_reachable():
            self._abandon()
            return self._last_error
        return None

    def offer(self, message: Message) -> bool:
        """Queues a message without waiting, and returns whether there was room."""
        try:
            self._queue.put_nowait(message)
        except queue.Full:
            return False
        self._wake_up.set()
        return True

    def close(self, last_messages: Sequence[Message]) -> None:
        """Waits until everything is delivered, for as long as the server answers."""
        self._last_messages = last_messages
        self._is_closing.set()
        self._wake_up.set()
        self._thread.join(1)
        while self._thread.is_alive() and self._connection.is_reachable():
            self._thread.join(1)
        reason = _NO_ANSWER if self._thread.is_alive() else self._drop_reason
        if reason:
            logger.error(f"{self._tracker} lacks some of this run: {reason}; the run's own files have everything")
        self._abandon()

    def _abandon(self) -> None:
        self._is_abandoned = True
        self._is_closing.set()
        self._wake_up.set()

    def _work(self) -> None:
        if not self._deliver(self._connection.open):
            return
        while not (self._is_closing.is_set() and self._queue.empty()):
            self._wake_up.wait()
            self._wake_up.clear()
            while not self._queue.empty():
                if not self._deliver(self._queue.get()) and self._is_closing.is_set():
                    return
        for message in self._last_messages:
            self._deliver(message)

    def _deliver(self, message: Message) -> bool:
        """Returns whether the message arrived. It is tried again until the run ends, unless it is rejected."""
        rejections = 0
        is_reported = False
        while not self._is_abandoned:
            is_last_attempt = self._is_closing.is_set()
            is_reachable = self._connection.is_reachable()
            try:
                if is_reachable:
                    message()
                    self._last_error = None
                    return True
                self._last_error = None
            except Exception as error:  # Each tracker, and each database driver, has errors of its own.
                self._last_error = self._redact(str(error))
                rejections += 1
            finally:
                self._has_tried.set()
            if not is_reachable and not is_reported and not is_last_attempt:
                logger.error(f"the {self._tracker} server does not answer; the run goes on, and sends when it is back")
                is_reported = True
            if is_last_attempt or rejections == _ATTEMPTS:
                break
            self._is_closing.wait(_RETRY_SECONDS)
        self._drop_reason = self._last_error or _NO_ANSWER
        return False
