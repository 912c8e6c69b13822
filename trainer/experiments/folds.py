"""Cross-validation: a run for each fold, their mean scores, and their out-of-fold predictions."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config.reuse import reusing
from trainer.config.spec import Overrides, as_toml
from trainer.core.errors import UsageError, at
from trainer.core.log import logger, quietly
from trainer.experiments.runs import Given, Runs, StoppedError, finish
from trainer.facade import Trainer
from trainer.models.model import Model
from trainer.registry.plain import plain_values, shown
from trainer.registry.tree import Registry
from trainer.storage.atomic import write_text
from trainer.storage.experiments import STOP, SUMMARY, fold_name, refit_name
from trainer.storage.folders import claimed
from trainer.storage.run_files import RunFiles

OUT_OF_FOLD = "out_of_fold.csv"
_MOST_COLUMNS = 1000


def cross_validate(
    config: Given, overrides: Overrides = (), *, out: Path | str, folds: int | None = None, resume: bool = False
) -> dict[str, Any]:
    """Trains a run for each fold under `out`, and returns the summary.

    `config` is a config, or a function of `({"fold": n}, out)` that returns a `Trainer`, with folds counted from 1.
    """
    runs, out = Runs.of(config, overrides, folds), Path(out)
    if not runs.folds:
        raise UsageError("there are no folds; give folds=5, or set folds under [data.validation]")
    try:
        with reusing():
            return train_folds(runs, out, out, resume, set(), lambda run, fold: None, is_shown=True)
    except StoppedError:
        logger.info(f"stopped; go on with --out {out} --resume")
        return {"run.stop_reason": "trainer stop"}


def train_folds(
    runs: Runs, folder: Path, experiment: Path, resume: bool, said: set[str], prepare: Callable[[Trainer, int], None],
    is_shown: bool = False,
) -> dict[str, Any]:  # fmt: skip
    """A pruned fold ends it at once, with that fold's summary. `prepare` gets each run, and its fold or -1."""
    count, summaries, predictions = runs.folds or 0, [], []
    run = runs.make(folder / fold_name(1))
    is_first, tables = run.registry["run.workers"].rank == 0, runs.tables(run)
    files = RunFiles(folder, as_toml(tables) if tables else None, {"kind": "folds", **runs.origin(folder)})
    with ExitStack() as stack:
        if is_first:
            stack.enter_context(claimed(folder, resume, lambda: (folder / fold_name(1)).exists(), "folds"))
            files.record_origin()
            (folder / STOP).unlink(missing_ok=True)
        run.registry["run.workers"].broadcast(None)  # the others wait for the folder
        run.add_hook(lambda _: files.begin(), "folds", every=("start", "resume"))
        for fold in range(1, count + 1):
            with quietly(said), at(f"fold {fold}"):
                run = run if fold == 1 else runs.make(folder / fold_name(fold), fold)
                name = _held_out(run.registry, fold)
                prepare(run, fold)
                summaries.append(finish(run, folder / fold_name(fold), experiment))
            if str(summaries[-1]["run.stop_reason"]).startswith("pruned"):
                return summaries[-1]
            if is_first:
                predictions.append(_predicted(run.registry, name, fold))
            if is_shown:
                logger.info(f"fold {fold}/{count}  {_line(summaries[-1])}")
        for number, each in enumerate(refits := runs.refits(run.registry["run.seed"]), 1):
            with quietly(said), at(f"refit {number}"):
                prepare(run := each.make(folder / refit_name(number), "all"), -1)
                finish(run, folder / refit_name(number), experiment)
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


def _predicted(registry: Registry, name: str | None, fold: int) -> Any:
    """The fold's rows with their predictions, or None if no table can hold those."""
    import polars as pl

    from trainer.models.tables import prediction_columns

    if name is None:
        return None
    data, model, parts = registry[f"data.{name}.self"], Model.of(registry), []
    with closing(registry["run.evaluate"](registry["network.self"], data)) as batches:
        for batch in batches:
            values = None if batch.outputs is None else batch.predictions(batch.class_axis)
            if not isinstance(values, Tensor) or values.ndim not in (1, 2) or values[0].numel() > _MOST_COLUMNS:
                return None
            parts.append(values.cpu())
    if len({part.shape[1:] for part in parts}) > 1 or sum(map(len, parts)) != len(data.rows):
        return None
    columns = prediction_columns(model, model._labelled(torch.cat(parts)))
    rows = data.rows.numpy() if data.kept is None else data.kept[data.rows.numpy()]
    return pl.DataFrame([pl.Series("row", rows + 1), pl.Series("fold", [fold] * len(data.rows)), *columns])


def _write_predictions(frames: Sequence[Any], path: Path) -> None:
    import polars as pl

    from trainer.models.tables import write_table

    if any(frame is None for frame in frames):
        logger.info("there are no out-of-fold predictions, as they are not one row of numbers for each sample")
    else:
        write_table([pl.concat(frames, how="vertical_relaxed").sort("row").get_columns()], path)
