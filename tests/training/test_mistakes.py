"""Mistakes that torch would compute without complaint are refused before any weight changes."""

import re

import pytest
import torch
from support import assert_same, blobs, mlp, refused, small_run, watch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

from trainer import BatchLoss, RunError

X, Y = blobs()
VALUES = X[:, 0]


def forms(loss, targets):
    """The same job as arrays, from a loader, and with a loss that calls the network."""
    loader = DataLoader(TensorDataset(X, targets), 10)
    calling = BatchLoss(lambda network, batch: loss(network(batch[0]), batch[1]))
    for given, data in ((loss, (X, targets)), (loss, loader), (calling, (X, targets))):
        yield small_run(mlp(outputs=1), loss=given, data={"train": data})


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (lambda outputs, targets: (outputs - targets).square().mean(), VALUES),
        (lambda outputs, targets: (targets.abs().log1p() - outputs.exp()).abs().mean(), VALUES),
        (lambda outputs, targets: functional.smooth_l1_loss(outputs, targets), VALUES),
        (lambda outputs, targets: (outputs.flatten() - targets).square().mean(), VALUES[:, None]),
        (lambda outputs, targets: -(targets * outputs.sigmoid().log()).mean(), Y > 0),
        (nn.PoissonNLLLoss(), Y.float()),
    ],
)
def test_a_loss_that_broadcasts_its_targets_is_refused(loss, targets):
    for run in forms(loss, targets):
        with refused("pairs every row with every other"):
            run.fit(epochs=1)
        assert_same(run, mlp(outputs=1))


def cox(risks, times):
    at_risk = times[:, None] <= times
    return -(risks.flatten() - (risks.flatten().exp() * at_risk).sum(1).log()).mean()


@pytest.mark.parametrize(
    "loss",
    [
        cox,
        lambda outputs, targets: ((outputs - outputs.T) * (targets[:, None] - targets).sign()).sigmoid().mean(),
        lambda outputs, targets: (outputs - targets[None, :]).abs().amin(1).mean(),
        lambda outputs, targets: (outputs.flatten()[:, None] - targets).abs().amin(1).mean(),
        lambda outputs, targets: (outputs.square().sum(1, keepdim=True) + targets.square()).mean(),
        lambda outputs, targets: (outputs.squeeze(1) - targets).square().mean(),
    ],
)
def test_a_loss_that_compares_all_pairs_on_purpose_is_not(loss):
    assert [run.fit(epochs=1)["run.step"] for run in forms(loss, VALUES)] == [5] * 3


def test_a_network_may_broadcast_its_input_against_its_own_frequencies():
    class Waves(nn.Linear):
        def forward(self, times):
            return super().forward((times * self.weight[0].exp()).sin())

    loss = BatchLoss(lambda network, batch: functional.mse_loss(network(batch[0]), batch[1]))
    assert small_run(Waves(10, 1), loss=loss, data={"train": (X[:, :1], X[:, 1:2])}).fit(epochs=1)["run.step"] == 5


@pytest.mark.parametrize(
    ("loss", "targets", "remedy"),
    [
        (nn.BCEWithLogitsLoss(), (Y > 0) + 1.0, "labels 0 and 1"),
        ("binary_cross_entropy", VALUES.sign(), "labels 0 and 1"),
        (nn.PoissonNLLLoss(), VALUES, "counts"),
        (nn.SoftMarginLoss(), (Y > 0).float(), "labels -1 and 1"),
    ],
)
def test_targets_that_a_loss_cannot_learn_are_refused(loss, targets, remedy):
    for data in ((X, targets[:, None]), DataLoader(TensorDataset(X, targets[:, None]), 10)):
        run = small_run(mlp(outputs=1), loss=loss, data={"train": data})
        with refused(remedy):
            run.fit(epochs=1)
        assert run.registry["run.step"] == 0


def test_validation_rows_that_would_be_augmented_are_refused_unless_that_is_the_task():
    class Noisy(Dataset):
        def __len__(self):
            return 50

        def __getitem__(self, row):
            return X[row] + torch.randn(6), Y[row]

    data = {"train": Noisy(), "validation": 0.2}
    with refused("data.validation", "allow_augmented_validation = true"):
        small_run(data=data).fit(epochs=1)
    assert small_run(data=data, allow_augmented_validation=True).fit(epochs=1)["run.samples"] == 40


def test_a_hook_whose_window_is_empty_is_refused():
    (run := small_run()).add_hook(print, after="5 epochs", until="2 epochs")
    with refused("hook print", "swap"):
        run.fit(epochs=1)


@pytest.mark.parametrize("row", [23, 47], ids=["inside an epoch", "at its end"])
@pytest.mark.parametrize("size", [1e4, 1e9])
def test_a_loss_that_is_not_finite_names_the_step_that_wrecked_the_weights(row, size, engine):
    x = X.index_fill(0, torch.tensor(row), size)
    options = {"data": {"train": (x, X[:, :3])}, "shuffle": False, "engine": engine}
    run = small_run(mlp(nn.Identity()), lambda p: torch.optim.SGD(p, 0.05), nn.MSELoss(), **options)
    with pytest.raises(RunError, match="not applied") as caught:
        run.fit(epochs=9)
    step, rows = re.search(r"began at step (\d+), which had rows ([\d, ]+)", str(caught.value)).groups()
    assert int(step) == row // 10 + 1 <= run.registry["run.step"] and row in map(int, rows.split(","))


def test_without_a_jump_in_the_loss_it_names_the_last_update():
    run = small_run(mlp(nn.Identity()), lambda p: torch.optim.SGD(p, 0.05), data={"train": blobs()})
    run.add_hook(lambda registry: registry.assign("optimizer.lr", 1e30), "wreck", every="4 steps")
    batches = watch(run, "batch.inputs", every="1 step", phase="batch")
    with pytest.raises(RunError, match="at step 6") as caught:
        run.fit(epochs=2)
    rows = re.search(r"update of step 5, which had rows ([\d, ]+)", str(caught.value))[1]
    assert X[list(map(int, rows.split(",")))].equal(batches[4])
