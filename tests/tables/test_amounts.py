"""Counts, long tails and quantiles."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_pinball_loss, mean_poisson_deviance
from support import command, refused
from table_models import from_recipe

from trainer import export_model, load_model
from trainer.models.ensemble import Ensemble
from trainer.models.quantiles import Quantiles
from trainer.networks.losses import Poisson, Quantile
from trainer.preprocessors import Log


def test_the_losses_are_scikit_learns():
    random = np.random.default_rng(0)
    y, outputs = torch.tensor(random.poisson(2, (50, 1)).astype(float)), torch.tensor(random.normal(size=(50, 3)))
    assert Poisson()(outputs[:, :1], y).item() == pytest.approx(mean_poisson_deviance(y, outputs[:, :1].exp()) / 2)
    wanted = [mean_pinball_loss(y, outputs[:, i], alpha=level) for i, level in enumerate((0.1, 0.5, 0.9))]
    assert Quantile()(outputs, y.expand(50, 3)).item() == pytest.approx(np.mean(wanted))
    with refused("should rise"):
        Quantile([0.9, 0.1])


def test_only_a_long_tail_of_amounts_becomes_a_logarithm():
    normal = torch.randn(999, generator=torch.Generator().manual_seed(0))
    values = torch.stack([normal.exp(), normal, normal.exp() - 1], 1)
    (log := Log()).fit(values)
    wanted = torch.cat([(values[:, :1] / values[:, 0].quantile(0.1)).log1p(), values[:, 1:]], 1)
    torch.testing.assert_close(log.transform(values), wanted)
    torch.testing.assert_close(log.inverse(log.transform(-values)), -values)


def stays(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows).round(3)
    return pd.DataFrame({"x": x, "y": random.poisson(0.25 * np.exp(0.7 * x)).clip(0, 8)})


def test_a_few_whole_numbers_with_a_tail_are_counts_whose_total_is_right():
    test = stays(4000, 1)
    test.to_csv("test.csv", index=False)
    settings = ["data.test.path=../test.csv", "validations.test.every=stop", "scorers.rmse.on=['validation', 'test']"]
    model = from_recipe(stays(3000, 0), settings=settings)
    predicted = model.predict(test).values.numpy().ravel()
    assert predicted.min() > 0
    assert predicted.sum() == pytest.approx(test.y.sum(), rel=0.12)
    scores = json.loads(
        command(
            "score",
            "job/config.toml",
            "job/run",
            "--json",
            *(f"--set={each}" for each in [*settings, "data.validation.folds=2"]),
        ).stdout
    )
    assert scores["scores.test.rmse"] == pytest.approx(np.sqrt(np.mean((predicted - test.y) ** 2)), rel=1e-4)


@pytest.mark.parametrize(
    ("values", "found"), [([0, 1, 2, 3] * 50, "the labels"), ([0] * 170 + [1] * 24 + [2] * 4 + [3] * 2, "an amount")]
)
def test_evenly_spread_whole_numbers_stay_labels(values, found):
    pd.DataFrame({"x": np.random.default_rng(0).normal(size=200), "y": values}).to_csv("t.csv", index=False)
    assert found in command("init", "--from", "t.csv", "--target", "y", "job").stdout


def waits(rows, seed):
    random = np.random.default_rng(seed)
    x = random.random((rows, 12)).round(4)
    return pd.DataFrame(x).add_prefix("x").assign(y=random.exponential(0.05 + x[:, 0]))


@pytest.mark.long
@pytest.mark.versions
def test_quantiles_are_ordered_bounded_and_calibrated_although_the_networks_overfit():
    train, test = waits(2000, 0), waits(6000, 1)
    overfit = [
        "hooks.best.enabled=false",
        "optimizers.muon.weight_decay=0",
        "layers.first_drop.p=0",
        "data.validation.folds=3",
    ]
    model = from_recipe(train, "--quantiles", "0.9,0.1,0.5", settings=overfit)
    test.to_csv("test.csv", index=False)
    for _ in range(2):  # The second call replaces the first one's file.
        command("predict", "job/run", "test.csv", "--out", "p.csv")
    found = pd.read_csv("p.csv")
    assert list(found) == ["quantile_0.1", "quantile_0.5", "quantile_0.9"]
    assert (np.diff(found) >= 0).all()
    assert train.y.min() * 0.999 <= found.min().min() < found.max().max() <= train.y.max() * 1.001

    def coverage(values, truth):
        return np.mean((values[:, 0] <= truth) & (truth <= values[:, 2]))

    raw = Ensemble([load_model(f"job/run/fold-{fold}") for fold in (1, 2, 3)]).predict(test).values.numpy()
    assert coverage(raw, test.y) < 0.72
    assert coverage(found.to_numpy(), test.y) == pytest.approx(0.82, abs=0.05)
    held_out = pd.read_csv("job/run/out_of_fold.csv")
    assert list(held_out) == ["row", "fold", *found]
    assert coverage(held_out[list(found)].to_numpy(), train.y) == pytest.approx(0.8, abs=0.01)

    export_model(model, "m.pt2", "torch")
    exported = torch.export.load("m.pt2").module()(torch.tensor(test.drop(columns="y").to_numpy(np.float32)))
    np.testing.assert_allclose(exported, found, atol=1e-4)
    np.testing.assert_allclose(model.predict(test.iloc[0].to_dict()).values, found[:1], atol=1e-5)


@pytest.mark.parametrize("levels", ["10,90", "0,1", "low", "0.1;0.9", "nan", ""])
def test_levels_that_are_no_shares_are_refused(levels):
    waits(30, 0).to_csv("t.csv", index=False)
    assert (
        "between 0 and 1"
        in command("init", "--from", "t.csv", "--target", "y", "--quantiles", levels, "job", code=2).stderr
    )
    assert not Path("job").exists()


def test_past_drift_widens_an_interval_and_does_not_move_it():
    values = torch.tensor([-1.0, 0, 1]).expand(1000, 3)
    targets = torch.linspace(0, 5, 1000)
    quantiles = Quantiles((0.1, 0.5, 0.9))
    for are_later, wanted in ((False, [0.5, 2.5, 4.5]), (True, [-4, 0, 4])):
        found = quantiles.calibrated(values, targets, torch.ones(1000), are_later).apply(values[0])
        assert found.tolist() == pytest.approx(wanted, abs=0.01)


def test_a_model_is_not_scored_as_if_it_had_another_loss_or_positive_label():
    quick = ["run.epochs=1", "run.engine=torch"]
    from_recipe(stays(300, 0), settings=quick)
    from_recipe(stays(300, 0).assign(y=lambda each: np.where(each.y > 0, "yes", "no")), name="two", settings=quick)
    for job, change, reason in (("job", "loss.type=huber", "logarithms"), ("two", "data.train.positive=no", "'yes'")):
        assert reason in command("score", f"{job}/run/config.toml", f"{job}/run", "--set", change, code=2).stderr
