"""Cross-validation, which trains a run for each fold and averages their scores."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import keys
from trainer.config.data_cache import caching_data
from trainer.config.spec import Overrides, RunSpec, as_toml, read_spec
from trainer.core.errors import UsageError, error_context
from trainer.core.log import logger, only_new_warnings
from trainer.core.score_modes import usual_mode
from trainer.experiments.cross_fitting import CrossFit, validation_for_key
from trainer.experiments.model_scoring import judge_ensemble, unseen_validations
from trainer.experiments.out_of_fold import calibrate, predict_held_out, write_out_of_fold
from trainer.experiments.refit_settings import best_length, mean_threshold, refit_settings
from trainer.experiments.runs import RunFactory, RunSource, StoppedError, train_to_end
from trainer.experiments.shared_state import make_and_detect_reuse
from trainer.facade import Trainer
from trainer.hooks.scheduled_settings import Set
from trainer.hooks.stopping import Stop
from trainer.models.quantiles import Quantiles
from trainer.registry.formatting import format_value, plain_values
from trainer.registry.tree import Registry
from trainer.storage.atomic import write_text
from trainer.storage.experiments import QUANTILE_SHIFTS, STOP, SUMMARY, first_format, fold_name, refit_name
from trainer.storage.fold_means import ENSEMBLE, STD, mean_scores
from trainer.storage.folders import claim_folder
from trainer.storage.remote import fetched_path
from trainer.storage.run_files import RunFiles

_MODE_OF_SIGN = {">": "max", "<": "min"}

# These stand in for a fold's number, which starts at 1.
NO_FOLDS = 0
REFIT = -1


def cross_validate(
    config: RunSource, overrides: Overrides = (), *, out: Path | str, folds: int | None = None, resume: bool = False
) -> dict[str, Any]:
    """Trains a run for each fold under `out`, and returns the summary.

    `config` is a config, or a function of `({"fold": n}, out)` that returns a `Trainer`, with folds counted from 1.
    """
    out = fetched_path(out, "out")
    runs = RunFactory.of(config, overrides, folds, out if resume else None).in_folder(out)
    if not runs.folds:
        raise UsageError("there are no folds; give folds=5, or set folds under [data.validation]")
    try:
        with caching_data():
            return train_folds(runs, out, out, resume, set(), lambda run, fold: None, logs_scores=True)
    except StoppedError:
        logger.info(f"stopped; go on with --out {out} --resume")
        return {"run.stop_reason": "trainer stop"}


def train_folds(
    runs: RunFactory,
    folder: Path,
    experiment: Path,
    resume: bool,
    seen_warnings: set[str],
    prepare: Callable[[Trainer, int], None],
    on_fold_end: Callable[[CrossFit], None] | None = None,
    logs_scores: bool = False,
) -> dict[str, Any]:
    """Trains the folds and their refits, and returns their summary. If one is pruned, that is of the folds so far.

    `prepare` gets each run before it trains, with its fold's number or -1 for a refit. `on_fold_end` is called
    after each fold. `seen_warnings` holds the warnings that have been logged, so that each shows only once.
    """
    count = runs.folds or 0
    # Inside a sweep, the check of the space has already looked for state that runs share.
    run = _make_first_fold(runs, folder, seen_warnings) if folder == experiment else runs.make(folder / fold_name(1))
    workers = run.registry[keys.WORKERS]
    tables = runs.tables(run)
    is_rank_zero = workers.rank == 0
    # Such an experiment resumes as it began: its folds are not checked, and give its refits no length.
    began_before_format_3 = first_format(folder) < 3
    summaries = []
    predictions = []
    lengths = []
    scored: list[Tensor] = []  # This holds the rows of the folds so far.
    files = RunFiles(folder, as_toml(tables) if tables else None, {"kind": "folds", **runs.origin(folder)})
    with ExitStack() as stack:
        if is_rank_zero:
            stack.enter_context(claim_folder(folder, resume, lambda: (folder / fold_name(1)).exists(), "folds"))
            files.record_origin()
            (folder / STOP).unlink(missing_ok=True)
        workers.broadcast(None)  # The other workers wait here until the folder exists.
        run.add_hook(lambda _: files.begin(), "folds", every=("start", "resume"))
        for fold in range(1, count + 1):
            run_folder = folder / fold_name(fold)
            with only_new_warnings(seen_warnings), error_context(f"fold {fold}"):
                if fold > 1:
                    run = runs.make(run_folder, fold)
                name = _held_out_set(run.registry, fold)
                if not began_before_format_3:
                    _check_fold(run.registry, name, scored)
                prepare(run, fold)
                # A function that cuts its own folds gives them as the validation set.
                scored_set = name or "validation"
                cross_fit = CrossFit(run.registry, scored_set) if f"data.{scored_set}" in run.registry else None
                summary = train_to_end(run, run_folder, experiment, runs.shared)
                if is_rank_zero and cross_fit and cross_fit.has_choices:
                    summary |= plain_values(cross_fit.scores())
                    cross_fit.save(run_folder)
                    write_text(run_folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
                summaries.append(workers.broadcast(summary))
            if (reason := str(summaries[-1]["run.stop_reason"])).startswith("pruned"):
                summary = _mean_summary(summaries, reason)
                if is_rank_zero:
                    files.write_summary(summary)
                return summary
            if is_rank_zero:
                predictions.append(predict_held_out(run.registry, name, fold, cross_fit))
            if on_fold_end and cross_fit:
                on_fold_end(cross_fit)
            lengths.append(workers.broadcast(best_length(run.registry, name)))
            if logs_scores:
                logger.info(f"fold {fold}/{count}  {_format_scores(summaries[-1])}")
        refits = runs.refits(run.registry["run.seed"])
        settings = refit_settings(run.registry, name, lengths) if refits and not began_before_format_3 else {}
        threshold = mean_threshold(summaries) if settings else None
        for number, refit in enumerate(refits, 1):
            run_folder = folder / refit_name(number)
            with only_new_warnings(seen_warnings), error_context(f"refit {number}"):
                run = refit.with_settings(settings).make(run_folder, "all")
                prepare(run, REFIT)
                if threshold is not None:
                    run.add_hook(Set({"1 step": {"run.threshold": threshold}}), "threshold_of_folds")
                train_to_end(run, run_folder, experiment, runs.shared)
            if logs_scores:
                logger.info(f"refit {number}/{len(refits)} on the rows of all the folds")
        summary = _mean_summary(summaries) | {"folds.count": count, "folds.refit": len(refits)}
        members = map(refit_name, range(1, len(refits) + 1)) if refits else map(fold_name, range(1, count + 1))
        with only_new_warnings(seen_warnings):
            summary |= _judge_as_one_model(runs, run, [folder / each for each in members], files)
        if is_rank_zero:
            if quantiles := Quantiles.of(run.registry):
                are_later = bool(name) and run.registry[f"data.{name}.self"].is_later
                predictions, summary[QUANTILE_SHIFTS] = calibrate(predictions, quantiles, are_later)
            write_out_of_fold(predictions, folder)
            files.write_summary(summary)
    if logs_scores:
        logger.info(f"mean of {count} folds  {_format_scores(summary)}")
        if joint := {key.removeprefix(ENSEMBLE): value for key, value in summary.items() if key.startswith(ENSEMBLE)}:
            logger.info(f"as one model  {_format_scores(joint)}")
        logger.info(f"run folder: {folder}, which predicts as one model")
    return summary


def _make_first_fold(runs: RunFactory, folder: Path, seen_warnings: set[str]) -> Trainer:
    """Makes the first fold's run. If the folds may share weights or differ in their split, it checks a second."""
    first, may_reuse_parameters = make_and_detect_reuse(lambda: runs.make(folder / fold_name(1)))
    has_own_seed = callable(runs.source) and first.registry["run.seed"] not in (0, runs.seed)
    if not (has_own_seed or (may_reuse_parameters and runs.may_share_state)):
        return first
    with only_new_warnings(seen_warnings), error_context("fold 2"):
        second = runs.shared.check_second_run(first, lambda: runs.make(folder / fold_name(2), 2))
        name = _held_out_set(second.registry, 2)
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
        if not (isinstance(hook, Stop) and hook.enabled and isinstance(hook.when, str)):
            continue
        for key, sign in re.findall(r"(scores\.[\w.-]+)\s*([<>])", hook.when):
            validation = validation_for_key(registry, key)
            if validation and validation.data == (name or "validation") and usual_mode(key) == _MODE_OF_SIGN[sign]:
                raise UsageError(
                    f"hook {hook.name} would end each fold at a lucky value of {key}, which is then its score; "
                    'use a hook with type = "early_stop" in its place'
                )


def _held_out_set(registry: Registry, fold: int) -> str | None:
    """Returns the name of the data set that is the fold, or None if a user's function has cut its own."""
    found = {path.split(".")[1]: data.fold for path, data in registry.select("data.*.self").items() if data.fold}
    if wrong := [name for name, number in found.items() if number != fold]:
        raise UsageError(f'data.{wrong[0]} is fold {found[wrong[0]]}; give it "fold": settings["fold"]')
    return next(iter(found), None)


def _format_scores(summary: Mapping[str, Any]) -> str:
    """Returns a summary's scores on one line, each with its standard deviation over the folds if it has one."""
    parts = []
    for key, value in summary.items():
        if key.startswith("scores.") and isinstance(value, int | float):
            std = summary.get(STD + key)
            parts.append(f"{key.removeprefix('scores.')} {format_value(value)}" + (f" ± {std:.2g}" if std else ""))
    return "  ".join(parts)


def _mean_summary(summaries: Sequence[Mapping[str, Any]], stop_reason: str = "finished") -> dict[str, Any]:
    seconds = sum(each["run.train_seconds"] for each in summaries)
    return {"run.train_seconds": seconds, "run.stop_reason": stop_reason} | mean_scores(summaries)


def _judge_as_one_model(runs: RunFactory, last: Trainer, members: list[Path], files: RunFiles) -> dict[str, Any]:
    """Returns the saved model's scores on a test set, as `trainer score` gives them, and writes its figures."""
    if not isinstance(runs.source, RunSpec) or last.registry[keys.WORKERS].count > 1 or not unseen_validations(last):
        return {}
    try:
        scores, figures = judge_ensemble(read_spec(runs.source, runs.settings), members)
    except UsageError as error:  # Not every network can be a member of an ensemble.
        logger.info(f"the folds are not scored as one model: {error}")
        return {}
    files.write_diagnostics(figures)
    return plain_values({ENSEMBLE + key: value for key, value in scores.items()})
