"""Says which folders there are, and how far each has come."""

import re

from trainer.storage.experiments import STOP, SUMMARY, refit_name
from trainer.storage.folders import is_alive
from trainer.storage.run_files import SETUP
from trainer.web.folders import Folder, Folders, Json

_MANY_ROWS = re.compile(r"\b(rows \d+(?:, \d+){7})(?:, \d+)+(?: and \d+ more)?")  # The run's log has the rest.


def listing(folders: Folders) -> list[Json]:
    """Returns the name, the kind and the parent of every folder."""
    rows = []
    for folder in folders.all().values():
        row: Json = {"name": folder.name, "kind": folder.kind, "parent": folder.parent and folder.parent.name}
        if folder.parent and folder.path.name.startswith(refit_name("")):
            row["is_refit"] = True
        rows.append(row)
    return rows


def state_of(folder: Folder) -> str:
    """Returns alive, finished, pruned, stopped, failed, dead, or interrupted for a dead run of an experiment."""
    if is_alive(folder.path):
        return "alive"
    summary = folder.json(SUMMARY)
    reason = str(summary.get("run.stop_reason"))
    if summary.get("run.failure"):
        return "failed"
    if reason.startswith("pruned"):
        return "pruned"
    if reason.startswith(("SIG", "trainer stop")) or (folder.kind != "run" and (folder.path / STOP).exists()):
        return "stopped"
    if summary and all(trial.state != "running" for trial in folder.trials()):
        return "finished"
    if (folds := folder.folds()) and (last := state_of(folds[-1])) in ("pruned", "failed", "stopped"):
        return last
    return "interrupted" if folder.parent else "dead"


def status(folder: Folder) -> Json:
    """Returns a folder's state and progress. Its `version` changes whenever anything else that is shown may have."""
    state = state_of(folder)  # A run writes its last files before it ends, so they are read after this.
    version = f"{state} {folder.version()}"
    summary = folder.json(SUMMARY)
    values = folder.json(SETUP) | {key: value for key, (_, value) in folder.history().lasts().items()} | summary
    if not summary and folder.folds():
        summary = folder.folds()[-1].json(SUMMARY)
    failure = _MANY_ROWS.sub(r"\1 and others", str(summary.get("run.failure") or ""))
    reason = failure or summary.get("run.stop_reason")
    if reason == "finished" or state == "alive":
        reason = None
    names = ("step", "epoch", "total_steps", "total_epochs", "engine", "train_seconds")
    return {"state": state, "reason": reason, "version": version} | {name: values.get(f"run.{name}") for name in names}
