"""Text that may hold a user's names, on its way to a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """With line breaks, escape codes and changes of writing direction spelt out as in Python.

    >>> print(printable("a\\nb"))
    a\\nb
    """
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_lines(text: str) -> str:
    """The same for a text whose line breaks are its own."""
    return "\n".join(map(printable, text.split("\n")))
