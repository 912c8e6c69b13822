import collections
import dataclasses
import types

import pytest
import torch
from support import assert_resumes, assert_same, blobs, mlp, refused, small_run
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler
from transformers import BatchEncoding

from trainer import BatchLoss
from trainer.core.containers import find_nested, move_to_device
from trainer.data.batching.batchers import batch_order
from trainer.data.batching.stream_batcher import StreamBatcher
from trainer.data.batching.streams import from_loader
from trainer.distributed.workers import Workers

X, Y = blobs()
ROWS = TensorDataset(X, Y)
Rows = dataclasses.make_dataclass("Rows", ["x", "y"], frozen=True)


class Slotted:
    __slots__ = ("me", "x")

    def __init__(self, x):
        self.x, self.me = x, self


class Moves:
    def __init__(self, x):
        self.x, self.stays = x, "cpu"

    def to(self, device):
        return Moves(self.x.to(device))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Rows(X, [Y, {"deep": (Y,)}]),
        lambda: collections.defaultdict(list, x=X),
        lambda: collections.UserDict(x=X),
        lambda: types.MappingProxyType({"x": X}),
        lambda: types.SimpleNamespace(x=X, name="text"),
        lambda: [Moves(X)],
        lambda: torch.max(X, 1),
    ],
)
def test_any_container_moves_and_stays_its_kind(make):
    moved = move_to_device(batch := make(), torch.device("meta"))
    assert type(moved) is type(batch) and all(tensor.is_cpu for tensor in find_nested(batch, torch.Tensor))
    assert [tensor.is_meta for tensor in find_nested(moved, torch.Tensor)] == [True] * len(
        list(find_nested(batch, torch.Tensor))
    )


def test_containers_with_rules_of_their_own():
    meta = torch.device("meta")
    packed = move_to_device(pack_sequence([X]), meta)
    assert packed.data.is_meta and packed.batch_sizes.is_cpu
    assert move_to_device(Slotted(X), meta).x.is_meta and move_to_device(BatchEncoding({"x": X}), meta)["x"].is_meta


def test_validation_weighs_each_kind_of_batch_by_its_rows():
    for batches in (
        [Rows(X[:45], Y[:45]), Rows(X[45:], Y[45:])],
        DataLoader(ROWS, 45, collate_fn=lambda s: Rows(*map(torch.stack, zip(*s, strict=True)))),
    ):
        loss = BatchLoss(lambda network, rows: functional.cross_entropy(network(rows.x), rows.y))
        got = small_run(network := mlp(), loss=loss, data={"train": batches, "validation": batches}).validate()
        assert got["scores.validation.loss"] == pytest.approx(functional.cross_entropy(network(X), Y).item())


def test_sequences_of_different_lengths_are_weighed_by_their_values():
    batches = [(torch.randn(4, steps, 6), torch.randn(4, steps, 3)) for steps in (1, 9)]
    got = small_run(network := mlp(), loss=nn.MSELoss(), data={"train": batches, "validation": batches}).validate()
    errors = torch.cat([(network(x) - y).flatten() for x, y in batches])
    assert got["scores.validation.loss"] == pytest.approx(errors.square().mean().item())


def test_an_ambiguous_count_is_not_guessed(log):
    batches = [{"nodes": X[:7], "edges": torch.ones(2, 11)}] * 2
    summary = small_run(loss=BatchLoss(lambda n, b: n(b["nodes"]).mean()), data={"train": batches}).fit(epochs=2)
    assert summary["run.samples"] == 4 and sum("they could be 2 or 7" in line for line in log) == 1


class Shards(IterableDataset):
    """It cannot be replayed: its order comes from a generator that lives on from epoch to epoch."""

    def __init__(self, reads):
        self.generator, self.order, self.reads = torch.Generator().manual_seed(1), [], reads

    def __iter__(self):
        self.order = self.order or torch.randperm(50, generator=self.generator).tolist()
        while self.order:
            self.reads.append(row := self.order.pop())
            yield X[row], Y[row]

    def state_dict(self):
        return {"order": self.order, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.order = state["order"]
        self.generator.set_state(state["generator"])


class Batches:
    at = 0

    def __iter__(self):
        while self.at < 50:
            self.at += 10
            yield X[self.at - 10 : self.at], Y[self.at - 10 : self.at]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("source", [lambda: Shards([]), Batches])
def test_a_source_with_a_state_dict_resumes_without_a_replay(source, accumulate, log):
    assert_resumes(lambda out: small_run(data={"train": source()}, out=out, accumulate=accumulate), (2, 5, 6), epochs=3)
    assert not any("replaying" in line for line in log)


class Yearly:
    """Its state is no position."""

    def __init__(self, is_told):
        self.epoch, self.is_told = 0, is_told

    def set_epoch(self, epoch):
        self.epoch = epoch if self.is_told else self.epoch

    def __iter__(self):
        self.epoch += not self.is_told
        return zip((X + self.epoch).split(10), Y.split(10), strict=True)

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


@pytest.mark.parametrize("is_told", [True, False])
def test_a_state_dict_that_is_no_position_is_replayed_from(is_told):
    assert_resumes(lambda out: small_run(data={"train": Yearly(is_told)}, out=out), (2, 5, 7), epochs=3)


def test_validation_leaves_a_shared_sources_epoch_alone():
    source = Yearly(True)
    small_run(data={"train": source, "validation": source}).fit(epochs=3)
    assert source.epoch == 2


def test_a_loader_with_a_generator_is_evaluated_whole_and_in_order():
    loader = DataLoader(ROWS, 16, True, drop_last=True, generator=torch.Generator())
    (run := small_run(data={"train": loader})).fit(epochs=1)
    assert (run.registry["run.batch_size"], run.registry["data.train.size"]) == (16, 50)
    assert torch.cat([batch.inputs for batch in run.registry["data.train.self"].batches(7)]).equal(X)


def test_format_1_finishes_its_epoch_in_the_order_that_it_began():
    stream = from_loader(DataLoader(ROWS, 10, True, generator=torch.Generator()))
    (batcher := StreamBatcher(stream, 10, 1, 7, Workers())).load_state_dict({})
    batcher.begin(1, 20)
    assert torch.cat([batcher.take()[0][0].inputs for _ in range(3)]).equal(X[batch_order(50, 7, 1)[20:]])


def test_a_stateful_source_is_not_read_again():
    small_run(data={"train": Shards([])}, out="run").fit(steps=3)
    small_run(data={"train": Shards(reads := [])}, out="run").fit(epochs=1, resume=True)
    assert len(reads) == 20


@pytest.mark.parametrize(
    "options",
    [
        lambda generator: {"shuffle": True, "generator": generator},
        lambda generator: {"sampler": WeightedRandomSampler([1] * 50, 50, generator=generator)},
    ],
)
def test_a_replay_is_announced_and_follows_the_users_generator(options, log):
    def make(out):
        loader = DataLoader(ROWS, 10, **options(torch.Generator().manual_seed(3)))
        return small_run(data={"train": loader, "validation": loader}, out=out)

    assert_resumes(make, epochs=3)
    assert any("replaying the epoch's first 2 batches" in line for line in log)


def test_a_loader_with_a_generator_can_still_be_split():
    loader = DataLoader(ROWS, 10, True, generator=torch.Generator())
    assert small_run(data={"train": loader, "validation": 0.2}).fit(epochs=1)["run.samples"] == 40


def test_a_further_fit_loses_no_batch_of_an_iterator():
    whole, parts = (small_run(data={"train": zip(X.split(10), Y.split(10), strict=True)}) for _ in range(2))
    whole.fit(steps=5), parts.fit(steps=2), parts.fit(steps=5)
    assert_same(whole, parts)


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        DataLoader(ROWS, 7),
        DataLoader(ROWS, 7, sampler=WeightedRandomSampler([1] * 50, 50)),
        list(zip(X.split(7), Y.split(7), strict=True)),
    ],
)
def test_a_last_batch_of_one_is_refused_only_where_a_batch_norm_would_starve(data):
    with refused("batch of one", "layers.1"):
        small_run(mlp(nn.BatchNorm1d(9)), data={"train": data}, batch_size=7).fit(epochs=1)
    assert small_run(mlp(nn.BatchNorm1d(9)), data={"train": data}, batch_size=7).fit(steps=3)["run.step"] == 3
    over_time = mlp(nn.Unflatten(1, (3, 3)), nn.BatchNorm1d(3), nn.Flatten())
    assert small_run(over_time, data={"train": data}, batch_size=7).fit(epochs=1)["run.step"] == 8
