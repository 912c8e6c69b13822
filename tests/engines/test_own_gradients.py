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
def test_a_loss_that_steps_the_runs_optimizer_is_refused(engine):
    optimizer = torch.optim.Adam((network := mlp()).parameters())

    def stepping(network, batch):
        optimizer.zero_grad()
        (loss := functional.cross_entropy(network(batch[0]), batch[1])).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = Trainer(network, optimizer, BatchLoss(stepping), {"train": (X, Y)}, engine=engine)
    with refused("calls the optimizer's step()", "return the loss"):
        run.fit(steps=5)
    assert run.registry["run.step"] <= 1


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


def attacking(network, batch):
    """Ends as adversarial losses do: in training mode, with the gradients of its attack cleared."""
    outputs = network(batch[0])
    network.train(), network.zero_grad()
    network(batch[0] + 5)
    return functional.cross_entropy(outputs, batch[1]), outputs


@pytest.mark.parametrize("engine", ENGINES)
def test_a_loss_that_clears_the_gradients_still_accumulates_to_one_large_batch(engine):
    def fitted(**options):
        run = small_run(None, lambda p: torch.optim.SGD(p, 0.1), BatchLoss(attacking), engine=engine, **options)
        run.fit(steps=4)
        return run.registry["network.self"].state_dict()

    torch.testing.assert_close(fitted(batch_size=5, accumulate=2), fitted(batch_size=10))


def with_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def test_every_validation_batch_has_the_network_as_it_was_though_the_loss_calls_train():
    run = small_run(network := with_norm(), loss=BatchLoss(attacking), data={"train": (X, Y), "validation": (X, Y)})
    score = run.fit(epochs=2)["scores.validation.loss"]
    assert score == pytest.approx(functional.cross_entropy(network.eval()(X), Y).item())


@pytest.mark.parametrize("engine", ["torch", "auto"])
def test_a_frozen_norm_keeps_its_statistics_though_the_loss_calls_train(engine):
    small_run(network := with_norm(), loss=BatchLoss(attacking), frozen="layers.1", engine=engine).fit(steps=8)
    assert_same(network[1], with_norm()[1])


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("clears", [False, True])
def test_gradients_that_the_loss_leaves_are_pointed_out(engine, clears, log):
    def loss(network, batch):
        network(batch[0]).sum().backward()
        if clears:
            network.zero_grad(set_to_none=False)
        return functional.cross_entropy(network(batch[0]), batch[1])

    small_run(loss=BatchLoss(loss), engine=engine).fit(steps=3)
    assert sum("calls backward() itself" in line for line in log) == (not clears)
