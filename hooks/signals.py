"""Turns Ctrl-C and SIGTERM into an orderly stop."""

import signal
import threading
from typing import Any

from trainer import Hook, Registry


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
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # one set outside Python cannot be put back
                    self._before[number] = signal.signal(number, handle)

    def invoke(self, registry: Registry) -> None:
        """The handlers do the work."""

    def teardown(self, registry: Registry) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)


def is_signalled(registry: Registry) -> bool:
    return registry["run.stop_reason"] in ("SIGINT", "SIGTERM")


def raise_if_signalled(registry: Registry) -> None:
    """The program was told to end, so the code after `fit` must not go on as if training were done."""
    if is_signalled(registry):
        raise KeyboardInterrupt if registry["run.stop_reason"] == "SIGINT" else SystemExit(143)


def has_failed(registry: Registry) -> bool:
    """In `teardown`: whether an error, and not a second Ctrl-C, ended a run that had begun."""
    return registry["run.failure"] not in (None, "interrupted") and registry["run.phase"] != "setup"
