"""Samplers and iterables that keep their place in attributes give the batches that a hand-written loop would get."""

import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from support import assert_same, blobs, mlp, refused, small_run
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

from trainer import BatchLoss, Hook
from trainer.storage.attribute_snapshots import AttributeSnapshot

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


def test_describe_takes_no_batch_from_an_iterator():
    batches = iter(list(zip(X.split(10), Y.split(10), strict=True)))
    small_run(data={"train": batches}).describe()
    assert next(batches)[0].equal(X[:10])


def test_describe_takes_a_loss_whose_training_batches_do_not_fit_its_evaluation():
    def loss(network, batch):
        inputs, targets = batch[0] if network.training else batch
        return functional.cross_entropy(network(inputs), targets)

    assert small_run(loss=BatchLoss(loss), data={"train": [((X, Y), X)]}, engine="torch").describe().layers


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


@pytest.mark.parametrize("trial", ["profile", "replay"])
def test_what_a_function_hook_changes_in_a_trial_is_taken_back(trial):
    def trained(tries):
        run = small_run(network := mlp(), out=f"run_{tries}")
        average, sums = copy.deepcopy(network), [torch.zeros_like(each) for each in network.parameters()]
        scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters(), 0.1), 3)

        def follow(registry):
            for mean, total, weight in zip(average.parameters(), sums, network.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.1), total.add_(weight.data)
            scheduler.optimizer.step(), scheduler.step()

        run.add_hook(follow, every="1 step")
        run.fit(steps=6)
        if tries:
            run.profile(steps=3) if trial == "profile" else run.replay(first=2, last=3)
        run.fit(steps=10)
        return average.state_dict(), sums, scheduler.last_epoch

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


class Resampling(Dataset):
    """Draws other targets for each epoch, from NumPy's global generator and from its own."""

    def __init__(self):
        self.chance, self.targets, self.level = np.random.default_rng(0), Y.tolist(), 0

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] * (1 + self.level), self.targets[row]

    def resample(self):
        self.targets = ((np.random.randint(3, size=len(X)) + self.chance.integers(3, size=len(X))) % 3).tolist()
        self.level += 1


class ResamplingByItself(Resampling):
    def set_epoch(self, epoch):
        self.resample()


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: DataLoader(rows, 10, sampler=range(len(X)))])
def test_set_epoch_has_its_effect_once_however_often_the_epoch_is_resumed(wrap):
    def make(out=None):
        return small_run(data={"train": wrap(rows := ResamplingByItself())}, out=out), rows

    (whole, _), (again, _) = make(), make()
    whole.fit(steps=18)
    for steps in (2, 5, 7, 8, 18):
        again.fit(steps=steps)
        resumed, rows = make("run")
        resumed.fit(steps=steps, resume=True)
    assert rows.level == 4
    assert_same(resumed, whole)
    assert_same(again, whole)


def test_a_hook_that_holds_the_data_set_and_a_layers_tensor_can_be_replayed_and_profiled():
    class Scaling(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(3)

        def forward(self, x):
            return x * self.scale

    class Holding(Hook):
        every = "epoch start"

        def __init__(self, rows, scale):
            self.rows, self.scale = rows, scale

        def invoke(self, registry):
            self.rows.resample()
            self.scale.mul_(1.1)

    def make(out):
        network = nn.Sequential(mlp(), scaling := Scaling())
        (run := small_run(network, data={"train": (rows := Resampling())}, out=out)).add_hook(
            Holding(rows, scaling.scale)
        )
        return run

    (whole := make("whole")).fit(steps=18)
    (run := make("run")).profile(steps=8)
    run.fit(steps=13)
    assert len(run.replay(first=2, last=12)) == 11
    run.fit(steps=18)
    assert_same(run, whole)


@pytest.mark.parametrize("changes", [False, True])
def test_a_profile_leaves_a_dict_whose_copy_shares_its_items_as_it_was(changes):
    seen = scipy.sparse.dok_matrix((9, 9))
    seen[1, 2] = 3

    def note(registry):
        seen[0, 0] = seen[1, 2] if changes else 0

    (run := small_run()).add_hook(note, every="1 step")
    run.profile(steps=3)
    assert dict(seen.items()) == {(1, 2): 3}


class Shuffling:
    """Its inputs count as large in these tests, and its targets as small."""

    def __init__(self, in_place=False):
        self.inputs, self.targets, self.in_place = X.repeat(1, 50).numpy(), Y.numpy().copy(), in_place

    def __iter__(self):
        order = np.random.permutation(len(X))
        if self.in_place:
            self.inputs[:], self.targets[:] = self.inputs[order], self.targets[order]
        else:
            self.inputs, self.targets = self.inputs[order], self.targets[order]
        return zip(torch.tensor(self.inputs[:, :6]).split(10), torch.tensor(self.targets).split(10), strict=True)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr("trainer.storage.attribute_slots._MODEST_BYTES", 4096)
    monkeypatch.setattr("trainer.storage.attribute_slots._MODEST_ITEMS", 1000)
    monkeypatch.setattr(AttributeSnapshot.__init__, "__defaults__", (4096, None, False))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_large_array_and_a_small_one_that_are_shuffled_together_resume_together(in_place, small_limits):
    (whole := small_run(data={"train": Shuffling(in_place)})).fit(steps=18)
    for steps in (5, 7, 10, 18):
        (resumed := small_run(data={"train": Shuffling(in_place)}, out="run")).fit(steps=steps, resume=True)
    assert_same(resumed, whole)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_trial_leaves_the_rows_of_such_arrays_together(in_place, small_limits):
    (run := small_run(data={"train": (source := Shuffling(in_place))})).describe()
    run.profile(steps=3)
    rows = [int((torch.tensor(row[:6]) == X).all(1).nonzero()) for row in source.inputs]
    assert Y[rows].tolist() == source.targets.tolist()
    assert (rows == list(range(len(X)))) != in_place


def test_a_list_that_has_changed_and_is_too_long_to_save_refuses_the_resume(small_limits):
    class Turning:
        def __init__(self):
            self.order = list(range(2000))

        def __iter__(self):
            self.order.append(self.order.pop(0))
            yield X[self.order[:10]], Y[self.order[:10]]

    small_run(data={"train": Turning()}, out="run").fit(epochs=2)
    with refused("lacks data.train.order"):
        small_run(data={"train": Turning()}, out="run").fit(epochs=3, resume=True)


def test_batches_that_a_collate_function_makes_of_one_sample_are_weighed_by_their_rows():
    loader = DataLoader([(X[:45], Y[:45]), (X[45:], Y[45:])], collate_fn=lambda samples: samples[0])
    score = small_run(network := mlp(), data={"train": loader, "validation": loader}).validate()
    assert score["scores.validation.loss"] == pytest.approx(functional.cross_entropy(network(X), Y).item())


class Curriculum(Dataset):
    def __init__(self):
        self.counter, self.is_easy = 0, True

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.counter += 1
        if self.is_easy and self.counter == 25:
            self.counter, self.is_easy = 0, False
        return X[row] * (1 if self.is_easy else self.counter / 50), Y[row]


def test_a_data_set_that_counts_its_samples_goes_on_counting_after_trials_and_resumes():
    (whole := small_run(data={"train": Curriculum()})).fit(steps=12)
    (tried := small_run(data={"train": Curriculum()})).describe()
    tried.profile(steps=3), tried.fit(steps=12)
    for steps in (2, 4, 12):
        (resumed := small_run(data={"train": (rows := Curriculum())}, out="run")).fit(steps=steps, resume=True)
    assert rows.counter == 120 - 25
    assert_same(resumed, whole)
    assert_same(tried, whole)


def test_a_data_set_that_keeps_one_shard_in_memory_does_not_resume_the_number_of_that_shard():
    class Sharded(Dataset):
        def __init__(self):
            self.number, self.shard = -1, None

        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            if self.number != row // 25:
                self.number, self.shard = row // 25, X.split(25)[row // 25]
            return self.shard[row % 25], Y[row]

    (whole := small_run(data={"train": Sharded()}, shuffle=False)).fit(steps=8)
    for steps in (4, 8):
        (resumed := small_run(data={"train": Sharded()}, shuffle=False, out="run")).fit(steps=steps, resume=True)
    assert_same(resumed, whole)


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


def test_trials_do_not_change_a_list_of_batches_that_the_loss_scales_in_place():
    def scaling(network, batch):
        return functional.cross_entropy(network(batch[0].div_(4)), batch[1]).view(1, 1)

    data = {name: list(zip(X.clone().split(10), Y.split(10), strict=True)) for name in ("train", "validation")}
    run = small_run(network := mlp(), loss=BatchLoss(scaling), data=data)
    run.describe(), run.profile(steps=3), run.find_lr(steps=10)
    assert torch.cat([inputs for inputs, _ in data["train"]]).equal(X)
    score = run.fit(epochs=1)["scores.validation.loss"]
    assert score == pytest.approx(functional.cross_entropy(network(X / 4), Y).item())


class Lines(Dataset):
    """Gives the next line of a file, whichever row it is asked for."""

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return len(X)

    def __getitem__(self, _):
        if not (line := self.file.readline()):
            self.file.seek(0)
            line = self.file.readline()
        return X[int(line)], Y[int(line)]


def test_a_data_set_that_reads_on_in_a_file_keeps_its_place_through_trials_and_resumes():
    Path("rows.txt").write_text("".join(f"{row}\n" for row in range(len(X))))
    (whole := small_run(data={"train": (X, Y)}, shuffle=False, engine="torch")).fit(steps=8)
    with open("rows.txt") as file:
        (tried := small_run(data={"train": Lines(file)}, engine="torch", out="tried")).describe()
        tried.profile(steps=3), tried.fit(steps=8)
    for steps in (3, 8):
        with open("rows.txt") as file:
            (resumed := small_run(data={"train": Lines(file)}, engine="torch", out="run")).fit(steps=steps, resume=True)
    assert_same(tried, whole)
    assert_same(resumed, whole)


def test_a_sparse_tensor_among_arrays_is_refused_with_a_remedy():
    with refused("a sparse tensor cannot be cut into batches", "a list of one batch"):
        small_run(data={"train": (X.to_sparse(), Y)})
