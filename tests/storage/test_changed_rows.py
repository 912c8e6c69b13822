"""A resume notices that a `Dataset` has other rows, and lets the same rows through."""

import random

import numpy as np
import pytest
import torch
from support import assert_same, blobs, refused, small_run
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

X, Y = blobs(200)


class Rows(Dataset):
    def __init__(self, x=X, y=Y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class Computed(Dataset):
    """Its rows are in no attribute, as if they were read from files."""

    def __init__(self, scale):
        self.scale = scale

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] * self.scale, Y[row]


class Augmented(Rows):
    def __getitem__(self, row):
        return self.x[row] + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), self.y[row]


class Unseeded(Rows):
    def __getitem__(self, row):
        return self.x[row] + 0.1 * np.random.default_rng().random(), self.y[row]


class Caching(Rows):
    def __init__(self):
        super().__init__()
        self.reads = np.zeros(len(X))

    def __getitem__(self, row):
        self.reads[row] += 1
        return super().__getitem__(row)


def fit(data, steps, out="run", **options):
    (run := small_run(data={"train": data}, out=out, **options)).fit(steps=steps, resume=True)
    return run


def one_changed(tensor, value):
    return tensor.index_fill(0, torch.tensor(77), value)


CHANGES = {
    "one value": (Rows, lambda: Rows(one_changed(X, 9.0))),
    "one label": (Rows, lambda: Rows(X, one_changed(Y, (int(Y[77]) + 1) % 3))),
    "the order": (Rows, lambda: Rows(X.flip(0), Y.flip(0))),
    "computed rows": (lambda: Computed(1), lambda: Computed(2)),
    "another subset": (lambda: Subset(Rows(), range(100)), lambda: Subset(Rows(), range(100, 200))),
    "under augmentation": (Augmented, lambda: Augmented(-X)),
    "in a loader": (lambda: DataLoader(Rows(), 10), lambda: DataLoader(Rows(-X), 10)),
    "torch's own": (lambda: TensorDataset(X, Y), lambda: TensorDataset(one_changed(X, 9.0), Y)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_other_rows_are_refused(name):
    first, second = CHANGES[name]
    fit(first(), 3)
    with refused("cannot resume", "data.train"):
        fit(second(), 6)
    assert_same(fit(first(), 6), fit(first(), 6, "whole"))


@pytest.mark.parametrize("kind", [Unseeded, Caching])
def test_the_same_rows_resume_although_reading_them_is_not_repeatable(kind):
    assert [fit(kind(), steps).registry["run.step"] for steps in (3, 6, 9)] == [3, 6, 9]


def test_looking_at_rows_leaves_no_trace_in_the_data_set():
    fit(data := Caching(), 3)
    assert data.reads.sum() == 30


def test_a_change_that_is_meant_is_accepted_by_name():
    fit(Computed(1), 3)
    assert fit(Computed(2), 6, accept_changes="data.train").registry["run.step"] == 6
    assert fit(Computed(2), 9).registry["run.step"] == 9
