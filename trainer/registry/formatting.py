"""Converts registry values to JSON, and to text for people. It does not import torch."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from trainer.registry.nodes import is_plain


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that are plain, or arrays of one element. NaN and infinity become None."""
    found = {}
    for path, value in values.items():
        if hasattr(value, "tolist") and hasattr(value, "shape") and math.prod(value.shape) <= 1:
            value = value.tolist()
        value = str(value) if isinstance(value, PurePath) else value
        if is_plain(value):
            found[path] = _null_if_not_finite(value)
    return found


def _null_if_not_finite(value: Any) -> Any:
    if isinstance(value, list | tuple):
        if set(map(type, value)) == {int}:  # This saves a call for each item of a long list.
            return list(value)
        return [_null_if_not_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flatten_config(tables: Any, prefix: str = "") -> dict[str, Any]:
    """Returns a config's values by dotted key. A table in a list goes by its name, or else by its position."""
    if isinstance(tables, list) and tables and all(isinstance(item, dict) for item in tables):
        tables = {item.get("name", position): item for position, item in enumerate(tables)}
    if not isinstance(tables, dict):
        return {prefix[:-1]: tables}
    values = {}
    for key, item in tables.items():
        values.update(flatten_config(item, f"{prefix}{key}."))
    return values


def _histogram(numbers: Any, bins: int) -> dict[str, Any]:
    import numpy as np

    finite = numbers[np.isfinite(numbers)].astype(np.float32, copy=False)
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if high - low <= 1e-4 * abs(high):  # The range is too narrow for float32 to cut into bins.
        margin = max(0.5, abs(low) / 100)
        low -= margin
        high += margin
    counts = np.histogram(finite, bins, (np.float64(low), np.float64(high)))[0].tolist()
    return {"histogram": {"counts": counts, "low": low, "high": high}, "non_finite": numbers.size - finite.size}


def describe_value(value: Any, bins: int = 0) -> Any:
    """Returns any value in a form for JSON: an array as its shape and statistics, and an object as its type."""
    if plain := plain_values({"": value}):
        return plain[""]
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return f"<{type(value).__name__}>"
    found = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if not math.prod(value.shape):
        return found
    numbers = value.detach().to_dense().float().cpu().numpy() if hasattr(value, "detach") else value
    if numbers.dtype.itemsize <= 2:  # Sums would overflow in float16.
        numbers = numbers.astype("float32")
    statistics = {name: getattr(numbers, name)() for name in ("mean", "std", "min", "max")}
    found |= {name: _null_if_not_finite(float(number)) for name, number in statistics.items()}
    if bins:
        found |= _histogram(numbers, bins)
    return found


def format_value(value: Any) -> str:
    """Returns a value as a short text, for a log line or a table."""
    value = value if isinstance(value, dict | float) else describe_value(value)
    if isinstance(value, dict) and "shape" in value:
        numbers = "".join(
            f"  {name} {format_value(item)}" for name, item in value.items() if name not in ("shape", "dtype")
        )
        return f"{value['dtype']} {value['shape']}{numbers}"
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 200 else text[:199] + "…"
