"""The library's logger: loguru's, with each message safe for a terminal, and tidy unless the user has set it up."""

import sys
from contextlib import AbstractContextManager, suppress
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
        if level.no < _WARNING or record["message"] in said:
            level.no = _TRACE
        elif len(said) < 1000:
            said.add(record["message"])
    if (least := _default_level()) and level.no >= max(least, _INFO):
        label = f"{level.name.lower()}: " * (level.no >= _WARNING)
        with suppress(OSError):
            print(label + record["message"], file=sys.stdout if current_cell() and not label else sys.stderr)
        level.no = 0  # so that the first sink, with its time stamps and source lines, passes it over


logger = loguru.logger.patch(_prepare)


def quietly(said: set[str]) -> AbstractContextManager[None]:
    """For one of many alike runs: only warnings that are not yet `said` are shown. Its own log.txt has everything."""
    return logger.contextualize(said=said)
