"""Turns a wide sparse matrix into rows of codes and weights, for an `embedding_bag` layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.core.errors import UsageError

_MOST_CODES = 100_000
_MOST_CELLS = 2**28


class SparseRows:
    """Keeps the commonest columns that two training rows have, each scaled by its largest value."""

    def __init__(self, matrix: Any) -> None:
        matrix = _canonical(matrix)
        columns, entries, rows = np.unique(matrix.indices, return_inverse=True, return_counts=True)
        largest = np.zeros(len(columns))
        np.maximum.at(largest, entries, np.abs(matrix.data))
        commonest = np.argsort(-rows, kind="stable")[:_MOST_CODES]
        kept = np.sort(commonest[rows[commonest] >= min(2, rows.max(initial=0))])
        self._columns = columns[kept]
        # The mean row then has a norm of about 1.
        norm = np.sqrt(np.square(matrix.data / largest[entries]).sum() / matrix.shape[0])
        self._scales = 1 / (largest[kept] * norm)

    @property
    def count(self) -> int:
        """Returns the number of codes, of which 0 stands for nothing."""
        return len(self._columns) + 1

    def __call__(self, matrix: Any) -> NDArray[np.float32]:
        """Returns [row, 2, entry], with the codes first and the weights second."""
        matrix = _canonical(matrix)[:, self._columns]
        lengths = np.diff(matrix.indptr)
        longest = max(1, int(lengths.max()))
        if 2 * longest * len(lengths) > _MOST_CELLS:
            raise UsageError(
                f"X has {len(lengths):,} rows, of which row {lengths.argmax()} has {longest:,} values; "
                f"their product may be up to {_MOST_CELLS // 2:,}, so use fewer rows or fewer columns"
            )
        bags = np.zeros((len(lengths), 2, longest), np.float32)
        is_filled = np.arange(longest) < lengths[:, None]
        bags[:, 0][is_filled] = matrix.indices + 1
        bags[:, 1][is_filled] = matrix.data * self._scales[matrix.indices]
        return bags


def _canonical(matrix: Any) -> Any:
    from scipy import sparse

    matrix = sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not np.isfinite(matrix.data).all():
        raise UsageError("X is sparse and has a NaN, which cannot stand for a gap there; fill it in")
    return matrix
