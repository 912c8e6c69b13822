"""Which equal rows are copies, and where a split puts them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import refused, small_run
from torch.utils.data import ConcatDataset, Dataset, Subset

from trainer.data.splitting.copies import find_copies
from trainer.data.splitting.dataset_copies import find_dataset_copies
from trainer.data.splitting.splits import Split, split_rows


def ordinary_tables():
    random = np.random.default_rng(0)
    few, design = random.integers(0, 3, (2000, 3)), np.indices((6, 6, 6)).reshape(3, -1).T.repeat(3, 0)
    city, flags = random.integers(0, 300, 3000), random.integers(0, 2, (2000, 10))
    about_city = random.normal(size=(300, 4))[city]
    return {
        "few features and a noisy label": (few, random.integers(0, 2, 2000)),
        "few features that decide the label": (few, few.sum(1) % 2),
        "a repeated design": (design, design.sum(1) % 2),
        "ten flags that decide the label": (flags, flags[:, :3].sum(1)),
        "a price list": (city[:, None], city * 1.5),
        "columns that all describe a city": (about_city, random.random(3000) < random.random(300)[city]),
        "the same with a rounded amount": (about_city, (about_city[:, 0] * 20 + random.normal(size=3000) * 9).round()),
    }


@pytest.mark.parametrize("name", ordinary_tables())
def test_rows_that_are_equal_by_chance_are_no_copies(name):
    x, y = ordinary_tables()[name]
    assert len(np.unique(np.column_stack([x, y]), axis=0)) < len(x)
    assert find_copies([x], [y]) is None


def rich_tables():
    random = np.random.default_rng(0)
    labels, wide = random.integers(0, 2, 300), random.random((300, 1000)) < 0.01
    gaps = np.where(random.random((300, 8)) < 0.3, np.nan, random.normal(size=(300, 8)))
    return {
        "one measurement": (random.normal(size=(300, 1)), labels),
        "twenty flags": (random.integers(0, 2, (300, 20)), labels),
        "gaps": (gaps, labels),
        "few features and a measured target": (random.integers(0, 5, (300, 2)), random.normal(size=300)),
        "rows that differ in few of many features": (wide, labels),
    }


@pytest.mark.parametrize("name", rich_tables())
def test_copies_are_found(name):
    x, y = rich_tables()[name]
    original = np.arange(900) % 300
    assert find_copies([x[original]], [y[original]]).tolist() == original.tolist()


def test_an_oversampled_class_is_kept_together_and_a_common_empty_row_is_not():
    random = np.random.default_rng(0)
    original = np.concatenate([np.arange(400), np.arange(10).repeat(30)])
    x, y = random.normal(size=(400, 5)), (np.arange(400) < 10) | (random.random(400) < 0.1)
    x[300:] = 0
    assert find_copies([x[original]], [y[original]]).tolist() == original.tolist()


def test_samples_that_cannot_be_compared_are_known_by_their_place():
    class Things(Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, row):
            return object(), row

    things = Things()
    assert find_dataset_copies(things) is None
    oversampled = ConcatDataset([things, Subset(things, [2, 2]), Things()])
    assert find_dataset_copies(oversampled).tolist() == [0, 1, 2, 2, 2, 3, 4, 5]


@given(st.integers(0, 1000), st.sampled_from([None, "group", "time"]))
def test_no_two_sets_share_a_row_or_a_group(seed, kind):
    random = np.random.default_rng(seed)
    copies = torch.tensor(np.concatenate([np.arange(120), random.integers(0, 120, 15)]))
    keys = torch.tensor(random.integers(-1, 70, 135)) if kind else None
    splits = {"validation": Split(folds=3, fold=2, **{kind: "key"} if kind else {}), "test": Split(0.2)}
    rows = split_rows(135, splits, seed, copies % 2, keys, copies)
    for values in [copies] if keys is None else [copies, keys]:
        sets = [set(values[each].tolist()) for each in rows.values()]
        assert sum(map(len, sets)) == len(set().union(*sets))
    assert kind or sum(map(len, rows.values())) == 135
    assert not kind or (keys[torch.cat([rows["validation"], rows["test"]])] >= 0).all()


def copied_rows():
    x = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)).repeat(2, 1)
    return x, (x[:, 0] > 0).long()


def test_later_rows_that_are_all_copies_are_refused():
    with refused("only copies", 'copies = "separate"'):
        small_run(data={"train": copied_rows(), "validation": {"split": 0.3, "time": range(80)}})


def test_a_run_that_was_begun_in_format_2_keeps_its_split_through_every_resume():
    def make(**split):
        return small_run(data={"train": copied_rows(), "validation": {"split": 0.3, **split}}, out="run", seed=0)

    (begun := make(copies="separate")).fit(epochs=1)
    assert not make().registry["data.train.rows"].equal(begun.registry["data.train.rows"])
    Path("run/origin.json").write_text(json.dumps({"format": 2, "config": None}))
    for epochs in (2, 3):
        (run := make()).fit(epochs=epochs, resume=True)
        assert run.registry["data.train.rows"].equal(begun.registry["data.train.rows"])
