"""Holds the rows that are to be predicted against the training rows, and refuses a column that is no longer the same.

A column may have gone empty, be in another unit, or have other names for all its categories. Ordinary drift, such as
later dates or growing numbers, passes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.data.preprocessing.profiles import MIN_ROWS, MIN_ROWS_IF_SEEN, Profile, is_gap, is_rescaled
from trainer.data.schema import Column
from trainer.data.source import Source

_SAMPLE_SIZE = 1000  # rows of a file that are kept for the judgement
_FEW_CATEGORIES = 12
_REMEDY = "give --allow-shift (in Python, allow_shift=True)"
_FAR = 5  # A value is an outlier if it lies this many times the training range beyond either of its ends.


class ShiftCheck:
    """Takes in a table a chunk at a time, and checks it as a whole. Its memory does not grow with the rows."""

    def __init__(self, features: list[Column], profiles: list[Profile]) -> None:
        self._features = features
        self._profiles = profiles
        self._rows = 0
        self._gap_counts = np.zeros(len(features), np.int64)
        # The sample holds the rows that drew the lowest random keys, so each row is as likely to be in it.
        self._random = np.random.default_rng(0)
        self._sample = np.zeros((0, len(features)))
        self._keys = np.zeros(0)
        self._outliers: dict[str, str] = {}  # a description of one far value, by column name
        # The values so far of each column of a few categories, until one of them is known from training.
        self._unseen_values = {
            position: set[str]()
            for position, (column, trained) in enumerate(zip(features, profiles, strict=True))
            if 2 <= len(column.categories or ()) <= _FEW_CATEGORIES and not trained.step
        }

    def update(self, source: Source) -> None:
        """Takes in the next chunk."""
        values = source.inputs
        values = values if isinstance(values, np.ndarray) else values.detach().cpu().double().numpy()
        self._note_outliers(values, source)
        self._note_unseen_values(values, source)
        if source.empty is not None and source.empty_rows_are_padding:
            values = values[~source.empty]
        self._rows += len(values)
        absent = [np.nan if column.absent is None else column.absent for column in self._features]
        self._gap_counts += (np.isnan(values) | (values == np.array(absent, np.float32))).sum(0)
        self._update_sample(values)

    def _update_sample(self, values: NDArray[Any]) -> None:
        keys = np.concatenate([self._keys, self._random.random(len(values))])
        kept = np.argsort(keys)[:_SAMPLE_SIZE]
        old = kept[kept < len(self._keys)]
        new = kept[kept >= len(self._keys)]
        self._sample = np.concatenate([self._sample[old], values[new - len(self._keys)]])
        self._keys = np.concatenate([keys[old], keys[new]])

    def _note_unseen_values(self, values: NDArray[Any], source: Source) -> None:
        later = source.schema.features if source.schema and self._unseen_values else []
        for i, found in list(self._unseen_values.items()):
            codes = np.unique(values[~is_gap(values[:, i], self._features[i]), i])
            has_known_value = (codes < len(self._features[i].categories or ())).any()
            if not later or has_known_value or len(found) > _FEW_CATEGORIES:
                del self._unseen_values[i]
            else:
                found.update((later[i].categories or ())[int(code)] for code in codes)

    def usual_ranges(self) -> list[tuple[float, float]]:
        """Returns, for each feature, the two values beyond which one is an outlier."""
        margins = [_FAR * (each.high - each.low) if each.high > each.low else math.inf for each in self._profiles]
        return [(each.low - margin, each.high + margin) for each, margin in zip(self._profiles, margins, strict=True)]

    def _note_outliers(self, values: NDArray[Any], source: Source) -> None:
        low, high = np.array([(each.low, each.high) for each in self._profiles]).T
        lowest, highest = np.array(self.usual_ranges()).T
        is_far = (np.fmin.reduce(values) < lowest) | (np.fmax.reduce(values) > highest)
        for i in np.flatnonzero(is_far):
            column = self._features[i]
            if column.is_number and not column.made_of and column.name not in self._outliers:
                row = int(np.nanargmax(np.abs(values[:, i] - (low[i] + high[i]) / 2)))
                place = f" in {source.place(row)}" if len(self._outliers) < 3 else ""  # Finding a line reads the file.
                self._outliers[column.name] = (
                    f"{column.name} is {values[row, i]:g}{place} (training had {low[i]:g} to {high[i]:g})"
                )

    def verify(self, table: str, allow_shift: bool, remedy: str = _REMEDY) -> None:
        """Raises if a column is no longer what it was, unless `allow_shift`, and warns of outliers."""
        if not allow_shift and (faults := list(self._faults().values())):
            more = [f"and {len(faults) - 10:,} more columns"] if len(faults) > 10 else []
            raise UsageError(
                f"{table} is not like the training data, so its predictions would be wrong. Mend it or, if it is as "
                f"you mean it, {remedy}:",
                *faults[:10],
                *more,
            )
        if self._outliers:
            logger.warning(f"some values are far outside training's: {listed(self._outliers.values(), 3)}")

    def _faults(self) -> dict[str, str]:
        """Returns a description of each column that has changed, by name."""
        found: dict[str, str] = {}
        for i, (column, trained) in enumerate(zip(self._features, self._profiles, strict=True)):
            name = column.source_name
            gaps = int(self._gap_counts[i])
            values = self._sample[:, i]
            values = values[np.isfinite(values)]
            if self._has_gone_empty(gaps, trained):
                found[name] = (
                    f"column {name} is empty in {gaps:,} of {self._rows:,} rows, "
                    f"and training had it in {math.floor(100 - 100 * trained.gaps)}%"
                )
            elif len(values) >= MIN_ROWS and self._is_renamed(i):
                found[name] = (
                    f"column {name} has {listed(sorted(self._unseen_values[i]), 4)}, "
                    f"and training had only {listed(filter(None, column.categories or ()), 4)}"
                )
            elif column.is_number and not column.made_of and is_rescaled(values, self._rows - gaps, trained):
                found[name] = (
                    f"column {name} seems to be in another unit: it runs from {values.min():g} to {values.max():g}, "
                    f"and in training from {trained.low:g} to {trained.high:g}"
                )
        return found

    def _is_renamed(self, position: int) -> bool:
        """True if a column has as many categories as in training and none of those, as when yes became 1."""
        column = self._features[position]
        known = len(column.categories or ()) - (column.absent is not None)
        return 2 <= known == len(self._unseen_values.get(position, ()))

    def _has_gone_empty(self, gaps: int, trained: Profile) -> bool:
        """True if nearly all rows lack the feature, and its gaps in training do not explain that."""
        is_chance = trained.gaps > 0.5 or (trained.gaps > 0 and gaps * math.log10(trained.gaps) > -9)
        min_rows = MIN_ROWS_IF_SEEN if trained.gaps else MIN_ROWS
        return gaps >= max(min_rows, 0.99 * self._rows) and not is_chance
