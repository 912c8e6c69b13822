"""Writes and reads metrics.jsonl, which has a line of JSON for each logged step.

All reading of that file is here: whole rows, each key's last value, and columns of numbers for long curves.
Each way skips a line that is damaged or still being written, by the rule of `_parse_row`.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, BinaryIO

from trainer.core.errors import SaveError
from trainer.core.log import logger
from trainer.registry.formatting import plain_values
from trainer.storage.atomic import sync

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Row = dict[str, Any]
# For each key, an array of shape [2, points] with its steps and its values. A value that was not finite is NaN.
Columns = dict[str, "NDArray[np.float64]"]

_FILE = "metrics.jsonl"
_CHUNK_BYTES = 1 << 16
_KEY = re.compile(rb'"(?:[^"\\]++|\\.)*+":')  # a key as JSON spells it, with its colon
_MAX_KEYS = 500  # that are read as columns
_MAX_CELLS = 4 << 20  # in one table that Polars parses
_NOT_FINITE = -1.5e308  # It stands in for null, which Polars would not tell from a key that a line lacks.
_MAX_EAGER_LINES = 64  # With more open lines than this, writing is throttled.


def read_metrics(run: Path) -> Iterator[Row]:
    """Yields each row of a run's metrics."""
    for row, _ in _read_lines(run / _FILE):
        if row:
            yield row


def last_metrics(run: Path) -> dict[str, tuple[int, Any]]:
    """Returns each key's last step and value. It reads backwards, and parses only the chunks that have a new key."""
    found: dict[str, tuple[int, Any]] = {}
    seen_keys: set[bytes] = set()
    with suppress(FileNotFoundError), (run / _FILE).open("rb") as file:
        for chunk in _chunks_backwards(file):
            if _has_only_keys(chunk, seen_keys):
                continue
            for line in reversed(chunk.split(b"\n")):
                if row := _parse_row(line):
                    seen_keys.update(_KEY.findall(line))
                    found |= {key: (row["run.step"], value) for key, value in row.items() if key not in found}
    return found


def rows_with_key(text: bytes, key: str) -> Iterator[Row]:
    """Yields the rows among some whole lines that have `key`, and parses no other line."""
    spelling = json.dumps(key).encode()
    end = 0
    while (position := text.find(spelling, end)) >= 0:
        start = text.rfind(b"\n", 0, position) + 1
        end = text.index(b"\n", position)
        row = _parse_row(text[start:end])
        if row and key in row:
            yield row


def row_of_step(text: bytes, step: int) -> Row | None:
    """Returns the row of that step among some whole lines, and parses no other line."""
    found = re.search(rb'\{"run\.step": %d[,}].*' % step, text)
    return _parse_row(found[0]) if found else None


def _parse_row(line: bytes) -> Row | None:
    """Returns the row on a line, or None if the line is cut short or damaged."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and "run.step" in row else None


def _read_lines(path: Path, offset: int = 0) -> Iterator[tuple[Row | None, int]]:
    """Yields the row on each line from `offset` on, and the offset at which that line ends."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line)
            yield _parse_row(line), offset


def _chunks_backwards(file: BinaryIO) -> Iterator[bytes]:
    """Yields a file in chunks of whole lines, from its end to its start."""
    end = file.seek(0, os.SEEK_END)
    line_end = b""  # the end of a line that starts in an earlier chunk
    while end:
        start = file.seek(max(0, end - max(_CHUNK_BYTES, len(line_end))))
        chunk = file.read(end - start) + line_end
        if start:
            line_end, _, chunk = chunk.partition(b"\n")
        yield chunk
        end = start


def _has_only_keys(text: bytes, keys: set[bytes]) -> bool:
    # For a few keys, counting each is much faster than the regular expression.
    if len(keys) <= 16 and sum(map(text.count, keys)) == text.count(b'":'):
        return True
    return keys.issuperset(_KEY.findall(text))


class ColumnParser:
    """Parses chunks of one metrics file into columns of numbers, fast enough for millions of steps.

    Polars does the parsing, and must be told the keys. So the parser remembers those that it has met.
    """

    def __init__(self) -> None:
        self._spellings: dict[str, bytes] = {"run.step": b'"run.step":'}  # each key as the file has it
        self._irregular: set[str] = set()  # the keys that have had values which are not numbers

    @property
    def is_full(self) -> bool:
        """True once the file has so many keys that further ones are left out."""
        return len(self._spellings) >= _MAX_KEYS

    def parse(self, text: bytes) -> Columns:
        """Returns the steps and the numbers of each key in some whole lines."""
        text = text.replace(b'": null', b'": %r' % _NOT_FINITE)
        self._learn_keys(text[: 1 << 14])
        columns = self._parse_known_keys(text)
        # Searching all the text for keys is slow, so it is done only if the known keys leave values unexplained.
        counts = {key: points.shape[1] for key, points in columns.items()}
        counts |= {key: text.count(self._spellings[key]) for key in self._irregular}
        if sum(counts.values()) == text.count(b'":') or self.is_full:
            return columns
        if self._learn_keys(text):
            columns = self._parse_known_keys(text)
        for key, spelling in self._spellings.items():
            numbers = columns[key].shape[1] if key in columns else 0
            if text.count(spelling) != numbers:
                self._irregular.add(key)
        return columns

    def _learn_keys(self, text: bytes) -> bool:
        """Remembers the keys in `text`, and returns whether any was new."""
        count_before = len(self._spellings)
        for spelling in dict.fromkeys(_KEY.findall(text)):
            if not self.is_full:
                with suppress(ValueError):
                    self._spellings.setdefault(json.loads(spelling.removesuffix(b":")), spelling)
        return len(self._spellings) > count_before

    def _parse_known_keys(self, text: bytes) -> Columns:
        # These are imported here, since commands such as `trainer get` read metrics and must start quickly.
        import numpy as np
        import polars as pl

        columns: Columns = {}
        keys = list(self._spellings) if text else []
        keys_at_once = max(1, _MAX_CELLS // (text.count(b"\n") + 1))
        for first in range(0, len(keys), keys_at_once):
            schema = dict.fromkeys(["run.step", *keys[first : first + keys_at_once]], pl.Float64)
            try:
                frame = pl.read_ndjson(text, schema=schema, ignore_errors=True)
            except pl.exceptions.PolarsError:
                frame = pl.read_ndjson(_without_damaged_lines(text), schema=schema, ignore_errors=True)
            steps = frame.get_column("run.step").to_numpy()
            for column in frame.iter_columns():
                if column.null_count() == len(column):
                    continue
                values = column.to_numpy()
                is_logged = np.isfinite(values) & (steps >= 0)
                if is_logged.any():
                    values = np.where(values == _NOT_FINITE, np.nan, values)
                    columns[column.name] = np.stack([steps[is_logged], values[is_logged]])
        return columns


def _without_damaged_lines(text: bytes) -> bytes:
    rows = filter(None, map(_parse_row, text.split(b"\n")))
    return b"".join(map(_line_of, rows)) or b"{}"  # Polars refuses an empty text.


def _line_of(row: Row) -> bytes:
    return (json.dumps(row) + "\n").encode()


class MetricsLog:
    """The value of `run.metrics`, which collects a row for each step and writes the rows to the run's folder.

    The newest rows are *open*: they may still gain values, so their lines are written anew at each flush.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._closed_bytes = 0  # the length of the file's lines that will not change again
        self._open: dict[int, Row] = {}
        self._bookmark = (-1, 0)  # a closed line's step, and the offset at which that line ends
        self._throttled_until = 0.0
        self._write_error: str | None = None  # why the last attempt to write failed
        self.write_steps: Callable[[], None] | None = None  # It writes each step's loss, while the run trains.

    def write_into(self, run: Path | None) -> None:
        """Sets the run folder. With None, all rows stay in memory."""
        self._path = run / _FILE if run else None

    def add(self, step: int, epoch: int, values: Mapping[str, Any]) -> None:
        """Adds those of `values` that JSON can hold to the row of `step`."""
        if plain := plain_values(values):
            self._open.setdefault(step, {"run.step": step, "run.epoch": epoch}).update(plain)

    def rows(self, first_step: int = 0) -> list[Row]:
        """Returns the rows from that step on, written or not. Asking for ever later steps reads each line once."""
        written = self._written_rows(self._path, first_step) if self._path else {}
        return [row for step, row in sorted((written | self._open).items()) if step >= first_step]

    def _written_rows(self, path: Path, first_step: int) -> dict[int, Row]:
        found: dict[int, Row] = {}
        step, offset = self._bookmark if self._bookmark[0] < first_step else (-1, 0)
        for row, line_end in _read_lines(path, offset):
            if row:
                step = row["run.step"]
            if row and step >= first_step:
                found[step] = row
            elif line_end <= self._closed_bytes and not found:
                self._bookmark = (step, line_end)
        return found

    def flush(self, open_from: int, may_wait: bool = False) -> None:
        """Writes all rows, and closes those before the step `open_from`.

        With `may_wait`, flushes are skipped so that many open rows, as on a full disk, take at most 2% of the time.
        """
        if not self._path or (may_wait and monotonic() < self._throttled_until):
            return
        began = monotonic()
        self._write(self._path, open_from)
        self._throttled_until = began + 50 * (monotonic() - began) if len(self._open) > _MAX_EAGER_LINES else 0.0

    def flush_for_page(self) -> None:
        """Writes all that the page draws: the rows, and each step's loss."""
        self.flush(0, may_wait=True)
        if self.write_steps:
            self.write_steps()

    def check_written(self) -> None:
        """Raises a `SaveError` if lines are missing from the file, after one more attempt."""
        if self._write_error:
            self.flush(0)
        if self._write_error:
            raise SaveError(f"{self._write_error}. Mend that, and resume the run")

    def _write(self, path: Path, open_from: int) -> None:
        lines = {step: _line_of(row) for step, row in sorted(self._open.items())}
        try:
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                if file.seek(0, os.SEEK_END) < self._closed_bytes:  # It has been cut short since the checkpoint.
                    file.seek(0)
                    self._closed_bytes = file.read().rfind(b"\n") + 1
                file.seek(self._closed_bytes)
                file.write(b"".join(lines.values()))
                file.truncate()
        except OSError as error:  # The rows stay open, for when there is room again.
            if not self._write_error:
                logger.error(f"cannot write {path}: {error.strerror}; the run goes on")
            self._write_error = f"cannot write {path}: {error.strerror}"
            return
        self._write_error = None
        for step, line in lines.items():
            if step < open_from:
                self._closed_bytes += len(line)
                del self._open[step]

    def state_dict(self) -> dict[str, Any]:
        # The lines that a checkpoint counts as closed must be on the disk before it is.
        if self._path and self._path.exists():
            with suppress(OSError):
                sync(self._path)
        return {"closed_bytes": self._closed_bytes, "open": self._open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._closed_bytes = state["closed_bytes"]
        self._open = state["open"]
        self._bookmark = (-1, 0)
