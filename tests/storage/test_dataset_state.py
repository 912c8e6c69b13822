"""What a data set changes in itself goes on through trials and resumes as in an unbroken run."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same, blobs, mlp, refused, small_run
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from trainer import Hook
from trainer.storage.attribute_snapshots import AttributeSnapshot

X, Y = blobs()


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
@pytest.mark.parametrize("has_room", [False, True])
def test_a_trial_takes_back_a_shuffle_or_else_leaves_the_rows_together(
    in_place, has_room, small_limits, monkeypatch, log
):
    if not has_room:
        monkeypatch.setattr("trainer.storage.attribute_snapshots._spare_bytes", lambda: 4096)
    run = small_run(data={"train": (source := Shuffling(in_place))})
    before = source.inputs.copy()
    run.describe(), run.profile(steps=3)
    rows = [int((torch.tensor(row[:6]) == X).all(1).nonzero()) for row in source.inputs]
    assert Y[rows].tolist() == source.targets.tolist()
    is_changed = in_place and not has_room
    assert np.array_equal(source.inputs, before) != is_changed
    assert any("too large to put back" in line for line in log) == is_changed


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


class Cache(dict):
    pass


class Clips(Dataset):
    """It adds noise to a row either before or after it caches that."""

    def __init__(self, cache, keeps_noise):
        self.cache, self.keeps_noise = cache, keeps_noise

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        noise = torch.randn(6)
        if torch.rand(()) < 0.3 or row not in self.cache:
            self.cache[row] = X[row] + self.keeps_noise * noise
        return self.cache[row] + (not self.keeps_noise) * noise, Y[row]


@pytest.mark.parametrize("cache", [dict, Cache])
@pytest.mark.parametrize("keeps_noise", [False, True])
def test_a_cache_is_state_only_if_it_changes_the_samples(cache, keeps_noise):
    def make(out=None):
        return small_run(data={"train": Subset(clips := Clips(cache(), keeps_noise), range(40))}, out=out), clips

    (whole := make()[0]).fit(steps=12)
    (tried := make()[0]).describe()
    tried.profile(steps=3), tried.find_lr(steps=10), tried.fit(steps=12)
    make("run")[0].fit(steps=6)
    resumed, clips = make("run")
    resumed.fit(steps=7, resume=True)
    assert (len(clips.cache) == 40) == keeps_noise
    resumed.fit(steps=12)
    assert_same(resumed, whole)
    assert_same(tried, whole)


def test_a_data_sets_list_that_is_too_long_to_save_is_named_at_the_first_checkpoint(small_limits, log):
    class Negatives(TensorDataset):
        def set_epoch(self, epoch):
            self.triples = [[epoch, row, row] for row in range(400)]

    small_run(data={"train": Negatives(X, Y)}, out="run").fit(epochs=2)
    assert sum("checkpoints leave out data.train.triples" in line for line in log) == 1


class ShuffledInPlace(Dataset):
    def __init__(self):
        self.labels = np.arange(300)
        self.inputs = self.labels[:, None] * np.ones(1000, np.float32)  # It is too large for a probe's copy.

    def __len__(self):
        return 300

    def __getitem__(self, row):
        return self.inputs[row, :6] / 300, self.labels[row] % 3

    def set_epoch(self, epoch):
        order = np.random.permutation(300)
        self.inputs[:], self.labels[:] = self.inputs[order], self.labels[order]


def test_reading_samples_for_a_checkpoint_leaves_the_rows_that_set_epoch_shuffles_together():
    (plain := small_run(data={"train": ShuffledInPlace()})).fit(steps=40)
    for steps in (7, 40):
        (run := small_run(data={"train": (rows := ShuffledInPlace())}, out="run")).fit(steps=steps, resume=True)
        assert np.array_equal(rows.inputs[:, 0], rows.labels)
    assert_same(run, plain)


def test_records_that_were_edited_in_a_list_too_long_to_save_refuse_the_resume(small_limits):
    class Relabelling:
        def __init__(self):
            self.records = [{"row": row % 50, "label": 0} for row in range(2000)]

        def __iter__(self):
            for record in self.records:
                record["label"] = (record["label"] + 1) % 3
            yield X[:10], torch.tensor([each["label"] for each in self.records[:10]])

    small_run(data={"train": Relabelling()}, out="run").fit(epochs=2)
    with refused("lacks data.train.records"):
        small_run(data={"train": Relabelling()}, out="run").fit(epochs=3, resume=True)


def test_what_each_epoch_draws_and_no_checkpoint_can_hold_is_made_again_by_a_resume_within_it():
    class Scaled:
        def __init__(self):
            self.choices = None

        def __iter__(self):
            self.choices = np.random.choice([{"scale": 1.0}, {"scale": 2.0}], 5)
            return (
                (x * self.choices[n]["scale"], y) for n, (x, y) in enumerate(zip(X.split(10), Y.split(10), strict=True))
            )

    (whole := small_run(data={"train": Scaled()})).fit(steps=14)
    for steps in (2, 7, 14):
        (resumed := small_run(data={"train": Scaled()}, out="run")).fit(steps=steps, resume=True)
    assert_same(resumed, whole)
