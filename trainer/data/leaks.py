"""Finds columns that give the target away."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Values = NDArray[Any]
_LEAST_ROWS, _MOST_ROWS, _MOST_IN_A_SUM = 50, 20_000, 300


def leaks(
    numbers: Mapping[str, _Values], codes: Mapping[str, _Values], target: _Values, is_class: bool
) -> dict[str, tuple[bool, str]]:
    """For each suspect: whether it is the target in another form, and what was seen. NaN is a missing value."""
    if len(target) < _LEAST_ROWS or target.ndim != 1 or len(np.unique(target)) < 2:
        return {}
    some = slice(None, None, -(-len(target) // _MOST_ROWS))
    target, found = target[some], dict[str, tuple[bool, str]]()
    numbers = {name: values[some].astype(np.float64) for name, values in numbers.items()}
    for name, values in (numbers | {name: values[some] for name, values in codes.items()}).items():
        if is_class and _is_renaming(values, target):
            found[name] = True, "it is the target under other names"
        elif is_class and _is_renaming(np.isnan(values), target):
            found[name] = True, "it is missing for exactly one label"
        elif not is_class and name in numbers and _correlation(values, target) > 0.99999:
            found[name] = True, "it is the target in other units"
        elif _explained(values, target, name in numbers, is_class) > 0.99:
            found[name] = False, "it alone predicts the target almost perfectly"
    if not is_class and not any(is_sure for is_sure, _ in found.values()):
        terms = _terms({name: values for name, values in numbers.items() if np.isfinite(values).all()}, target)
        found |= {name: (True, f"the target is a sum of {', '.join(terms)}") for name in terms}
    return found


def _numbered(values: _Values) -> _Values:
    return np.unique(values, return_inverse=True)[1]


def _is_renaming(values: _Values, target: _Values) -> bool:
    own, theirs = _numbered(values), _numbered(target)
    return bool(own.max() == theirs.max() and len(np.unique(own * (theirs.max() + 1) + theirs)) == own.max() + 1)


def _correlation(values: _Values, target: _Values) -> float:
    is_known = np.isfinite(values)
    if is_known.mean() < 0.5 or not (values[is_known].std() and target[is_known].std()):
        return 0.0
    return abs(float(np.corrcoef(values[is_known], target[is_known])[0, 1]))


def _explained(values: _Values, target: _Values, is_number: bool, is_class: bool) -> float:
    """The share of the target's variance that is gone if each row is predicted by its neighbour in this column."""
    order = np.lexsort((np.random.default_rng(0).random(len(values)), values))
    ranked, levels = (target if is_class else _numbered(target).astype(np.float64))[order], _numbered(values)[order]
    is_pair = np.full(len(values) - 1, True) if is_number else levels[1:] == levels[:-1]
    if is_pair.mean() < 0.5:
        return 0.0
    if is_class:
        chance = 1 - np.square(np.unique(ranked, return_counts=True)[1] / len(ranked)).sum()
        return float(1 - (ranked[1:] != ranked[:-1])[is_pair].mean() / chance)
    return float(1 - np.square(np.diff(ranked))[is_pair].mean() / (2 * ranked.var()))


def _terms(numbers: Mapping[str, _Values], target: _Values) -> list[str]:
    """The columns that add up to the target, each once, with either sign."""
    if not 2 <= len(numbers) <= min(_MOST_IN_A_SUM, len(target) // 2):
        return []
    matrix = np.stack(list(numbers.values()), 1)
    scales = np.where((spread := matrix.std(0)) > 0, spread, 1)
    signs = (np.linalg.lstsq((matrix - matrix.mean(0)) / scales, target - target.mean())[0] / scales).round()
    is_exact = np.abs(signs).max() == 1 and np.abs(matrix @ signs - target).max() <= 1e-4 * target.std()
    return [name for name, sign in zip(numbers, signs, strict=True) if sign] if is_exact else []
