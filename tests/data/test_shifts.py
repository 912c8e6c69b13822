"""`predict` refuses a table in which a whole column has changed, and no ordinary one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import command, refused
from table_models import IMPUTE, STANDARDISE, trained

from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.tables.files import records
from trainer.data.tables.reader import FrameReader
from trainer.estimators import Regressor
from trainer.models.ensemble import Ensemble
from trainer.preprocessors import Impute

COLUMNS = {
    "uniform": lambda random, rows: random.uniform(40, 170, rows).round(1),
    "percent": lambda random, rows: random.uniform(0, 100, rows),
    "signed": lambda random, rows: random.normal(size=rows),
    "income": lambda random, rows: random.lognormal(10, 1, rows).round(),
    "weight": lambda random, rows: random.normal(75, 10, rows),
    "mostly zero": lambda random, rows: random.exponential(50, rows) * (random.random(rows) < 0.3),
    "count": lambda random, rows: random.poisson(3, rows),
}
RANDOM = np.random.default_rng(0)


def judge(training, later):
    source = FrameReader({"x": training}).read(None)
    pipeline = Pipeline(source.schema)
    pipeline.fit([Impute(indicator=True)], torch.from_numpy(source.inputs), None, takes_codes=True)
    check = pipeline.shift_check()
    check.update(FrameReader({"x": later}).read(None, source.schema))
    check.verify("the data", allow_shift=False)
    return True


@pytest.mark.parametrize("kind", COLUMNS)
def test_another_unit_is_refused_and_other_rows_of_the_same_kind_are_not(kind):
    random = np.random.default_rng(1)
    training, later = COLUMNS[kind](random, 2000), COLUMNS[kind](random, 200)
    for factor in (1000, 100, 1 / 100, 1 / 1000):
        with refused("column x", "another unit", "--allow-shift", "allow_shift=True"):
            judge(training, later * factor)
    ordered = np.sort(later)
    for ordinary in (later, later * 1.3, ordered[:20], ordered[-20:], later[:3] * 1000, np.full(30, later[0])):
        assert judge(training, ordinary)
    assert all(judge(COLUMNS[kind](random, 40), COLUMNS[kind](random, 12)) for _ in range(10))


@pytest.mark.parametrize(
    ("training", "change"),
    [
        (RANDOM.normal(75, 8, 300), lambda kilograms: kilograms * 2.2046),
        (RANDOM.normal(170, 9, 300), lambda centimetres: centimetres / 2.54),
        (RANDOM.uniform(10, 30, 300), lambda celsius: celsius * 1.8 + 32),
        (RANDOM.uniform(10, 30, 300), lambda celsius: celsius + 273.15),
        (1.7e9 + np.arange(300) * 3600, lambda seconds: seconds * 1000),
        (RANDOM.uniform(40, 170, 300), lambda prices: prices * 0),
        (np.linspace(1, 170, 300), lambda sorted_prices: sorted_prices * 100),
    ],
)
def test_the_usual_mix_ups_of_units_are_refused(training, change):
    with refused("another unit"):
        judge(training, change(training))


@pytest.mark.parametrize(
    ("training", "later"),
    [
        (np.arange(1, 301), np.arange(301, 9000)),
        (RANDOM.permutation(300), np.arange(500_000, 500_050)),
        (np.repeat(np.arange(1, 11), 30), np.repeat(np.arange(90, 130), 3)),
        (RANDOM.integers(1, 100, 300), RANDOM.integers(700, 730, 50)),
        (np.arange(300) * 0.37, np.arange(3000, 3400) * 0.37),
        (RANDOM.integers(2015, 2020, 300), np.full(50, 2031)),
        (RANDOM.integers(1, 4, 300), RANDOM.integers(11, 13, 50)),
        (1.7e9 + RANDOM.integers(10**6, size=300), 1.8e9 + RANDOM.integers(10**6, size=50)),
        (RANDOM.uniform(-5, 10, 300), RANDOM.uniform(18, 30, 50)),
        (RANDOM.integers(1, 2000, 300), RANDOM.integers(1, 8, 50)),
        (pd.date_range("2020-01-01", periods=300), pd.date_range("2035-01-01", periods=50)),
        (np.where(RANDOM.random(300) < 0.8, np.nan, 1.5), np.full(50, np.nan)),
        (RANDOM.normal(size=300), np.full(5, np.nan)),
        (RANDOM.normal(size=300), np.where(np.arange(50) % 2, np.nan, 0.5)),
    ],
    ids=[
        "ids",
        "shuffled ids",
        "weeks",
        "shuffled days",
        "running total",
        "years",
        "months",
        "times",
        "summer",
        "newcomers",
        "dates",
        "sparse",
        "few",
        "gaps",
    ],
)
def test_drift_and_gaps_are_not_refused(training, later):
    assert judge(training, later)


@pytest.mark.parametrize(
    "training", [RANDOM.normal(size=60), ["a", "b", "NA"] * 2 + ["a"] * 54, pd.date_range("2020", periods=60)]
)
def test_a_column_of_any_type_that_has_gone_empty_is_refused(training):
    with refused("column x is empty in 50 of 50 rows"):
        judge(training, [None] * 50)


def test_a_few_rows_that_were_picked_for_their_gaps_pass_if_training_had_such_rows():
    assert judge(np.where(np.arange(300) % 10, RANDOM.normal(size=300), np.nan), np.full(20, np.nan))


def test_categories_that_all_have_other_names_are_refused_unless_they_follow_one_another():
    with refused("column x has 0, 1", "only no, yes"):
        judge(["yes", "no"] * 20, [0, 1] * 10)
    assert judge(["yes", "no"] * 20, ["yes", "maybe"] * 10) and judge(["north", "south"] * 20, ["west"] * 20)
    assert judge(["Q1"] * 20 + ["Q2"] * 20, ["Q3", "Q4"] * 10)


def prices(rows=60):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {"rate": random.uniform(40, 170, rows), "z": random.normal(size=rows), "y": random.normal(size=rows)}
    )


def test_the_whole_file_is_judged_and_not_a_piece(monkeypatch):
    monkeypatch.setattr(records, "rows_per_chunk", lambda columns: 15)
    model, frame = trained(prices(), [IMPUTE, STANDARDISE]), prices()
    frame.assign(rate=frame["rate"].where(frame.index >= 30)).to_csv("half.csv", index=False)
    command("predict", "run", "half.csv", "--out", "half-predicted.csv")
    monkeypatch.setattr(records, "rows_per_chunk", lambda columns: 4)
    for changed in (frame.assign(rate=np.nan), frame.assign(rate=frame["rate"] / 1000)):
        changed.to_csv("new.csv", index=False)
        for more in ((), ("--with", "run")):
            assert "column rate" in command("predict", "run", "new.csv", "--out", "q.csv", *more, code=2).output
        assert not list(Path().glob("*q.csv*"))
        command("predict", "run", "new.csv", "--out", "p.csv", "--allow-shift")
        for each in (model, Ensemble([model, model])):
            for form in ("new.csv", changed, changed[["rate", "z"]].to_numpy()):
                with refused("column rate", "allow_shift=True"):
                    each.predict(form)
                values = each.predict(form, allow_shift=True).values[:, 0]
                np.testing.assert_allclose(values, pd.read_csv("p.csv")["prediction"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray])
def test_an_estimator_refuses_too(form):
    x, y = prices()[["rate", "z"]], prices()["y"]
    estimator = Regressor(folds=1, epochs=1).fit(form(x), y)
    with refused("another unit", "allow_shift=True"):
        estimator.predict(form(x * [1000, 1]))
    assert estimator.set_params(allow_shift=True).predict(form(x * [1000, 1])).shape == (60,)
