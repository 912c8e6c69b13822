"""Turns Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 into an orderly stop."""

import signal
import threading
from typing import Any

from trainer import Hook, Registry

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
BREAKS = (*_NAMES, "trainer stop")  # the reasons to stop that come from outside the run


class Signals(Hook):
    """The first signal ends the run after its step. A second Ctrl-C interrupts at once."""

    state_id = "Signals"
    every = "start"
    scope = "worker"
    priority = 200  # set up first and torn down last
    reads = ("run.stop_reason",)

    def setup(self, registry: Registry) -> None:
        self._before: dict[signal.Signals, Any] = {}

        def handle(number: int, _: object) -> None:
            if number == signal.SIGINT and is_signalled(registry):
                raise KeyboardInterrupt("a second Ctrl-C")
            registry["run.stop_reason"] = signal.Signals(number).name

        if threading.current_thread() is threading.main_thread():
            for number in (each for each in signal.Signals if each.name in _NAMES):
                # One set outside Python cannot be put back. `nohup`, or a program's own use of the last two, stands.
                before, is_usual = signal.getsignal(number), number in (signal.SIGINT, signal.SIGTERM)
                if before is signal.SIG_DFL or (is_usual and before is not None):
                    self._before[number] = signal.signal(number, handle)

    def invoke(self, registry: Registry) -> None:
        """The handlers do the work."""

    def teardown(self, registry: Registry) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)


def is_signalled(registry: Registry) -> bool:
    return registry["run.stop_reason"] in _NAMES


def raise_if_signalled(registry: Registry) -> None:
    """The program was told to end, so the code after `fit` must not go on as if training were done."""
    if is_signalled(registry):
        number = signal.Signals[registry["run.stop_reason"]]
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def has_failed(registry: Registry) -> bool:
    """In `teardown`: whether an error, and not a second Ctrl-C, ended a run that had begun."""
    return registry["run.failure"] not in (None, "interrupted") and registry["run.phase"] != "setup"
