"""Samplers and iterables that keep their place in attributes give the batches that a hand-written loop would get."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_same, blobs, mlp, refused, small_run
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from trainer import BatchLoss

X, Y = blobs()
ROWS = TensorDataset(X, Y)


class Cursor:
    def __init__(self):
        self.place = 0


class Balanced:
    """Takes two rows of each class in turn, and turns a class's rows round when it has used them all."""

    def __init__(self):
        self.rows = {label: np.flatnonzero(Y.numpy() == label) for label in np.unique(Y.numpy())}
        self.used = dict.fromkeys(self.rows, 0)

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(4):
            yield [int(self.next_of(label)) for label in self.rows for _ in range(2)]

    def next_of(self, label):
        if self.used[label] == len(self.rows[label]):
            self.used[label] = 0
            self.rows[label][:] = np.roll(self.rows[label], 3)
        self.used[label] += 1
        return self.rows[label][self.used[label] - 1]


class WithObjects(Balanced):
    def __init__(self):
        super().__init__()
        self.cursors = {label: Cursor() for label in self.rows}

    def next_of(self, label):
        self.cursors[label].place += 1
        return self.rows[label][self.cursors[label].place % len(self.rows[label])]


class WithASet(Balanced):
    def __init__(self):
        super().__init__()
        self.taken = set()

    def next_of(self, label):
        if self.taken.issuperset(self.rows[label].tolist()):
            self.taken.difference_update(self.rows[label].tolist())
        self.taken.add(row := min(set(self.rows[label].tolist()) - self.taken))
        return row


class WithIterators(Balanced):
    def __init__(self):
        super().__init__()
        self.cycles = {label: itertools.cycle(rows.tolist()) for label, rows in self.rows.items()}

    def next_of(self, label):
        return next(self.cycles[label])


class WithLateIterators(Balanced):
    def __init__(self):
        super().__init__()
        self.cycles = None

    def next_of(self, label):
        self.cycles = self.cycles or {label: itertools.cycle(rows.tolist()) for label, rows in self.rows.items()}
        return next(self.cycles[label])


REPEATABLE = [Balanced, WithObjects, WithASet, WithLateIterators]


def run_on(sampler, **options):
    return small_run(data={"train": DataLoader(ROWS, batch_sampler=sampler())}, engine="torch", **options)


def by_hand(sampler, epochs):
    network, loader = mlp(), DataLoader(ROWS, batch_sampler=sampler())
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad(), functional.cross_entropy(network(inputs), targets).backward(), optimizer.step()
    return network


@pytest.mark.parametrize("sampler", [*REPEATABLE, WithIterators])
def test_a_run_that_is_described_stopped_and_resumed_has_the_hand_written_loops_batches(sampler):
    (again := run_on(sampler)).describe()
    for steps in (3, 4, 10, 12, 20):
        again.fit(steps=steps)
        (resumed := run_on(sampler, out="run")).fit(steps=steps, resume=True)
    assert_same(again, by_hand(sampler, 5))
    assert_same(resumed, again)


@pytest.mark.parametrize("sampler", REPEATABLE)
def test_a_profile_a_replay_and_a_fork_leave_the_sampler_as_it_was(sampler):
    (run := run_on(sampler, out="run")).profile(steps=3)
    run.fit(steps=10)
    assert len(run.replay(first=6, last=7)) == 2
    run.fit(steps=20)
    assert_same(run, by_hand(sampler, 5))
    (fork := run_on(sampler, out="fork")).fit(steps=20, resume="run", at=6)
    assert_same(fork, run)


def test_scoring_the_training_set_leaves_its_sampler_as_it_was():
    (run := run_on(Balanced)).add_validation("train", every="3 steps")
    run.fit(epochs=5)
    assert_same(run, by_hand(Balanced, 5))


def test_what_would_use_up_an_iterator_inside_the_data_is_refused():
    run = run_on(WithIterators, out="run")
    for trial in (run.profile, run.find_lr):
        with refused("would use up an iterator that the training data is or holds"):
            trial()
    run.fit(steps=20)
    with refused("build the Trainer anew"):
        run_on(WithIterators, out="fork").fit(steps=20, resume="run", at=6)
    (fork := run_on(WithIterators, out="fork")).fit(steps=20, resume=True)
    assert_same(fork, by_hand(WithIterators, 5))


@pytest.mark.parametrize("sampler", [Balanced, WithObjects])
def test_a_validation_sampler_goes_on_from_pass_to_pass_across_a_resume(sampler):
    def make(out):
        return small_run(data={"train": (X, Y), "validation": DataLoader(ROWS, batch_sampler=sampler())}, out=out)

    whole = (run := make("whole")).fit(epochs=3)["scores.validation.loss"]
    make("run").fit(epochs=2)
    assert make("run").fit(epochs=3, resume=True)["scores.validation.loss"] == whole
    passes = sampler()
    third = [list(itertools.chain(*passes)) for _ in range(3)][-1]
    assert whole == pytest.approx(functional.cross_entropy(run.registry["network.self"](X[third]), Y[third]).item())


class ReadingOn:
    def __init__(self):
        self.batches = itertools.cycle(DataLoader(ROWS, 10))

    def __iter__(self):
        return itertools.islice(self.batches, 2)


class Prefetching:
    def __iter__(self):
        self.batches = iter(DataLoader(ROWS, 10))
        self.others = [iter(DataLoader(ROWS, 10))]
        yield from self.batches


def validated_on(validation, out):
    return small_run(data={"train": (X, Y), "validation": validation()}, out=out)


@pytest.mark.parametrize("validation", [ReadingOn, lambda: DataLoader(ROWS, batch_sampler=WithIterators())])
def test_validation_data_that_reads_on_in_an_iterator_refuses_the_resume(validation):
    validated_on(validation, "run").fit(epochs=2)
    with refused("the checkpoint lacks data.validation.part_"):
        validated_on(validation, "run").fit(epochs=3, resume=True)


def test_an_iterator_that_each_validation_pass_makes_anew_is_no_state():
    whole = validated_on(Prefetching, "whole").fit(epochs=3)["scores.validation.loss"]
    validated_on(Prefetching, "run").fit(epochs=2)
    assert validated_on(Prefetching, "run").fit(epochs=3, resume=True)["scores.validation.loss"] == whole


def test_batches_that_a_collate_function_makes_of_one_sample_are_weighed_by_their_rows():
    loader = DataLoader([(X[:45], Y[:45]), (X[45:], Y[45:])], collate_fn=lambda samples: samples[0])
    score = small_run(network := mlp(), data={"train": loader, "validation": loader}).validate()
    assert score["scores.validation.loss"] == pytest.approx(functional.cross_entropy(network(X), Y).item())


def test_a_loader_with_a_sampler_is_not_resumed_on_other_labels_or_other_rows():
    def fit(epochs, labels=Y, rows=range(30)):
        loader = DataLoader(TensorDataset(X, labels), 10, sampler=SubsetRandomSampler(list(rows)))
        return small_run(data={"train": loader}, out="run").fit(epochs=epochs, resume=True)

    fit(1)
    with refused("data.train has other values"):
        fit(2, labels=2 - Y)
    with refused("sampler.indices"):
        fit(2, rows=range(10, 40))
    assert fit(2)["run.epoch"] == 2


def test_a_sparse_tensor_among_arrays_is_refused_with_a_remedy():
    with refused("a sparse tensor cannot be cut into batches", "a list of one batch"):
        small_run(data={"train": (X.to_sparse(), Y)})


def test_a_batch_with_a_part_of_another_length_has_the_rows_of_the_batch_before_it():
    batches = [(torch.ones(6, 1), torch.full((6,), float(n)), np.arange(n) if n else []) for n in range(4)]
    loss = BatchLoss(lambda network, batch: 0 * network(batch[0]).sum() + batch[1].mean())
    summary = small_run(nn.Linear(1, 1), loss=loss, data={"train": batches, "validation": batches}).fit(epochs=1)
    assert [summary[key] for key in ("run.samples", "train.epoch_loss", "scores.validation.loss")] == [24, 1.5, 1.5]
