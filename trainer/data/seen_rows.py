"""Remembers which rows and groups of a table a model has seen, so that a later run never scores it on them."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.data.schema import NA_VALUES
from trainer.data.source import Source

Hashes = NDArray[np.uint64]
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class SeenRows:
    """It has a hash of each row, and of each group if the rows were split by one."""

    FILE: ClassVar[str] = "seen_rows.npz"  # in a run's folder

    rows: Hashes
    groups: Hashes

    @classmethod
    def of(cls, table: Source, group: str | None) -> "SeenRows":
        """Returns the hashes of a table, in its order. `group` is the column that its rows are split by, if any."""
        assert table.schema
        hashes = np.zeros(len(table.inputs), np.uint64)
        targets = np.asarray(table.targets).reshape(len(hashes), -1)
        names = [*(column.categories for column in table.schema.features), *[None] * targets.shape[1]]
        for values, categories in zip((*table.inputs.T, *targets.T), names, strict=True):
            hashes = (hashes ^ (hashes >> np.uint64(29)) ^ _cell_hashes(values, categories)) * _MIXER
        return cls(hashes, hashes[:0] if group is None else _group_hashes(group, table))

    @classmethod
    def read(cls, path: Path) -> "SeenRows":
        try:
            with np.load(path) as arrays:
                return cls(*(arrays[name].astype(np.uint64).ravel() for name in ("rows", "groups")))
        except Exception as error:  # A damaged archive has many kinds.
            raise UsageError(f"cannot read {path}: {error}") from None

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, rows=np.sort(self.rows), groups=np.unique(self.groups))

    def among(self, table: "SeenRows") -> NDArray[np.bool_]:
        """Returns, for each of a table's rows, whether it or its group has been seen."""
        is_seen = self._has_rows(table.rows)
        return is_seen | np.isin(table.groups, self.groups) if len(table.groups) else is_seen

    def joined(self, table: "SeenRows") -> "SeenRows":
        return SeenRows(
            np.append(self.rows, table.rows[~self._has_rows(table.rows)]), np.append(self.groups, table.groups)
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
