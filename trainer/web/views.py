"""What the page shows of a folder, as JSON. The server and the report both come here for it."""

import json
from contextlib import suppress
from typing import Any

from trainer.core.errors import UsageError
from trainer.registry.plain import flattened
from trainer.storage.experiments import SUMMARY, refit_name
from trainer.storage.finding import checkpoints_in
from trainer.storage.folders import is_alive
from trainer.storage.headers import MODEL, header_of
from trainer.storage.records import last_values
from trainer.storage.run_files import DIAGNOSTICS, SETUP
from trainer.web.folders import Folder, Folders
from trainer.web.pictures import maximised, saved_pictures

Json = dict[str, Any]
BINS = 40  # of a tensor's histogram


def listing(folders: Folders) -> list[Json]:
    return [
        {"name": each.name, "kind": each.kind, "parent": each.parent and each.parent.name}
        | ({"is_refit": True} if each.parent and each.path.name.startswith(refit_name("")) else {})
        for each in folders.all().values()
    ]


def _saved(folder: Folder) -> Json:
    """The summary or, of a run that has none, the values in its newest checkpoint."""
    if not (values := folder.json(SUMMARY)):
        for path in filter(folder.holds, checkpoints_in(folder.path)[:1]):
            with suppress(UsageError):
                values = (header_of(path) or {}).get("values", {})
    return values


def status(folder: Folder) -> Json:
    """As far as the folder tells. `state` is alive, finished, stopped, failed or dead."""
    is_living, summary = is_alive(folder.path), folder.json(SUMMARY)
    lasts, setup = folder.history().lasts(), folder.json(SETUP)
    values = setup | {key: value for key, (_, value) in lasts.items()} | summary
    reason = summary.get("run.failure") or summary.get("run.stop_reason")
    if is_living:
        state = "alive"
    elif folder.kind != "run":
        from trainer.web.experiments import end_of

        state = end_of(folder)
    elif not summary:
        state = "dead"
    elif summary.get("run.failure"):
        state = "failed"
    else:
        state = "stopped" if str(reason).startswith(("SIG", "trainer stop")) else "finished"
    facts = ("step", "epoch", "total_steps", "total_epochs", "engine", "train_seconds")
    return {"state": state, "reason": None if reason == "finished" or is_living else reason} | {
        name: values.get(f"run.{name}") for name in facts
    }


def curves(folder: Folder, first: float = float("-inf"), last: float = float("inf")) -> Json:
    history = folder.history()
    series, lasts = history.curves(first, last), history.lasts()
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
    tables = folder.toml("config.toml") or folder.json(SETUP).get("config", {})  # a run made in Python has no file
    return {
        key: json.loads(json.dumps(value, default=str), parse_constant=str) for key, value in flattened(tables).items()
    }


def hooks(folder: Folder) -> Json:
    """Of a run that is not alive. One from before there was a setup file has only their names and times."""
    values = _saved(folder)
    seconds = {key.rpartition(".")[2]: value for key, value in values.items() if key.startswith("run.hook_seconds.")}
    listed = folder.json(SETUP).get("hooks") or [{"name": name} for name in seconds]
    rows = [each | {"seconds": seconds.get(each["name"]), "next": None} for each in listed]
    return {"hooks": rows, "train_seconds": values.get("run.train_seconds")}


def registry(folder: Folder, pattern: str, most: int) -> Json:
    """Of a run that is not alive."""
    read = [folder.path / SUMMARY, folder.path / MODEL, *folder.path.glob("checkpoints/*")]
    if outside := [path for path in (*read, *folder.path.glob("checkpoints/frozen/*")) if not folder.holds(path)]:
        raise UsageError(f"{outside[0]} leads out of the folder, so it is not shown here; use trainer get")
    values = last_values(folder.path, pattern, folder.history().lasts(), BINS, most)
    return {"values": dict(list(values.items())[:most]), "count": len(values), "editable": []}


def model(folder: Folder, diagnostics: Json | None = None) -> Json:
    """For folds, of each fold; for a sweep, of its best trial. A live run gives its own `diagnostics`."""
    if folder.kind == "sweep":
        return model(best) if (best := folder.best()) else {"name": folder.name, "members": []}
    runs = [each for each in folder.runs() if each is folder or each.path.name.startswith("fold-")]
    return {"name": folder.name, "members": [_member(each, diagnostics) for each in runs]}


def _member(run: Folder, diagnostics: Json | None) -> Json:
    values = {key: value for key, (_, value) in run.history().lasts().items()} | run.json(SUMMARY)
    labels = None
    with suppress(UsageError):
        labels = (header_of(path) or {}).get("labels") if (path := run.file(MODEL)) else None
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
