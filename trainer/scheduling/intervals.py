"""Lengths of training such as "50 steps", and the named events."""

import re
from collections.abc import Collection
from typing import NamedTuple

from trainer.core.errors import UsageError
from trainer.core.names import suggestion

EVENTS = ("start", "resume", "epoch start", "pause", "idle", "continue", "write", "stop", "finish")
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_FORM = re.compile(r"(\d{1,3}(?:,\d{3}){1,4}|\d[\d_]{0,18}(?:\.\d{1,9})?)?\s*([a-z]+)", re.ASCII)


class Interval(NamedTuple):
    """A parsed length of training or event, with the text that it was written as."""

    size: float
    unit: str  # "steps", "epochs", "seconds", or an event with a size of 0
    text: str


def interval(text: object, events: bool = False) -> Interval:
    """Parses "50 steps", "1 epoch" or "30 s". With `events`, it also takes "stop" and the like."""
    examples = 'write it like "50 steps", "1 epoch" or "30 s"'
    if events and isinstance(text, str) and (event := " ".join(text.lower().split())) in EVENTS:
        return Interval(0, event, event)
    found = _FORM.fullmatch(text.strip().lower()[:100]) if isinstance(text, str) else None
    if not found or not isinstance(text, str):
        raise UsageError(f"{text!r:.60} is not an interval; {examples}")
    number, word = found.groups()
    count = float(re.sub("[,_]", "", number or "1"))
    unit = word if word in _SECONDS else word.removesuffix("s")
    if unit in _SECONDS:
        parsed = Interval(count * _SECONDS[unit], "seconds", text)
    elif unit in ("step", "epoch"):
        if not count.is_integer():
            raise UsageError(f"{text!r} is not a whole number of {unit}s")
        parsed = Interval(int(count), unit + "s", text)
    else:
        known = ["steps", "epochs", "s", "min", "h", *(EVENTS if events and not number else ())]
        raise UsageError(f"{text!r} is not an interval; {suggestion(word, known)}")
    if events and parsed.size == 0:
        raise UsageError(f"{text!r} never passes; {examples}")
    return parsed


def intervals(every: str | Collection[str] | None) -> tuple[Interval, ...]:
    """Reads an `every` option, or `run.due`. Each result has a `size`, a `unit` and its `text`.

    >>> [(each.size, each.unit) for each in intervals(["50 steps", "2 min", "stop"])]
    [(50, 'steps'), (120.0, 'seconds'), (0, 'stop')]
    """
    if every is None:
        return ()
    texts = every if isinstance(every, list | tuple) else [every]
    return tuple(dict.fromkeys(interval(text, events=True) for text in texts))
