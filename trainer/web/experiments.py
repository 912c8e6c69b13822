"""The JSON that the page shows for a sweep or a cross-validation."""

import functools
from pathlib import Path
from typing import Any

from trainer.storage.experiments import STOP, SUMMARY
from trainer.storage.folders import ORIGIN
from trainer.storage.trials import JOURNAL, Trial, TrialReader, ranked
from trainer.web.folders import Folder


@functools.lru_cache(64)
def _reader(path: Path) -> TrialReader:
    return TrialReader(path)


def _trials(folder: Folder) -> list[Trial]:
    return _reader(path).trials() if (path := folder.file(JOURNAL)) else []


def final_state(folder: Folder) -> str:
    """Returns whether an experiment that is not alive is "stopped", "finished" or "dead"."""
    if (folder.path / STOP).exists():
        return "stopped"
    is_finished = folder.json(SUMMARY) and all(trial.state != "running" for trial in _trials(folder))
    return "finished" if is_finished else "dead"


def _folds(folder: Folder) -> list[dict[str, Any]]:
    def scores(fold: Folder) -> dict[str, float]:
        values = fold.json(SUMMARY).items()
        return {key: value for key, value in values if key.startswith("scores.") and isinstance(value, int | float)}

    folds = (each for each in folder.children if each.path.name.startswith("fold-"))
    return [{"name": each.path.name, "run": each.name, "scores": scores(each)} for each in folds]


def _trial_row(trial: Trial, run: Folder | None, goal: str) -> dict[str, Any]:
    folds = [fold["scores"][goal] for fold in _folds(run) if goal in fold["scores"]] if run else []
    lineage = {key: trial.lineage.get(key) for key in ("member", "round", "parents")} if trial.lineage else {}
    return vars(trial) | {"run": run.name if run else None, "folds": folds, "lineage": lineage}


def experiment(folder: Folder) -> dict[str, Any]:
    """Returns a sweep's trials, or the scores of a cross-validation's folds."""
    if folder.kind != "sweep":
        return {"kind": folder.kind, "folds": _folds(folder)}
    facts = folder.json(ORIGIN).get("facts", {})  # Each value in it is a JSON text.
    goal = str(facts.get("sweep.goal")).strip('"')
    mode = str(facts.get("sweep.mode")).strip('"')
    is_log = {
        key.removeprefix("sweep.space.").removesuffix(".log"): value == "true"
        for key, value in facts.items()
        if key.startswith("sweep.space.") and key.endswith(".log")
    }
    runs = {child.path.name: child for child in folder.children}
    trials = _trials(folder)
    best_run = folder.best()
    best = best_run.path.name if best_run else ""
    # A population's later rounds come first.
    ranking = sorted(ranked(trials, mode), key=lambda trial: -trial.lineage.get("round", 0))
    names = dict.fromkeys([best, *(trial.name for trial in ranking)])
    return {
        "kind": "sweep",
        "trials": [_trial_row(trial, runs.get(trial.name), goal) for trial in trials],
        "leaders": [runs[name].name for name in names if name in runs],
        "goal": goal,
        "mode": mode,
        "best": best,
        "is_log": is_log,
    }
