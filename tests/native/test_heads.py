"""A head leaves out the rows whose label is ignored, but only where nothing else could see them."""

import functools

import pytest
import torch
from support import assert_near, assert_same, weights
from torch import nn
from torch.nn import functional as F

from trainer import BatchLoss, Trainer
from trainer.native.planning import builder, heads, plan

CLASSES = 700


def plain(network, x, labels):
    return F.cross_entropy(network(x), labels)


def labels_made_last(network, x, labels):
    return F.nll_loss(network(x).log_softmax(1), labels.where(labels % 2 == 0, 4), ignore_index=4)


def weighted(network, x, labels):
    return F.cross_entropy(network(x), labels, torch.linspace(1, 2, CLASSES).to(x.dtype), reduction="none").mean()


def smoothed(network, x, labels):
    return F.cross_entropy(network(x), labels, label_smoothing=0.1)


def penalised(network, x, labels):
    logits = network(x)
    return F.cross_entropy(logits, labels) + logits.logsumexp(1).square().mean()


def with_entropy(network, x, labels):
    scores = network(x).log_softmax(1)
    return F.nll_loss(scores, labels) + (scores.exp() * scores).sum(1).mean()


def two_losses(network, x, labels):
    scores = network(x).log_softmax(1)
    return F.nll_loss(scores, labels) + F.nll_loss(scores, labels.flip(0))


def down_the_rows(network, x, labels):
    return F.nll_loss(network(x).log_softmax(0), labels)


def input_changed_afterwards(network, x, labels):
    hidden = x.repeat(1, 8)
    logits = network[2](hidden.detach()).detach()
    hidden.mul_(2)
    return F.cross_entropy(logits, labels) + network(x).square().mean()


SKIPPING = [plain, labels_made_last, weighted]
WHOLE = [smoothed, penalised, with_entropy, two_losses, down_the_rows, input_changed_afterwards]


def trained(loss, dtype, engine="torch", hook=None):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 48), nn.Tanh(), nn.Linear(48, CLASSES)).to(dtype)
    labels = torch.randint(CLASSES, (240,)).where(torch.rand(240) < 0.3, -100)
    if loss is labels_made_last:
        labels = labels.abs() + 1
    data = {"train": (torch.randn(240, 6).to(dtype), labels)}
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    function = BatchLoss(lambda network, batch: loss(network, *batch))
    run = Trainer(network, optimizer, function, data, batch_size=80, engine=engine, seed=0)
    if hook:
        run.add_hook(hook, every="2 steps", reads="activations.2")
    run.fit(steps=5)
    return weights(run)


@pytest.mark.parametrize("loss", SKIPPING + WHOLE)
def test_it_trains_as_torch_does(loss, monkeypatch):
    found = []
    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setattr(builder, "find_heads", lambda graph: found.extend(each := heads.find_heads(graph)) or each)
    assert_near(trained(loss, torch.float32, "native"), functools.partial(trained, loss))
    assert bool(found) == (loss in SKIPPING)


def test_a_hook_sees_every_row_and_changes_no_bit():
    seen = []
    watched = trained(plain, torch.float32, "native", lambda registry: seen.append(registry["activations.2"]))
    assert_same(watched, trained(plain, torch.float32, "native"))
    assert [bool(each.any(1).all()) for each in seen] == [True, True]


def test_a_label_beyond_the_classes_is_an_error():
    shift = torch.tensor(-CLASSES)

    def shifted(network, x, labels):
        return plain(network, x, labels.where(labels < 0, labels + shift.add_(CLASSES)))

    with pytest.raises(IndexError, match="out of bounds"):
        trained(shifted, torch.float32, "native")
