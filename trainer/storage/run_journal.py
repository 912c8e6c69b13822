"""Writes and reads journal.jsonl, which has a line for everything in a run that does not follow from its start.

docs/formats.md lists the kinds of event. A checkpoint says how many had happened when it was saved. An event beyond
those is dropped by a resume, unless it is `planned`: the run has gone back or been forked, and is to repeat it.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.core.errors import SaveError
from trainer.storage.atomic import sync, write_text

JOURNAL = "journal.jsonl"
Event = dict[str, Any]
# What a "start" or a "resume" says of how the run is built. It has only those of these that have changed.
_BUILD_FIELDS = ("structure", "config", "workers", "threads", "data", "sources", "git", "versions", "processor")


def read_journal(run: Path) -> list[Event]:
    """Returns a run's events. A damaged line is an event of the kind "lost", so that the others keep their places."""
    events: list[Event] = []
    with suppress(FileNotFoundError):
        for line in (run / JOURNAL).read_bytes().splitlines():
            try:
                event = json.loads(line)
                events.append(event | {"kind": str(event["kind"]), "step": int(event["step"])})
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                events.append({"kind": "lost", "step": events[-1]["step"] if events else 0})
    return events


def write_journal(run: Path, events: Iterable[Event]) -> None:
    write_text(run / JOURNAL, _lines_of(events))


def _lines_of(events: Iterable[Event]) -> str:
    return "".join(json.dumps(event, default=str) + "\n" for event in events)


def build_after(events: Iterable[Event]) -> dict[str, Any]:
    """Returns how the run was built once these events had happened."""
    return {field: event[field] for event in events for field in (*_BUILD_FIELDS, "length") if field in event}


def as_planned(events: Sequence[Event], length: int, last_step: int) -> list[Event]:
    """Returns the journal of a run that goes back to `length` events, and is to repeat the rest up to `last_step`."""
    later = [event | {"planned": True} for event in events[length:] if event["kind"] != "end"]
    end = {"kind": "end", "step": max([last_step, *(event["step"] for event in events)]), "planned": True}
    return [*events[:length], *later, end]


def planned_configuration(planned: Iterable[Event], step: int) -> dict[str, Any]:
    """Returns the settings that planned resumes configure, up to the first after `step` that builds the run anew."""
    found: dict[str, Any] = {}
    for event in planned:
        if event.get("rebuilt") and event["step"] > step:
            break
        found |= event.get("configured", {})
    return found


class RunJournal:
    """The value of `run._journal`: the events that have happened, and those that are planned."""

    def __init__(self) -> None:
        self.past: list[Event] = []
        self.planned: list[Event] = []
        self._folder: Path | None = None
        self._lines: int | None = None  # how many the file has, or None if it must be written anew

    def go_to(self, events: Sequence[Event], length: int) -> None:
        """Takes up a journal at the point where `length` of its events had happened."""
        self.past = list(events[:length])
        self.past += [{"kind": "lost", "step": self.past[-1]["step"] if self.past else 0}] * (length - len(self.past))
        self.planned = [dict(event) for event in events[length:] if event.get("planned")]
        self._folder = None
        self._lines = None

    def write_into(self, run: Path | None) -> None:
        """Sets the folder that the journal is written to from now on."""
        self._folder = run
        self.flush()

    @property
    def is_written(self) -> bool:
        return self._folder is not None

    def add(self, kind: str, step: int, **details: Any) -> Event:
        """Records that something has happened, after `step` steps."""
        self.past.append(event := {"kind": kind, "step": step, **details})
        if self.planned:
            self._lines = None
        self.flush()
        return event

    def withdraw(self, event: Event) -> None:
        """Forgets an event that has been taken back before any checkpoint was saved."""
        self.past = [each for each in self.past if each is not event]
        self._lines = None
        self.flush()

    def take(self, event: Event) -> None:
        """Notes that a planned event has happened."""
        place = next(place for place, each in enumerate(self.planned) if each is event)
        self.past.append(self.planned.pop(place))
        if place:
            self._lines = None

    def count(self, kind: str) -> int:
        return sum(event["kind"] == kind for event in (*self.past, *self.planned))

    def rebuilt_steps(self) -> set[int]:
        """Returns the steps at which the run began, or was built in a way that no replay can follow."""
        return {event["step"] for event in self.past if event.get("rebuilt")}

    def flush(self, to_disk: bool = False) -> None:
        """Brings the file up to date. After a failure, as on a full disk, the next call writes all of it."""
        if not self._folder:
            return
        lines, self._lines = self._lines, None
        with suppress(OSError, SaveError):
            if lines is None:
                write_journal(self._folder, [*self.past, *self.planned])
            elif lines < len(self.past):
                with (self._folder / JOURNAL).open("a", encoding="utf-8") as file:
                    file.write(_lines_of(self.past[lines:]))
            if to_disk:
                sync(self._folder / JOURNAL)
            self._lines = len(self.past) + len(self.planned)
