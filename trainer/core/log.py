"""The library's logger: loguru's, with messages made safe for a terminal, and plain lines unless it is configured."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import loguru

from trainer.core.notebook import current_cell
from trainer.core.text import printable, printable_lines

_TRACE = 5
_INFO = 20
_WARNING = 30
_ERROR = 40
_DEFAULT_SINK_ID = 0
_MAX_REMEMBERED_WARNINGS = 1000
_SINK_IN_REPR = re.compile(r"\(id=(\d+), level=(\d+), sink=")


def _default_sink_level() -> int | None:
    """Returns the level of loguru's default sink, or None if the user has removed it or added another.

    Sinks of level 0 do not count, because that is the level of the one that `tee_log` adds.
    """
    # loguru has no function that lists its sinks, but the logger's repr does.
    levels = {int(sink): int(level) for sink, level in _SINK_IN_REPR.findall(repr(loguru.logger))}
    default_level = levels.pop(_DEFAULT_SINK_ID, None)
    return None if any(levels.values()) else default_level


def _demote_unless_new_warning(record: Any) -> None:
    """Inside `only_new_warnings`, lowers information and repeated warnings to the TRACE level."""
    level = record["level"]
    shown = record["extra"].get("shown_warnings")
    if shown is None or not _INFO <= level.no < _ERROR:
        return
    if level.no < _WARNING or record["message"] in shown or record["extra"]["is_silent"]:
        level.no = _TRACE
    elif len(shown) < _MAX_REMEMBERED_WARNINGS:
        shown.add(record["message"])


def _print_plain_line(record: Any) -> None:
    """Prints the message in place of loguru's default sink, which would add a time stamp and a source line."""
    level = record["level"]
    is_warning_or_worse = level.no >= _WARNING
    label = f"{level.name.lower()}: " if is_warning_or_worse else ""
    stream = sys.stdout if current_cell() and not is_warning_or_worse else sys.stderr
    with suppress(OSError):
        print(label + record["message"], file=stream)
    level.no = 0  # The default sink now skips the record, and sinks of level 0 still get it.


def _patch_record(record: Any) -> None:
    escape = printable_lines if record["extra"].get("lines") else printable
    record["message"] = escape(record["message"])
    _demote_unless_new_warning(record)
    if record["level"].no >= _INFO:
        sink_level = _default_sink_level()
        if sink_level and record["level"].no >= sink_level:
            _print_plain_line(record)


logger = loguru.logger.patch(_patch_record)


def only_new_warnings(shown: set[str], is_silent: bool = False) -> AbstractContextManager[None]:
    """Shows only errors, and warnings that are not yet in `shown`, to which it adds them. `is_silent` hides those too.

    It is for one of many similar runs, such as a fold. The run's own log.txt still gets every message.
    """
    return logger.contextualize(shown_warnings=shown, is_silent=is_silent)


_has_copy_sink = ContextVar("has_copy_sink", default=False)


@contextmanager
def tee_log(write: Callable[[str], None] | None = None) -> Iterator[None]:
    """Calls `write` with each line that is logged in this context, at any level.

    Nested contexts share one sink. Adding a sink takes as long as training a small trial, so an experiment opens an
    outer context without `write`.
    """
    with ExitStack() as stack:
        if not _has_copy_sink.get():
            stack.enter_context(_copy_sink())
        stack.enter_context(logger.contextualize(copy=write))
        yield


@contextmanager
def _copy_sink() -> Iterator[None]:
    """Adds a sink that passes each line of this context to the function in the record's `extra["copy"]`."""
    marker = object()
    sink_id = logger.add(
        lambda line: line.record["extra"]["copy"](line),
        level=0,
        format="{time:YYYY-MM-DD HH:mm:ss} {level: <7} {message}",
        filter=lambda record: record["extra"].get("sink") is marker and bool(record["extra"]["copy"]),
    )
    token = _has_copy_sink.set(True)
    try:
        with logger.contextualize(sink=marker):
            yield
    finally:
        _has_copy_sink.reset(token)
        with suppress(ValueError):  # The user's code may have removed every sink.
            logger.remove(sink_id)
