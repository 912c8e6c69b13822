"""Writes and reads metrics.jsonl."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from loguru import logger

from trainer.registry.plain import plain_values
from trainer.storage.atomic import sync

_FILE = "metrics.jsonl"


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """Each whole line."""
    with suppress(FileNotFoundError), (run / _FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and "run.step" in row:
                    yield row


class MetricsLog:
    """`run.metrics`: a line for each step. The newest lines stay open, and are written anew when they gain values."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._closed_bytes = 0
        self._open: dict[int, dict[str, Any]] = {}
        self._has_failed = False

    def write_into(self, run: Path | None) -> None:
        self._path = run and run / _FILE

    def add(self, step: int, epoch: int, values: Mapping[str, Any]) -> None:
        """Adds those of `values` that JSON can hold to the line of `step`."""
        if plain := plain_values(values):
            self._open.setdefault(step, {"run.step": step, "run.epoch": epoch}).update(plain)

    def flush(self, open_from: int) -> None:
        """Writes all lines. Those before the step `open_from` will not change again."""
        if self._path is None:
            return
        lines = {step: (json.dumps(row) + "\n").encode() for step, row in sorted(self._open.items())}
        try:
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                if file.seek(0, os.SEEK_END) < self._closed_bytes:  # cut short since the checkpoint
                    file.seek(0)
                    self._closed_bytes = file.read().rfind(b"\n") + 1
                file.seek(self._closed_bytes)
                file.write(b"".join(lines.values()))
                file.truncate()
        except OSError as error:  # the lines stay open, for when there is room again
            if not self._has_failed:
                logger.error(f"cannot write {self._path}: {error.strerror}; the run goes on")
            self._has_failed = True
            return
        for step in [step for step in lines if step < open_from]:
            self._closed_bytes += len(lines[step])
            del self._open[step]

    def state_dict(self) -> dict[str, Any]:
        if self._path and self._path.exists():
            with suppress(OSError):
                sync(self._path)
        return {"closed_bytes": self._closed_bytes, "open": self._open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._closed_bytes, self._open = state["closed_bytes"], state["open"]
