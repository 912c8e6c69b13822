"""What a run folder says of its run, read without torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.registry.patterns import parse
from trainer.registry.plain import described
from trainer.storage.finding import model_file, whole_checkpoint
from trainer.storage.headers import EXTRA, MODEL, STATE, header_of, places_of, reading
from trainer.storage.metrics import last_metrics


def summary(run: Path, saved: dict[str, Any] | None = None) -> dict[str, Any]:
    """The last value of each key in the metrics, a checkpoint's `saved` values and summary.json."""
    logged, saved = last_metrics(run), saved or {}
    values = {key: value for key, (_, value) in logged.items()}
    values |= {key: value for key, value in saved.items() if key not in logged or logged[key][0] <= saved["run.step"]}
    with suppress(FileNotFoundError, ValueError):
        values |= json.loads((run / "summary.json").read_bytes())
    return values


def _outline(file: Path, name: str) -> Any:
    with reading(file), safe_open(file, "numpy") as tensors:
        part = tensors.get_slice(name)
        if part.get_dtype() == "BF16" or part.get_dtype().startswith("F8"):  # which numpy lacks
            return {"shape": part.get_shape(), "dtype": part.get_dtype()}
        return described(tensors.get_tensor(name))


def last_values(run: Path, pattern: str) -> dict[str, Any]:
    newest, parsed = whole_checkpoint(run), parse(pattern + ".**")
    header = (header_of(newest) if newest else None) or {}
    values = summary(run, header.get("values"))
    tags = header.get("tags", {})
    known, found = list(values), {}
    for file in [model_file(run)] if newest or (run / MODEL).exists() else ():
        for name, (holder, there) in places_of(file).items():
            if name.startswith((STATE, EXTRA)):
                continue
            known.append(path := f"layers.{name}")
            tags[path] = ["buffer" if name in header.get("buffers", ()) else "parameter"]
            if parsed.matches(path, lambda prefix: tags.get(prefix, ())):
                found[path] = _outline(holder, there)
    found |= {
        path: value for path, value in values.items() if parsed.matches(path, lambda prefix: tags.get(prefix, ()))
    }
    if not found:
        raise UsageError(f"no saved value matches {pattern}; {suggestion(pattern, known)}")
    return found
