"""Nothing of the held-out rows reaches the preprocessing or the weights."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same, blobs, small_run
from table_models import config_for

from trainer import Trainer
from trainer.networks.losses import CrossEntropy

ROWS, HELD_OUT = 80, slice(60, None)


def table():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "order": np.arange(ROWS),
            "amount": np.where(np.arange(ROWS) % 9, random.lognormal(0, 1.5, ROWS), np.nan),
            "size": random.normal(size=ROWS),
            "town": random.choice(list("bcd"), ROWS),
            "day": (np.datetime64("2024-03-01") + random.integers(0, 90, ROWS)).astype(str),
            "note": [" ".join(random.choice(["red", "green", "blue", "pink"], 3)) for _ in range(ROWS)],
            "y": random.normal(size=ROWS),
        }
    )


CHANGES = {
    "amounts": {"amount": 1e4, "size": -50.0},
    "a gap": {"size": np.nan},
    "targets": {"y": 300.0},
    "a new category": {"town": "a"},
    "new words": {"note": "black white grey"},
}
RECIPE = [{"type": "impute", "indicator": True}, {"type": "log"}, {"type": "bins", "count": 3}, {"type": "robust"}]
RECIPE += [{"type": "codes"}, {"type": "standardise", "on": "targets"}]


def trained(frame):
    layers = [{"type": "columns", "size": 2}, {"type": "dense", "size": 1}]
    path = config_for(frame, RECIPE, data={"text": "note", "ignore": "order"}, layers=layers)
    (run := Trainer.from_config(path, {"data.validation": {"split": 0.25, "time": "order"}})).fit()
    assert run.registry["data.validation.rows"].tolist() == list(range(ROWS))[HELD_OUT]
    return run


@pytest.mark.parametrize("name", CHANGES)
def test_other_held_out_cells_give_the_same_weights(name):
    changed = table()
    for column, value in CHANGES[name].items():
        changed.loc[changed.index[HELD_OUT], column] = value
    assert_same(trained(changed), trained(table()))


def test_balanced_weights_count_only_the_training_rows():
    y = torch.tensor([0] * 20 + [1] * 15 + [2] * 5 + [2] * 10)
    data = {"train": (blobs()[0], y), "validation": {"split": 0.2, "time": range(50)}}
    small_run(loss=(loss := CrossEntropy("balanced")), data=data)
    assert loss.weight.tolist() == pytest.approx([40 / 3 / count for count in (20, 15, 5)])


def test_a_splits_own_seed_draws_the_same_rows_whatever_the_runs():
    def rows(run_seed, **own):
        data = {"train": blobs(), "validation": {"split": 0.2, **own}}
        return small_run(data=data, seed=run_seed).registry["data.validation.rows"].tolist()

    assert rows(1) != rows(2) and rows(1, seed=7) == rows(2, seed=7)
