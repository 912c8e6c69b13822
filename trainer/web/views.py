"""Turns a run's folder into the JSON that the page shows. The server and the report both use it."""

import json
from contextlib import suppress
from typing import Any

from trainer.core.errors import UsageError
from trainer.registry.formatting import flatten_config
from trainer.storage.experiments import SUMMARY, refit_name
from trainer.storage.folders import is_alive
from trainer.storage.headers import MODEL, header_of
from trainer.storage.model_lookup import checkpoints_in
from trainer.storage.run_files import DIAGNOSTICS, SETUP
from trainer.storage.saved_values import last_values
from trainer.web.folders import Folder, Folders
from trainer.web.pictures import maximised, saved_pictures

Json = dict[str, Any]
BINS = 40  # A tensor's histogram has this many bins.


def listing(folders: Folders) -> list[Json]:
    """Returns the name, the kind and the parent of every folder."""
    rows = []
    for folder in folders.all().values():
        row: Json = {"name": folder.name, "kind": folder.kind, "parent": folder.parent and folder.parent.name}
        if folder.parent and folder.path.name.startswith(refit_name("")):
            row["is_refit"] = True
        rows.append(row)
    return rows


def _saved_values(folder: Folder) -> Json:
    """Returns the run's summary or, if it has none, the values in its newest checkpoint."""
    if not (values := folder.json(SUMMARY)):
        for path in filter(folder.holds, checkpoints_in(folder.path)[:1]):
            with suppress(UsageError):
                values = (header_of(path) or {}).get("values", {})
    return values


def status(folder: Folder) -> Json:
    """Returns the run's progress as its folder shows it. `state` is alive, finished, stopped, failed or dead."""
    is_living = is_alive(folder.path)
    summary = folder.json(SUMMARY)
    lasts = folder.history().lasts()
    setup = folder.json(SETUP)
    values = setup | {key: value for key, (_, value) in lasts.items()} | summary
    reason = summary.get("run.failure") or summary.get("run.stop_reason")
    if is_living:
        state = "alive"
    elif folder.kind != "run":
        from trainer.web.experiments import final_state

        state = final_state(folder)
    elif not summary:
        state = "dead"
    elif summary.get("run.failure"):
        state = "failed"
    else:
        state = "stopped" if str(reason).startswith(("SIG", "trainer stop")) else "finished"
    if reason == "finished" or is_living:
        reason = None
    names = ("step", "epoch", "total_steps", "total_epochs", "engine", "train_seconds")
    return {"state": state, "reason": reason} | {name: values.get(f"run.{name}") for name in names}


def curves(folder: Folder, first: float = float("-inf"), last: float = float("inf")) -> Json:
    """Returns the curves between two steps, with the marks for live edits, resumes and the best step."""
    history = folder.history()
    series = history.curves(first, last)
    for key in ("train.max_loss_step", "train.max_grad_norm_step"):  # They are places, and not curves.
        series.pop(key, None)
    lasts = history.lasts()
    best = None
    for key in [key for key in series if key.startswith("shared.") and key.endswith(".best_step")]:
        best = {"step": lasts[key][1], "of": f"the best for hook {key.split('.')[1]}"}
        del series[key]
        series.pop(key.removesuffix("_step"), None)
    if best is None and (step := history.extreme("scores.validation.loss", "min")) is not None:
        best = {"step": step, "of": "the lowest validation loss"}
    marks = {"edits": history.edits(), "resumes": folder.json(SETUP).get("resumes", []), "best": best}
    return {"version": history.version, "series": series, "config": config(folder), "is_cut": history.is_cut} | marks


def config(folder: Folder) -> Json:
    """Returns the run's config by dotted key, with values that JSON can hold."""
    tables = folder.toml("config.toml") or folder.json(SETUP).get("config", {})  # A run made in Python has no file.
    return {
        key: json.loads(json.dumps(value, default=str), parse_constant=str)
        for key, value in flatten_config(tables).items()
    }


def hooks(folder: Folder) -> Json:
    """Returns the hooks of a run that is not alive. Without a setup file, it has only their names and times."""
    values = _saved_values(folder)
    seconds = {key.rpartition(".")[2]: value for key, value in values.items() if key.startswith("run.hook_seconds.")}
    listed = folder.json(SETUP).get("hooks") or [{"name": name} for name in seconds]
    rows = [each | {"seconds": seconds.get(each["name"]), "next": None} for each in listed]
    return {"hooks": rows, "train_seconds": values.get("run.train_seconds")}


def registry(folder: Folder, pattern: str, max_keys: int) -> Json:
    """Returns the last saved values that `pattern` matches, for a run that is not alive."""
    read = [folder.path / SUMMARY, folder.path / MODEL, *folder.path.glob("checkpoints/*")]
    if outside := [path for path in (*read, *folder.path.glob("checkpoints/frozen/*")) if not folder.holds(path)]:
        raise UsageError(f"{outside[0]} leads out of the folder, so it is not shown here; use trainer get")
    values = last_values(folder.path, pattern, folder.history().lasts(), BINS, max_keys)
    return {"values": dict(list(values.items())[:max_keys]), "count": len(values), "editable": []}


def model(folder: Folder, diagnostics: Json | None = None) -> Json:
    """Returns the figures of a run, of each fold, or of a sweep's best trial. A live run gives `diagnostics`."""
    if folder.kind == "sweep":
        return model(best) if (best := folder.best()) else {"name": folder.name, "members": []}
    runs = [each for each in folder.runs() if each is folder or each.path.name.startswith("fold-")]
    return {"name": folder.name, "members": [_member(each, diagnostics) for each in runs]}


def _member(run: Folder, diagnostics: Json | None) -> Json:
    values = {key: value for key, (_, value) in run.history().lasts().items()} | run.json(SUMMARY)
    labels = None
    with suppress(UsageError):
        if path := run.file(MODEL):
            labels = (header_of(path) or {}).get("labels")
    return {
        "name": run.path.name,
        "scores": {key.removeprefix("scores."): value for key, value in values.items() if key.startswith("scores.")},
        "exported": values.get("run.exported"),
        "labels": labels,
        "diagnostics": run.json(DIAGNOSTICS) if diagnostics is None else diagnostics,
        "importance": run.json("importance.json"),
        "maximised": maximised(run),
        "pictures": saved_pictures(run),
    }
