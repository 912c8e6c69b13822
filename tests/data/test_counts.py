"""A model of counts predicts counts."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import command
from table_models import trained
from torch import nn

from trainer import Model, Trainer

X = np.linspace(-1, 1, 64)
POISSON = {"type": "torch.nn:PoissonNLLLoss"}


@pytest.mark.parametrize("loss", [POISSON, POISSON | {"link": "exp"}], ids=["no link", "exp"])
@pytest.mark.parametrize("targets", [["y"], ["y", "z"]])
def test_predictions_and_scores_are_counts(loss, targets):
    frame = pd.DataFrame({"x": X, "y": np.exp(2 + X / 2).round(), "z": np.exp(2 - X).round()})
    options = {"data": {"target": targets, "features": "x"}, "scorers": {"mae": {"type": "mae", "on": "train"}}}
    model = trained(frame, loss=loss, size=len(targets), epochs=40, **options)
    assert model.predict(frame).labels is None
    command("predict", "run", "t.csv", "--out", "p.csv")
    errors = np.abs(pd.read_csv("p.csv").to_numpy() - frame[targets].to_numpy())
    assert errors.mean() < 0.6
    assert pd.read_json("run/summary.json", typ="series")["scores.train.mae"] == pytest.approx(errors.mean(), 1e-3)


@pytest.mark.parametrize(
    ("loss", "link", "wanted"),
    [
        (nn.PoissonNLLLoss(), None, torch.exp),
        (nn.PoissonNLLLoss(log_input=False), None, torch.clone),
        (lambda outputs, targets: (outputs.exp() - targets * outputs).mean(), "exp", torch.exp),
    ],
)
def test_the_link_follows_the_loss(loss, link, wanted):
    network, x = nn.Sequential(nn.Linear(1, 1), nn.Softplus()), torch.randn(8, 1)
    run = Trainer(network, torch.optim.SGD(network.parameters()), loss, {"train": (x, x.abs().round())}, link=link)
    found = Model.of(run.registry).predict(x)
    assert found.labels is None and found.values.equal(wanted(network(x)))
