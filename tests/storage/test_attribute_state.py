"""State that a user's loss, layer or hook keeps in plain attributes survives a resume, or the resume is refused."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from support import assert_same, mlp, refused, small_run
from torch import nn
from torch.nn import functional

from trainer import BatchLoss, Hook, copy_of


@dataclasses.dataclass
class Tally:
    total: float = 0.0


def update(name, value):
    """Returns a function that makes `value(old, tensor)` the holder's attribute."""
    return lambda holder, tensor: setattr(holder, name, value(getattr(holder, name, None), tensor))


# Each makes a holder's first attributes, changes them with a tensor, and reads a number that depends on every change.
STATES = {
    "a tensor that is replaced": (
        lambda: {"kept": torch.zeros(())},
        update("kept", lambda old, new: 0.9 * old + new.mean()),
        lambda holder: holder.kept,
    ),
    "a tensor that is written in place": (
        lambda: {"kept": torch.zeros(())},
        lambda holder, new: holder.kept.add_(new.mean()),
        lambda holder: holder.kept.clone(),
    ),
    "a pair that is made later": (
        dict,
        update("_pair", lambda old, new: (new.mean(), old[0] + old[1] if old else new.std())),
        lambda holder: holder._pair[1],
    ),
    "an array": (
        lambda: {"kept": np.zeros(2)},
        lambda holder, new: np.add(holder.kept, float(new.mean()), out=holder.kept),
        lambda holder: holder.kept[0],
    ),
    "a private count": (lambda: {"_count": 0}, update("_count", lambda old, _: old + 1), lambda holder: holder._count),
    "a queue": (
        lambda: {"queue": collections.deque(maxlen=4)},
        lambda holder, new: holder.queue.append(new.mean()),
        lambda holder: sum(holder.queue),
    ),
    "a dict of lists": (
        lambda: {"seen": collections.defaultdict(list)},
        lambda holder, new: holder.seen["means"].append(float(new.mean())),
        lambda holder: sum(holder.seen["means"]),
    ),
    "an object of the user's": (
        lambda: {"tally": Tally()},
        lambda holder, new: setattr(holder.tally, "total", holder.tally.total + float(new.mean())),
        lambda holder: holder.tally.total,
    ),
    "a namespace": (
        lambda: {"box": types.SimpleNamespace(count=0)},
        lambda holder, _: setattr(holder.box, "count", holder.box.count + 1),
        lambda holder: holder.box.count,
    ),
    "generators": (
        lambda: {"all": [torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)]},
        lambda holder, _: None,
        lambda holder: torch.rand((), generator=holder.all[0]) + holder.all[1].random() + holder.all[2].random(),
    ),
}


def stateful(name, base):
    first, change, read = STATES[name]

    class Stateful(base):
        def __init__(self):
            super().__init__()
            vars(self).update(first())

        def gain(self, tensor):
            change(self, tensor.detach())
            return 1 + 0.3 * torch.as_tensor(read(self), dtype=torch.float32).sin()

    return Stateful


def as_loss(name):
    class Loss(stateful(name, nn.Module)):
        def forward(self, outputs, targets):
            return functional.cross_entropy(outputs * (self.gain(outputs) if outputs.requires_grad else 1), targets)

    return {"loss": Loss()}


def as_batch_loss(name):
    class Loss(stateful(name, object)):
        def __call__(self, network, batch):
            outputs = network(batch[0])
            return functional.cross_entropy(outputs * (self.gain(outputs) if network.training else 1), batch[1])

    return {"loss": BatchLoss(Loss())}


def as_layer(name):
    class Layer(stateful(name, nn.Module)):
        def forward(self, x):
            return x * self.gain(x) if self.training else x

    return {"network": mlp(Layer())}


def as_hook(name):
    class Scaling(stateful(name, Hook)):
        every = "1 step"

        def invoke(self, registry):
            registry["optimizer.lr"] = 0.01 * float(self.gain(registry["layers.0.bias"]))

    return {"hook": Scaling()}


def trained(make, out, *lengths, **options):
    for steps in lengths:
        parts = make()
        hook = parts.pop("hook", None)
        run = small_run(**parts, out=out, **options)
        if hook:
            run.add_hook(hook, "mine")
        run.fit(steps=steps, resume=True)
    return run


@pytest.mark.parametrize("place", [as_loss, as_batch_loss, as_layer, as_hook])
@pytest.mark.parametrize("name", STATES)
def test_a_resumed_run_has_the_unbroken_runs_bits(name, place):
    assert_same(trained(lambda: place(name), "broken", 3, 7, 12), trained(lambda: place(name), "whole", 12))


def test_a_closures_variable_resumes():
    def make():
        hidden = torch.zeros(())

        def loss(network, batch):
            nonlocal hidden
            outputs = network(batch[0] + hidden)
            hidden = outputs.detach().mean() if network.training else hidden
            return functional.cross_entropy(outputs, batch[1])

        return {"loss": BatchLoss(loss)}

    assert_same(trained(make, "broken", 3, 8), trained(make, "whole", 8))


def test_a_copy_of_the_network_that_a_loss_makes_resumes():
    class Teacher:
        teacher, calls = None, 0

        def __call__(self, network, batch):
            if network.training:
                self.teacher = copy_of(network).requires_grad_(False) if self.calls % 4 == 0 else self.teacher
                self.calls += 1
            return functional.mse_loss(network(batch[0]), (self.teacher or network)(batch[0].flip(1)))

    def make():
        return {"loss": BatchLoss(Teacher())}

    assert_same(trained(make, "broken", 6, 11), trained(make, "whole", 11))


def test_a_layers_random_constant_is_the_one_that_its_weights_were_trained_with():
    seeds = iter([1, 2, 1])

    class Fourier(nn.Module):
        def __init__(self):
            super().__init__()
            self.basis = torch.randn(9, 9, generator=torch.Generator().manual_seed(next(seeds)))

        def forward(self, x):
            return (x @ self.basis).sin()

    def make():
        return {"network": mlp(Fourier())}

    assert_same(trained(make, "broken", 3, 8), trained(make, "whole", 8))


def test_what_cannot_be_saved_refuses_the_resume_until_it_is_accepted():
    class Drawing(nn.Module):
        def forward(self, outputs, targets):
            if outputs.requires_grad:
                self.scales = getattr(self, "scales", None) or (1 + each / 10 for each in range(1000))
                outputs = outputs * next(self.scales)
            return functional.cross_entropy(outputs, targets)

    def make():
        return {"loss": Drawing()}

    trained(make, "run", 3)
    with refused("loss.scales", 'accept_changes = "loss.scales"'):
        trained(make, "run", 6)
    assert trained(make, "run", 6, accept_changes="loss.scales").registry["run.step"] == 6


def test_an_attribute_that_training_leaves_alone_is_as_the_resuming_program_makes_it():
    class Weighted(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.names = {"run": name}

        def forward(self, outputs, targets):
            return functional.cross_entropy(outputs, targets)

    trained(lambda: {"loss": Weighted("first")}, "run", 3)
    assert trained(lambda: {"loss": Weighted("second")}, "run", 6).registry["loss.self"].names == {"run": "second"}
