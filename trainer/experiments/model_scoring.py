"""Scores saved models on a config's data: a single model, an ensemble of folds, or the candidates for a soup."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from trainer.analysis.importance import permutation_importance
from trainer.config.data_cache import caching_data
from trainer.config.spec import RunSpec, find_folded_set, one_fold, read_spec
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.core.names import suggestion
from trainer.core.score_modes import resolve_mode
from trainer.data.splitting.splits import is_split
from trainer.experiments.cross_fitting import CrossFit
from trainer.facade import Trainer
from trainer.mergers import greedy_soup
from trainer.models.ensemble import Ensemble
from trainer.models.files import load_weights
from trainer.models.model import Model
from trainer.networks.forward_calls import call_network
from trainer.storage.experiments import best_trial_of, folds_of
from trainer.storage.fold_means import mean_importance
from trainer.storage.headers import MIXED_SPLITS, MODEL, header_of
from trainer.storage.model_lookup import model_file
from trainer.storage.run_config import read_config_tables, run_config_of


def _load_run(spec: RunSpec, model: Path) -> Trainer:
    """Builds the config's run with the model's weights. A fold's model gets the split that it was trained with."""
    folded = find_folded_set(spec)
    if folded:
        name = folded[0]
        folder = model if model.is_dir() else model.parent
        kind, _, number = folder.resolve().name.partition("-")
        if not number.isdecimal() or kind not in ("fold", "refit"):
            raise UsageError(f"{model} is not one of the config's folds; choose with --set data.{name}.fold=1")
        if kind == "refit":  # A refit has a seed of its own, so its config states the seed of the split.
            seed = read_spec(model / "config.toml").tables["data"].get(name, {}).get("seed")
            spec = read_spec(spec, {f"data.{name}.seed": seed} if seed is not None else {})
        spec = one_fold(spec, int(number) if kind == "fold" else "all")
    run = Trainer.from_config(dataclasses.replace(spec, model=model))
    _check_split(run, model, bool(folded))
    return run


def _check_split(run: Trainer, model: Path, is_folded: bool) -> None:
    """Refuses to score a model on a part of the table that it may have been trained on."""
    sets = run.registry.select("data.*.self")
    if not any(data.rows is not None for path, data in sets.items() if path != "data.train.self"):
        return
    file = model_file(model)
    saved_digest = (header_of(file) or {}).get("split")
    if saved_digest == MIXED_SPLITS:
        raise UsageError(
            f"{model} was merged from models that were trained on different splits, and may have seen the rows that "
            "are scored; train them with one seed under [data.validation], or give that the path of new rows"
        )
    if saved_digest is None:  # Without a digest, the model is refused only if it was trained on this whole table.
        saved_sets = read_config_tables(run_config_of(file)).get("data", {})
        table = saved_sets.get("train", {}).get("path")
        has_split = any(map(is_split, saved_sets.values()))
        if has_split or not table or table != run.registry["run.config"]["data"]["train"].get("path"):
            return
    if sets["data.train.self"].split_digest != saved_digest:
        other = "" if is_folded else "; to score it on new rows, give [data.validation] their path in place of split"
        raise UsageError(
            f"{model} was trained on another split or order of the rows, and may have seen those that are scored; "
            f"use the config.toml in its folder, and the table as it was{other}"
        )


def _fair_scores(run: Trainer, model: Path) -> dict[str, Any]:
    """Scores a fold as its training did, and leaves out the set that a refit was trained on."""
    scores = run.validate()
    for path, data in run.registry.select("data.*.self").items():
        name = path.split(".")[1]
        if data.fold == "all":
            prefixes = tuple(f"scores.{each}." for each, hook in run._validations.items() if hook.data == name)
            scores = {key: value for key, value in scores.items() if not key.startswith(prefixes)}
            if not scores:
                raise UsageError(f"{model} was trained on the rows of data.{name} too; score the folder of its folds")
        elif data.fold and (file := model_file(model)).name == MODEL:
            cross_fit = CrossFit(run.registry, name)
            cross_fit.load(file.parent, (header_of(file) or {}).get("step", 0))
            if cross_fit.has_choices:
                scores |= cross_fit.scores()
    return scores


def score_saved_model(spec: RunSpec, model: Path) -> dict[str, Any]:
    """Returns the config's scores for a saved model.

    Folds are scored as one ensemble on new data. On the rows that they were cut from, each scores only its own.
    """
    if not (folds := folds_of(model)):
        return _fair_scores(_load_run(spec, best_trial_of(model)), best_trial_of(model))
    sets = spec.tables.get("data", {})
    split = next((name for name in sets if is_split(sets[name])), None)
    if split and not find_folded_set(spec):
        raise UsageError(f"the folds were trained on the rows of data.{split}; score them with their own config")
    runs = _load_members(spec, folds)
    held_out = folds_of(model, held_out=True)
    fold_runs = runs if held_out == folds else (_load_run(spec, fold) for fold in held_out)
    per_fold = [_fair_scores(run, fold) for run, fold in zip(fold_runs, held_out, strict=True)]
    scores = {key: np.mean([each[key] for each in per_fold], 0).tolist() for key in per_fold[0]}
    return scores | _ensemble_scores(runs)


def unseen_validations(run: Trainer) -> dict[str, str]:
    """Returns a fold's validation runs on data that no fold is trained on, with the names of their sets."""
    return {
        name: hook.data
        for name, hook in run._validations.items()
        if hook.network == "network.self" and hook.data != "train" and not run.registry[f"data.{hook.data}.self"].fold
    }


def judge_ensemble(spec: RunSpec, members: Sequence[Path]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the scores of some runs as one model on the sets that none was trained on, and the page's figures."""
    runs = _load_members(spec, members)
    return _ensemble_scores(runs, with_figures=True), runs[0].registry["run.diagnostics"].compute()


def _load_members(spec: RunSpec, members: Sequence[Path]) -> list[Trainer]:
    return [_load_run(read_spec(spec, {"run.engine": "torch"}), each) for each in members]


def _ensemble_scores(runs: Sequence[Trainer], with_figures: bool = False) -> dict[str, Any]:
    first = runs[0]
    registry = first.registry
    scores: dict[str, Any] = {}
    for name, data in unseen_validations(first).items():
        registry["shared.ensemble"] = mean = _EnsembleMean(runs, data)
        registry["run.threshold"] = mean.ensemble.threshold
        first.add_validation(name, data, "shared.ensemble", registry["run.batch_size"])
        first._validations[name]._diagnostics = registry["run.diagnostics"] if with_figures else None
        first._validations[name].score(registry)
        scores |= registry.select(f"scores.{name}.**")
    return scores


def column_importance(spec: RunSpec, model: Path, on: str, repeats: int) -> dict[str, tuple[float, float | None]]:
    """Returns each column's permutation importance and its standard deviation, over all the folds if there are any."""
    paths = folds_of(model, held_out=True) or [best_trial_of(model)]
    registries = (_load_run(spec, path).registry for path in paths)
    return mean_importance([permutation_importance(each, on, repeats, by_repeat=True) for each in registries])


class _EnsembleMean(nn.Module):
    """A network that gives the mean of several runs' outputs on one data set, each with its own preprocessing."""

    def __init__(self, runs: Sequence[Trainer], data: str) -> None:
        super().__init__()
        self.ensemble = Ensemble([Model.of(run.registry) for run in runs])
        self.networks = self.ensemble.network
        # A member without preprocessing has None here, and uses the arguments of `forward`.
        self._batches: list[Iterator[Any] | None] = []
        for run, member in zip(runs, self.ensemble.members, strict=True):
            if member.preprocess.named():
                self._batches.append(run.registry[f"data.{data}.self"].batches(run.registry["run.batch_size"]))
            else:
                self._batches.append(None)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        ensemble = self.ensemble
        values = []
        for member, batches in zip(ensemble.members, self._batches, strict=True):
            outputs = call_network(member.network, next(batches).inputs) if batches else member.network(*args, **kwargs)
            values.append(member._restore_targets(member._linked(outputs)))
        mean = ensemble._mean(values)
        # Scorers apply the link themselves, so the mean is turned back into raw outputs.
        if ensemble.link in ("none", "rate"):
            mean = ensemble.preprocess.targets(mean)
        if ensemble.link == "none":
            return mean
        if ensemble.link == "sigmoid":
            return mean.logit(1e-7)
        return mean.clamp(min=torch.finfo(mean.dtype).tiny).log()


def choose_soup(
    spec: RunSpec, models: Sequence[Path], goal: str | None = None, mode: Literal["min", "max"] | None = None
) -> tuple[list[tuple[Path, float, bool]], str, float]:
    """Chooses the models for a greedy soup.

    Returns a row for each model (its path, its score and whether it goes in), the goal, and the soup's score.
    """
    if not goal:
        sweep = spec.tables.get("sweep", {})
        goal = str(sweep.get("goal", "scores.validation.loss"))
        mode = mode or sweep.get("mode")
    if find_folded_set(spec):
        raise UsageError(f"{spec.name} has folds, and each has trained on the others' rows; use a config with a split")
    with caching_data():
        runs = [_load_run(spec, model) for model in models]
    run = runs[0]
    network = run.registry["network.self"]
    for model, other in zip(models, runs, strict=True):
        for path, data in run.registry.select("data.*.self").items():
            if other.registry[path].digest != data.digest:
                raise UsageError(
                    f"{model} has other rows or other preprocessing in {path.removesuffix('.self')} than {models[0]}; "
                    "train the models on one split, by giving it a seed of its own"
                )
    networks = []
    history = []  # `greedy_soup` begins by scoring each model alone, in order.
    for model in models:
        networks.append(copy_of(network))
        load_weights(networks[-1], model, allow_mismatch=True)  # Its own run has checked it.

    def score(candidate: nn.Module) -> float:
        network.load_state_dict(candidate.state_dict())
        scores = run.validate()
        if not isinstance(scores.get(goal), float):
            raise UsageError(f"goal = {goal!r} is none of the config's scores; {suggestion(goal, scores)}")
        history.append(scores[goal])
        return scores[goal]  # type: ignore[no-any-return]

    soup, kept = greedy_soup(networks, score, resolve_mode(goal, mode))
    rows = [(model, history[index], index in kept) for index, model in enumerate(models)]
    return rows, goal, score(soup)
