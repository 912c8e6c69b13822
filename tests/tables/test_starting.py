"""Runs that start from the model of an earlier table."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import command
from table_models import from_recipe, shop

from trainer import load_model

COMMON = ("run.epochs=3", "run.engine=torch", "hooks.importance.enabled=false", "data.validation.folds=2")


def month(rows, seed, **options):
    frame, is_pleased = shop(rows, seed, **options)
    frame["review"] += f" news{seed}"
    return frame.assign(
        y=is_pleased
        + 5.0 * (frame.town == "d")
        + 3 * (frame["product"] == "item 22")
        - 9
        + np.random.default_rng(seed).normal(0, 0.1, rows)
    )


def go_on(frame, *settings, start="job/run", out="next", code=0):
    frame.to_csv(f"{out}.csv", index=False)
    settings = (*COMMON, f"data.train.path=../{out}.csv", f"start.model=../{start}", *settings)
    return command("fit", "job/config.toml", "--out", out, *(f"--set={each}" for each in settings), code=code)


@pytest.fixture
def old():
    frame = month(200, 0)
    from_recipe(frame, "--shuffled", settings=COMMON)
    return frame


@pytest.mark.long
@pytest.mark.versions
def test_it_begins_as_the_old_model_learns_new_categories_and_is_scored_only_on_new_rows(old):
    new = month(500, 1, towns="abcd", products=24)
    both = pd.concat([old, new]).sample(frac=1, random_state=0).reset_index(drop=True)
    go_on(both, "optimizers.adamw.lr=1e-30", "optimizers.muon.lr=1e-30", out="still")
    for rows, tolerance in ((new.assign(review=None), 1e-5), (new, 0.02)):  # A new token counts in its text's length.
        now, before = (load_model(each).predict(rows, allow_shift=True).values for each in ("still", "job/run"))
        torch.testing.assert_close(now, before, atol=tolerance, rtol=0)
    scored = both.iloc[pd.read_csv("still/out_of_fold.csv").row - 1]
    assert sorted(scored.review) == sorted(new.review)

    assert "did not" not in go_on(both, "run.epochs=20").stderr
    test = month(300, 2, towns="abcd", products=24)
    errors = load_model("next").predict(test).values.ravel().numpy() - test.y
    assert errors[test.town == "d"].abs().mean() < 1
    assert errors[test["product"] == "item 22"].abs().mean() < 1.5
    scores = json.loads(command("score", "next/config.toml", "next", "--json").stdout)
    assert scores["scores.validation.rmse"] == pytest.approx(
        json.loads(Path("next/summary.json").read_text())["scores.validation.rmse"], rel=1e-4
    )

    go_on(pd.concat([old, test]), start="next", out="third")
    assert pd.read_csv("third/out_of_fold.csv").row.min() == len(old) + 1


def test_old_rows_that_were_brought_up_to_date_are_not_scored_unless_they_are_said_to_be_new():
    def noise(rows, seed):
        return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 6)).round(2), columns=[*"abcdey"])

    from_recipe(old := noise(150, 0), settings=COMMON)
    both = pd.concat([old.assign(a=old.a + 0.1), noise(100, 1)])
    go_on(both)
    assert sorted(pd.read_csv("next/out_of_fold.csv").row) == list(range(151, 251))
    go_on(both, "start.all_rows_are_new=true", out="all")
    assert len(pd.read_csv("all/out_of_fold.csv")) == 250


def test_groups_that_the_old_model_saw_are_not_scored():
    frame = month(400, 0).assign(buyer=np.arange(400) % 80)
    from_recipe(frame[:40], "--group", "buyer", settings=COMMON)
    go_on(later := frame[80:])
    assert set(later.buyer.iloc[pd.read_csv("next/out_of_fold.csv").row - 1]) == set(range(40, 80))


def test_what_the_old_model_cannot_go_on_with_is_refused(old):
    new = month(100, 1)
    for frame, setting, reason in [
        (old, "run.seed=0", "has seen every row"),
        (new.assign(extra=np.arange(100)), "run.seed=0", "differs in the columns extra"),
        (new.drop(columns="town"), "run.seed=0", "lacks the training data's column 'town'"),
        (new.assign(size=new["size"] * 1000), "run.seed=0", "size seems to be in another unit"),
        (new, "layers.first.size=32", "layers.first.size was 64"),
        (new, "preprocess.bins.count=4", "count = 16"),
        (new.assign(y=1.0), "loss.type=poisson", "Poisson|kind of loss"),
    ]:
        assert any(each in go_on(frame, setting, code=2).stderr for each in reason.split("|"))
    for path in Path("job/run").glob("*/seen_rows.npz"):
        path.unlink()
    assert "all_rows_are_new" in go_on(new, code=2).stderr
    shutil.rmtree("next", ignore_errors=True)
    go_on(new, "start.all_rows_are_new=true")
    assert len(pd.read_csv("next/out_of_fold.csv")) == len(new)
