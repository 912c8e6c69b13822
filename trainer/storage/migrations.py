"""Brings the state in an older checkpoint up to the present format."""

from typing import Any


def _from_version_1(state: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one optimizer, one table for all the counters, and layers' class names among its facts."""

    def worker(old: dict[str, Any]) -> dict[str, Any]:
        run, new = old["run"], {key: value for key, value in old.items() if key not in ("run", "optimizer")}
        counters = {key: run[key] for key in ("step", "epoch", "samples", "own_samples", "mid_epoch", "train_seconds")}
        new["counters"] = counters | {"epoch_steps": run["position"], "epoch_samples": run["offset"]}
        new["losses"] = {"losses": run["losses"], "sizes": run["sizes"], "parts": {}}
        new["batches"], new["unsaved"] = {}, []
        new["engine"] = {
            "name": header["values"].get("run.engine"),
            "fell_back": run["fell_back"],
            "shapes": [],
            "changes": 0,
        }
        new |= {"scale": {}, "on_device": []}
        return new | ({"optimizers": [old["optimizer"]]} if "optimizer" in old else {})

    kinds = {path: kind for path, kind in state["facts"].items() if path.partition(".")[0] == "layers"}
    return {
        "facts": {what: fact for what, fact in state["facts"].items() if what not in kinds},
        "layers": {path: {"kind": kind, "code": None} for path, kind in kinds.items()},
        "settings": state["settings"],
        "configured": state["configured"],
        "optimizers": [{"rates": state["rates"], "groups": state["groups"]}],
        "workers": list(map(worker, state["workers"])),
    }


def _from_version_2(state: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """Version 3 only adds to what is stored. A part that finds an addition missing goes on as version 2 did."""
    return state


_MIGRATIONS = [_from_version_1, _from_version_2]


def migrated(state: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    for migration in _MIGRATIONS[header["format"] - 1 :]:
        state = migration(state, header)
    return state
