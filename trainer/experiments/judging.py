"""Scores saved models on a config's data: one, an ensemble of folds, or candidates for a soup."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from trainer.analysis.importance import permutation_importance
from trainer.config.reuse import reusing
from trainer.config.spec import RunSpec, folded_set, one_fold, read_spec
from trainer.core.directions import mode_for
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.core.names import suggestion
from trainer.data.splits import is_split
from trainer.experiments.cross_fitting import CrossFit
from trainer.facade import Trainer
from trainer.mergers import greedy_soup
from trainer.models.ensemble import Ensemble
from trainer.models.files import load_weights
from trainer.models.model import Model
from trainer.networks.calling import call
from trainer.networks.objective import linked
from trainer.storage.architecture import config_behind, tables_in
from trainer.storage.experiments import best_of, folds_of
from trainer.storage.finding import model_file
from trainer.storage.headers import MODEL, header_of


def _run(spec: RunSpec, model: Path) -> Trainer:
    """With folds, a fold's model is scored on the rows that it has not seen."""
    if (found := folded_set(spec)) is not None:
        kind, _, own = (model if model.is_dir() else model.parent).resolve().name.partition("-")
        if not own.isdecimal() or kind not in ("fold", "refit"):
            raise UsageError(f"{model} is not one of the config's folds; choose with --set data.{found[0]}.fold=1")
        if kind == "refit":  # it has a seed of its own, so the split's is in its config
            seed = read_spec(model / "config.toml").tables["data"].get(found[0], {}).get("seed")
            spec = read_spec(spec, {f"data.{found[0]}.seed": seed} if seed is not None else {})
        spec = one_fold(spec, int(own) if kind == "fold" else "all")
    run = Trainer.from_config(dataclasses.replace(spec, model=model))
    _check_split(run, model, bool(found))
    return run


def _check_split(run: Trainer, model: Path, is_folded: bool) -> None:
    """Refuses to score a model on a part of the table that it may have been trained on."""
    sets = run.registry.select("data.*.self")
    if not any(data.rows is not None for path, data in sets.items() if path != "data.train.self"):
        return
    file = model_file(model)
    now, then = sets["data.train.self"].split_digest, (header_of(file) or {}).get("split")
    if then is None:
        own = tables_in(config_behind(file))
        table = own.get("data", {}).get("train", {}).get("path")
        has_split = any(map(is_split, own.get("data", {}).values()))
        if has_split or not table or table != run.registry["run.config"]["data"]["train"].get("path"):
            return
    if now != then:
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
            own = tuple(f"scores.{each}." for each, hook in run._validations.items() if hook.data == name)
            if not (scores := {key: value for key, value in scores.items() if not key.startswith(own)}):
                raise UsageError(f"{model} was trained on the rows of data.{name} too; score the folder of its folds")
        elif data.fold and (file := model_file(model)).name == MODEL:
            cross_fit = CrossFit(run.registry, name)
            cross_fit.load(file.parent, (header_of(file) or {}).get("step", 0))
            scores |= cross_fit.scores() if cross_fit.has_choices else {}
    return scores


def scores_of(spec: RunSpec, model: Path) -> dict[str, Any]:
    """Folds are scored as one model, except on the rows that they were cut from: each has seen the others'."""
    if not (folds := folds_of(model)):
        return _fair_scores(_run(spec, best_of(model)), best_of(model))
    sets = spec.tables.get("data", {})
    if not folded_set(spec) and (split := next((name for name in sets if is_split(sets[name])), None)):
        raise UsageError(f"the folds were trained on the rows of data.{split}; score them with their own config")
    runs = [_run(read_spec(spec, {"run.engine": "torch"}), fold) for fold in folds]
    first, registry = runs[0], runs[0].registry
    shared = {}
    for name, hook in dict(first._validations).items():
        data = registry[f"data.{hook.data}.self"]
        if hook.network == "network.self" and not data.fold and hook.data != "train":
            shared[name] = hook.data
    held_out = folds_of(model, held_out=True)
    fold_runs = runs if held_out == folds else (_run(spec, fold) for fold in held_out)
    each = [_fair_scores(run, fold) for run, fold in zip(fold_runs, held_out, strict=True)]
    scores = {key: np.mean([one[key] for one in each], 0).tolist() for key in each[0]}
    for name, data in shared.items():
        registry["shared.ensemble"] = mean = _Mean(runs, data)
        registry["run.threshold"] = mean.ensemble.threshold
        first.add_validation(name, data, "shared.ensemble", registry["run.batch_size"])
        first._validations[name].score(registry)
        scores |= registry.select(f"scores.{name}.**")
    return scores


def importance_of(spec: RunSpec, model: Path, on: str, repeats: int) -> dict[str, float]:
    """For folds, the mean of each one's."""
    each = [
        permutation_importance(_run(spec, path).registry, on, repeats)
        for path in folds_of(model, held_out=True) or [best_of(model)]
    ]
    means = {name: float(np.mean([one[name] for one in each])) for name in each[0]}
    return dict(sorted(means.items(), key=lambda item: -item[1]))


class _Mean(nn.Module):
    """Stands in for the first run's network, over one set. Each member gets the batch as it preprocesses it."""

    def __init__(self, runs: Sequence[Trainer], data: str) -> None:
        super().__init__()
        self.ensemble = Ensemble([Model.of(run.registry) for run in runs])
        self.networks = self.ensemble.network
        self._batches: list[Iterator[Any] | None] = [
            run.registry[f"data.{data}.self"].batches(run.registry["run.batch_size"])
            if member.preprocess.named()
            else None
            for run, member in zip(runs, self.ensemble.members, strict=True)
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        ensemble, values = self.ensemble, []
        for member, batches in zip(ensemble.members, self._batches, strict=True):
            outputs = call(member.network, next(batches).inputs) if batches else member.network(*args, **kwargs)
            values.append(member._restored(linked(outputs, member.link, member.class_axis)))
        mean = ensemble._mean(values)
        if ensemble.link == "none":
            return ensemble.preprocess.targets(mean)  # type: ignore[no-any-return]
        return mean.logit(1e-7) if ensemble.link == "sigmoid" else mean.clamp(min=torch.finfo(mean.dtype).tiny).log()


def soup_of(
    spec: RunSpec, models: Sequence[Path], goal: str | None = None, mode: Literal["min", "max"] | None = None
) -> tuple[list[tuple[Path, float, bool]], str, float]:
    """Each model with its score and whether it goes in, the goal, and the soup's score."""
    own = spec.tables.get("sweep", {})
    goal, mode = (goal, mode) if goal else (own.get("goal", "scores.validation.loss"), mode or own.get("mode"))
    if folded_set(spec):
        raise UsageError(f"{spec.name} has folds, and each has trained on the others' rows; use a config with a split")
    with reusing():
        runs = [_run(spec, model) for model in models]
    run, network = runs[0], runs[0].registry["network.self"]
    for model, other in zip(models, runs, strict=True):
        for path, data in run.registry.select("data.*.self").items():
            if other.registry[path].digest != data.digest:
                raise UsageError(
                    f"{model} has other rows or other preprocessing in {path.removesuffix('.self')} than {models[0]}; "
                    "train the models on one split, by giving it a seed of its own"
                )
    networks, seen = [], []
    for model in models:
        networks.append(copy_of(network))
        load_weights(networks[-1], model, allow_mismatch=True)  # Its own run has checked it.

    def score(candidate: nn.Module) -> float:
        network.load_state_dict(candidate.state_dict())
        if not isinstance((scores := run.validate()).get(goal), float):
            raise UsageError(f"goal = {goal!r} is none of the config's scores; {suggestion(goal, scores)}")
        seen.append(scores[goal])
        return scores[goal]  # type: ignore[no-any-return]

    soup, kept = greedy_soup(networks, score, mode_for(goal, mode))
    return [(model, seen[i], i in kept) for i, model in enumerate(models)], goal, score(soup)
