"""Less common things that scripts do to their networks and optimizers, each held against a hand-written loop."""

import pytest
import torch
from support import blobs, mlp
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from trainer import Trainer

X, Y = blobs(24)
HELD_OUT = blobs(9, 1)


def sgd(network, **options):
    return network, torch.optim.SGD(network.parameters(), 0.1, 0.9, **options)


def tied():
    network = mlp(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9))
    network[3].weight = network[1].weight
    return sgd(network)


def unused_parameter():
    (network := mlp()).register_parameter("spare", nn.Parameter(torch.ones(2)))
    return sgd(network, weight_decay=0.1)


def part_left_out_of_the_optimizer():
    return (network := mlp()), sgd(network[2])[1]


def hook_on_a_gradient():
    (network := mlp())[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return sgd(network)


def hook_after_accumulation():
    def halve(parameter):
        parameter.grad.mul_(0.5)

    (network := mlp())[0].weight.register_post_accumulate_grad_hook(halve)
    return sgd(network)


def hook_on_the_optimizers_step():
    network, optimizer = sgd(mlp())
    optimizer.register_step_post_hook(lambda *_: network[0].weight.data.clamp_(-0.2, 0.2))
    return network, optimizer


def pruned():
    prune.l1_unstructured((network := mlp())[0], "weight", 0.5)
    return sgd(network)


def cumulative_statistics():
    return sgd(mlp(nn.BatchNorm1d(9, momentum=None)))


def rate_in_a_tensor():
    return (network := mlp()), torch.optim.Adam(network.parameters(), torch.tensor(0.01))


def optimizer_that_has_stepped():
    network, optimizer = sgd(mlp())
    network(X).square().mean().backward()
    optimizer.step()
    return network, optimizer


def in_evaluation_mode():
    return sgd(mlp(nn.BatchNorm1d(9)).eval())


def changes_its_input():
    return sgd(nn.Sequential(nn.LeakyReLU(0.5, inplace=True), *mlp()))


MAKERS = [
    tied,
    unused_parameter,
    part_left_out_of_the_optimizer,
    hook_on_a_gradient,
    hook_after_accumulation,
    hook_on_the_optimizers_step,
    pruned,
    cumulative_statistics,
    rate_in_a_tensor,
    optimizer_that_has_stepped,
    in_evaluation_mode,
    changes_its_input,
]


@pytest.mark.parametrize("choice", ["auto", "torch"])
@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_the_weights_and_the_score_are_a_hand_loops(make, choice):
    torch.manual_seed(0)
    theirs, optimizer = make()
    for _ in range(3):
        theirs.train()
        for inputs, labels in zip(X.split(8), Y.split(8), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(theirs(inputs.clone()), labels).backward()
            optimizer.step()
        score = functional.cross_entropy(theirs.eval()(HELD_OUT[0].clone()), HELD_OUT[1]).item()

    torch.manual_seed(0)
    ours, optimizer = make()
    data = {"train": (X.clone(), Y), "validation": (HELD_OUT[0].clone(), HELD_OUT[1])}
    run = Trainer(ours, optimizer, nn.CrossEntropyLoss(), data, batch_size=8, shuffle=False, engine=choice)
    assert run.fit(epochs=3)["scores.validation.loss"] == pytest.approx(score, rel=1e-4)
    torch.testing.assert_close(ours.eval().state_dict(), theirs.state_dict())
