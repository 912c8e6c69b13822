"""Networks that change themselves in any mode, or when their mode changes, train as if nothing had looked at them."""

import functools

import pytest
import torch
from support import assert_resumes, assert_same, blobs, mlp, small_run
from torch import nn
from torch.nn import functional

from trainer import BatchLoss, Trainer

X, Y = blobs()


class Student(nn.Module):
    """It updates its teacher and its centre in `forward`, as MoCo and DINO do."""

    def __init__(self, update):
        super().__init__()
        torch.manual_seed(0)
        self.update = update
        self.student, self.teacher = nn.Linear(6, 3), nn.Linear(6, 3).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, inputs):
        with torch.no_grad():
            self.update(self, inputs)
        return self.student(inputs) - self.teacher(inputs) + self.centre


UPDATES = {
    "a new buffer": lambda self, inputs: setattr(self, "centre", 0.9 * self.centre + inputs[:, :3].mean(0)),
    "a buffer in place": lambda self, inputs: self.centre.lerp_(inputs[:, :3].mean(0), 0.1),
    "new data": lambda self, _: setattr(self.teacher.weight, "data", self.teacher.weight * 0.9),
    "data in place": lambda self, _: self.teacher.weight.data.lerp_(self.student.weight, 0.1),
}


def by_hand(network, loss=functional.cross_entropy):
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    network.train()
    for inputs, targets in [*zip(X.split(10), Y.split(10), strict=True)] * 3:
        optimizer.zero_grad(), loss(network(inputs), targets).backward(), optimizer.step()
    return network.state_dict()


def validated(network, loss="cross_entropy", **options):
    data = {"train": (X, Y), "validation": (X + 3, Y)}
    run = Trainer(
        network, torch.optim.SGD(network.parameters(), 0.1), loss, data, batch_size=10, shuffle=False, **options
    )
    run.fit(epochs=3)
    assert run.validate() == run.validate()
    return network.state_dict()


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("name", UPDATES)
def test_validation_rows_reach_no_teacher_and_no_buffer(name, engine):
    torch.testing.assert_close(validated(Student(UPDATES[name]), engine=engine), by_hand(Student(UPDATES[name])))


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, outputs, targets):
        self.mean = 0.5 * self.mean + outputs.detach().mean(0)
        return functional.cross_entropy(outputs - self.mean, targets)


@pytest.mark.parametrize(
    "holding",
    [
        lambda centre: lambda outputs, targets: centre(outputs, targets),
        lambda centre: functools.partial(lambda outputs, targets, by: by(outputs, targets), by=centre),
        lambda centre: BatchLoss(lambda network, batch: centre(network(batch[0]), batch[1])),
    ],
    ids=["closure", "partial", "batch loss"],
)
def test_nor_a_module_that_the_loss_refers_to(holding):
    torch.testing.assert_close(validated(mlp(), holding(Centre()), engine="torch"), by_hand(mlp(), Centre()))


class Folding(nn.Linear):
    """It folds an adapter into its weight for evaluation, as loralib's layers do."""

    is_folded = False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.weight.data += -0.5 if mode else 0.5
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.is_folded else 0.5 * inputs.sum(1, keepdim=True))


class KeepsItsStatistics(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


@pytest.mark.parametrize(
    "make", [lambda: mlp(Folding(9, 9), nn.Tanh()), lambda: KeepsItsStatistics(*mlp(nn.BatchNorm1d(9)))]
)
def test_a_networks_own_train_is_called_before_the_first_step_and_after_each_validation(make):
    def seeded():
        torch.manual_seed(0)
        return make()

    torch.testing.assert_close(validated(seeded(), engine="torch"), by_hand(seeded()))


def test_a_layer_that_sets_itself_up_on_its_first_batch_does_so_on_a_training_batch():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.is_ready = nn.Parameter(torch.ones(9)), False

        def forward(self, inputs):
            if not self.is_ready:
                self.scale.data, self.is_ready = 1 / inputs.detach().std(0), True
            return inputs * self.scale

    early, plain = (small_run(mlp(Scaled()), engine="torch", seed=0) for _ in range(2))
    early.validate()
    early.fit(epochs=1), plain.fit(epochs=1)
    assert_same(early.registry["network.self"].state_dict(), plain.registry["network.self"].state_dict())


class Pooled:
    """A loss that mixes in earlier outputs, as CycleGAN's does, and collects those of validation for a hook."""

    def __init__(self):
        self.pool, self.calls, self.trend, self.validated = [], 0, torch.zeros(3), []

    def __call__(self, outputs, targets):
        if not torch.is_grad_enabled():
            self.validated.append(len(outputs))
        self.pool.append(outputs.detach().mean(0))
        self.calls += 1
        self.trend.lerp_(self.pool[len(self.pool) // 2], 1 / self.calls)
        return functional.cross_entropy(outputs + self.trend.clone(), targets)


@pytest.mark.parametrize("engine", ["torch", "auto"])
def test_nor_the_attributes_that_training_changes_while_its_own_are_kept(engine):
    torch.testing.assert_close(validated(mlp(), loss := Pooled(), engine=engine), by_hand(mlp(), Pooled()))
    assert loss.calls == 15 and sum(loss.validated) == 50 * 5  # three epochs, and two calls of `validate`


def test_nor_does_the_trial_before_step_1_reach_an_attribute_of_one_of_torchs_modules():
    def counting(network, batch):
        network.calls += 1
        return functional.cross_entropy(network(batch[0]), batch[1])

    (network := mlp()).calls = 0
    validated(network, BatchLoss(counting))
    assert network.calls == 15


def test_which_attributes_are_trainings_is_known_after_a_resume():
    def make(out):
        data = {"train": (X, Y), "validation": (X + 3, Y), "test": (X - 3, Y)}
        run = small_run(loss=(loss := Pooled()), data=data, out=out)
        run.add_hook(lambda r: r.__setitem__("shared.rows", sum(loss.validated)), "rows", reads="scores.**")
        return run

    assert_resumes(make, breaks=(5, 10), epochs=4)


@pytest.mark.parametrize("engine", ["torch", "auto"])
def test_a_validation_before_step_1_leaves_nothing_to_the_training(engine):
    data = {"train": (X, Y), "validation": (X + 3, Y)}
    network, loss = mlp(), Pooled()
    run = Trainer(
        network, torch.optim.SGD(network.parameters(), 0.1), loss, data, batch_size=10, shuffle=False, engine=engine
    )
    run.validate()
    assert (loss.calls, loss.pool, sum(loss.validated)) == (0, [], 50)
    run.fit(epochs=3)
    torch.testing.assert_close(network.state_dict(), by_hand(mlp(), Pooled()))


def test_a_module_whose_layers_buffers_are_put_back_gets_back_what_describes_them():
    class Masking(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.turns, self.order = mlp(), 0, {"first": 0}
            self.layers[0].register_buffer("mask", torch.arange(6.0))

        def forward(self, inputs):
            if not self.training:
                self.turns += 1
                self.order["first"] = self.turns
                self.layers[0].mask.copy_(torch.arange(6.0).roll(self.turns))
            return self.layers(inputs * self.layers[0].mask)

    small_run(network := Masking(), data={"train": (X, Y), "validation": (X, Y)}).fit(epochs=2)
    assert (network.turns, network.order, network.layers[0].mask[0]) == (0, {"first": 0}, 0)


def test_a_carried_state_that_a_hook_clears_for_validation_is_still_clear_after_it():
    class Carrying:
        last = None

        def __call__(self, outputs, targets):
            carried, self.last = 0 if self.last is None else self.last, outputs.detach().mean(0)
            return functional.cross_entropy(outputs + carried, targets)

    def trained(data):
        (loss := Carrying()).last = None
        run = small_run(loss=loss, data=data)
        run.add_hook(lambda _: setattr(loss, "last", None), "clear", priority=-1)
        run.fit(epochs=3)
        return run

    assert_same(trained({"train": (X, Y), "validation": (X + 3, Y)}), trained({"train": (X, Y)}))


def test_a_list_of_validation_batches_keeps_the_inputs_that_need_gradients():
    def slope(network, batch):
        return torch.autograd.grad(network(batch[0]).sum(), batch[0], create_graph=True)[0].square().mean()

    batches = [(blobs()[0].clone().requires_grad_(), blobs()[1])]
    run = small_run(network := mlp(), loss=BatchLoss(slope), data={"train": batches, "validation": list(batches)})
    assert run.fit(epochs=2)["scores.validation.loss"] == pytest.approx(slope(network, batches[0]).item())


def test_a_long_history_that_training_keeps_has_no_entries_of_validation():
    class Remembering:
        def __init__(self):
            self.history = [{"rows": 10}] * 2000

        def __call__(self, outputs, targets):
            self.history.append({"rows": len(targets)})
            return functional.cross_entropy(outputs, targets)

    small_run(loss=(loss := Remembering())).fit(epochs=3)
    assert loss.history == [{"rows": 10}] * 2015
