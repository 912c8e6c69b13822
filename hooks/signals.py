"""Turns Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 into an orderly stop."""

import os
import signal
import threading
from typing import Any

from trainer import Hook, Registry, keys
from trainer.hooks import priorities

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
EXTERNAL_STOP_REASONS = (*_SIGNAL_NAMES, "trainer stop")  # the reasons to stop that come from outside the run


class Signals(Hook):
    """Ends the run after the step in which a signal arrives. A second Ctrl-C interrupts at once."""

    state_id = "Signals"
    is_passive = True
    every = "start"
    scope = "worker"
    priority = priorities.SIGNALS
    reads = ("run.stop_reason",)

    def setup(self, registry: Registry) -> None:
        self._previous_handlers: dict[signal.Signals, Any] = {}

        process = os.getpid()

        def handle(number: int, _: object) -> None:
            if os.getpid() != process:  # The user's code has forked, and the child must not outlive the signal.
                signal.signal(number, self._previous_handlers[signal.Signals(number)])
                signal.raise_signal(number)
                return
            if number == signal.SIGINT and is_signalled(registry):
                raise KeyboardInterrupt("a second Ctrl-C")
            registry[keys.STOP_REASON] = signal.Signals(number).name

        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                if number.name in _SIGNAL_NAMES and _may_handle(number):
                    self._previous_handlers[number] = signal.signal(number, handle)

    def invoke(self, registry: Registry) -> None:
        """Does nothing, since the handlers that `setup` installs do the work."""

    def teardown(self, registry: Registry) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)


def _may_handle(number: signal.Signals) -> bool:
    """Returns whether the run may replace the present handler of a signal."""
    handler = signal.getsignal(number)
    if number in (signal.SIGINT, signal.SIGTERM):
        return handler is not None  # One that was set outside Python could not be put back.
    return handler is signal.SIG_DFL  # `nohup`, or the program's own use of the signal, is respected.


def is_signalled(registry: Registry) -> bool:
    """Returns whether the run is stopping because of a signal."""
    return registry[keys.STOP_REASON] in _SIGNAL_NAMES


def raise_if_signalled(registry: Registry) -> None:
    """Raises if a signal stopped the run, so that the code after `fit` does not go on as if training were done."""
    reason = registry[keys.STOP_REASON]
    if reason == "SIGINT":
        raise KeyboardInterrupt
    if reason in _SIGNAL_NAMES:
        raise SystemExit(128 + signal.Signals[reason])


def has_failed(registry: Registry) -> bool:
    """Returns, in `teardown`, whether an error and not a second Ctrl-C ended a run that had begun."""
    return registry[keys.FAILURE] not in (None, "interrupted") and registry[keys.PHASE] != "setup"
