"""Cross-validation: a run for each fold, their mean scores, and their out-of-fold predictions."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config.reuse import reusing
from trainer.config.spec import Overrides, as_toml
from trainer.core.directions import usual_mode
from trainer.core.errors import UsageError, at
from trainer.core.log import logger, quietly
from trainer.core.paths import local_path
from trainer.experiments.cross_fitting import CrossFit, validation_behind
from trainer.experiments.refits import chosen_length, mean_threshold, refit_settings
from trainer.experiments.runs import Given, Runs, StoppedError, finish
from trainer.experiments.shared_parts import make_and_doubt
from trainer.facade import Trainer
from trainer.hooks.setting import Set
from trainer.hooks.stopping import Stop
from trainer.models.model import Model
from trainer.registry.plain import plain_values, shown
from trainer.registry.tree import Registry
from trainer.storage.atomic import write_text
from trainer.storage.experiments import STOP, SUMMARY, first_format, fold_name, refit_name
from trainer.storage.folders import claimed
from trainer.storage.run_files import RunFiles

OUT_OF_FOLD = "out_of_fold.csv"
_MOST_COLUMNS = 1000
_BETTER = {">": "max", "<": "min"}


def cross_validate(
    config: Given, overrides: Overrides = (), *, out: Path | str, folds: int | None = None, resume: bool = False
) -> dict[str, Any]:
    """Trains a run for each fold under `out`, and returns the summary.

    `config` is a config, or a function of `({"fold": n}, out)` that returns a `Trainer`, with folds counted from 1.
    """
    out = local_path(out, "out")
    runs = Runs.of(config, overrides, folds, out if resume else None).in_folder(out)
    if not runs.folds:
        raise UsageError("there are no folds; give folds=5, or set folds under [data.validation]")
    try:
        with reusing():
            return train_folds(runs, out, out, resume, set(), lambda run, fold: None, is_shown=True)
    except StoppedError:
        logger.info(f"stopped; go on with --out {out} --resume")
        return {"run.stop_reason": "trainer stop"}


def train_folds(
    runs: Runs,
    folder: Path,
    experiment: Path,
    resume: bool,
    said: set[str],
    prepare: Callable[[Trainer, int], None],
    finished: Callable[[CrossFit], None] | None = None,
    is_shown: bool = False,
) -> dict[str, Any]:
    """Trains the folds and their refits, and returns their summary. A pruned fold ends it at once, with its own.

    `prepare` gets each run before it trains, with its fold or -1. `finished` is called after each fold.
    """
    count, summaries, predictions, lengths = runs.folds or 0, [], [], []
    # A sweep has tried its runs already.
    run = _first_fold(runs, folder, said) if folder == experiment else runs.make(folder / fold_name(1))
    workers, tables = run.registry["run.workers"], runs.tables(run)
    is_first, has_old_rules = workers.rank == 0, first_format(folder) < 3
    scored: list[Tensor] = []  # the rows of the folds so far
    files = RunFiles(folder, as_toml(tables) if tables else None, {"kind": "folds", **runs.origin(folder)})
    with ExitStack() as stack:
        if is_first:
            stack.enter_context(claimed(folder, resume, lambda: (folder / fold_name(1)).exists(), "folds"))
            files.record_origin()
            (folder / STOP).unlink(missing_ok=True)
        workers.broadcast(None)  # the others wait for the folder
        run.add_hook(lambda _: files.begin(), "folds", every=("start", "resume"))
        for fold in range(1, count + 1):
            place = folder / fold_name(fold)
            with quietly(said), at(f"fold {fold}"):
                run = run if fold == 1 else runs.make(place, fold)
                name = _held_out(run.registry, fold)
                if not has_old_rules:
                    _check_fold(run.registry, name, scored)
                prepare(run, fold)
                # A function that cuts its own folds gives them as the validation set.
                scored_set = name or "validation"
                cross_fit = CrossFit(run.registry, scored_set) if f"data.{scored_set}" in run.registry else None
                summary = finish(run, place, experiment, runs.shared)
                if is_first and cross_fit and cross_fit.has_choices:
                    summary |= plain_values(cross_fit.scores())
                    cross_fit.save(place)
                    write_text(place / SUMMARY, json.dumps(summary, indent=2) + "\n")
                summaries.append(workers.broadcast(summary))
            if str(summary["run.stop_reason"]).startswith("pruned"):
                return summary
            if is_first:
                predictions.append(_predicted(run.registry, name, fold, cross_fit))
            if finished and cross_fit:
                finished(cross_fit)
            lengths.append(workers.broadcast(chosen_length(run.registry, name)))
            if is_shown:
                logger.info(f"fold {fold}/{count}  {_line(summaries[-1])}")
        refits = runs.refits(run.registry["run.seed"])
        settings = refit_settings(run.registry, name, lengths) if refits and not has_old_rules else {}
        for number, each in enumerate(refits, 1):
            with quietly(said), at(f"refit {number}"):
                prepare(run := each.having(settings).make(folder / refit_name(number), "all"), -1)
                if settings and (threshold := mean_threshold(summaries)) is not None:
                    run.add_hook(Set({"1 step": {"run.threshold": threshold}}), "threshold_of_folds")
                finish(run, folder / refit_name(number), experiment, runs.shared)
            if is_shown:
                logger.info(f"refit {number}/{len(refits)} on the rows of all the folds")
        summary = _pooled(summaries) | {"folds.count": count, "folds.refit": len(refits)}
        if is_first:
            _write_predictions(predictions, folder / OUT_OF_FOLD)
            write_text(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
    if is_shown:
        logger.info(f"mean of {count} folds  {_line(summary)}")
        logger.info(f"run folder: {folder}, which predicts as one model")
    return summary


def _first_fold(runs: Runs, folder: Path, said: set[str]) -> Trainer:
    """Makes the first fold's run. If it hints at a mistake that takes two folds to show, the second is tried too."""
    first, has_older_parts = make_and_doubt(lambda: runs.make(folder / fold_name(1)))
    has_own_seed = callable(runs.source) and first.registry["run.seed"] not in (0, runs.seed)
    if not (has_own_seed or (has_older_parts and runs.may_share_parts)):
        return first
    with quietly(said), at("fold 2"):
        second = runs.shared.try_out(first, lambda: runs.make(folder / fold_name(2), 2))
        name = _held_out(second.registry, 2)
        if first_format(folder) >= 3:
            scored: list[Tensor] = []
            for run in (first, second):
                _check_fold(run.registry, name, scored)
    return first


def _check_fold(registry: Registry, name: str | None, scored: list[Tensor]) -> None:
    """Refuses a fold whose score would be wrong, and adds its rows to `scored`."""
    if name and (rows := registry[f"data.{name}.self"].rows) is not None:
        if any(torch.isin(rows, earlier).any() for earlier in scored):
            raise UsageError(
                f"data.{name} has rows of an earlier fold, so the folds were not cut from one split; "
                'if the runs have seeds of their own, give the split one too, as in {"folds": 5, "seed": 0, ...}'
            )
        scored.append(rows)
    for hook in registry["hooks"].values():
        is_conditional = isinstance(hook, Stop) and hook.enabled and isinstance(hook.when, str)
        for key, sign in re.findall(r"(scores\.[\w.-]+)\s*([<>])", hook.when) if is_conditional else ():
            validation = validation_behind(registry, key)
            if validation and validation.data == (name or "validation") and usual_mode(key) == _BETTER[sign]:
                raise UsageError(
                    f"hook {hook.name} would end each fold at a lucky value of {key}, which is then its score; "
                    'use a hook with type = "early_stop" in its place'
                )


def _held_out(registry: Registry, fold: int) -> str | None:
    """The set that is the fold. A user's function may have cut its own."""
    found = {path.split(".")[1]: data.fold for path, data in registry.select("data.*.self").items() if data.fold}
    if wrong := [name for name, number in found.items() if number != fold]:
        raise UsageError(f'data.{wrong[0]} is fold {found[wrong[0]]}; give it "fold": settings["fold"]')
    return next(iter(found), None)


def _line(summary: Mapping[str, Any]) -> str:
    def text(key: str) -> str:
        spread = summary.get(f"folds.std.{key}")
        return f"{key.removeprefix('scores.')} {shown(summary[key])}" + (f" ± {spread:.2g}" if spread else "")

    return "  ".join(text(k) for k, v in summary.items() if k.startswith("scores.") and isinstance(v, int | float))


def _pooled(summaries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    means, spreads = {}, {}
    for key in (key for key in summaries[0] if key.startswith(("scores.", "shared.", "train."))):
        try:
            values = np.array([each.get(key) for each in summaries], dtype=float)  # a null becomes NaN
        except (ValueError, TypeError):
            continue
        means[key] = values.mean(0).tolist()
        if values.ndim == 1 and key.startswith("scores."):
            spreads[f"folds.std.{key}"] = float(values.std(ddof=1))
    totals = {"run.train_seconds": sum(each["run.train_seconds"] for each in summaries), "run.stop_reason": "finished"}
    return plain_values(totals | means | spreads)


def _predicted(registry: Registry, name: str | None, fold: int, cross_fit: CrossFit | None) -> Any:
    """Returns the fold's rows with the predictions that were scored, or None if no table can hold those."""
    import polars as pl

    if name is None or cross_fit is None:
        return None
    data, model = registry[f"data.{name}.self"], Model.of(registry)
    rows = data.rows.numpy() if data.kept is None else data.kept[data.rows.numpy()]
    if not cross_fit.has_choices:
        return _frame(model, registry["run.evaluate"](registry["network.self"], data), rows, fold)
    frames = []
    for half in (0, 1):
        if (positions := cross_fit.positions(half)) is not None and len(positions):
            model.threshold = cross_fit.threshold(half)
            frames.append(_frame(model, cross_fit.batches(half), rows[positions.numpy()], fold))
    return None if any(frame is None for frame in frames) else pl.concat(frames, how="vertical_relaxed")


def _frame(model: Model, batches: Any, rows: Any, fold: int) -> Any:
    import polars as pl

    from trainer.models.tables import prediction_columns

    parts = []
    with closing(batches):
        for batch in batches:
            values = None if batch.outputs is None else batch.predictions(batch.class_axis)
            if not isinstance(values, Tensor) or values.ndim not in (1, 2) or values[0].numel() > _MOST_COLUMNS:
                return None
            parts.append(values.cpu())
    if len({part.shape[1:] for part in parts}) > 1 or sum(map(len, parts)) != len(rows):
        return None
    columns = prediction_columns(model, model._labelled(torch.cat(parts)))
    return pl.DataFrame([pl.Series("row", rows + 1), pl.Series("fold", [fold] * len(rows)), *columns])


def _write_predictions(frames: Sequence[Any], path: Path) -> None:
    import polars as pl

    from trainer.models.tables import write_table

    if any(frame is None for frame in frames):
        logger.info("there are no out-of-fold predictions, as they are not one row of numbers for each sample")
    else:
        write_table([pl.concat(frames, how="vertical_relaxed").sort("row").get_columns()], path)
