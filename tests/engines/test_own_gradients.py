"""Code of the user's that takes gradients or steps by itself does not leak into the run's update."""

import copy

import pytest
import torch
from support import assert_same, blobs, mlp, refused, small_run
from torch import nn
from torch.nn import functional

from trainer import BatchLoss, Trainer

X, Y = blobs()
ENGINES = ["torch", "hybrid", "auto"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_batch_hooks_gradients_stay_out_of_the_update(engine, accumulate):
    def search(registry):
        network = registry["network.self"]
        network.zero_grad()
        functional.cross_entropy(network(-X), Y).backward()

    plain, run = (small_run(engine=engine, accumulate=accumulate) for _ in range(2))
    plain.add_hook(lambda _: None, "search", every="1 step", phase="batch")
    run.add_hook(search, every="1 step", phase="batch")
    plain.fit(steps=7), run.fit(steps=7)
    assert_same(run, plain)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_loss_that_steps_the_runs_optimizer_is_refused_before_it_has(engine):
    optimizer = torch.optim.Adam((network := mlp()).parameters())

    def stepping(network, batch):
        optimizer.zero_grad()
        (loss := functional.cross_entropy(network(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss.detach()

    with refused("calls the optimizer's step()", "return the loss"):
        Trainer(network, optimizer, BatchLoss(stepping), {"train": (X, Y)}, engine=engine).fit(steps=5)
    assert_same(network, mlp())


def test_validation_leaves_the_state_of_a_losss_own_optimizer_as_it_was():
    class Critic:
        def __init__(self):
            self.layer = copy.deepcopy(mlp())
            self.optimizer = torch.optim.Adam(self.layer.parameters(), 0.01)

        def __call__(self, network, batch):
            with torch.enable_grad():
                self.optimizer.zero_grad()
                functional.cross_entropy(self.layer(batch[0]), batch[1]).backward()
                self.optimizer.step()
            return functional.mse_loss(network(batch[0]), self.layer(batch[0]).detach())

    (validated := small_run(loss=BatchLoss(Critic()))).fit(epochs=3)
    (plain := small_run(loss=BatchLoss(Critic()), data={"train": (X, Y)})).fit(epochs=3)
    assert_same(validated, plain)


def test_a_network_whose_parameters_method_takes_no_argument_can_be_described_and_trained():
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList([torch.zeros(3, 6), torch.zeros(3)])

        def forward(self, x):
            return functional.linear(x, *self.weights)

        def parameters(self):
            return self.weights

    (run := small_run(Learner(), out="run")).describe()
    assert run.fit(epochs=3)["scores.validation.loss"] < 1


def test_a_learnt_tensor_that_the_model_file_will_lack_is_named(log):
    (network := mlp()).alphas = torch.zeros(2, requires_grad=True)
    small_run(network, out="run").fit(steps=1)
    assert sum("layers.alphas needs gradients but is no parameter" in line for line in log) == 1
