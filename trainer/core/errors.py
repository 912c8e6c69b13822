"""The errors that the library raises on purpose. Each names a place, a value and a remedy."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class TrainerError(Exception):
    """The base of all errors whose message is meant for the user."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""  # KeyError would add quotes


class UsageError(TrainerError, ValueError):
    """A mistake in an argument, a config or a data file."""


class RunError(TrainerError, RuntimeError):
    """A run that was set up correctly could not go on."""


class UnknownKeyError(UsageError, KeyError):
    """A path or pattern that names nothing in the registry."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Puts `place` in front of the message of a `UsageError` raised inside."""
    try:
        yield
    except UsageError as error:
        error.args = (f"{place}: {error}",)
        raise


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"this needs {module.partition('.')[0]}; run: pip install 'hooktrainer[{extra}]'") from error
