"""What a run folder says of its run, read without torch."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.registry.patterns import parse
from trainer.registry.plain import described
from trainer.storage.finding import model_file, whole_checkpoint
from trainer.storage.headers import EXTRA, MODEL, STATE, header_of, layout_of, places_of, reading
from trainer.storage.metrics import last_metrics


def _outline(file: Path, name: str, bins: int) -> Any:
    import numpy as np

    with reading(file), safe_open(file, "numpy") as tensors:
        part = tensors.get_slice(name)
        if part.get_dtype() == "BF16":  # which numpy lacks; it is the upper half of a float32
            start, entries = layout_of(file)
            first, last = entries[name]["data_offsets"]
            halves = np.fromfile(file, "<u2", (last - first) // 2, offset=start + first).astype(np.uint32)
            found = described((halves << 16).view(np.float32).reshape(part.get_shape()), bins)
            return found | {"dtype": "bfloat16"} if isinstance(found, dict) else found
        if part.get_dtype().startswith(("F8", "C")):
            return {"shape": part.get_shape(), "dtype": part.get_dtype()}
        return described(tensors.get_tensor(name), bins)


def last_values(
    run: Path, pattern: str, logged: Mapping[str, tuple[int, Any]] | None = None, bins: int = 0, most: float = math.inf
) -> dict[str, Any]:
    """From the metrics, whose last steps and values may be given as `logged`, the newest checkpoint and the summary.

    The tensors after the first `most` are None.
    """
    newest, parsed = whole_checkpoint(run), parse(pattern + ".**")
    header = (header_of(newest) if newest else None) or {}
    logged, saved = last_metrics(run) if logged is None else logged, header.get("values", {})
    values = {key: value for key, (_, value) in logged.items()}
    values |= {key: value for key, value in saved.items() if key not in logged or logged[key][0] <= saved["run.step"]}
    with suppress(FileNotFoundError, ValueError):
        values |= json.loads((run / "summary.json").read_bytes())
    tags = header.get("tags", {})
    known, found = list(values), dict[str, Any]()
    for file in [model_file(run)] if newest or (run / MODEL).exists() else ():
        for name, (holder, there) in places_of(file).items():
            if name.startswith((STATE, EXTRA)):
                continue
            known.append(path := f"layers.{name}")
            tags[path] = ["buffer" if name in header.get("buffers", ()) else "parameter"]
            if parsed.matches(path, lambda prefix: tags.get(prefix, ())):
                found[path] = _outline(holder, there, bins) if len(found) < most else None
    found |= {
        path: value for path, value in values.items() if parsed.matches(path, lambda prefix: tags.get(prefix, ()))
    }
    if not found:
        raise UsageError(f"no saved value matches {pattern}; {suggestion(pattern, known)}")
    return found
