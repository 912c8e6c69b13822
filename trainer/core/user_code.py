"""Tells the user's own code from that of Python, of installed libraries and of this package."""

import os
import sys
from pathlib import PurePath
from typing import Any

_OUR_MAIN = str(PurePath(__file__).parents[1] / "__main__.py")  # Under `python -m trainer`, it is named `__main__`.


def is_user_code(definition: Any) -> bool:
    """Returns whether a class or a function is defined outside Python, this package and any installed library."""
    module = getattr(definition, "__module__", None) or "builtins"
    return is_user_module(module, getattr(sys.modules.get(module), "__file__", None) or "")


def is_user_module(name: str, file: str) -> bool:
    is_standard_library = file.startswith(os.path.dirname(os.__file__)) or name in sys.builtin_module_names
    if is_standard_library or file == _OUR_MAIN or name.partition(".")[0] in ("torch", "trainer", "builtins"):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
