"""Remembers which rows and groups of a table a model has seen, so that a later run never scores it on them."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.data.schema import NA_VALUES
from trainer.data.source import Source

Hashes = NDArray[np.uint64]
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_BANDS = 4  # The columns are dealt into so many bands, of which a row that was brought up to date keeps some.
_LEAST_DISTINCT = 0.99  # A part of the rows tells them apart if it has this share of their number of values.


def _no_hashes() -> Hashes:
    return np.zeros(0, np.uint64)


def _mixed(hashes: Hashes, more: Hashes) -> Hashes:
    return (hashes ^ (hashes >> np.uint64(29)) ^ more) * _MIXER


@dataclass(frozen=True)
class TableHashes:
    """The hashes of a table, in its order."""

    rows: Hashes
    groups: Hashes  # empty unless its rows are split by group
    bands: list[Hashes]  # of each band of its columns

    @classmethod
    def of(cls, table: Source, group: str | None) -> "TableHashes":
        """`group` is the column that the table's rows are split by, if any."""
        assert table.schema
        bands = [np.full(len(table.inputs), number + 1, np.uint64) for number in range(_BANDS)]
        targets = np.asarray(table.targets).reshape(len(table.inputs), -1)
        names = [*(column.categories for column in table.schema.features), *[None] * targets.shape[1]]
        for number, (values, categories) in enumerate(zip((*table.inputs.T, *targets.T), names, strict=True)):
            bands[number % _BANDS] = _mixed(bands[number % _BANDS], _cell_hashes(values, categories))
        return cls(reduce(_mixed, bands), _no_hashes() if group is None else _group_hashes(group, table), bands)

    def without_band(self, number: int) -> Hashes:
        return reduce(_mixed, self.bands[:number] + self.bands[number + 1 :])

    def telling_parts(self) -> Hashes:
        """Returns the hashes of the bands that tell the rows apart or, if none does, of all bands but one that do."""
        least = _LEAST_DISTINCT * len(np.unique(self.rows))
        for candidates in (self.bands, map(self.without_band, range(_BANDS))):
            if telling := [each for each in map(np.unique, candidates) if len(each) >= least]:
                return np.concatenate(telling)
        return _no_hashes()


@dataclass(frozen=True)
class SeenRows:
    """It has a hash of each row, of each group, and of the parts by which a changed row is known again."""

    FILE: ClassVar[str] = "seen_rows.npz"  # in a run's folder

    rows: Hashes = field(default_factory=_no_hashes)
    groups: Hashes = field(default_factory=_no_hashes)
    parts: Hashes = field(default_factory=_no_hashes)

    @classmethod
    def read(cls, path: Path) -> "SeenRows":
        try:
            with np.load(path) as arrays:
                return cls(*(arrays[name].astype(np.uint64).ravel() for name in ("rows", "groups", "parts")))
        except Exception as error:  # A damaged archive has many kinds.
            raise UsageError(f"cannot read {path}: {error}") from None

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, rows=np.sort(self.rows), groups=np.unique(self.groups), parts=np.unique(self.parts))

    def among(self, table: TableHashes, finds_changed_rows: bool) -> NDArray[np.bool_]:
        """Returns, for each of a table's rows, whether it or its group has been seen."""
        is_seen = self._has_rows(table.rows)
        if finds_changed_rows:
            is_other = ~np.isin(table.rows, self.rows)
            for part in (*table.bands, *map(table.without_band, range(_BANDS))):
                is_seen |= is_other & np.isin(part, self.parts)
        return is_seen | np.isin(table.groups, self.groups) if len(table.groups) else is_seen

    def joined(self, table: TableHashes) -> "SeenRows":
        return SeenRows(
            np.append(self.rows, table.rows[~self._has_rows(table.rows)]),
            np.append(self.groups, table.groups),
            np.append(self.parts, table.telling_parts()),
        )

    def _has_rows(self, rows: Hashes) -> NDArray[np.bool_]:
        """Of equal rows, the first ones have been seen, as many as there were."""
        own = np.sort(self.rows)
        counts = own.searchsorted(rows, "right") - own.searchsorted(rows)
        order = rows.argsort(kind="stable")
        repeats = np.empty(len(rows), np.int64)
        repeats[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
        return repeats < counts


def _text_hashes(texts: Iterable[str]) -> Hashes:
    encoded = [text.casefold().encode(errors="replace") for text in texts]
    return np.array([zlib.crc32(each) << 32 | zlib.crc32(each[::-1]) for each in encoded], np.uint64)


def _cell_hashes(values: NDArray[Any], categories: Sequence[str] | None) -> Hashes:
    """A category counts by its name, since its position depends on the table."""
    if categories is None:
        bits: Hashes = np.nan_to_num(values.astype(np.float64) + 0, nan=1e300).view(np.uint64)
        return bits
    table = _text_hashes(["" if name in NA_VALUES else name for name in (*categories, "")])
    positions: NDArray[np.int64] = np.nan_to_num(values, nan=len(categories)).astype(np.int64)
    return table[positions]


def _group_hashes(group: str, table: Source) -> Hashes:
    from trainer.data.splitting.keys import group_names  # Polars takes a while to import.

    names, rows = group_names(group, table)
    return _text_hashes(names)[rows]
