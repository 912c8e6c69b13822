"""The JSON that the page shows for a sweep or a cross-validation."""

from trainer.storage.experiments import SUMMARY
from trainer.storage.fold_means import mean_scores
from trainer.storage.folders import is_alive
from trainer.storage.trials import Trial, ranked
from trainer.web.folders import Folder, Json
from trainer.web.models import scored_folds
from trainer.web.setting_importance import setting_importance
from trainer.web.status import state_of


def experiment(folder: Folder) -> Json:
    """Returns a sweep's trials, or the scores of a cross-validation's folds."""
    return _sweep(folder) if folder.kind == "sweep" else _cross_validation(folder)


def _cross_validation(folder: Folder) -> Json:
    summaries = {each: each.json(SUMMARY) for each in scored_folds(folder)}
    rows = []
    for fold in folder.folds():
        values = summaries.get(fold, {}).items()
        scores = {key: value for key, value in values if key.startswith("scores.") and not isinstance(value, list)}
        rows.append({"name": fold.path.name, "run": fold.name, "state": state_of(fold), "scores": scores})
    return {"kind": "folds", "folds": rows, "means": mean_scores(list(summaries.values()))}


def _trial_row(trial: Trial, run: Folder | None, goal: str, is_going: bool) -> Json:
    scores = (each.json(SUMMARY).get(goal) for each in (scored_folds(run) if run else ()))
    return vars(trial) | {
        "state": "interrupted" if trial.state == "running" and not is_going else trial.state,
        "run": run.name if run else None,
        "folds": [score for score in scores if isinstance(score, int | float)],
        "lineage": {key: trial.lineage.get(key) for key in ("member", "round", "parents")} if trial.lineage else {},
    }


def _sweep(folder: Folder) -> Json:
    facts = folder.origin.get("facts", {})  # Each value in it is a JSON text.
    goal = str(facts.get("sweep.goal")).strip('"')
    mode = str(facts.get("sweep.mode")).strip('"')
    is_log = {
        key.removeprefix("sweep.space.").removesuffix(".log"): value == "true"
        for key, value in facts.items()
        if key.startswith("sweep.space.") and key.endswith(".log")
    }
    is_going = is_alive(folder.path)  # It is read first, since the last trial may end meanwhile.
    runs = {child.path.name: child for child in folder.children}
    trials = folder.trials()
    best_run = folder.best()
    best = best_run.path.name if best_run else ""
    # A population's later rounds come first.
    ranking = sorted(ranked(trials, mode), key=lambda trial: -trial.lineage.get("round", 0))
    names = dict.fromkeys([best, *(trial.name for trial in ranking)])
    return {
        "kind": "sweep",
        "trials": [_trial_row(trial, runs.get(trial.name), goal, is_going) for trial in trials],
        "leaders": [runs[name].name for name in names if name in runs],
        "goal": goal,
        "mode": mode,
        "best": best,
        "fair_score": folder.json(SUMMARY).get("sweep.fair_score"),
        "is_log": is_log,
        "importance": setting_importance(trials, mode),
    }
