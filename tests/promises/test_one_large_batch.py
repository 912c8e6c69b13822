"""`accumulate` and validation give the result of one large batch."""

import functools

import pytest
import torch
from support import assert_near, blobs, in_type, mlp, small_run
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

X, Y = blobs(22)
CLASSES = torch.tensor([1.0, 5.0, 0.2])
SHARES = X[:, :3].softmax(1)
ce = functional.cross_entropy


LOSSES = {
    "smoothed labels": (nn.CrossEntropyLoss(CLASSES, label_smoothing=0.2), Y),
    "soft labels": (nn.CrossEntropyLoss(CLASSES), SHARES),
    "weighted NLL": (nn.NLLLoss(CLASSES, ignore_index=1), Y),
    "a positive weight": (nn.BCEWithLogitsLoss(pos_weight=CLASSES), (X[:, :3] > 0).float()),
    "a summed error": (nn.MSELoss(reduction="sum"), SHARES),
    "huber": (nn.HuberLoss(), SHARES),
    "a mean of rows": (nn.KLDivLoss(reduction="batchmean"), SHARES),
    "a partial sum": (functools.partial(ce, reduction="sum"), Y),
    "an own mean": (lambda outputs, labels: ce(outputs, labels, reduction="none").square().mean(), Y),
}


def whole_batches(loss, targets, dtype, limit=None):
    """Returns the weights after two epochs in batches of 12 and 10, and the loss of all rows."""
    network, loss, x, y = (in_type(dtype, each) for each in (mlp(), loss, X, targets))
    optimizer = torch.optim.SGD(network.parameters(), 0.02, 0.9)
    for inputs, wanted in [*zip(x.split(12), y.split(12), strict=True)] * 2:
        optimizer.zero_grad()
        loss(network(inputs), wanted).backward()
        if limit:
            nn.utils.clip_grad_norm_(network.parameters(), limit)
        optimizer.step()
    return network


def accumulated(loss, data, **options):
    options |= {"batch_size": 4, "accumulate": 3, "shuffle": False}
    run = small_run(None, lambda each: torch.optim.SGD(each, 0.02, 0.9), loss, {"train": data}, **options)
    run.fit(epochs=2)
    return run


@pytest.mark.parametrize("name", LOSSES)
def test_accumulated_steps_are_a_hand_loops_large_ones(name, engine):
    loss, targets = LOSSES[name]
    assert_near(accumulated(loss, (X, targets), engine=engine), lambda dtype: whole_batches(loss, targets, dtype))


def test_the_whole_gradient_of_a_loaders_batches_is_clipped_once(engine):
    run = accumulated(nn.CrossEntropyLoss(), DataLoader(TensorDataset(X, Y), 4), clip_norm=0.1, engine=engine)
    assert_near(run, lambda dtype: whole_batches(ce, Y, dtype, limit=0.1))


@pytest.mark.parametrize("name", [name for name in LOSSES if "sum" not in name])
def test_the_validation_loss_is_that_of_all_rows_at_once(name):
    loss, targets = LOSSES[name]
    data = {"train": (X, targets), "validation": DataLoader(TensorDataset(X, targets), 5)}
    found = small_run(network := mlp(), loss=loss, data=data, engine="torch").validate()["scores.validation.loss"]
    assert found == pytest.approx(loss(network(X), targets).item(), rel=1e-5)


def test_sample_weights_count_across_the_batches_of_a_step(engine):
    shares = torch.arange(22.0) % 5

    def weighted(outputs, targets):
        return (ce(outputs, targets[:, 0].long(), reduction="none") * targets[:, 1]).sum() / targets[:, 1].sum()

    run = accumulated(nn.CrossEntropyLoss(), (X, (Y, shares)), engine=engine)
    assert_near(run, lambda dtype: whole_batches(weighted, torch.stack([Y, shares], 1), dtype))
