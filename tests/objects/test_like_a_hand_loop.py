"""A table of ordinary PyTorch objects, each trained by us and by a hand-written loop, to equal weights."""

import collections
import dataclasses
import gc
import multiprocessing
import types
import weakref
from collections.abc import Callable

import numpy as np
import pytest
import torch
from support import assert_same, blobs, mlp, small_run
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence
from torch.optim import SGD
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset
from transformers import BatchEncoding
from transformers.modeling_outputs import SequenceClassifierOutput

from trainer import BatchLoss, Trainer

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X, Y = blobs(22)
ROWS = TensorDataset(X, Y)
PAIRS = list(zip(X.split(8), Y.split(8), strict=True))
ce = functional.cross_entropy


def clip(network, limit):
    gradients = [p.grad for p in network.parameters()]
    scale = (limit / (nn.utils.get_total_norm([g.to_dense() for g in gradients]) + 1e-6)).clamp(max=1)
    for parameter in network.parameters():
        parameter.grad = (parameter.grad.coalesce() if parameter.grad.is_sparse else parameter.grad) * scale


@dataclasses.dataclass
class Case:
    """Functions make the objects, so that each side has its own. `hand` is the hand loop's loss of a batch."""

    network: Callable = lambda: mlp(nn.BatchNorm1d(9), nn.Tanh())
    optimizer: Callable = lambda parameters: SGD(parameters, 0.1, 0.9)
    batches: Callable = lambda: PAIRS
    loss: Callable = nn.CrossEntropyLoss
    hand: Callable = lambda network, batch: ce(network(batch[0]), batch[1])
    step: Callable = lambda optimizer, closure: (closure(), optimizer.step())
    set_epoch: Callable = lambda batches, epoch: None
    rows: int = 22
    clips: bool = False


def by_hand(case):
    torch.manual_seed(0)
    network, batches = case.network(), case.batches()
    optimizer = case.optimizer(network.parameters())
    for epoch in range(3):
        case.set_epoch(batches, epoch)
        for batch in batches:

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := case.hand(network, batch)).backward()
                if case.clips:
                    next(network.parameters()).grad *= 2
                    clip(network, 0.25)
                return loss

            case.step(optimizer, closure)
    return network


def whole(function, batches, **more):
    return Case(batches=batches, loss=lambda: BatchLoss(function), hand=function, **more)


def strictly(kind, x, y):
    def loss(network, batch):
        assert type(batch) is kind
        return ce(network(x(batch)), y(batch))

    return loss


Pair = collections.namedtuple("Pair", "x y")
Backwards = collections.namedtuple("Backwards", "label image")
Frozen = dataclasses.make_dataclass("Frozen", ["x", "y"], frozen=True, slots=True)
Outputs = collections.namedtuple("Outputs", "extra logits")


def module(forward, *layers):
    """A network whose forward is a plain function."""
    return lambda: type("Net", (nn.ModuleList,), {"forward": forward})([make() for make in layers or [mlp]])


def held_in(kind, make):
    by_key = issubclass(kind, collections.abc.Mapping)
    x, y = ((lambda batch, k=k: batch[k] if by_key else getattr(batch, k)) for k in "xy")
    return whole(strictly(kind, x, y), lambda: [make(a, b) for a, b in PAIRS])


def ragged(samples):
    return [x.expand(1 + i % 3, 6) for i, (x, _) in enumerate(samples)], torch.stack([y for _, y in samples])


def packed(samples):
    sequences, labels = ragged(samples)
    return pack_sequence(sequences, enforce_sorted=False), labels


class Zeroed(DataLoader):
    def __iter__(self):
        return ((x * (x > 0), y) for x, y in super().__iter__())


class Seasonal(TensorDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        return X[row] + self.epoch, Y[row]


class Counting(TensorDataset):
    """Its worker remembers the epochs before, if it persists."""

    calls = shift = 0

    def __getitem__(self, row):
        self.calls += 1
        return X[row] + self.calls / 100 + self.shift, Y[row]


def shift(_):
    data.get_worker_info().dataset.shift = 1


class Ignores(SGD):
    def step(self, closure=None):
        super().step()


class TakesNone(SGD):
    def step(self):
        super().step()


class CallsFirst(SGD):
    @torch.no_grad()
    def step(self, *, closure=None):
        if closure:
            with torch.enable_grad():
                closure()
        super().step()


class Sharp(SGD):
    """Reads the gradients, moves a very little, and only then calls its closure."""

    def step(self, closure):
        moves = {p: 1e-4 * p.grad for p in self.param_groups[0]["params"]}
        for parameter, move in moves.items():
            parameter.data += move
        closure()
        for parameter, move in moves.items():
            parameter.data -= move
        super().step()


class Clears(SGD):
    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.data.zero_()
        closure()
        super().step()


class Edits(SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad -= parameter.grad.mean()
            parameter.data *= 0.99
        return super().step(closure)


class Centres(CallsFirst):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad -= parameter.grad.mean()
        return super().step(closure=closure)


class TakesRate(SGD):
    def step(self, lr=None):
        self.param_groups[0]["lr"] = lr or 0.05
        super().step()


class Remembers(SGD):
    cleared = 0

    def zero_grad(self):
        self.cleared += 1
        super().zero_grad()

    def step(self):
        self.param_groups[0]["lr"] = 0.1 / self.cleared
        super().step()


def stepping(kind, step=Case.step, **more):
    return Case(optimizer=lambda parameters: kind(parameters, 0.1), step=step, clips=True, **more)


def after_backward(optimizer, closure):
    closure(), optimizer.step(closure)


def normed(wrap):
    return Case(network=lambda: nn.Sequential(wrap(nn.Linear(6, 5)), nn.Tanh(), nn.Linear(5, 3)))


def two_heads(outputs, y):
    return ce(outputs.logits, y) + ce(outputs.extra, y)


CASES = {
    "a named tuple": held_in(Pair, Pair),
    "a frozen dataclass": held_in(Frozen, Frozen),
    "a namespace": held_in(types.SimpleNamespace, lambda x, y: types.SimpleNamespace(x=x, y=y)),
    "an ordered dict": held_in(collections.OrderedDict, lambda x, y: collections.OrderedDict(x=x, y=y)),
    "a tokenizer's output": held_in(BatchEncoding, lambda x, y: BatchEncoding({"x": x, "y": y})),
    "texts beside tensors": whole(
        lambda network, batch: ce(network(batch["x"]), batch["y"]) + len(batch["ids"][0]),
        lambda: [{"x": x, "y": y, "ids": np.array(["a"] * len(x))} for x, y in PAIRS],
    ),
    "a dataclass with a plain loss": Case(
        batches=lambda: [Frozen(*pair) for pair in PAIRS], hand=lambda network, batch: ce(network(batch.x), batch.y)
    ),
    "a label that comes first": Case(
        batches=lambda: [Backwards(y, x) for x, y in PAIRS], hand=lambda n, batch: ce(n(batch.image), batch.label)
    ),
    "a y that is an input": Case(
        network=module(lambda self, x, y: self[0](x * y)),
        batches=lambda: [collections.namedtuple("Point", "x y z")(x, x.flip(1), y) for x, y in PAIRS],
        hand=lambda network, batch: ce(network(batch.x, batch.y), batch.z),
    ),
    "as many rows as inputs": Case(
        network=module(lambda self, text, offsets=None: self[0](text, offsets), lambda: nn.EmbeddingBag(9, 3)),
        batches=lambda: [(torch.arange(7), torch.tensor([0, 3]), Y[:2])],
        hand=lambda network, batch: ce(network(*batch[:2]), batch[2]),
        rows=2,
    ),
    "reversed arrays": Case(
        batches=lambda: [(x.numpy()[::-1], y.numpy()[::-1]) for x, y in PAIRS],
        hand=lambda network, batch: ce(network(torch.tensor(batch[0].copy())), torch.tensor(batch[1].copy())),
    ),
    "an input by name": Case(
        network=module(lambda self, image=None, text=None: self[0](text)),
        batches=lambda: [{"text": x, "labels": y} for x, y in PAIRS],
        hand=lambda network, batch: ce(network(text=batch["text"]), batch["labels"]),
    ),
    "an input by position": Case(
        batches=lambda: [{"text": x, "labels": y} for x, y in PAIRS],
        hand=lambda network, batch: ce(network(batch["text"]), batch["labels"]),
    ),
    "a dict as the one argument": Case(
        network=module(lambda self, features: self[0](features["a"] * features["b"])),
        batches=lambda: [({"a": x, "b": x.flip(1)}, y) for x, y in PAIRS],
    ),
    "a list of samples": Case(
        network=module(lambda self, items, extra=None: self[0](torch.stack([each.mean(0) for each in items]))),
        batches=lambda: DataLoader(ROWS, 10, collate_fn=ragged),
    ),
    "a packed sequence": Case(
        network=module(lambda self, steps: self[0](steps)[1][0], lambda: nn.GRU(6, 3)),
        batches=lambda: DataLoader(ROWS, 8, collate_fn=packed),
    ),
    "time first": Case(
        network=module(lambda self, steps: self[0](steps).mean(0)),
        batches=lambda: DataLoader(
            ROWS, 8, collate_fn=lambda s: (torch.stack([x.expand(3, 6) for x, _ in s], 1), ragged(s)[1])
        ),
    ),
    "a collate function that drops samples": Case(
        batches=lambda: DataLoader(ROWS, 8, collate_fn=lambda samples: data.default_collate(samples[1:]))
    ),
    "a loader's own iteration": Case(batches=lambda: Zeroed(ROWS, 8)),
    "a loader's own generator": Case(
        batches=lambda: DataLoader(ROWS, 8, True, generator=torch.Generator().manual_seed(4))
    ),
    "a sampler of some rows": Case(
        batches=lambda: DataLoader(ROWS, 8, sampler=data.SequentialSampler(range(12))), rows=12
    ),
    "a sampler inside a batch sampler": Case(
        batches=lambda: DataLoader(
            ROWS, batch_sampler=data.BatchSampler(data.DistributedSampler(ROWS, 1, 0), 8, False)
        ),
        set_epoch=lambda loader, epoch: loader.batch_sampler.sampler.set_epoch(epoch),
    ),
    "a data set that follows the epoch": Case(
        batches=lambda: DataLoader(Seasonal(X, Y), 8), set_epoch=lambda loader, epoch: loader.dataset.set_epoch(epoch)
    ),
    "a worker's start": Case(batches=lambda: DataLoader(Counting(X, Y), 8, num_workers=1, worker_init_fn=shift)),
    "persistent workers": Case(batches=lambda: DataLoader(Counting(X, Y), 8, num_workers=1, persistent_workers=True)),
    "a step that ignores its closure": stepping(Ignores),
    "a step that takes no closure": stepping(TakesNone),
    "a step that starts with its closure": stepping(CallsFirst),
    "a step that reads the gradients first": stepping(Sharp, after_backward),
    "a step that clears the gradients": stepping(Clears, after_backward),
    "a step that edits, and passes its closure to torch": stepping(Edits),
    "a step that edits, and passes its closure to another's": stepping(Centres),
    "a step that takes a setting": stepping(TakesRate),
    "an own zero_grad": stepping(Remembers),
    "a line search": stepping(
        lambda p, lr: torch.optim.LBFGS(p, lr, 3), lambda optimizer, closure: optimizer.step(closure)
    ),
    "sparse gradients": stepping(
        SGD, network=lambda: nn.Embedding(3, 3, sparse=True), batches=lambda: [(y.flip(0), y) for _, y in PAIRS]
    ),
    "two heads": Case(
        network=module(lambda self, x: Outputs(self[0](x), self[1](x)), mlp, lambda: nn.Linear(6, 3)),
        loss=lambda: two_heads,
        hand=lambda network, batch: two_heads(network(batch[0]), batch[1]),
    ),
    "logits that are not first": Case(
        network=module(lambda self, x: {"hidden": x, "logits": self[0](x)}),
        hand=lambda network, batch: ce(network(batch[0])["logits"], batch[1]),
    ),
    "a loss that takes only the logits": Case(
        network=module(lambda self, x: SequenceClassifierOutput(logits=self[0](x))),
        loss=lambda: lambda logits, y: ce(logits, y),
        hand=lambda network, batch: ce(network(batch[0]).logits, batch[1]),
    ),
    "weight norm": normed(parametrizations.weight_norm),
    "the older weight norm": normed(nn.utils.weight_norm),
    "spectral norm": normed(parametrizations.spectral_norm),
    "the older spectral norm": normed(nn.utils.spectral_norm),
}


def test_a_dropped_run_frees_its_data_without_the_collector(engine):
    small_run(engine=engine).fit(epochs=1)  # a process's first run is freed only by the collector
    inputs, network = X.clone(), mlp()
    storage = weakref.ref(inputs.untyped_storage())
    run = Trainer(network, SGD(network.parameters(), 0.1), nn.CrossEntropyLoss(), {"train": (inputs, Y)}, engine=engine)
    gc.disable()
    try:
        run.fit(epochs=1)
        del run, inputs
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("sampler", [None, range(8)], ids=["our loader", "theirs"])
def test_persistent_workers_end_when_their_run_is_collected(sampler):
    before, network = set(multiprocessing.active_children()), mlp()
    batches = {"train": DataLoader(Counting(X, Y), 4, sampler=sampler, num_workers=1, persistent_workers=True)}
    run = Trainer(network, SGD(network.parameters(), 0.1), nn.CrossEntropyLoss(), batches)
    run.fit(epochs=2)
    assert (workers := set(multiprocessing.active_children()) - before)
    del run, batches
    gc.collect()
    assert {each.exitcode for each in workers} == {0}


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("name", CASES)
def test_we_train_as_a_hand_loop_does(name, engine):
    case = CASES[name]
    torch.manual_seed(0)
    network, clipping = case.network(), {"clip_norm": 0.25} if case.clips else {}
    run = Trainer(
        network, case.optimizer(network.parameters()), case.loss(), {"train": case.batches()}, engine=engine, **clipping
    )
    if case.clips:
        run.add_hook(lambda _: next(network.parameters()).grad.mul_(2), "double", every="1 step", phase="gradients")
    assert run.fit(epochs=3)["run.samples"] == 3 * case.rows
    if name == "sparse gradients":  # its norm is summed in another order
        torch.testing.assert_close(network.weight, by_hand(case).weight)
    elif engine == "torch":
        assert_same(network, by_hand(case))
    elif name != "a line search":  # in which one rounding changes everything, in torch too
        torch.testing.assert_close(network.state_dict(), by_hand(case).state_dict())
