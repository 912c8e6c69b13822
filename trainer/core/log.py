"""The library's logger: loguru's, with each message safe for a terminal, and tidy unless the user has set it up."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import loguru

from trainer.core.notebook import current_cell
from trainer.core.text import printable, printable_lines

_TRACE, _INFO, _WARNING, _ERROR = 5, 20, 30, 40


def _default_level() -> int | None:
    """That of loguru's own first sink, if it is there and every other sink takes all messages."""
    handlers = getattr(getattr(loguru.logger, "_core", None), "handlers", {})
    is_untouched = 0 in handlers and not any(handler.levelno for key, handler in handlers.items() if key)
    return handlers[0].levelno if is_untouched else None


def _prepare(record: Any) -> None:
    record["message"] = (printable_lines if record["extra"].get("lines") else printable)(record["message"])
    level, said = record["level"], record["extra"].get("said")
    if said is not None and _INFO <= level.no < _ERROR:
        if level.no < _WARNING or record["message"] in said or record["extra"]["is_silent"]:
            level.no = _TRACE
        elif len(said) < 1000:
            said.add(record["message"])
    if (least := _default_level()) and level.no >= max(least, _INFO):
        label = f"{level.name.lower()}: " * (level.no >= _WARNING)
        with suppress(OSError):
            print(label + record["message"], file=sys.stdout if current_cell() and not label else sys.stderr)
        level.no = 0  # so that the first sink, with its time stamps and source lines, passes it over


logger = loguru.logger.patch(_prepare)


def quietly(said: set[str], is_silent: bool = False) -> AbstractContextManager[None]:
    """For one of many alike runs: only warnings that are not yet `said` are shown. Its own log.txt has everything."""
    return logger.contextualize(said=said, is_silent=is_silent)


_has_sink = ContextVar("has_sink", default=False)


@contextmanager
def copying_log(write: Callable[[str], None] | None = None) -> Iterator[None]:
    """Gives `write` each line that is logged inside, at any level.

    Adding a sink takes as long as training a small trial, so an experiment holds one open, without `write`.
    """
    with ExitStack() as stack:
        if not _has_sink.get():
            own = object()
            sink = logger.add(
                lambda line: line.record["extra"]["copy"](line), level=0,
                format="{time:YYYY-MM-DD HH:mm:ss} {level: <7} {message}",
                filter=lambda record: record["extra"].get("sink") is own and bool(record["extra"]["copy"]),
            )  # fmt: skip
            stack.callback(_remove, sink)
            stack.callback(_has_sink.reset, _has_sink.set(True))
            stack.enter_context(logger.contextualize(sink=own))
        stack.enter_context(logger.contextualize(copy=write))
        yield


def _remove(sink: int) -> None:
    with suppress(ValueError):  # the user's code has removed every sink
        logger.remove(sink)
