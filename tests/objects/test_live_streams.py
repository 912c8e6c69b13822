"""Streams whose batches depend on the network, on random numbers, or on how far they have been read."""

import itertools
import random

import numpy as np
import pytest
import torch
from support import assert_resumes, assert_same, blobs, mlp, refused, small_run, watch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainer import UsageError, hooks

X, Y = blobs()
BATCHES = list(zip(X.split(10), Y.split(10), strict=True))


class Rollouts(IterableDataset):
    """Each batch is labelled by the network as it is."""

    def __init__(self, network):
        self.network = network

    def __iter__(self):
        for inputs, _ in BATCHES:
            yield inputs, self.network(inputs).detach().roll(1, 1)


class SizedRollouts(Rollouts):
    def __len__(self):
        return 5


class Wrapped:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda network: Wrapped(Rollouts(network)),
        lambda network: DataLoader(Rollouts(network), None),
        lambda network: DataLoader(SizedRollouts(network), None),
    ],
)
def test_a_batch_is_drawn_after_the_update_and_the_hooks_before_it(make, accumulate):
    def shrink(network):
        with torch.no_grad():
            network[2].bias *= 0.5

    optimizer = torch.optim.SGD((network := mlp()).parameters(), 0.1)
    for _ in range(3):
        batches = iter(Rollouts(network))
        while step := list(itertools.islice(batches, accumulate)):
            optimizer.zero_grad()
            for inputs, targets in step:
                (nn.functional.mse_loss(network(inputs), targets) / len(step)).backward()
            optimizer.step()
            shrink(network)
    ours = mlp()
    options = {"data": {"train": make(ours)}, "accumulate": accumulate, "engine": "torch"}
    run = small_run(ours, lambda p: torch.optim.SGD(p, 0.1), nn.MSELoss(), **options)
    run.add_hook(lambda _: shrink(ours), "shrink", every="1 step")
    ends = watch(run, every="1 epoch")
    run.fit(epochs=3)
    assert ends == ([5, 10, 15] if accumulate == 1 else [3, 6, 9])
    assert_same(run, network)


def test_no_batch_is_drawn_that_is_not_trained_on():
    drawn = []
    small_run(data={"train": (drawn.append(i) or (X, Y) for i in itertools.count())}).fit(steps=4)
    assert drawn == [0, 1, 2, 3]


@pytest.mark.parametrize("length", [3, 5, 8, None])
def test_an_epoch_is_all_the_batches_whatever_the_length_says(length):
    source = type("Estimated", (Wrapped,), {"__len__": lambda _: length} if length else {})(BATCHES)
    run = small_run(data={"train": source})
    ends, norms = watch(run), watch(run, "grads.0.weight", reads="grads.0.weight")
    run.fit(epochs=2)
    expected = watch(listed := small_run(data={"train": BATCHES}), "grads.0.weight", reads="grads.0.weight")
    listed.fit(epochs=2)
    assert ends == [5, 10]
    torch.testing.assert_close(norms, expected, rtol=0, atol=0)


def from_torch(network):
    while True:
        rows = torch.randint(50, (8,))
        yield X[rows], Y[rows]


def from_python_and_numpy(network):
    while True:
        yield X[rows := random.sample(range(50), 8)] + np.random.rand(), Y[rows]


def from_its_own_generator(network):
    generator = np.random.default_rng(5)
    while True:
        yield X[rows := generator.integers(50, size=8)], Y[rows]


def in_a_cycle(network):
    return itertools.cycle(BATCHES)


def from_a_shuffled_loader(network):
    while True:
        yield from DataLoader(TensorDataset(X, Y), 10, shuffle=True)


def labelled_by_the_network(network):
    for inputs, _ in itertools.cycle(BATCHES):
        yield inputs, network(inputs).argmin(1)


def made_by_the_network(network):
    while True:
        outputs = network(torch.randn(8, 6)).detach()
        yield outputs.repeat(1, 2), outputs.softmax(1).roll(1, 1)


@pytest.mark.parametrize(
    "stream",
    [
        from_torch,
        from_python_and_numpy,
        from_its_own_generator,
        in_a_cycle,
        from_a_shuffled_loader,
        labelled_by_the_network,
        made_by_the_network,
    ],
)
def test_a_resumed_generator_draws_the_unbroken_runs_batches(stream, log):
    accepted = "data.train" if "network" in stream.__name__ else ()

    def make(out):
        return small_run(network := mlp(), data={"train": stream(network)}, out=out, accept_changes=accepted)

    assert_resumes(make, breaks=(1, 7, 13), steps=17)
    assert any("does not begin as it did" in line for line in log) == (stream is made_by_the_network)


class Feed:
    """Each epoch is the next four batches of an iterator."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return itertools.islice(self.batches, 4)


@pytest.mark.parametrize(("wrap", "stop"), [(iter, 3), (Feed, 3), (Feed, 4), (Feed, 6), (Feed, 8)])
def test_a_source_that_has_moved_on_by_itself_is_refused_or_loses_no_batch(wrap, stop, log):
    used = []

    def fit(source, steps, **options):
        run = small_run(data={"train": wrap(source)}, out="run", **options)
        run.add_hook(lambda r: used.append(r["batch.inputs"][0]), "used", every="1 step", phase="batch")
        run.fit(steps=steps, resume=True)

    def rows_from(first):
        return ((X[row : row + 10], Y[row : row + 10]) for row in range(first, 40))

    fit(rows_from(0), stop)
    with pytest.raises(UsageError, match='does not begin as it did.*accept_changes = "data.train"'):
        fit(rows_from(20), 14)
    assert len(used) == stop
    fit(rows_from(20), 14, accept_changes="data.train")
    rows = [int((row == X).all(1).nonzero()) for row in used]
    assert rows[:stop] == list(range(stop))
    assert rows[stop:] == list(range(20, 34 - stop))
    assert sum("may not be those of an unbroken run" in line for line in log) == 1


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_sources_own_generator_resumes_in_a_later_epoch(make):
    class Shuffled:
        def __init__(self):
            self.chance = make(1)

        def __iter__(self):
            self.chance.shuffle(order := list(range(5)))
            return (BATCHES[position] for position in order)

    assert_resumes(lambda out: small_run(data={"train": Shuffled()}, out=out), epochs=4)


def test_a_further_fit_reads_on_without_a_replay():
    drawn = []

    class Counted:
        def __iter__(self):
            return (drawn.append(position) or BATCHES[position] for position in range(5))

    run = small_run(data={"train": Counted()})
    run.fit(steps=2), run.fit(epochs=1)
    assert drawn == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("data", [itertools.cycle(BATCHES), BATCHES * 1000], ids=["endless", "long"])
def test_the_loss_of_an_epoch_that_does_not_end_is_a_recent_one(data, log):
    run = small_run(data={"train": data})
    summary = run.fit(steps=300)
    losses = run.registry["train.losses"]
    assert summary["train.epoch_loss"] == pytest.approx(losses[-30:].mean().item()) and losses.mean() > 5 * losses[-1]
    assert log[-1] == f"loss {summary['train.epoch_loss']:.5g}"


def test_what_a_stream_cannot_do_is_refused():
    for option in ("shuffle", "drop_last"):
        with refused(f"leave {option} out"):
            small_run(data={"train": BATCHES}, **{option: True})
        assert small_run(data={"train": BATCHES}, **{option: False}).fit(epochs=1)["run.step"] == 5
    (run := small_run(data={"train": Wrapped(BATCHES)})).add_hook(print, phase="gradients")
    with refused("last step", "__len__"):
        run.fit(epochs=1)
    (run := small_run(data={"train": itertools.cycle(BATCHES)})).add_hook(hooks.SWA())
    with refused("all one epoch", "100 steps"):
        run.fit(steps=10)


def test_a_stateful_source_that_depends_on_the_network_resumes_exactly():
    class Environment:
        def __init__(self, network):
            self.network, self.state, self.left = network, X[:10], 0

        def __iter__(self):
            self.left = self.left or 5
            while self.left:
                self.state, self.left = self.network(self.state).detach().repeat(1, 2) + X[:10], self.left - 1
                yield self.state, Y[:10]

        def state_dict(self):
            return {"state": self.state, "left": self.left}

        def load_state_dict(self, state):
            self.state, self.left = state["state"], state["left"]

    def make(out):
        return small_run(network := mlp(), data={"train": Environment(network)}, out=out)

    assert_resumes(make, breaks=(2, 5, 6, 10), epochs=3)
    (saving := make("saving")).add_hook(hooks.Checkpoint(), every="1 step")
    saving.fit(epochs=3), (plain := make(None)).fit(epochs=3)
    assert_same(saving, plain)
