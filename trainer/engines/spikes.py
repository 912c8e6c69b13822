"""Tells a spike in the loss from noise, and finds the step at which the trouble behind it began.

Each function takes an array with a value for each step. An infinity in it was not finite, and NaN is not known.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Series = NDArray[np.floating]
_WINDOW = 50  # steps that say what is usual
_DEVIATIONS = 8  # A value must be so many standard deviations above the usual one.
LOSS_JUMP = 2  # And it must be so many times the usual one.
NORM_JUMP = 10
_SHARE_UNDONE = 0.25  # of what a run has gained. A hard batch late in a run undoes less, however small the loss is.
_LARGEST_NOISE = 1000  # times the usual loss
_FARTHEST_ONSET = 2000  # steps
_MOST_BLOCKS = 5000  # in which spikes are looked for


class Usual(NamedTuple):
    """The median of some steps, and how far above it a value must be to stand out."""

    value: float
    margin: float

    @property
    def limit(self) -> float:
        return self.value + self.margin


def usual_before(series: Series, place: int, jump: float) -> Usual | None:
    """Returns what was usual just before that place, or None if nothing is known."""
    window = series[max(0, place - _WINDOW) : place].astype(np.float64)
    if not len(window := window[np.isfinite(window)]):
        return None
    median = float(np.median(window))
    deviation = 1.48 * float(np.median(np.abs(window - median)))
    return Usual(median, max(_DEVIATIONS * deviation, (jump - 1 + (len(window) < 5)) * abs(median), 1e-30))


def first_level(losses: Series) -> float:
    """Returns the loss with which the run began."""
    known = losses[np.isfinite(losses)][:5]
    return float(known.min()) if len(known) else 0.0


def spike_height(
    losses: Series, place: int, first: float, jump: float = LOSS_JUMP, share_undone: float = _SHARE_UNDONE
) -> float:
    """Returns how far the loss at that place is above the usual one if it is a spike, and otherwise 0."""
    if np.isinf(losses[place]):
        return np.inf
    if not (usual := usual_before(losses, place, jump)):
        return 0.0
    height = float(losses[place]) - usual.value
    least = min(share_undone * (first - usual.value), _LARGEST_NOISE * abs(usual.value))
    return height if height > max(usual.margin, least) else 0.0


def find_spikes(losses: Series, most: int, start: int = 0, stop: int | None = None) -> list[int]:
    """Returns the places of the spikes in a range, those first that are highest above the losses before them.

    >>> find_spikes(np.array([1.0] * 60 + [9.0, 8.0] + [1.0] * 60 + [30.0]), 5)
    [122, 60]
    """
    first = first_level(losses)
    places = _highest_of_neighbours(losses[start:stop]) + start
    before = places[:, None] - np.arange(1, _WINDOW + 1)
    windows = np.where((before >= 0) & np.isfinite(earlier := losses[before.clip(0)]), earlier, np.nan)
    windows = np.sort(windows.astype(np.float64), 1)  # NaN comes last.
    counts = np.isfinite(windows).sum(1, keepdims=True)
    medians = np.take_along_axis(windows, np.hstack([(counts - 1) // 2, counts // 2]), 1).mean(1)
    heights = np.where(np.isinf(losses[places]), np.inf, losses[places] - medians)
    # A spike passes this quick test, which leaves few places for the whole one.
    least = np.fmax(np.abs(medians), np.fmin(_SHARE_UNDONE * (first - medians), _LARGEST_NOISE * np.abs(medians)))
    is_high = heights > np.nan_to_num(least)
    found: list[int] = []
    for place in places[is_high][np.argsort(-heights[is_high], kind="stable")].tolist():
        if all(abs(place - other) > _WINDOW for other in found) and spike_height(losses, place, first):
            found.append(place)
        if len(found) == most:
            break
    return found


def _highest_of_neighbours(losses: Series) -> NDArray[np.int64]:
    """Cuts a long series into blocks, and returns the place of the highest loss in each."""
    size = -(-len(losses) // _MOST_BLOCKS) or 1
    blocks = np.fmax(np.pad(losses, (0, -len(losses) % size), constant_values=np.nan), -np.inf).reshape(-1, size)
    return np.arange(0, len(losses), size) + blocks.argmax(1)  # type: ignore[no-any-return]


def worst_spike(losses: Series) -> int | None:
    return next(iter(find_spikes(losses, 1)), None)


def stands_out(series: Series, place: int, jump: float) -> bool:
    usual = usual_before(series, place, jump)
    return bool(np.isinf(series[place]) or (usual and series[place] > usual.limit))


def onset_of(losses: Series, norms: Series | None, place: int) -> int:
    """Returns the first place at which the loss or the gradient jumped, with the losses high from there to `place`.

    >>> onset_of(np.array([2.0, 90.0, 1.5, 1.0, np.inf]), None, 4), onset_of(np.array([2.0, 1.5, 4e3, 9e9]), None, 3)
    (4, 2)
    """
    first = first_level(losses)
    for start in range(max(1, place - _FARTHEST_ONSET), place):
        later = losses[start + 1 : place + 1]
        if np.isinf(losses[start]):
            return start
        usual = usual_before(losses, start, LOSS_JUMP)
        if not usual or np.mean(~(later < usual.value + usual.margin / 2)) < 0.7:
            continue
        if spike_height(losses, start, first):
            return start
        if norms is not None and stands_out(norms, start, NORM_JUMP) and not (norms[:start] >= norms[start]).any():
            return start
    return place


def describe_relapse(losses: Series) -> str | None:
    """Says so if a run's last losses are far above its best ones, by more than half of what it had gained."""
    size = max(3, min(20, len(losses) // 10))
    skipped = len(losses) % size
    blocks = losses[skipped:].astype(np.float64).reshape(-1, size)
    places = np.flatnonzero(np.isfinite(blocks).all(1))
    if len(places) < 2:
        return None
    medians = np.median(blocks[places], 1)
    best = int(medians.argmin())
    end = skipped + (int(places[best]) + 1) * size
    usual = usual_before(losses, end, LOSS_JUMP)
    assert usual
    least = max(abs(medians[best]), usual.margin / 3, (first_level(losses) - medians[best]) / 2)
    if medians[-1] - medians[best] <= least:
        return None
    return f"the loss ends at about {medians[-1]:.3g}, far above the {medians[best]:.3g} that it had at step {end:,}"
