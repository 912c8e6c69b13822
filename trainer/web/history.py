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

from trainer.storage.metrics import ColumnParser, Columns, Row, row_of_step, rows_with_key

# A series is an array of [field][bucket]. A bucket stands for some points, and keeps the lowest and the highest.
_COUNT, _STEP, _MEAN, _LOW_STEP, _LOW, _HIGH_STEP, _HIGH = range(7)
Series = NDArray[np.float64]

_SHOWN_BUCKETS = 700  # A curve is drawn with this many buckets, which is about a panel's width.
_KEPT_BUCKETS = 512  # This many buckets are kept for each piece of the file.
_PIECE_BYTES = 4 << 20  # This many bytes are read at once.
_OPEN_BYTES = 1 << 20  # The run may still rewrite this many bytes at the end of the file.
_PEAKS = ("train.max_loss", "train.max_grad_norm")  # Each is of an earlier step, which the key `..._step` gives.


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


def _points(steps: NDArray[Any], values: NDArray[Any]) -> dict[str, Any]:
    return {"steps": steps.astype(int).tolist(), "values": _rounded(values)}


def _thinned(series: Series) -> Series:
    """Merges the buckets of a long series into about as many as are drawn."""
    if series.shape[1] <= 2 * _SHOWN_BUCKETS:
        return series
    width = np.ptp(series[_STEP]) / _SHOWN_BUCKETS or 1
    return _merge_buckets(series, (series[_STEP] - series[_STEP].min()) // width)


def _around(steps: NDArray[Any], first: float, last: float) -> slice:
    """Returns the part of a long curve that lies between two steps, and a little more. A short one stays whole."""
    start, stop = np.searchsorted(steps, [first, last])
    return slice(max(0, start - 2), stop + 2) if len(steps) > 2 * _SHOWN_BUCKETS else slice(None)


def _points_to_plot(series: Series, latest: tuple[int, float]) -> dict[str, Any]:
    """Returns logged points, each under its own step: those of a bucket are its lowest and its highest."""
    series = _thinned(series)
    steps = series[[_LOW_STEP, _HIGH_STEP]].ravel()
    values = series[[_LOW, _HIGH]].ravel()
    if np.isfinite(latest[1]):
        steps, values = np.append(steps, latest[0]), np.append(values, latest[1])
    steps, order = np.unique(steps, return_index=True)
    return _points(steps, values[order]) | {"is_thinned": bool((series[_COUNT] > 1).any())}


def _spread_out(steps: NDArray[Any], most: int) -> NDArray[Any]:
    """Returns the first and the last of many steps, and the first in each of `most` equal stretches between them."""
    if len(steps) <= most:
        return steps
    _, places = np.unique((steps - steps[0]) // (np.ptp(steps) / most or 1), return_index=True)
    return np.union1d(steps[places], steps[-1:])


def _with_peaks_at_their_steps(columns: Columns) -> Columns:
    for key in _PEAKS:
        if key in columns and (places := columns.pop(f"{key}_step", None)) is not None:
            _, own, other = np.intersect1d(columns[key][0], places[0], return_indices=True)
            steps, order = np.unique(places[1, other], return_index=True)
            columns[key] = np.stack([steps, columns[key][1, own][order]])[:, np.isfinite(steps)]
    return columns


@dataclass(eq=False)
class _Piece:
    """The parsed metrics of one range of the file's bytes."""

    start: int
    end: int
    ending: bytes  # If the file's last bytes here differ from these, a resumed run has rewritten the piece.
    series: dict[str, Series]  # the finite values
    gaps: dict[str, NDArray[np.float64]]  # the steps at which a value was not finite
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
        self._stamp = ""
        self._beginning = b""

    def update(self) -> None:
        with self._lock, self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (stamp := f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}") == self._stamp:
                return
            if (beginning := file.read(256)) != self._beginning:  # It is another run's file.
                self._beginning = beginning
                self._pieces = []
                self._parser = ColumnParser()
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
            self._pieces = pieces
            self._stamp = stamp

    @staticmethod
    def _still_ends(file: BinaryIO, piece: _Piece) -> bool:
        file.seek(piece.end - len(piece.ending))
        return file.read(len(piece.ending)) == piece.ending

    def _text_of(self, piece: _Piece) -> bytes:
        """Returns the piece's lines, or none if they have been rewritten since."""
        with self._path.open("rb") as file:
            file.seek(piece.start)
            text = file.read(piece.end - piece.start)
        return text if piece is self._pieces[-1] or text.endswith(piece.ending) else b""

    def _read_again(self, piece: _Piece) -> _Piece:
        return self._piece(text, piece.start, piece.end, False) if (text := self._text_of(piece)) else piece

    def _piece(self, text: bytes, start: int, end: int, is_coarse: bool) -> _Piece:
        piece = _Piece(start, end, text[-256:], {}, {}, {}, list(_edits(text)), (0, 0))
        for key, column in _with_peaks_at_their_steps(self._parser.parse(text)).items():
            is_finite = np.isfinite(column[1])
            if key.endswith("grad_norm") or not column.size:  # A step that made no update has no norm.
                if not is_finite.any():
                    continue
                column = column[:, is_finite]
            elif not is_finite.all():
                piece.gaps[key] = _spread_out(column[0, ~is_finite], _KEPT_BUCKETS if is_coarse else len(is_finite))
            piece.lasts[key] = (int(column[0, -1]), float(column[1, -1]))
            steps, values = column[:, np.isfinite(column[1])] if key in piece.gaps else column
            series = np.stack([np.ones_like(steps), steps, values, steps, values, steps, values])
            if is_coarse and len(steps):
                series = _merge_buckets(series, np.arange(len(steps)) * _KEPT_BUCKETS // len(steps))
            piece.series[key] = series
        if (logged := piece.series.pop("run.step", None)) is not None:
            piece.steps = (logged[_LOW].min(), logged[_HIGH].max())
        return piece

    @property
    def is_cut(self) -> bool:
        return self._parser.is_full

    def lasts(self) -> dict[str, tuple[int, float | None]]:
        """Returns the last step and value of each key. A value that is not finite is None."""
        lasts = {key: last for piece in self._pieces for key, last in piece.lasts.items()}
        return {key: (step, value if np.isfinite(value) else None) for key, (step, value) in lasts.items()}

    def edits(self) -> list[dict[str, Any]]:
        return [edit for piece in self._pieces for edit in piece.edits]

    def highs(self, key: str) -> NDArray[np.float64]:
        """Returns the steps and the values of the key's points or, where they are thinned, of the highest ones."""
        return _joined(self._pieces, key)[[_HIGH_STEP, _HIGH]]

    def lowest_step(self, key: str) -> int | None:
        series = _joined(self._pieces, key)
        return int(series[_LOW_STEP, series[_LOW].argmin()]) if series.size else None

    def row(self, step: int) -> Row:
        """Returns what was logged for that step."""
        for piece in self._pieces:
            if piece.steps[0] <= step <= piece.steps[1] and (row := row_of_step(self._text_of(piece), step)):
                return {
                    key: value
                    for key, value in row.items()
                    if row.get(f"{key}_step", step) == step or key not in _PEAKS
                }
        return {}

    def curves(self, first: float = -np.inf, last: float = np.inf) -> dict[str, dict[str, Any]]:
        """Returns each key's points and gaps between two steps. Its `means`, for smoothing, are of the whole run."""
        with self._lock:
            pieces = detailed = self._pieces
            closed = pieces[: len(pieces) - self._is_open]
            visible = [each for each in closed if each.steps[0] <= last and each.steps[1] >= first]
            if len(visible) <= 2:  # The view is zoomed in, so these pieces are read again in full detail.
                detailed = [self._read_in_detail(each) if each in visible else each for each in pieces]
        lasts = {key: last for piece in pieces for key, last in piece.lasts.items() if not key.startswith("run.")}
        edited = [key for edit in self.edits() for key in edit["values"]]
        curves = {}
        for key, latest in lasts.items():
            whole = _joined(pieces, key)
            gaps = np.hstack([piece.gaps.get(key, ()) for piece in detailed])
            if whole[_COUNT].sum() + len(gaps) <= edited.count(key):  # It is a setting, logged only as it was edited.
                continue
            series = _joined(detailed, key)
            means = _thinned(whole)
            curves[key] = _points_to_plot(series[:, _around(series[_STEP], first, last)], latest) | {
                "gaps": _spread_out(gaps[_around(gaps, first, last)], _SHOWN_BUCKETS).astype(int).tolist(),
                "last": latest[1] if np.isfinite(latest[1]) else None,
                "last_step": latest[0],
                "constant": bool(not len(gaps) and whole[_LOW].min() == whole[_HIGH].max()),
            }
            if whole[_COUNT].sum() > 2 * _SHOWN_BUCKETS:
                curves[key]["means"] = _points(means[_STEP], means[_MEAN])
        return curves


def _joined(pieces: list[_Piece], key: str) -> Series:
    return np.hstack([np.zeros((7, 0)), *(piece.series[key] for piece in pieces if key in piece.series)])
