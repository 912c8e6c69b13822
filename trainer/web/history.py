"""Reads downsampled curves from a metrics.jsonl of any length, which may still be growing."""

import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from trainer.storage.metrics import ColumnParser, rows_with_key

# A series is an array of [field][bucket]. A bucket stands for some points, and keeps the lowest and the highest.
_COUNT, _STEP, _MEAN, _LOW_STEP, _LOW, _HIGH_STEP, _HIGH = range(7)
Series = NDArray[np.float64]

_SHOWN_BUCKETS = 700  # A curve is drawn with this many buckets, which is about a panel's width.
_KEPT_BUCKETS = 512  # This many buckets are kept for each piece of the file.
_PIECE_BYTES = 4 << 20  # This many bytes are read at once.
_OPEN_BYTES = 1 << 20  # The run may still rewrite this many bytes at the end of the file.


def _merge_buckets(series: Series, groups: NDArray[Any]) -> Series:
    """Returns the series with one bucket for each stretch of equal values in `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    sizes = np.diff(starts, append=len(groups))
    counts = np.add.reduceat(series[_COUNT], starts)
    fields = [counts, *(np.add.reduceat(series[each] * series[_COUNT], starts) / counts for each in (_STEP, _MEAN))]
    for step, value, pick in ((_LOW_STEP, _LOW, np.minimum), (_HIGH_STEP, _HIGH, np.maximum)):
        extremes = pick.reduceat(series[value], starts)
        places = np.where(series[value] == extremes.repeat(sizes), series[step], -1)
        fields += [np.maximum.reduceat(places, starts), extremes]
    return np.stack(fields)


def _rounded(values: NDArray[Any]) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]


def _points_to_plot(series: Series, first: float, last: float) -> dict[str, Any]:
    """Returns the points to plot from step `first` to `last`, and one beyond each end.

    If points were merged, it gives each bucket's extremes, and also their `means` for smoothing.
    """
    start, stop = np.searchsorted(series[_STEP], [first, last])
    series = series[:, max(0, start - 1) : stop + 2]
    if series.shape[1] > 2 * _SHOWN_BUCKETS:
        width = np.ptp(series[_STEP]) / _SHOWN_BUCKETS or 1
        series = _merge_buckets(series, (series[_STEP] - series[_STEP].min()) // width)
    if series[_COUNT].max() == 1:
        return {"steps": series[_STEP].astype(int).tolist(), "values": _rounded(series[_MEAN])}
    steps = series[[_LOW_STEP, _HIGH_STEP]].ravel()
    values = series[[_LOW, _HIGH]].ravel()
    steps, order = np.unique(steps, return_index=True)
    means = {"steps": series[_STEP].astype(int).tolist(), "values": _rounded(series[_MEAN])}
    return {"steps": steps.astype(int).tolist(), "values": _rounded(values[order]), "means": means}


@dataclass(eq=False)
class _Piece:
    """The parsed metrics of one range of the file's bytes."""

    start: int
    end: int
    ending: bytes  # If the file's last bytes here differ from these, a resumed run has rewritten the piece.
    series: dict[str, Series]
    lasts: dict[str, tuple[int, float]]
    edits: list[dict[str, Any]]
    steps: tuple[float, float]


def _edits(text: bytes) -> Iterator[dict[str, Any]]:
    for row in rows_with_key(text, "run.edited"):
        if isinstance(row["run.edited"], list):
            yield {"step": row["run.step"], "values": {str(key): row.get(str(key)) for key in row["run.edited"]}}


class History:
    """A run's metrics. Each piece of the file is parsed once and kept downsampled, and read again for a zoom."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._pieces: list[_Piece] = []
        self._is_open = False  # This is true while the last piece may still change.
        self._parser = ColumnParser()
        self._read_in_detail = functools.lru_cache(2)(self._read_again)
        self.version = ""

    def update(self) -> None:
        with self._lock, self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (version := f"{status.st_size}-{status.st_mtime_ns}") == self.version:
                return
            pieces = self._pieces[: len(self._pieces) - self._is_open]
            while pieces and not self._still_ends(file, pieces[-1]):
                pieces.pop()
            self._is_open = False
            while not self._is_open:
                start = file.seek(pieces[-1].end if pieces else 0)
                self._is_open = status.st_size - start <= 2 * _OPEN_BYTES
                size = (
                    status.st_size - start if self._is_open else min(_PIECE_BYTES, status.st_size - start - _OPEN_BYTES)
                )
                text = file.read(size) + file.readline(_PIECE_BYTES)
                pieces.append(self._piece(text[: text.rfind(b"\n") + 1], start, start + len(text), not self._is_open))
            self._pieces, self.version = pieces, version

    @staticmethod
    def _still_ends(file: BinaryIO, piece: _Piece) -> bool:
        file.seek(piece.end - len(piece.ending))
        return file.read(len(piece.ending)) == piece.ending

    def _read_again(self, piece: _Piece) -> _Piece:
        with self._path.open("rb") as file:
            file.seek(piece.start)
            text = file.read(piece.end - piece.start)
        return self._piece(text, piece.start, piece.end, False) if text.endswith(piece.ending) else piece

    def _piece(self, text: bytes, start: int, end: int, is_coarse: bool) -> _Piece:
        series, lasts = {}, {}
        for key, (steps, values) in self._parser.parse(text).items():
            lasts[key] = (int(steps[-1]), float(values[-1]))
            series[key] = np.stack([np.ones_like(steps), steps, values, steps, values, steps, values])
            if is_coarse:
                series[key] = _merge_buckets(series[key], np.arange(len(steps)) * _KEPT_BUCKETS // len(steps))
        steps = series.pop("run.step")[[_LOW, _HIGH]] if series else np.zeros(1)
        return _Piece(start, end, text[-256:], series, lasts, list(_edits(text)), (steps.min(), steps.max()))

    @property
    def is_cut(self) -> bool:
        return self._parser.is_full

    def lasts(self) -> dict[str, tuple[int, float]]:
        """Returns the last step and value of each key."""
        return {key: last for piece in self._pieces for key, last in piece.lasts.items()}

    def edits(self) -> list[dict[str, Any]]:
        return [edit for piece in self._pieces for edit in piece.edits]

    def extreme(self, key: str, mode: str) -> int | None:
        """Returns the step of the key's lowest or highest value, or None if it has no values."""
        if not (parts := [piece.series[key] for piece in self._pieces if key in piece.series]):
            return None
        series = np.hstack(parts)
        if mode == "min":
            return int(series[_LOW_STEP, series[_LOW].argmin()])
        return int(series[_HIGH_STEP, series[_HIGH].argmax()])

    def curves(self, first: float = -np.inf, last: float = np.inf) -> dict[str, dict[str, Any]]:
        with self._lock:
            pieces = self._pieces
            lasts = self.lasts()
            closed = pieces[: len(pieces) - self._is_open]
            visible = [each for each in closed if each.steps[0] <= last and each.steps[1] >= first]
            if len(visible) <= 2:  # The view is zoomed in, so these pieces are read again in full detail.
                pieces = [self._read_in_detail(each) if each in visible else each for each in pieces]
        edited = [key for edit in self.edits() for key in edit["values"]]
        curves = {}
        for key in dict.fromkeys(key for piece in pieces for key in piece.series if key in lasts):
            series = np.hstack([piece.series[key] for piece in pieces if key in piece.series])
            if not key.startswith("run.") and series[_COUNT].sum() > edited.count(key):
                is_constant = bool(series[_LOW].min() == series[_HIGH].max())
                curves[key] = _points_to_plot(series, first, last) | {"last": lasts[key][1], "constant": is_constant}
        return curves
