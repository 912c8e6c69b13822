"""Keeps a command from overwriting a file that is not its own earlier output."""

from collections.abc import Callable
from pathlib import Path

from trainer.core.errors import UsageError

PRODUCER = "hooktrainer"  # the name by which our files are marked, in the formats that have a place for one


def check_output(path: Path, what: str, is_own: Callable[[Path], bool]) -> Path:
    """Returns the place to write `what`, such as "a report", or refuses if another kind of file is there.

    `is_own` recognises an earlier output by its content, which holds wherever that has been copied. An empty file,
    as `mktemp` makes, has nothing to lose. A link is kept, and the file that it leads to is written.
    """
    try:
        is_free = not path.exists() or (path.is_file() and (path.stat().st_size == 0 or is_own(path)))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another name") from None
    if not is_free:
        raise UsageError(f"{path} exists and is not {what} that {PRODUCER} wrote; choose another name, or remove it")
    return path.resolve() if path.is_symlink() else path


def first_bytes(path: Path, count: int = 4096) -> bytes:
    with path.open("rb") as file:
        return file.read(count)
