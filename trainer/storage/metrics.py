"""Writes and reads metrics.jsonl."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from trainer.core.errors import SaveError
from trainer.core.log import logger
from trainer.registry.plain import plain_values
from trainer.storage.atomic import sync

_FILE = "metrics.jsonl"
_PIECE = 1 << 16
_KEY = re.compile(rb'"[^"]*":')
_FEW_LINES = 64


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """Each whole line."""
    with suppress(FileNotFoundError), (run / _FILE).open("rb") as file:
        yield from filter(None, map(parsed_row, file))


def last_metrics(run: Path) -> dict[str, tuple[int, Any]]:
    """Each key's last step and value. From the end backwards, it parses only the pieces that have a new key."""
    found: dict[str, tuple[int, Any]] = {}
    seen: set[bytes] = set()
    with suppress(FileNotFoundError), (run / _FILE).open("rb") as file:
        end, rest = file.seek(0, os.SEEK_END), b""
        while end:
            start = file.seek(max(0, end - max(_PIECE, len(rest))))
            piece, end = file.read(end - start) + rest, start
            rest, _, piece = piece.partition(b"\n") if start else (b"", b"", piece)
            is_known = len(seen) <= 16 and sum(map(piece.count, seen)) == piece.count(b'":')
            for line in () if is_known or seen.issuperset(_KEY.findall(piece)) else reversed(piece.split(b"\n")):
                if row := parsed_row(line):
                    seen.update(_KEY.findall(line))
                    found |= {key: (row["run.step"], value) for key, value in row.items() if key not in found}
    return found


def parsed_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and "run.step" in row else None


class MetricsLog:
    """`run.metrics`: a line for each step. The newest lines stay open, and are written anew when they gain values."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._closed_bytes = 0
        self._open: dict[int, dict[str, Any]] = {}
        self._bookmark = (-1, 0)  # a closed line's step, and the offset at which that line ends
        self._rest_until = 0.0
        self._fault: str | None = None  # why the last attempt to write failed

    def write_into(self, run: Path | None) -> None:
        self._path = run and run / _FILE

    def add(self, step: int, epoch: int, values: Mapping[str, Any]) -> None:
        """Adds those of `values` that JSON can hold to the line of `step`."""
        if plain := plain_values(values):
            self._open.setdefault(step, {"run.step": step, "run.epoch": epoch}).update(plain)

    def rows(self, first_step: int = 0) -> list[dict[str, Any]]:
        """Returns the lines from that step on, written or not. Asking for ever later steps reads each line once."""
        written: dict[int, dict[str, Any]] = {}
        step, offset = self._bookmark if self._bookmark[0] < first_step else (-1, 0)
        if self._path:
            with suppress(FileNotFoundError), self._path.open("rb") as file:
                file.seek(offset)
                for line in file:
                    offset += len(line)
                    if (row := parsed_row(line)) and (step := row["run.step"]) >= first_step:
                        written[step] = row
                    elif offset <= self._closed_bytes and not written:
                        self._bookmark = (step, offset)
        return [row for step, row in sorted((written | self._open).items()) if step >= first_step]

    def flush(self, open_from: int, may_wait: bool = False) -> None:
        """Writes all lines. Those before the step `open_from` will not change again.

        With `may_wait`, many lines that stay open, as on a full disk, take at most 2% of the time.
        """
        if self._path and not (may_wait and monotonic() < self._rest_until):
            began = monotonic()
            self._write(self._path, open_from)
            self._rest_until = began + 50 * (monotonic() - began) if len(self._open) > _FEW_LINES else 0.0

    def check_written(self) -> None:
        """Raises a `SaveError` if lines are missing from the file, after one more attempt."""
        if self._fault:
            self.flush(0)
        if self._fault:
            raise SaveError(f"{self._fault}. Mend that, and resume the run")

    def _write(self, path: Path, open_from: int) -> None:
        lines = {step: (json.dumps(row) + "\n").encode() for step, row in sorted(self._open.items())}
        try:
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                if file.seek(0, os.SEEK_END) < self._closed_bytes:  # cut short since the checkpoint
                    file.seek(0)
                    self._closed_bytes = file.read().rfind(b"\n") + 1
                file.seek(self._closed_bytes)
                file.write(b"".join(lines.values()))
                file.truncate()
        except OSError as error:  # the lines stay open, for when there is room again
            if not self._fault:
                logger.error(f"cannot write {path}: {error.strerror}; the run goes on")
            self._fault = f"cannot write {path}: {error.strerror}"
            return
        self._fault = None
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
        self._bookmark = (-1, 0)
