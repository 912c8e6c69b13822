"""Opens what older formats stored, so that the rest of the code need know only the current one.

Old layers are compared in `training/legacy_layers.py`, and `data/` keeps the rules by which each format read data.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

from trainer.core.names import normalize_name
from trainer.registry.formatting import flatten_config
from trainer.storage.comparison import compare
from trainer.storage.headers import FORMAT

# Checkpoints.


def migrate_state(state: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of a checkpoint of any format as the current format has it."""
    for migration in _MIGRATIONS[header["format"] - 1 :]:
        state = migration(state, header)
    return state


def _from_version_1(state: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """Converts version 1, which had one optimizer, and kept the layers' class names among its facts."""
    layer_classes = {path: name for path, name in state["facts"].items() if path.partition(".")[0] == "layers"}
    return {
        "facts": {what: fact for what, fact in state["facts"].items() if what not in layer_classes},
        "layers": {path: {"kind": name, "code": None} for path, name in layer_classes.items()},
        "settings": state["settings"],
        "configured": state["configured"],
        "optimizers": [{"rates": state["rates"], "groups": state["groups"]}],
        "workers": [_worker_from_version_1(worker, header) for worker in state["workers"]],
    }


def _worker_from_version_1(old: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """Converts a worker's state, which had one table, `run`, for its counters, losses and engine."""
    run = old["run"]
    new = {key: value for key, value in old.items() if key not in ("run", "optimizer")}
    counters = {key: run[key] for key in ("step", "epoch", "samples", "own_samples", "mid_epoch", "train_seconds")}
    new["counters"] = counters | {"epoch_steps": run["position"], "epoch_samples": run["offset"]}
    new["losses"] = {"losses": run["losses"], "sizes": run["sizes"], "parts": {}}
    new["batches"] = {}
    new["unsaved"] = []
    new["engine"] = {"name": header["values"].get("run.engine"), "fell_back": run["fell_back"]}
    new["scale"] = {}
    new["on_device"] = []
    if "optimizer" in old:
        new["optimizers"] = [old["optimizer"]]
    return new


def _from_version_2(state: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """Fills in what version 3 added, with values that make a run go on as version 2 did."""
    workers = [{"user": None, "rows": {}} | worker for worker in state["workers"]]
    for worker in workers:
        worker["losses"] = worker["losses"] | {"norms": worker["losses"]["losses"] * math.nan}
        worker["engine"] = {key: worker["engine"][key] for key in ("name", "fell_back")} | {"retrace_limits": {}}
    # With `overrides` unknown, none of the resuming command's overrides counts as new.
    defaults: dict[str, Any] = {"overrides": None, "classes": [], "code": {}}
    return defaults | state | {"workers": workers}


_MIGRATIONS = [_from_version_1, _from_version_2]


# Run folders.


def first_format_in(origin: Mapping[str, Any]) -> Any:
    """Returns the format that an origin.json says its run began in. An older file has only its own format."""
    return origin.get("first_format", origin.get("format", FORMAT))


# Model files of formats 1 and 2 do not describe a user's network, so the configs of their runs are compared.


def config_differences(trained: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Describes each setting of the network in which two configs differ."""
    if not any(table in trained and table in given for table in ("network", "layers")):
        return []
    changes = compare(_network_settings(trained), _network_settings(given))
    return [change.describe(missing="not given") for change in changes]


def _network_settings(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a config that decide what a trained network computes, in a comparable form."""
    found = flatten_config({name: tables[name] for name in ("network", "layers") if name in tables})
    settings: dict[str, Any] = {}
    for key, value in found.items():
        layer, _, name = key.rpartition(".")
        is_dropout = "drop" in name or found.get(f"{layer}.type") == "dropout"
        if is_dropout or key in ("network.type", "network.allow_mismatch"):
            continue
        if isinstance(value, str):
            if not os.path.isabs(value) and ".py:" not in value:  # Files and classes may be moved or renamed.
                settings[key] = normalize_name(value)
        elif isinstance(value, list | tuple):
            settings[key] = list(value)
        elif isinstance(value, int | float):
            settings[key] = value
    return settings
