"""Finds columns that give the target away."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_Values = NDArray[Any]
_MIN_ROWS = 50
_MAX_ROWS = 20_000
_MAX_SUMMANDS = 300


class Leak(NamedTuple):
    is_certain: bool  # whether the column is the target in another form
    reason: str


def find_leaks(
    numbers: Mapping[str, _Values], codes: Mapping[str, _Values], target: _Values, is_class: bool
) -> dict[str, Leak]:
    """Returns the suspect columns, among those of numbers and those of categories' codes. NaN is a missing value."""
    if len(target) < _MIN_ROWS or target.ndim != 1 or len(np.unique(target)) < 2:
        return {}
    stride = math.ceil(len(target) / _MAX_ROWS)
    target = target[::stride]
    numbers = {name: values[::stride].astype(np.float64) for name, values in numbers.items()}
    codes = {name: values[::stride] for name, values in codes.items()}
    leaks = {}
    for name, values in (numbers | codes).items():
        if is_class and _is_renaming(values, target):
            leaks[name] = Leak(True, "it is the target under other names")
        elif is_class and _is_renaming(np.isnan(values), target):
            leaks[name] = Leak(True, "it is missing for exactly one label")
        elif not is_class and name in numbers and _correlation(values, target) > 0.99999:
            leaks[name] = Leak(True, "it is the target in other units")
        elif _explained_variance(values, target, name in numbers, is_class) > 0.99:
            leaks[name] = Leak(False, "it alone predicts the target almost perfectly")
    if not is_class and not any(leak.is_certain for leak in leaks.values()):
        complete = {name: values for name, values in numbers.items() if np.isfinite(values).all()}
        summands = _summands(complete, target)
        leaks |= dict.fromkeys(summands, Leak(True, f"the target is a sum of {', '.join(summands)}"))
    return leaks


def _dense_ranks(values: _Values) -> _Values:
    return np.unique(values, return_inverse=True)[1]


def _is_renaming(values: _Values, target: _Values) -> bool:
    """True if each value goes with exactly one target, and each target with one value."""
    value_ids = _dense_ranks(values)
    target_ids = _dense_ranks(target)
    pair_ids = value_ids * (target_ids.max() + 1) + target_ids
    return bool(value_ids.max() == target_ids.max() and len(np.unique(pair_ids)) == value_ids.max() + 1)


def _correlation(values: _Values, target: _Values) -> float:
    is_known = np.isfinite(values)
    if is_known.mean() < 0.5 or not (values[is_known].std() and target[is_known].std()):
        return 0.0
    return abs(float(np.corrcoef(values[is_known], target[is_known])[0, 1]))


def _explained_variance(values: _Values, target: _Values, is_number: bool, is_class: bool) -> float:
    """Returns the share of the target's variance that is gone if each row is predicted by its neighbour in `values`."""
    order = np.lexsort((np.random.default_rng(0).random(len(values)), values))
    ranked = (target if is_class else _dense_ranks(target).astype(np.float64))[order]
    levels = _dense_ranks(values)[order]
    is_pair = np.full(len(values) - 1, True) if is_number else levels[1:] == levels[:-1]
    if is_pair.mean() < 0.5:
        return 0.0
    if is_class:
        chance = 1 - np.square(np.unique(ranked, return_counts=True)[1] / len(ranked)).sum()
        return float(1 - (ranked[1:] != ranked[:-1])[is_pair].mean() / chance)
    return float(1 - np.square(np.diff(ranked))[is_pair].mean() / (2 * ranked.var()))


def _summands(numbers: Mapping[str, _Values], target: _Values) -> list[str]:
    """Returns the columns that add up to the target, each once, with either sign."""
    if not 2 <= len(numbers) <= min(_MAX_SUMMANDS, len(target) // 2):
        return []
    matrix = np.stack(list(numbers.values()), 1)
    spread = matrix.std(0)
    scales = np.where(spread > 0, spread, 1)
    coefficients = np.linalg.lstsq((matrix - matrix.mean(0)) / scales, target - target.mean())[0] / scales
    signs = coefficients.round()
    is_exact = np.abs(signs).max() == 1 and np.abs(matrix @ signs - target).max() <= 1e-4 * target.std()
    return [name for name, sign in zip(numbers, signs, strict=True) if sign] if is_exact else []
