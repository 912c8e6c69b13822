"""Escapes control characters in text that may hold a user's names, so that it is safe to print in a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Returns `text` with line breaks, escape codes and changes of writing direction written as Python escapes.

    >>> print(printable("a\\nb"))
    a\\nb
    """
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_lines(text: str) -> str:
    """Returns `text` with control characters escaped as by `printable`, but keeps its line breaks."""
    return "\n".join(map(printable, text.split("\n")))
