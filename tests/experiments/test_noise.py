"""Every way to split data scores noise as noise.

The labels are random and each row comes three times, so a network that has seen a copy gets it right. The cases are
made from the keys of a split, the kinds of data, the flags of `init` and the estimators, so a new one needs a case.
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import command
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from trainer import Trainer, estimators, scorers
from trainer.cli.console import table_format
from trainer.cli.examples import init
from trainer.config.sources import _KINDS
from trainer.data.splitting.splits import Split
from trainer.experiments import cross_validate

ROWS, CHANCE_AT_MOST = 150, 0.68  # The smallest scored set has 60 different rows, so chance is 0.5 ± 0.065.
random = np.random.default_rng(0)
ORIGINAL = random.permutation(np.arange(3 * ROWS) % ROWS)
X = random.integers(0, 256, (ROWS, 25))[ORIGINAL].astype("float32") / 128 - 1
Y = random.permutation(np.arange(ROWS) % 2)[ORIGINAL]
# Neither the groups nor the times follow the copies.
GROUPS = np.where(ORIGINAL < 20, np.arange(3 * ROWS), 1000 + ORIGINAL)
TIMES = ORIGINAL + 20 * random.random(3 * ROWS)

SPLITS = {
    "split": {"split": 0.4},
    "seed": {"split": 0.4, "seed": 3},
    "folds": {"folds": 2, "fold": 1},
    "fold": {"folds": 2, "fold": 2},
    "group": {"folds": 2, "fold": 1, "group": GROUPS},
    "time": {"split": 0.5, "time": TIMES},
    "missing_split": {
        "split": 0.5,
        "group": np.where(np.arange(3 * ROWS) % 4, ORIGINAL, np.nan),
        "missing_split": "train",
    },
    "copies": {"split": 0.4, "copies": "together"},
    "refit": {"folds": 2, "fold": 1, "refit": 1},
}


class Rows(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return torch.tensor(X[row]), int(Y[row])


def tensors(rows=slice(None)):
    return TensorDataset(torch.tensor(X[rows]), torch.tensor(Y[rows]))


def mapped():
    np.save("x.npy", X)
    return np.load("x.npy", mmap_mode="r"), Y


FIRST = np.unique(ORIGINAL, return_index=True)[1]
DATA = {
    "tensors": lambda: (torch.tensor(X), torch.tensor(Y)),
    "mapped": mapped,
    "dict": lambda: {"input": torch.tensor(X), "labels": torch.tensor(Y)},
    "frame": lambda: (pd.DataFrame(X).rename(columns=str), Y),
    "tensor_dataset": tensors,
    "dataset": Rows,
    "subset": lambda: Subset(tensors(FIRST), ORIGINAL.tolist()),
    "concatenation": lambda: ConcatDataset([tensors(FIRST)] * 3),
    "loader": lambda: DataLoader(Rows(), 64, shuffle=True),
}


def accuracy(data, split):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(25, 64), nn.ReLU(), nn.Linear(64, 2))
    sets = {"train": data, "validation": split}
    run = Trainer(network, torch.optim.Adam(network.parameters(), 0.03), "cross_entropy", sets, batch_size=64)
    run.add_scorer(scorers.Accuracy())
    return run.fit(epochs=12)["scores.validation.accuracy"]


def test_the_network_does_remember_a_copy_that_it_was_trained_on():
    assert accuracy((X, Y), {"split": 0.4, "copies": "separate"}) > 0.85


@pytest.mark.parametrize("key", [field.name for field in dataclasses.fields(Split)])
def test_each_key_of_a_split(key):
    assert accuracy((X, Y), SPLITS[key]) < CHANCE_AT_MOST


@pytest.mark.parametrize("kind", DATA)
def test_each_kind_of_data_in_python(kind):
    assert accuracy(DATA[kind](), 0.4) < CHANCE_AT_MOST


def table():
    return pd.DataFrame(X).add_prefix("x").assign(row_id=np.arange(len(X)), y=np.array(["no", "yes"])[Y])


def as_path():
    table().to_csv("t.csv", index=False)
    return {"path": "t.csv", "target": "y", "ignore": "row_id"}


def as_images():
    for row, (values, label) in enumerate(zip(X, Y, strict=True)):
        (folder := Path("pictures", str(label))).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(((values + 1) * 128).astype("uint8").reshape(5, 5))
        picture.save(folder / f"{row}.{'png' if row % 2 else 'bmp'}")
    return {"images": "pictures", "size": 5, "channels": 1}


def as_inputs():
    np.save("x.npy", X)
    np.save("y.npy", Y)
    return {"inputs": "x.npy", "targets": "y.npy"}


SOURCES = {"path": as_path, "images": as_images, "inputs": as_inputs, "type": lambda: {"type": tensors}}


@pytest.mark.parametrize("kind", [kind for kind in _KINDS if kind not in SPLITS])
def test_each_kind_of_data_in_a_config(kind):
    config = {
        "run": {"epochs": 15, "batch_size": 64},
        "data": {"train": SOURCES[kind](), "validation": {"folds": 2}},
        "preprocess": [] if kind == "type" else [{"type": "standardise"}],
        "layers": [
            {"type": "flatten"},
            {"type": "dense", "size": 64, "activation": "relu"},
            {"type": "dense", "size": 2},
        ],
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "adam", "lr": 0.03},
        "scorers": {"accuracy": {"type": "accuracy"}},
    }
    assert cross_validate(config, out="folds")["scores.validation.accuracy"] < CHANCE_AT_MOST


FLAGS = {"time": ["--time", "day"], "group": ["--group", "shop"], "shuffled": ["--shuffled"], "no flag": []}
OTHER_OPTIONS = {"arguments", "table", "targets", "ignore", "task", "text", "quantiles"}
OTHER_OPTIONS |= {option.name for option in table_format(lambda: None).__click_params__}


@pytest.mark.long
@pytest.mark.parametrize("flag", ["no flag", *(each.name for each in init.params if each.name not in OTHER_OPTIONS)])
def test_each_split_of_init(flag):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(ORIGINAL, "D")
    table().assign(day=days, shop=GROUPS).to_csv("t.csv", index=False)
    ignored = ["--ignore", "shop"] * (flag != "group")
    command("init", "--from", "t.csv", "--target", "y", *FLAGS[flag], *ignored, "job")
    command("fit", "job/config.toml", "--out", "model", "--set", "run.epochs=30", "--set", "hooks=none")
    assert json.loads(Path("model/summary.json").read_text())["scores.validation.auc"] < CHANCE_AT_MOST


@pytest.mark.long
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["no groups", "groups"])
@pytest.mark.parametrize("name", estimators.__all__)
def test_each_estimator(name, groups):
    scores = getattr(estimators, name)(folds=3, epochs=40).fit(table().drop(columns="y"), Y, groups=groups).scores_
    key, most = {"Classifier": ("auc", CHANCE_AT_MOST), "Regressor": ("r2", 0.1)}[name]
    assert scores[f"scores.validation.{key}"] < most
