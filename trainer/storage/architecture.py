"""Compares the networks of two configs, for the model files of formats 1 and 2, which do not describe their own."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.core.names import squashed
from trainer.registry.plain import flattened
from trainer.storage.folders import is_run
from trainer.storage.headers import MODEL

_NOT_SETTINGS = ("network.type", "network.allow_mismatch")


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
        if isinstance(value, int | float | str | list | tuple) and key not in _NOT_SETTINGS
        if not (isinstance(value, str) and (os.path.isabs(value) or ".py:" in value))
        if "drop" not in key.rpartition(".")[2] and found.get(f"{key.rpartition('.')[0]}.type") != "dropout"
    }


def config_differences(trained: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Lists the settings of the network in which two configs differ."""
    if not (("network" in trained and "network" in given) or ("layers" in trained and "layers" in given)):
        return []
    then, now = _settings(trained), _settings(given)
    keys = (key for key in then | now if then.get(key) != now.get(key))
    return [f"{key} was {then.get(key, 'not given')} and is now {now.get(key, 'not given')}" for key in keys]
