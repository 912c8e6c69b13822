"""Numbers that differ only after float32's seven digits keep those digits until they are centred."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import command, refused
from table_models import STANDARDISE, config_for, trained
from torch import nn

from trainer import Model, Trainer, load_model
from trainer.data.long_numbers import long_columns
from trainer.data.tables.reader import TableReader
from trainer.estimators import Regressor
from trainer.preprocessors import Standardise

SMALL = np.arange(120) * 7 % 12
ON_TARGETS = STANDARDISE | {"on": "targets"}


@pytest.mark.parametrize("step", [STANDARDISE, {"type": "robust"}, {"type": "normalise"}, {"type": "one_hot"}], ids=str)
@pytest.mark.parametrize(("offset", "unit"), [(200_300_041, 1), (1_700_000_000_000, 1), (51.5, 2**-23)])
def test_the_network_gets_the_same_whatever_is_added_to_a_column(step, offset, unit):
    def inputs(values):
        return (
            Trainer.from_config(config_for(pd.DataFrame({"x": values, "y": SMALL}), [step]))
            .registry["data.train.self"]
            .inputs
        )

    torch.testing.assert_close(inputs(offset + SMALL * unit), inputs(SMALL))


def test_long_features_and_targets_are_scored_and_predicted_in_full_from_every_form():
    frame = pd.DataFrame({"x": 1_700_000_000 + SMALL, "y": 900_000_000.25 + 2 * SMALL})
    scorers = {"rmse": {"type": "rmse", "on": "test"}}
    config_for(frame, [STANDARDISE, ON_TARGETS], epochs=30, scorers=scorers)
    frame[:3].to_csv("test.csv", index=False)
    summary = Trainer.from_config("c.toml", {"data.test.path": "test.csv"}, out="run").fit()
    assert 0 < summary["scores.test.rmse"] < 0.05
    frame.to_parquet("t.parquet")
    for table in ("t.csv", "t.parquet"):
        command("predict", "run", table, "--out", "p.csv")
        np.testing.assert_allclose(pd.read_csv("p.csv")["prediction"], frame["y"], rtol=0, atol=0.05)
    for form in (frame, frame[["x"]].to_numpy(), torch.tensor(frame[["x"]].to_numpy()), frame[:1].to_dict("records")):
        values = load_model("run").predict(form).values[:, 0]
        np.testing.assert_allclose(values, frame["y"][: len(values)], rtol=0, atol=0.05)


@pytest.mark.parametrize("kind", [np.float64, np.int64])
@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
def test_arrays_keep_their_digits(kind, form):
    x, y = form((2**31 + SMALL[:, None]).astype(kind)), form((2**33 - SMALL[:, None]).astype(kind))
    network, steps = nn.Linear(1, 1), [Standardise(), Standardise(on="targets")]
    optimizer = torch.optim.SGD(network.parameters(), 0.3)
    run = Trainer(network, optimizer, nn.MSELoss(), {"train": (x, y)}, preprocess=steps, engine="torch")
    run.fit(epochs=8)
    np.testing.assert_allclose(Model.of(run.registry).predict(x).values, y, rtol=0, atol=0.01)


@pytest.mark.long
@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray])
def test_an_estimator_learns_from_codes_in_two_ranges_and_predicts_timestamps(form):
    kinds = np.arange(300) % 6
    codes = np.array([200_300_041, 200_300_042, 200_300_043, 900_100_011, 900_100_012, 900_100_013])[kinds]
    x = form(pd.DataFrame({"article": codes, "noise": np.random.default_rng(0).normal(size=300)}))
    y = 1.7e9 + np.array([0, 10, 3, 8, 1, 6.0])[kinds]
    assert Regressor(folds=1).fit(x, y).score(x, y) > 0.9


def test_long_numbers_that_nothing_centres_are_refused():
    with refused("column x lies near 2.003e+08", "standardise"):
        trained(pd.DataFrame({"x": 200_300_041 + SMALL, "y": SMALL}))
    with refused("column y lies near 1.7e+09", 'on = "targets"'):
        trained(pd.DataFrame({"x": SMALL, "y": 1.7e9 + SMALL}), [STANDARDISE])


def test_ordinary_numbers_stay_float32():
    random = np.random.default_rng(0)
    shares = random.dirichlet([1, 1, 1], 5000)
    columns = [random.lognormal(18, 1, 5000).round(), 1.7e9 + random.integers(3e7, size=5000), shares.sum(1)]
    columns += [random.normal(40.7, 0.03, 5000), np.full(5000, 123_456_789), np.full(5000, np.nan), shares[:, 0]]
    assert long_columns(np.stack(columns, 1)) == []


def test_long_numbers_below_the_first_rows_are_found():
    Path("t.csv").write_text("x,y\n" + ",1\n" * 300 + "".join(f"{200_300_041 + n},1\n" for n in SMALL))
    assert TableReader(Path("t.csv"), "y").read("numbers").inputs[300:, 0].tolist() == (200_300_041 + SMALL).tolist()


def test_codes_too_long_for_float64_are_categories_and_labels():
    frame = pd.DataFrame({"x": 1_200_000_000_000_000_001 + SMALL, "z": np.arange(120) / 7 % 1, "y": SMALL / 2})
    with refused("column x", "15th digit", "categories"):
        trained(frame, [STANDARDISE])
    command("init", "--from", "t.csv", "--target", "y", "job")
    assert 'categories = ["x"]' in Path("job/config.toml").read_text()
    assert TableReader(Path("t.csv"), "x").read("classes").targets.tolist() == SMALL.tolist()
