"""Each warning that the manual promises is given, once, and not in the ordinary case beside it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import mlp, small_run
from torch import nn

from trainer import Graph
from trainer.data.images.image_folders import read_labelled_images
from trainer.estimators import Regressor
from trainer.ops import accelerate
from trainer.training import startup_warnings


def count(log, text):
    return sum(text in line for line in log)


@pytest.mark.parametrize("learns", [True, False])
def test_a_layer_that_learns_in_evaluation_mode(learns, log):
    run = small_run(mlp(nn.BatchNorm1d(9).eval().requires_grad_(learns)), engine="torch")
    run.fit(steps=1), run.fit(steps=2)
    assert count(log, "layers.1 learns in evaluation mode") == learns


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_batch_norm_that_needs_no_gradients_and_still_moves(is_frozen, log):
    network = mlp(nn.BatchNorm1d(9).requires_grad_(is_frozen))
    small_run(network, frozen="layers.1" if is_frozen else (), engine="torch").fit(steps=1)
    assert count(log, "running statistics will move") == (not is_frozen) == bool(network[1].running_mean.any())


@pytest.mark.parametrize(
    "options",
    [
        {"every": "10 steps"},
        {"every": "11 steps"},
        {"every": "3 epochs"},
        {"after": "2 epochs"},
        {"after": "11 steps"},
        {"every": "4 steps", "after": "9 steps"},
    ],
    ids=str,
)
def test_a_hook_is_said_to_be_never_due_just_if_it_never_runs(options, log):
    run, calls = small_run(engine="torch"), []
    run.add_hook(lambda _: calls.append(1), "mine", **options)
    run.fit(epochs=2)
    assert count(log, "is never due") == (not calls)


@pytest.mark.parametrize("limit", [2, 3])
def test_more_layers_than_a_model_may_list(limit, monkeypatch, log):
    monkeypatch.setattr(startup_warnings, "MAX_LAYERS", limit)
    small_run(Graph([{"type": "dense", "size": 3}] * 3, (6,)), out="run", engine="torch").fit(steps=1)
    assert count(log, "a model may list") == (limit < 3)


def test_files_that_are_no_pictures(log):
    for name in ("cat", "dog"):
        Path("pictures", name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(f"pictures/{name}/a.png")
    Path("pictures/cat/notes.txt").write_text("from the shelter")
    assert read_labelled_images(Path("pictures"), 4).targets.tolist() == [0, 1]
    assert count(log, "notes.txt") == 1


def test_an_identifier_that_an_estimator_leaves_out(log):
    x = np.random.default_rng(0).normal(size=40)
    frame = pd.DataFrame({"x": x, "customer": [f"C-{row}" for row in range(40)]})
    model = Regressor(folds=1, epochs=1).fit(frame, x).model_
    assert [each.name for each in model.preprocess.schema.columns] == ["x"]
    assert count(log, "left out the columns customer") == 1


def test_a_module_that_cannot_be_accelerated(log):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    fast, x = accelerate(layer := Counting(6, 3)), torch.randn(4, 6)
    for calls in range(1, 7):
        torch.testing.assert_close(fast(x), calls * nn.functional.linear(x, layer.weight, layer.bias))
    (warning,) = (line for line in log if "accelerate leaves" in line)
    assert "calls" in warning
