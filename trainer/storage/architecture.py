"""Whether a run's weights were trained in the network that they are now put into.

Weights that fit say little: the number of heads, or an activation, changes no tensor's shape.
"""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.core.names import listed, squashed
from trainer.registry.plain import flattened
from trainer.storage.folders import is_run
from trainer.storage.headers import MODEL


def config_behind(file: Path) -> Path | None:
    """The config of the run that wrote this model or checkpoint."""
    run = file.parent if file.name == MODEL else file.parent.parent if file.parent.name == "checkpoints" else None
    return run / "config.toml" if run and is_run(run) and (run / "config.toml").is_file() else None


def tables_in(config: Path | None) -> dict[str, Any]:
    """Only read, never built. Empty if there is no such file, or it is damaged."""
    with suppress(OSError, ValueError, RecursionError):
        return tomllib.loads(config.read_text(encoding="utf-8")) if config else {}
    return {}


def _settings(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Files and classes may have been moved or renamed, and a dropout rate does nothing to a trained network."""
    found = flattened({name: tables[name] for name in ("network", "layers") if name in tables})
    return {
        key: squashed(value) if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
        for key, value in found.items()
        if isinstance(value, int | float | str | list | tuple) and key != "network.type"
        if not (isinstance(value, str) and (os.path.isabs(value) or ".py:" in value))
        if "drop" not in key.rpartition(".")[2] and found.get(f"{key.rpartition('.')[0]}.type") != "dropout"
    }


def other_network(trained: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """The settings of the network in which two configs differ, as `trained` has them."""
    then, now = _settings(trained), _settings(given)
    if not (("network" in trained and "network" in given) or ("layers" in trained and "layers" in given)):
        return ""
    keys = (key for key in then | now if then.get(key) != now.get(key))
    return listed((f"{key} = {then[key]!r:.40}" if key in then else f"no {key}" for key in keys), 4)
