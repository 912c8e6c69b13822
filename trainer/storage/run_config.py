"""Finds and reads the config of the run that wrote a model file."""

import tomllib
from pathlib import Path
from typing import Any

from trainer.storage.folders import is_run
from trainer.storage.headers import MODEL


def run_config_of(file: Path) -> Path | None:
    """Returns the config of the run that wrote this model or checkpoint, if the file is still in its run's folder."""
    if file.name == MODEL:
        run = file.parent
    elif file.parent.name == "checkpoints":
        run = file.parent.parent
    else:
        return None
    config = run / "config.toml"
    return config if is_run(run) and config.is_file() else None


def read_config_tables(config: Path | None) -> dict[str, Any]:
    """Returns a config's tables without building anything, or no tables if the file is missing or damaged."""
    if config is None:
        return {}
    try:
        return tomllib.loads(config.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError):
        return {}
