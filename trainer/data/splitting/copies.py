"""Finds the rows that are copies of each other, so that a split can keep them on one side.

Equal rows are not always copies. In a table of a few coarse features they are separate observations, new data will
have them too, and holding them out together would hide whole cases from training.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

RowIds = NDArray[np.int64]  # a number for each row, which equal rows share

_ELEMENTS_AT_ONCE = 2**21
_SCREENED_FEATURES = 64  # Only rows that agree in this many features are compared in all of them.
_MAX_SAMPLED_ROWS = 5000
_FEW_CASES = 100
_MIN_ROWS_PER_CASE = 8


def find_copies(inputs: Sequence[Any], targets: Sequence[Any], are_fingerprints: bool = False) -> RowIds | None:
    """Returns a number for each row that copies share, or None if there are no copies.

    `inputs` and `targets` are lists of arrays with a row for each sample. With `are_fingerprints`, the inputs stand for
    samples that are too rich to be equal by chance.
    """
    size = len(inputs[0])
    by_inputs = _row_ids(inputs)
    cases = int(by_inputs.max()) + 1  # the number of different inputs
    if cases == size:
        return None
    by_targets = _row_ids(targets) if targets else np.zeros(size, np.int64)
    by_both = renumber(by_inputs * size + by_targets)
    counts = np.bincount(by_inputs)
    is_mixed = np.bincount(by_inputs[_first_rows(by_both)]) > 1  # for each case, whether it has several targets

    if is_mixed[counts > 1].mean() > 0.2:
        # The same inputs often come with other targets, so they are ordinary. Only a finely measured target can
        # still show that a whole row was copied.
        chance = _equal_pairs(by_targets) / math.comb(size, 2)
        exceeds_chance = _equal_pairs(by_both) > 10 * chance * _equal_pairs(by_inputs)
        return by_both if chance < 0.01 and exceeds_chance else None
    if cases < _FEW_CASES and size >= _MIN_ROWS_PER_CASE * cases:
        return None
    if not are_fingerprints:
        expected_pairs = math.comb(size, 2) * _chance_of_equal(inputs, by_inputs)
        if _equal_pairs(by_inputs) <= 2 * expected_pairs:
            return None
    # One common case, such as a row of zeros, may stand among rows that are otherwise rich.
    is_common = (counts > 20) & (is_mixed | (counts > size / 4))
    return renumber(np.where(is_common[by_inputs], cases + np.arange(size), by_inputs))


def renumber(values: NDArray[Any]) -> RowIds:
    """Numbers the different values from 0, in the order in which they first appear."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]


def _first_rows(ids: RowIds) -> RowIds:
    """Returns the first row that has each id."""
    return np.unique(ids, return_index=True)[1]


def _equal_pairs(ids: RowIds) -> int:
    """Returns the number of pairs of rows that have the same id."""
    counts = np.bincount(ids)
    return int((counts * (counts - 1) // 2).sum())


def _width(array: Any) -> int:
    return math.prod(array.shape[1:])


def _comparable_features(array: Any, rows: RowIds, stride: int = 1) -> NDArray[Any]:
    """Returns every `stride`-th feature of some rows, as 64-bit numbers whose bits are equal if their values are."""
    values = array[rows].reshape(len(rows), _width(array))[:, ::stride]
    if isinstance(values, torch.Tensor):
        values = torch.view_as_real(values).flatten(1) if values.is_complex() else values
        values = values.detach().cpu().to(torch.float64 if values.is_floating_point() else torch.int64).numpy()
    if values.dtype.kind != "f":
        return np.asarray(values, np.int64)
    return np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0)  # Adding 0 turns -0 into 0.


def _hash_rows(arrays: Sequence[Any], rows: RowIds, max_features: int | None) -> NDArray[np.uint64]:
    """Returns a hash of each of the `rows`, from about `max_features` evenly spaced features of each array."""
    hashes = np.zeros(len(rows), np.uint64)
    for position, array in enumerate(arrays):
        stride = 1
        if max_features:  # An odd stride does not keep to one column of an image.
            stride = max(1, _width(array) // max_features) | 1
        step = max(1, _ELEMENTS_AT_ONCE // max(1, _width(array)))
        for start in range(0, len(rows), step):
            bits = _comparable_features(array, rows[start : start + step], stride).view(np.uint64)
            factors = np.random.default_rng(position).integers(2**64, size=bits.shape[1], dtype=np.uint64)
            hashes[start : start + step] += (bits ^ (bits >> 32)) @ factors
    return hashes


def _row_ids(arrays: Sequence[Any]) -> RowIds:
    """Returns a number for each row, which rows share if they are equal in all the arrays."""
    rows = np.arange(len(arrays[0]))
    hashes = _hash_rows(arrays, rows, _SCREENED_FEATURES)
    ids = renumber(hashes)
    if max(map(_width, arrays)) < 2 * _SCREENED_FEATURES:
        return ids
    suspects = rows[np.bincount(ids)[ids] > 1]
    hashes[suspects] = _hash_rows(arrays, suspects, None)
    return renumber(hashes)


def _chance_of_equal(inputs: Sequence[Any], by_inputs: RowIds) -> float:
    """Estimates the chance that two separate observations are equal, as if their features were independent."""
    chance = 1.0
    size = len(by_inputs)
    for array in inputs:
        count = min(_MAX_SAMPLED_ROWS, max(32, _ELEMENTS_AT_ONCE // max(1, _width(array))))
        rows = np.sort(np.random.default_rng(0).permutation(size)[:count])
        cases = len(np.unique(by_inputs[rows]))
        for feature in _comparable_features(array, rows).T:
            values, counts = np.unique(feature, return_counts=True)
            is_measurement = len(values) == cases >= _FEW_CASES and (np.nan_to_num(values) % 1).any()
            chance *= 0.0 if is_measurement else float(np.square(counts / len(rows)).sum())
            if chance * size**2 < 1:
                return chance
    return chance
