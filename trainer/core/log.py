"""The library's logger: loguru's, with each message made safe for a terminal."""

from typing import Any

import loguru

from trainer.core.text import printable, printable_lines


def _escape(record: Any) -> None:
    record["message"] = (printable_lines if record["extra"].get("lines") else printable)(record["message"])


logger = loguru.logger.patch(_escape)
