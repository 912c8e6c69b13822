"""Journals what the clock does to hooks, and does the same again while the journal has planned events."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainer.core.errors import UsageError
from trainer.registry.tree import Registry
from trainer.storage.run_journal import RunJournal


class ClockEvents:
    def __init__(self, journal: RunJournal, registry: Registry) -> None:
        self._journal = journal
        self._registry = registry
        self._gates: dict[str, bool] = {}  # whether the clock has last let each hook fire

    @property
    def are_planned(self) -> bool:
        """True while the journal says when hooks run, and the clock does not."""
        return bool(self._journal.planned)

    def note_timer(self, hook: str, step: int, due: float, cause: str) -> None:
        """Records that a hook's timer has run out after `step`, and has made it due at the step `due`."""
        if self._journal.is_written:
            self._journal.add("timer", step, hook=hook, due=due, cause=cause)

    def gate(self, hook: str, step: int, is_open: bool) -> bool:
        """Returns whether a hook may fire at `step`. `is_open` is what its window or condition says of the time."""
        journal = self._journal
        if self.are_planned or hook not in self._gates:
            events = (each for each in (*journal.past, *journal.planned) if each["kind"] == "gate")
            earlier = [each["is_open"] for each in events if each["hook"] == hook and each["step"] <= step]
            if earlier:
                self._gates[hook] = earlier[-1]
                if self.are_planned:
                    return self._gates[hook]
        if journal.is_written and self._gates.get(hook) != is_open:
            journal.add("gate", step, hook=hook, is_open=is_open)
        self._gates[hook] = is_open
        return is_open

    @contextmanager
    def running(self, hook: str, step: int) -> Iterator[None]:
        """Journals the plain values that a timed hook writes, which may depend on the time, or writes them again."""
        journal = self._journal
        written: list[str] = []
        unsubscribe = self._registry.subscribe(written.append)
        try:
            yield
        finally:
            unsubscribe()
        if self.are_planned:
            for event in journal.planned:
                if event["step"] > step:
                    break
                if (event["kind"], event.get("hook"), event["step"]) == ("wrote", hook, step):
                    with suppress(UsageError):  # A fork may lack the key.
                        self._registry.update(event["values"])
        elif journal.is_written:
            paths = [path for path in dict.fromkeys(written) if not path.startswith(("run.", "scores.", "batch."))]
            found = {path: self._registry.get(path) for path in paths}
            if values := {path: value for path, value in found.items() if type(value) in (bool, int, float, str)}:
                journal.add("wrote", step, hook=hook, values=values)
