"""The split that `init` and the estimators take for a table."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import command

from trainer import Trainer
from trainer.estimators import Classifier, Regressor

ROWS = np.arange(300)
DAYS = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(ROWS, "D"))
SHUFFLED = np.random.default_rng(0).permutation(300)


def init(*flags, code=0, **columns):
    random = np.random.default_rng(0)
    pd.DataFrame({"x": random.normal(size=300), **columns, "y": random.normal(size=300)}).to_csv("t.csv", index=False)
    return command("init", "--from", "t.csv", "--target", "y", *flags, "job", code=code).output


def split():
    table = tomllib.loads(Path("job/config.toml").read_text())["data"]["validation"]
    return {key: table[key] for key in ("time", "group", "missing_split") if key in table}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"day": DAYS}, {"time": "day"}),
        ({"day": DAYS.dt.strftime("%Y%m%d")}, {"time": "day"}),
        (
            {"day": DAYS.dt.strftime("%d/%m/%Y").mask(ROWS % 50 == 0, "unknown")},
            {"time": "day", "missing_split": "train"},
        ),
        ({"built": DAYS[SHUFFLED].to_numpy(), "sold": DAYS}, {"time": "sold"}),
        ({"day": DAYS, "customer_id": ROWS // 3}, {"time": "day"}),
        ({"route_id": ROWS // 4}, {"group": "route_id"}),
        ({"PatientID": ROWS // 25, "visit_id": ROWS // 2}, {"group": "PatientID"}),
        ({"subject": ROWS // 10}, {"group": "subject"}),
        ({"batch": [f"B-{row // 3:03d}" for row in ROWS]}, {"group": "batch"}),
        ({"who": [f"{row % 200}@example.org" for row in ROWS]}, {"group": "who"}),
        ({"user_id": pd.Series(ROWS // 3).mask(ROWS % 50 == 0)}, {"group": "user_id", "missing_split": "train"}),
        ({"date_of_birth": DAYS}, {}),
        ({"cancelled": DAYS.mask(ROWS % 3 > 0)}, {}),
        ({"clock": [f"{row % 24}:{row % 60:02d}" for row in ROWS]}, {}),
        ({"customer_id": ROWS}, {}),
        ({"shop_id": ROWS % 5, "product_type_id": ROWS % 30, "zip": 10000 + ROWS % 60}, {}),
        ({"town": [f"Town {row % 60}" for row in ROWS], "paid": ROWS % 70, "customer_age": ROWS % 50}, {}),
    ],
)
def test_a_date_or_a_repeated_identifier_decides_the_split_and_nothing_else_does(columns, expected):
    said = init(**columns)
    assert split() == expected
    assert ("--shuffled" in said) == bool(expected)
    registry = Trainer.from_config("job/config.toml", {"data.validation.fold": 1}).registry
    assert expected.get("group") not in [each.name for each in registry["preprocess.self"].schema.columns]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(["--shuffled"], {}), (["--group", "SHOP"], {"group": "shop"}), (["--ignore", "day"], {"time": "day"})],
)
def test_a_flag_chooses_the_split(flags, expected):
    init(*flags, day=DAYS, shop=ROWS % 3)
    assert split() == expected
    Trainer.from_config("job/config.toml", {"data.validation.fold": 3}).describe()


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        (["--group", "shop", "--shuffled"], "give one"),
        (["--group", "shop", "--time", "x"], "give one"),
        (["--group", "shops"], "no column 'shops'"),
        (["--group", "y"], "is the target"),
        (["--group", "country"], "under two different values"),
    ],
)
def test_a_split_that_cannot_be_meant_is_refused(flags, part):
    assert part in init(*flags, code=2, shop=ROWS % 3, country="fr")
    assert not Path("job").exists()


def test_init_does_not_write_through_a_link():
    Path("job").mkdir()
    Path("job/config.toml").symlink_to("../elsewhere.toml")
    assert "already exists" in init(code=2) and "already exists" in command("init", "iris", "job", code=2).output
    assert Path("job/config.toml").is_symlink() and not Path("elsewhere.toml").exists()


@pytest.mark.long
def test_the_estimators_score_on_new_groups():
    """Each patient has a random label and features that vary little, so only a known patient can be told."""
    random, patient = np.random.default_rng(0), np.arange(600) // 5
    x = random.normal(size=(120, 8))[patient] + random.normal(size=(600, 8)) / 100
    frame, y = pd.DataFrame(x).add_prefix("x"), random.integers(0, 2, 120)[patient]

    def auc(x, groups=None, **options):
        return Classifier(folds=3, epochs=40, **options).fit(x, y, groups=groups).scores_["scores.validation.auc"]

    assert auc(frame.assign(patient_id=patient), shuffled=True) > 0.9
    assert auc(frame.assign(patient_id=patient)) < 0.65
    assert auc(x, patient) < 0.65
    assert auc(frame.assign(ward=patient), "ward") < 0.65


@pytest.mark.long
def test_the_estimators_score_on_later_rows_and_then_train_on_all():
    y = np.random.default_rng(0).normal(size=300).cumsum()
    frame = pd.DataFrame({"day": DAYS})
    cautious, again, shuffled = (Regressor(epochs=30, shuffled=flag).fit(frame, y) for flag in (False, False, True))
    assert cautious.scores_["scores.validation.r2"] < 0.1 and shuffled.scores_["scores.validation.r2"] > 0.7
    assert len(cautious.model_.members) == 4 and cautious.predict(frame).tolist() == again.predict(frame).tolist()


@pytest.mark.long
def test_the_estimators_score_a_table_of_few_features_as_new_rows_would():
    random = np.random.default_rng(0)
    x = random.integers(0, 10, (3000, 2)).astype(float)
    y = random.random(3000) < np.where(x[:, 0] < 5, 0.2, 0.8)
    assert Classifier(folds=3, epochs=10).fit(x, y).scores_["scores.validation.accuracy"] == pytest.approx(
        0.8, abs=0.03
    )


@pytest.mark.long
def test_a_split_by_time_beats_always_giving_the_same_answer():
    """The table is small and noisy, so a network that trains to the last epoch is sure of itself and wrong."""
    command("init", "messy", "shop")
    table = pd.read_csv("shop/data/customers.csv").dropna(subset="left")
    is_late = pd.to_datetime(table["joined"], dayfirst=True) > "2023-09-01"
    table[~is_late].to_csv("early.csv", index=False)
    table[is_late].to_csv("late.csv", index=False)
    command("init", "--from", "early.csv", "--target", "left", "--time", "joined", "job")
    command("fit", "job/config.toml", "--out", "model")
    command("predict", "model", "late.csv", "--out", "p.csv")
    left, shares = (table["left"] == "Yes").to_numpy(), pd.read_csv("p.csv")["probability_Yes"].to_numpy()

    def loss(shares):
        return -np.log(np.where(left[is_late], shares, 1 - shares)).mean()

    assert loss(shares) < loss(left[~is_late].mean())
    assert json.loads(Path("model/summary.json").read_text())["scores.validation.loss"] < np.log(2)
