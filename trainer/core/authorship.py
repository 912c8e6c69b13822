"""Tells the code that a user wrote from that of Python, of libraries and of ours."""

import os
import sys
from pathlib import PurePath
from typing import Any


def is_users(thing: Any) -> bool:
    """Whether a class or a function is neither Python's, nor ours, nor that of an installed library."""
    name = getattr(thing, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if name.partition(".")[0] in ("torch", "trainer", "builtins") or file.startswith(os.path.dirname(os.__file__)):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
