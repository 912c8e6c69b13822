"""The JSON for the Model view: the scores and figures of a run, of folds, or of a sweep's best trial."""

import math
from contextlib import suppress

from trainer.core.errors import UsageError
from trainer.storage.experiments import HALVES, SUMMARY
from trainer.storage.fold_means import ENSEMBLE, STD, mean_importance, mean_scores
from trainer.storage.headers import MODEL, header_of
from trainer.storage.run_files import DIAGNOSTICS
from trainer.web.folders import Folder, Json
from trainer.web.pictures import maximised, saved_pictures
from trainer.web.status import state_of


def model(folder: Folder, diagnostics: Json | None = None) -> Json:
    """Returns the scores and figures of each validation run, under `sets`. A live run gives its `diagnostics`."""
    if folder.kind == "sweep" and (best := folder.best()):
        return model(best)
    runs = [folder] if folder.kind == "run" else scored_folds(folder)
    found: Json = {"name": folder.name, "kind": folder.kind, "sets": {}}
    if not runs:
        return found
    sets = _sets_of_run(folder, diagnostics) if folder.kind == "run" else _sets_of_folds(folder, runs)
    measured = [each.json("importance_by_repeat.json") or each.json("importance.json") for each in runs]
    return found | {
        "sets": sets,
        "labels": _labels(runs[0]),
        "importance": [
            (name, *spread) for name, spread in mean_importance(measured).items() if math.isfinite(spread[0])
        ],
        "maximised": maximised(runs[0]),
        "pictures": saved_pictures(runs[0]),
    }


def scored_folds(folder: Folder) -> list[Folder]:
    """Returns the folds that have come to their end. The scores of the others are of half-trained models."""
    return [each for each in folder.folds() if state_of(each) in ("finished", "pruned")]


def _labels(run: Folder) -> list[object] | None:
    with suppress(UsageError):
        if path := run.file(MODEL):
            return (header_of(path) or {}).get("labels")
    return None


def _by_set(values: Json, prefix: str = "") -> dict[str, Json]:
    """Groups the values under `<prefix>scores.<set>.<name>` by set and name."""
    sets: dict[str, Json] = {}
    for key, value in values.items():
        if key.startswith(f"{prefix}scores."):
            name, _, score = key.removeprefix(f"{prefix}scores.").partition(".")
            sets.setdefault(name, {})[score] = value
    return sets


def _set(name: str, scores: Json, diagnostics: list[Json], **more: object) -> Json:
    return {"scores": scores, "reports": [each[name] for each in diagnostics if name in each], **more}


def _sets_of_run(run: Folder, diagnostics: Json | None) -> Json:
    """The scores of a run that has ended are its model's. Until then, each is the last that was logged."""
    summary = run.json(SUMMARY)
    lasts = {key: last for key, last in run.history().lasts().items() if key not in summary}
    steps = _by_set({key: step for key, (step, _) in lasts.items()})
    scores = _by_set({key: value for key, (_, value) in lasts.items()} | summary)
    figures = [run.json(DIAGNOSTICS) if diagnostics is None else diagnostics]
    about = {"exported": summary.get("run.exported"), "has_failed": bool(summary.get("run.failure"))}
    sets = {name: _set(name, each, figures, steps=steps.get(name, {}), **about) for name, each in scores.items()}
    if "validation" in sets and run.file(HALVES):
        sets["validation"]["is_cross_fitted"] = True
    return sets


def _sets_of_folds(folder: Folder, folds: list[Folder]) -> Json:
    summaries = [each.json(SUMMARY) for each in folds]
    means = mean_scores(summaries)
    stds = _by_set(means, STD)
    figures = [each.json(DIAGNOSTICS) for each in folds]
    sets = {}
    for name, scores in _by_set(means).items():
        matrices = [_by_set(each).get(name, {}) for each in summaries]
        sets[name] = _set(name, scores, figures, stds=stds.get(name, {}), folds=matrices)
    for name, scores in _by_set(folder.json(SUMMARY), ENSEMBLE).items():
        sets[name] = _set(name, scores, [folder.json(DIAGNOSTICS)], is_ensemble=True)
    return sets
