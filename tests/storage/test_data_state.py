"""State that samplers, collate functions, data sets and optimizers keep in attributes survives a resume."""

import secrets
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_resumes, blobs, mlp, refused, small_run
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler, default_collate

from trainer import UsageError, load_model

X, Y = blobs()


class Buckets:
    """It shuffles its own lists in place, so each epoch's order follows from the last."""

    def __init__(self):
        self.bins = [list(range(first, first + 10)) for first in range(0, 50, 10)]

    def __len__(self):
        return 5

    def __iter__(self):
        np.random.shuffle(self.bins)
        for each in self.bins:
            np.random.shuffle(each)
            yield each[:8]


class Counting:
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 50

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(50).tolist())


class InMemory:
    def __init__(self):
        self.tensors = (X, Y)

    def __iter__(self):
        order = torch.randperm(50)
        self.tensors = [each[order] for each in self.tensors]
        return zip(*(each.split(10) for each in self.tensors), strict=True)


class Masking:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, samples):
        inputs, targets = default_collate(samples)
        return inputs * (torch.rand(inputs.shape, generator=self.generator) > 0.3), targets


class ReadingOn:
    """Each epoch takes five batches from a generator that lasts."""

    def __init__(self, is_lazy):
        self.source = None if is_lazy else self.batches()

    def batches(self):
        generator = np.random.default_rng(0)
        while True:
            yield X[rows := generator.integers(50, size=8)], Y[rows]

    def __iter__(self):
        self.source = self.source or self.batches()
        return (next(self.source) for _ in range(5))


SOURCES = {
    "a generator that outlasts the epochs": lambda: ReadingOn(is_lazy=False),
    "the same, made in the first": lambda: ReadingOn(is_lazy=True),
    "lists shuffled in place": lambda: DataLoader(TensorDataset(X, Y), batch_sampler=Buckets()),
    "a count of epochs": lambda: DataLoader(TensorDataset(X, Y), 10, sampler=Counting()),
    "tensors shuffled again and again": InMemory,
    "a collate function's generator": lambda: DataLoader(TensorDataset(X, Y), 10, collate_fn=Masking()),
    "the same, in a stream": lambda: DataLoader(TensorDataset(X, Y), 10, sampler=Counting(), collate_fn=Masking()),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_with_state_resumes_exactly_inside_an_epoch_and_at_its_end(name, log):
    assert_resumes(lambda out: small_run(data={"train": SOURCES[name]()}, out=out), breaks=(3, 5, 7, 10, 12), epochs=4)
    assert not any("unbroken" in line for line in log)


class Labelled(Dataset):
    def __init__(self):
        self.labels = Y.tolist()

    def __len__(self):
        return 50

    def __getitem__(self, row):
        return X[row], self.labels[row]


def reweighted():
    sampler = WeightedRandomSampler(torch.ones(50), 50)
    return DataLoader(TensorDataset(X, Y), 10, sampler=sampler), lambda r: sampler.weights[: 10 * r["run.epoch"]].mul_(
        0.1
    )


def relabelled_tensor():
    labels = Y.clone()
    return TensorDataset(X, labels), lambda r: labels[:: r["run.epoch"] + 1].copy_(
        labels[:: r["run.epoch"] + 1].roll(1)
    )


def relabelled_list():
    rows = Labelled()
    return rows, lambda r: setattr(r["data.train.self"].dataset, "labels", rows.labels[1:] + rows.labels[:1])


@pytest.mark.parametrize("job", [reweighted, relabelled_tensor, relabelled_list])
def test_what_a_hook_has_written_into_the_data_is_there_after_a_resume(job):
    def make(out):
        data, change = job()
        (run := small_run(data={"train": data}, out=out)).add_hook(change, "change")
        return run

    assert_resumes(make, epochs=4)


def test_an_optimizers_own_count_of_steps_goes_on():
    class Warming(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, 0.1)
            self.steps = 0

        def step(self):
            self.steps += 1
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.mul_(self.steps / 20)
            super().step()

    assert_resumes(lambda out: small_run(optimizer=Warming, out=out), epochs=4)


def test_a_parameter_group_that_a_hook_holds_is_still_the_optimizers():
    def make(out):
        group = (run := small_run(out=out)).registry["optimizer.self"].param_groups[0]
        run.add_hook(lambda r: group.update(weight_decay=r["run.step"] / 10), "decay", every="1 step")
        return run

    assert_resumes(make, epochs=4)


def test_a_replay_that_cannot_give_the_stream_its_history_back_is_refused(log):
    def played(network):
        buffer = list(torch.randn(8, 6))  # as a warm-up, which does not depend on the network
        while True:
            yield torch.stack(buffer[-8:]), Y[:8]
            buffer.append(network(buffer[-1]).detach().repeat(2))

    def fit(steps, **options):
        run = small_run(network := mlp(), data={"train": played(network)}, out="run", **options)
        return run.fit(steps=steps, resume=True)

    fit(12)
    saved = {path: path.read_bytes() for path in Path("run").rglob("*.safetensors")}
    with pytest.raises(UsageError, match='came out otherwise in the replay.*accept_changes = "data.train"'):
        fit(14)
    assert saved and {path: path.read_bytes() for path in saved} == saved
    log.clear()
    fit(14, accept_changes="data.train")
    assert sum("came out otherwise in the replay" in line for line in log) == 1


def test_a_loader_whose_augmentation_has_no_seed_resumes_at_its_next_samples():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 48

        def __getitem__(self, row):
            return torch.randn(6, generator=torch.Generator().manual_seed(secrets.randbits(32))), Y[row]

    seen = []
    for steps in (3, 6):
        loader = torch.utils.data.DataLoader(Noisy(), 8, sampler=list(range(48)))
        run = small_run(data={"train": loader}, out="run")
        run.add_hook(lambda r: seen.append(r["batch.targets"].clone()), "seen", every="1 step", phase="batch")
        run.fit(steps=steps, resume=True)
    assert torch.cat(seen).equal(Y[:48])


class Cycle:
    """Its attribute has the name of a hook's option."""

    def __init__(self):
        self.phase = 0

    def advance(self, registry):
        self.phase += 1
        registry["optimizer.lr"] = 0.1 / self.phase


@pytest.mark.parametrize(
    "holding",
    [
        lambda cycle: lambda registry: cycle.advance(registry),
        lambda cycle: lambda registry, held=cycle: held.advance(registry),
        lambda cycle: lambda registry, *, held=cycle: held.advance(registry),
        lambda cycle: cycle.advance,
    ],
    ids=["closure", "default", "keyword", "method"],
)
def test_an_object_that_a_function_hook_holds_goes_on_however_it_is_held(holding):
    def make(out):
        (run := small_run(out=out)).add_hook(holding(Cycle()), "cycle", every="1 step")
        return run

    assert_resumes(make, breaks=(7,), epochs=3)


def test_a_hooks_mask_that_each_start_draws_anew_is_the_first_ones():
    seeds = iter([0, 0, 1, 2, 3])

    def make(out):
        mask = torch.rand(9, 6, generator=torch.Generator().manual_seed(next(seeds))) < 0.5
        run = small_run(out=out)
        run.add_hook(lambda r: r["layers.0.weight"].data.mul_(mask), "prune", every="1 step")
        return run

    assert_resumes(make, breaks=(7,), epochs=3)


class Masked(torch.nn.Linear):
    def __init__(self, seed, is_buffer):
        super().__init__(6, 3)
        mask = (torch.rand(3, 6, generator=torch.Generator().manual_seed(seed)) < 0.5).float()
        if is_buffer:
            self.register_buffer("mask", mask, persistent=False)
        else:
            self.mask = mask

    def forward(self, inputs):
        return torch.nn.functional.linear(inputs, self.weight * self.mask, self.bias)


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_model_is_not_loaded_beside_another_mask_than_it_was_trained_with(is_buffer):
    small_run(trained := Masked(0, is_buffer), out="run").fit(epochs=1)
    torch.testing.assert_close(load_model("run", Masked(0, is_buffer)).predict(X).values, trained(X).softmax(1))
    with refused("layers.mask has other values", "make it a buffer"):
        load_model("run", Masked(1, is_buffer))


def test_an_iterator_that_each_epoch_makes_anew_costs_no_replay_of_earlier_epochs(log):
    class Anew:
        def __iter__(self):
            self.batches = zip(X.split(10), Y.split(10), strict=True)
            return self.batches

    assert_resumes(lambda out: small_run(data={"train": Anew()}, out=out), breaks=(12, 15), epochs=4)
    assert not any("reads on" in line for line in log)
