"""A score is not the best of several that were tried on the same rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn import metrics as sklearn_metrics
from support import assert_same, blobs, command, config, metrics, mlp, refused, small_run, weights

from trainer import Trainer, hooks, load_model, scorers
from trainer.experiments import cross_validate, sweep

KEY = "scores.validation.accuracy"
FOLDS = ("--set", "data.validation.split=none", "--set", "data.validation.folds=2", "--set", "run.epochs=6")
CHOOSING = '[hooks.best]\ntype = "early_stop"\nrestore_best = true\n[hooks.cut]\ntype = "threshold"\n'


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def guessing(settings, out, epochs=1, validation=None):
    """The labels are random, and the network gets new random weights after every step."""
    x, y = blobs(240, width=30)[0], torch.arange(240) % 2
    validation = validation or {"folds": 4, "fold": settings["fold"]}
    network = mlp(width=30, outputs=2, seed=settings.get("start", 0))
    run = small_run(network, data={"train": (x, y), "validation": validation}, batch_size=240, epochs=epochs, out=out)

    def draw(registry):
        random = torch.Generator().manual_seed(registry["run.step"] + 1000 * settings.get("start", 0))
        for parameter in network.parameters():
            parameter.data.normal_(generator=random)

    run.add_hook(draw, every="1 step", writes="network.self", priority=-10)
    run.add_scorer(scorers.Accuracy())
    return run


@pytest.mark.long
def test_the_best_of_many_guesses_scores_as_a_guess_and_the_model_is_still_the_best():
    def make(settings, out):
        run = guessing(settings, out, epochs=60)
        run.add_hook(hooks.EarlyStop(KEY, patience=60, restore_best=True))
        return run

    found = cross_validate(make, folds=4, out="cv")
    best = [max(row[KEY] for row in metrics(f"cv/fold-{n}") if KEY in row) for n in (1, 2, 3, 4)]
    assert np.mean(best) > 0.61 and found[KEY] < 0.56
    assert found[KEY] == pytest.approx(np.mean([summary(f"cv/fold-{n}")[KEY] for n in (1, 2, 3, 4)]))
    predicted = pl.read_csv("cv/out_of_fold.csv")["prediction"].to_numpy()
    assert (predicted == np.arange(240) % 2).mean() == pytest.approx(found[KEY])
    (alone := make({"fold": 2}, None)).fit()
    assert_same(alone, load_model("cv/fold-2", mlp(width=30, outputs=2)).network)


@pytest.mark.parametrize("background", [False, True])
def test_each_half_is_scored_with_the_epoch_that_a_hand_loop_chooses_on_the_other(background):
    (x, y), seen, runs = blobs(80), {1: [], 2: []}, {}
    y = y.roll(1).where(torch.arange(80) % 2 == 0, y)

    def make(settings, out):
        data = {"train": (x, y), "validation": {"folds": 2, **settings}}
        run = runs[settings["fold"]] = small_run(data=data, epochs=12, out=out)
        run.add_validation("validation", background=background)
        run.add_hook(hooks.EarlyStop(patience=20, restore_best=True))
        run.add_hook(lambda _: seen[settings["fold"]].append(weights(run)), "see", every="1 epoch")
        return run

    cross_validate(make, folds=2, out="cv")
    for fold, states in seen.items():
        data, network, losses = runs[fold].registry["data.validation.self"], mlp(), []
        for state in states:
            network.load_state_dict(state)
            losses.append(torch.nn.functional.cross_entropy(network(x[data.rows]), y[data.rows], reduction="none"))
        halves = [torch.stack(losses).detach()[:, data.halves == half] for half in (0, 1)]
        expected = torch.cat([halves[half][halves[1 - half].mean(1).argmin()] for half in (0, 1)]).mean()
        assert summary(f"cv/fold-{fold}")["scores.validation.loss"] == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.long
def test_a_tuned_threshold_does_not_flatter_the_folds():
    def make(settings, out):
        run = guessing(settings, out, validation={"folds": 12, "fold": settings["fold"]})
        run.add_hook(hooks.Threshold("accuracy"))
        return run

    found = cross_validate(make, folds=12, out="cv")
    assert np.mean([make({"fold": fold + 1}, None).fit()[KEY] for fold in range(12)]) > 0.6 and found[KEY] < 0.56


def test_the_summary_the_predictions_the_score_command_and_a_resume_agree():
    command("fit", path := config(CHOOSING, "wdbc"), "--out", "cv", *FOLDS)
    found, kept, truth = summary("cv/fold-1"), pl.read_csv("cv/out_of_fold.csv"), pl.read_csv("data/wdbc.csv")
    own = kept["fold"] == 1
    assert found["scores.validation.loss"] == pytest.approx(
        sklearn_metrics.log_loss(truth.filter(own)["diagnosis"], kept.filter(own)["probability_malignant"]), rel=1e-4
    )
    scores = json.loads(command("score", "cv/config.toml", "cv", "--json").stdout)
    assert scores == pytest.approx({key: summary("cv")[key] for key in scores}, rel=1e-5)
    shutil.rmtree("cv/fold-2")
    command("fit", path, "--out", "cv", "--resume")
    assert scores == pytest.approx({key: summary("cv")[key] for key in scores}, rel=1e-5)
    assert pl.read_csv("cv/out_of_fold.csv").equals(kept)


@pytest.mark.long
def test_a_refit_takes_its_length_and_threshold_from_the_folds_and_has_no_score_of_its_own():
    path = config(CHOOSING, "wdbc")
    command("fit", path, "--out", "cv", *FOLDS, "--set", "data.validation.refit=1", "--set", "run.epochs=60")
    folds, refit = [summary(f"cv/fold-{n}") for n in (1, 2)], summary("cv/refit-1")
    best = [each["shared.best.best_step"] * each["run.epoch"] / each["run.step"] for each in folds]
    assert refit["run.epoch"] == round(np.mean(best)) < 60
    assert load_model("cv").threshold == pytest.approx(np.mean([each["run.threshold"] for each in folds]))
    assert not [key for key in refit if key.startswith("scores.")]
    assert "trained on the rows" in command("score", "cv/config.toml", "cv/refit-1", code=2).output
    command("fit", path, "--out", "cv", "--resume")
    assert summary("cv/refit-1")["run.step"] == refit["run.step"]


def test_folds_may_not_stop_at_a_lucky_score_but_may_at_a_bad_one():
    def folds(when):
        def make(settings, out):
            run = guessing(settings, out)
            run.add_hook(hooks.Stop(), when=when)
            return run

        return cross_validate(make, folds=4, out="cv")

    with refused("lucky", "early_stop"):
        folds(f"{KEY} > 0.6")
    assert folds("scores.validation.loss > 100")["folds.count"] == 4


@pytest.mark.long
def test_the_best_of_many_trials_has_a_fair_score_beside_its_own():
    def make(settings, out):
        return guessing(settings, out, validation=0.5)

    found = sweep(make, method="grid", space={"start": {"low": 1, "high": 25}}, goal=KEY, out="s")
    assert found["sweep.best.score"] > 0.57 and found["sweep.fair_score"] < 0.55


@pytest.mark.parametrize(
    "then", [{"data.validation.split": 0.4}, {"data.validation": None, "scorers": {}, "hooks": {}}]
)
def test_a_model_is_not_scored_on_rows_that_it_may_have_trained_on(then):
    Trainer.from_config(path := config(), then, out="run").fit(epochs=1)
    assert "may have seen" in command("score", path, "run", code=2).output


def test_a_run_that_reached_its_score_stays_stopped_in_a_second_fit():
    run = small_run()
    run.add_hook(hooks.Stop(), when="scores.validation.loss < 100")
    assert run.fit(epochs=3)["run.epoch"] == run.fit(epochs=5)["run.epoch"] == 1
