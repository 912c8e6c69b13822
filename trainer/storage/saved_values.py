"""Reads the last values that a run saved in its folder, without torch."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.registry.formatting import describe_value
from trainer.registry.patterns import parse
from trainer.storage.headers import EXTRA, MODEL, STATE, header_of, layout_of, tensor_locations, translate_file_errors
from trainer.storage.metrics import last_metrics
from trainer.storage.model_lookup import model_file, newest_intact_checkpoint


def last_values(
    run: Path, pattern: str, logged: Mapping[str, tuple[int, Any]] | None = None, bins: int = 0, most: float = math.inf
) -> dict[str, Any]:
    """Returns the last saved value of each key that matches `pattern`, and a summary of each tensor that does.

    `logged` is the result of `last_metrics`, if the caller has it. A summary has a histogram of `bins` bins.
    Tensors after the first `most` are not read, and are given as None.
    """
    checkpoint = newest_intact_checkpoint(run)
    matcher = parse(pattern + ".**")
    header = (header_of(checkpoint) if checkpoint else None) or {}
    values = _newest_values(run, last_metrics(run) if logged is None else logged, header.get("values", {}))
    tags = header.get("tags", {})
    known = list(values)

    def matches(path: str) -> bool:
        return matcher.matches(path, lambda prefix: tags.get(prefix, ()))

    found: dict[str, Any] = {}
    if checkpoint or (run / MODEL).exists():
        for name, (file, stored_name) in tensor_locations(model_file(run)).items():
            if name.startswith((STATE, EXTRA)):
                continue
            path = f"layers.{name}"
            known.append(path)
            tags[path] = ["buffer" if name in header.get("buffers", ()) else "parameter"]
            if matches(path):
                found[path] = _tensor_summary(file, stored_name, bins) if len(found) < most else None
    found |= {path: value for path, value in values.items() if matches(path)}
    if not found:
        is_last_name = any(path.endswith(f".{pattern}") for path in known)
        hint = f"did you mean **.{pattern}?" if is_last_name else suggestion(pattern, known)
        raise UsageError(f"no saved value matches {pattern}; {hint}")
    return found


def _newest_values(run: Path, logged: Mapping[str, tuple[int, Any]], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the metrics, the values that a checkpoint has `saved`, and the summary. The latest of each wins."""
    values = {key: value for key, (_, value) in logged.items()}
    for key, value in saved.items():
        if key not in logged or logged[key][0] <= saved["run.step"]:
            values[key] = value
    with suppress(FileNotFoundError, ValueError):
        values |= json.loads((run / "summary.json").read_bytes())
    return values


def _tensor_summary(file: Path, name: str, bins: int) -> Any:
    import numpy as np

    with translate_file_errors(file), safe_open(file, "numpy") as tensors:
        tensor = tensors.get_slice(name)
        if tensor.get_dtype().startswith(("F8", "C")):
            return {"shape": tensor.get_shape(), "dtype": tensor.get_dtype()}
        if tensor.get_dtype() != "BF16":
            return describe_value(tensors.get_tensor(name), bins)
        # NumPy has no bfloat16, so its bits are read as the upper half of a float32.
        start, entries = layout_of(file)
        begin, end = entries[name]["data_offsets"]
        halves = np.fromfile(file, "<u2", (end - begin) // 2, offset=start + begin).astype(np.uint32)
        summary = describe_value((halves << 16).view(np.float32).reshape(tensor.get_shape()), bins)
        return summary | {"dtype": "bfloat16"} if isinstance(summary, dict) else summary
