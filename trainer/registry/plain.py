"""Registry values as JSON holds them, and as people read them. Needs no torch."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from trainer.registry.nodes import is_plain


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are plain, or arrays of one element. NaN and infinity become None."""
    found = {}
    for path, value in values.items():
        if hasattr(value, "tolist") and hasattr(value, "shape") and math.prod(value.shape) <= 1:
            value = value.tolist()
        value = str(value) if isinstance(value, PurePath) else value
        if is_plain(value):
            found[path] = _finite(value)
    return found


def _finite(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(value) if set(map(type, value)) == {int} else [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flattened(tables: Any, prefix: str = "") -> dict[str, Any]:
    """A config's values by dotted key. A table in a list goes by its name, or else by its position."""
    if isinstance(tables, list) and tables and all(isinstance(item, dict) for item in tables):
        tables = {item.get("name", position): item for position, item in enumerate(tables)}
    if not isinstance(tables, dict):
        return {prefix[:-1]: tables}
    return {path: value for key, item in tables.items() for path, value in flattened(item, f"{prefix}{key}.").items()}


def _histogram(numbers: Any, bins: int) -> dict[str, Any]:
    import numpy as np

    finite = numbers[np.isfinite(numbers)].astype(np.float32, copy=False)
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if high - low <= 1e-4 * abs(high):  # too narrow for float32 to cut
        low, high = low - max(0.5, abs(low) / 100), high + max(0.5, abs(low) / 100)
    counts = np.histogram(finite, bins, (np.float64(low), np.float64(high)))[0].tolist()
    return {"histogram": {"counts": counts, "low": low, "high": high}, "non_finite": numbers.size - finite.size}


def described(value: Any, bins: int = 0) -> Any:
    """Any value for JSON: an array as its shape and statistics, and an object as its type."""
    if plain := plain_values({"": value}):
        return plain[""]
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return f"<{type(value).__name__}>"
    found = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if not math.prod(value.shape):
        return found
    numbers = value.detach().to_dense().float().cpu().numpy() if hasattr(value, "detach") else value
    numbers = numbers if numbers.dtype.itemsize > 2 else numbers.astype("float32")  # float16's sums overflow
    statistics = {name: getattr(numbers, name)() for name in ("mean", "std", "min", "max")}
    found |= {name: _finite(float(number)) for name, number in statistics.items()}
    return found | _histogram(numbers, bins) if bins else found


def shown(value: Any) -> str:
    """A short text for a log line or a table."""
    value = value if isinstance(value, dict | float) else described(value)
    if isinstance(value, dict) and "shape" in value:
        numbers = "".join(f"  {k} {shown(v)}" for k, v in value.items() if k not in ("shape", "dtype"))
        return f"{value['dtype']} {value['shape']}{numbers}"
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 200 else text[:199] + "…"
