"""Tells a library's environment for reinforcement learning, whose attributes are state although it has a `close`."""

import enum
import inspect
import io
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from trainer.core.randomness import GENERATOR_TYPES
from trainer.core.user_code import is_user_code

_PACKAGES = ("gym", "gymnasium")
_PLAIN = (type(None), int, float, str, bytes, enum.Enum, type, io.IOBase, np.ndarray, np.generic, np.dtype, Tensor)


def is_part_of_environment(value: Any) -> bool:
    """Returns whether a value is an environment, a wrapper, a space or another object of Gymnasium's kinds."""
    return hasattr(value, "__dict__") and any(
        each.__module__.partition(".")[0] in _PACKAGES for each in type(value).__mro__
    )


def has_hidden_state(environment: Any) -> bool:
    """Returns whether a library's environment keeps state where no checkpoint can, as in a simulator or a process."""
    return not is_user_code(type(environment)) and not all(map(_is_plain, _items(list(vars(environment).values()))))


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | set | deque | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items(item)
    else:
        yield value


def _is_plain(value: Any) -> bool:
    is_code = inspect.isroutine(value) or is_user_code(type(value))
    return is_code or isinstance(value, (*_PLAIN, *GENERATOR_TYPES)) or is_part_of_environment(value)
