"""State in the places where scripts keep it. A resume and a second `fit` both give the unbroken run's bits."""

import collections
import csv
import io
import itertools
import types

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same, blobs, mlp, refused, small_run
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from trainer import BatchLoss, Hook

X, Y = blobs()
Row = collections.namedtuple("Row", "epoch loss")


def with_hook(hook, **options):
    (run := small_run(**options)).add_hook(hook, "mine")
    return run


def list_in_a_closure(**options):
    history = []

    def decay(registry):
        history.append(registry["train.loss"])
        registry["optimizer.lr"] = 0.02 / len(history)

    return with_hook(decay, **options)


SCRIPT = """
history, best = [], 9.0
def decay(registry):
    global best
    history.append(best := min(best, registry["train.loss"]) / 2)
    registry["optimizer.lr"] = 0.02 * best / len(history)
"""


def globals_of_a_script(**options):
    exec(SCRIPT, vars(script := types.ModuleType("__main__")))
    script.decay.__module__ = __name__
    return with_hook(script.decay, **options)


def scheduler_in_a_closure(**options):
    run = small_run(**options)
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters(), 0.02), 3)

    def follow(registry):
        scheduler.optimizer.step(), scheduler.step()
        registry["optimizer.lr"] = 0.02 / scheduler.last_epoch

    run.add_hook(follow)
    return run


class MadeInSetup(Hook):
    def setup(self, registry):
        self.count, self._rates, self._total = 0, [], torch.zeros(())

    def invoke(self, registry):
        self.count += 1
        self._rates.append(0.02 / self.count)
        self._total += 1
        registry["optimizer.lr"] = sum(self._rates) / float(self._total)


class OwnStateDict(MadeInSetup):
    def state_dict(self):
        return {"rates": self._rates, "total": self._total}

    def load_state_dict(self, state):
        self._rates, self._total = state["rates"], state["total"]


class Records(Hook):
    def __init__(self):
        self.rows, self.table, self.writer = [], pd.DataFrame(), None

    def invoke(self, registry):
        self.rows.append(row := Row(registry["run.epoch"], registry["train.loss"]))
        self.table = pd.concat([self.table, pd.DataFrame([row])])
        self.writer = self.writer or csv.DictWriter(io.StringIO(), ["loss"])
        registry["optimizer.lr"] = 0.02 * min(each.loss for each in self.rows) / int(self.table.epoch.sum())


class Noisy(Dataset):
    def __init__(self):
        self.generator, self.shift, self.is_open, self.cache = np.random.default_rng(0), 0.0, False, {}

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        if not self.is_open:
            self.rows, self.is_open = X.clone(), True
        self.cache[row] = self.cache.get(row, self.rows[row])
        return self.cache[row] + self.shift + 0.1 * self.generator.normal(), Y[row]


def curriculum(**options):
    rows = Noisy()
    return with_hook(
        lambda registry: setattr(rows, "shift", registry["run.epoch"] / 2), data={"train": rows}, **options
    )


class Carry:
    def __init__(self, first):
        self.hidden = first

    def __call__(self, network, batch):
        outputs = network(batch[0]) + (0 if self.hidden is None else self.hidden)
        self.hidden = outputs.mean(0).detach()
        return functional.cross_entropy(outputs, batch[1])


def carried(first=None, **options):
    carry = Carry(first)
    return with_hook(lambda _: setattr(carry, "hidden", first), loss=BatchLoss(carry), shuffle=False, **options)


CLASSES = """
from torch import nn

calls = 0

class Counting(nn.Module):
    count = 0

    def forward(self, x):
        Counting.count += self.training
        return x * (1 + Counting.count / 10)

class CountingGlobally(nn.Module):
    def forward(self, x):
        global calls
        calls += self.training
        return x * (1 + calls / 10)

class Tempered(nn.Module):
    temperature = 1.0

    def forward(self, x):
        return x / self.temperature

class Inheriting(Tempered):
    pass

def cool(registry):
    Tempered.temperature *= 0.8
"""


def classes_of_a_new_process():
    exec(CLASSES, vars(script := types.ModuleType(__name__)))
    return script


def counter_of_a_class(**options):
    return small_run(mlp(classes_of_a_new_process().Counting()), **options)


def global_that_a_layer_assigns(**options):
    return small_run(mlp(classes_of_a_new_process().CountingGlobally()), **options)


def class_attribute_that_a_hook_sets(**options):
    script = classes_of_a_new_process()
    return with_hook(script.cool, network=mlp(script.Inheriting()), **options)


JOBS = {
    "a list in a closure": list_in_a_closure,
    "the globals of a script": globals_of_a_script,
    "a scheduler in a closure": scheduler_in_a_closure,
    "attributes made in setup": lambda **options: with_hook(MadeInSetup(), **options),
    "a state_dict of what setup made": lambda **options: with_hook(OwnStateDict(), **options),
    "named tuples, a data frame and a writer": lambda **options: with_hook(Records(), **options),
    "a data set's generator": lambda **options: small_run(data={"train": Noisy()}, **options),
    "that generator in a worker": lambda **o: small_run(data={"train": DataLoader(Noisy(), 10, num_workers=1)}, **o),
    "a curriculum": curriculum,
    "a state that validation changes too": carried,
    "one that starts as a number": lambda **options: carried(0.0, **options),
    "a counter of a class": counter_of_a_class,
    "a global that a layer assigns": global_that_a_layer_assigns,
    "a class attribute that a hook sets": class_attribute_that_a_hook_sets,
}


@pytest.mark.parametrize("name", JOBS)
def test_a_resume_and_a_second_fit_are_the_unbroken_run(name):
    (whole := JOBS[name](out="whole")).fit(steps=20)
    again = JOBS[name]()
    for steps in (10, 13, 20):
        again.fit(steps=steps)
        (resumed := JOBS[name](out="resumed")).fit(steps=steps, resume=True)
    assert_same(resumed, whole)
    assert_same(again, whole)


def test_the_checks_before_step_1_leave_no_state_in_a_loss_or_a_layer():
    class Remembering(nn.Module):
        def forward(self, x):
            x, self.last = x + getattr(self, "last", 0), x.detach().mean()
            return x

    network, (x, y) = mlp(Remembering()), blobs()
    optimizer, carry = torch.optim.Adam(network.parameters(), 0.01), Carry(None)
    for batch in zip(x.split(10), y.split(10), strict=True):
        optimizer.zero_grad(), carry(network, batch).backward(), optimizer.step()
    (run := carried(network=mlp(Remembering()), engine="torch")).fit(epochs=1)
    assert_same(run, network)


class Holding(nn.Module):
    def __init__(self, scales):
        super().__init__()
        self.scales, self.function = scales, functional.cross_entropy

    def forward(self, outputs, targets):
        return self.function(outputs * (next(self.scales)[0] if self.scales and outputs.requires_grad else 1), targets)


@pytest.mark.parametrize(
    "make", [lambda: itertools.cycle([[1], [2]]), lambda: iter(DataLoader(torch.ones(99))), lambda: None]
)
def test_an_iterator_or_a_swapped_function_refuses_the_resume(make):
    def fit(epochs):
        loss = Holding(make())
        swap = functional.cross_entropy if loss.scales else functional.multi_margin_loss
        with_hook(lambda r: setattr(r["loss.self"], "function", swap), loss=loss, out="run").fit(epochs, resume=True)

    fit(1)
    with refused("loss.scales" if make() else "loss.function", "could not be saved"):
        fit(2)


class Augmenting(Dataset):
    training = True

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + (torch.randn(6) if self.training else 0), Y[row]


@pytest.mark.parametrize("wrap", [lambda rows: Subset(rows, range(40)), lambda rows: ConcatDataset([rows, rows])])
def test_the_training_switch_is_found_inside_torchs_wrappers(wrap):
    (run := small_run(data={"train": wrap(Augmenting()), "validation": 0.2})).fit(epochs=1)
    assert [run.registry[f"data.{name}.self"].augments() for name in ("train", "validation")] == [True, False]


def test_an_endless_iterator_with_a_length_still_has_no_epochs():
    class Endless(itertools.repeat):
        def __len__(self):
            return 4

    with refused("an iterator is all one epoch"):
        with_hook(lambda _: None, data={"train": Endless((X, Y))}).fit(steps=12)


def test_a_half_precision_network_that_casts_its_inputs_learns():
    class Casting(nn.Sequential):
        def forward(self, x):
            return super().forward(x.bfloat16())

    run = small_run(Casting(*mlp()).bfloat16(), lambda parameters: torch.optim.SGD(parameters, 1e-4))
    before = run.registry["layers.0.weight"].clone()
    run.fit(epochs=1)
    assert before.dtype is torch.float32 and (run.registry["layers.0.weight"] != before).all()
