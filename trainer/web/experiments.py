"""What the page shows of a sweep or of folds."""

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


def end_of(folder: Folder) -> str:
    """How an experiment that is not alive came to its end."""
    if (folder.path / STOP).exists():
        return "stopped"
    return "finished" if folder.json(SUMMARY) and all(each.state != "running" for each in _trials(folder)) else "dead"


def _folds(folder: Folder) -> list[dict[str, Any]]:
    def scores(fold: Folder) -> dict[str, float]:
        values = fold.json(SUMMARY).items()
        return {key: value for key, value in values if key.startswith("scores.") and isinstance(value, int | float)}

    folds = (each for each in folder.children if each.path.name.startswith("fold-"))
    return [{"name": each.path.name, "run": each.name, "scores": scores(each)} for each in folds]


def experiment(folder: Folder) -> dict[str, Any]:
    if folder.kind != "sweep":
        return {"kind": folder.kind, "folds": _folds(folder)}
    facts, inner = folder.json(ORIGIN).get("facts", {}), {each.path.name: each for each in folder.children}
    goal, mode = (str(facts.get(f"sweep.{key}")).strip('"') for key in ("goal", "mode"))
    trials = []
    for trial in (listed := _trials(folder)):
        run = inner.get(trial.name)
        folds = [each["scores"][goal] for each in _folds(run) if goal in each["scores"]] if run else []
        lineage = {key: trial.lineage.get(key) for key in ("member", "round", "parents")}
        trials.append(vars(trial) | {"run": run and run.name, "folds": folds, "lineage": trial.lineage and lineage})
    is_log = {
        key[12:-4]: value == "true"
        for key, value in facts.items()
        if key.startswith("sweep.space.") and key.endswith(".log")
    }
    best = chosen.path.name if (chosen := folder.best()) else ""
    order = sorted(ranked(listed, mode), key=lambda trial: -trial.lineage.get("round", 0))
    leaders = [inner[name].name for name in dict.fromkeys([best, *(each.name for each in order)]) if name in inner]
    facts = {"goal": goal, "mode": mode, "best": best, "is_log": is_log}
    return {"kind": "sweep", "trials": trials, "leaders": leaders} | facts
