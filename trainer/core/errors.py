"""The errors that the library raises on purpose. Each names a place, a value and a remedy."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from trainer.core.text import printable


class TrainerError(Exception):
    """The base of all errors whose message is meant for the user. Further arguments are further lines."""

    def __str__(self) -> str:
        return "\n  ".join(map(printable, self.args))

    def prefix(self, place: str) -> None:
        """Puts `place` in front of the first line of the message."""
        first_line = self.args[0] if self.args else ""
        self.args = (f"{place}: {first_line}", *self.args[1:])


class UsageError(TrainerError, ValueError):
    """A mistake in an argument, a config or a data file."""


class RunError(TrainerError, RuntimeError):
    """A run that was set up correctly could not go on."""


class SaveError(RunError):
    """A file could not be written, as on a full disk. The run itself is not at fault, and can be resumed."""


class TroubleError(RunError):
    """Training itself has gone wrong, as with a loss that is not finite. Going back some steps may mend that."""


class UnknownKeyError(UsageError, KeyError):
    """A path or pattern that names nothing in the registry."""


@contextmanager
def error_context(place: str) -> Iterator[None]:
    """Puts `place` in front of the message of a `UsageError` raised inside."""
    try:
        yield
    except UsageError as error:
        error.prefix(place)
        raise


def import_extra(module: str) -> ModuleType:
    """Imports an optional dependency, or raises a `UsageError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UsageError(f"this needs {package}; run: pip install {package}") from error
