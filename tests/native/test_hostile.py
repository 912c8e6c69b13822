"""Forward passes that a recording could get wrong. Each is replayed rightly, or left to torch with the reason."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import os
import random
import time
import types
import warnings

import numpy as np
import pytest
import torch
from forwards import Net, natively
from support import small_run, weights
from torch import nn
from torch.nn import functional as F

from trainer import BatchLoss, Trainer
from trainer.native.tensors import UnsupportedError
from trainer.ops import accelerate

SCALE = 1.0
SEEN = []
SETTINGS = types.SimpleNamespace(scale=1.0)
TENSOR = torch.ones(4)


@dataclasses.dataclass
class Settings:
    scale: float = 1.0

    @property
    def doubled(self):
        return 2 * self.scale


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 1.0


class ByClass(Net):
    scale = 1.0

    def times(self, x):
        return x * self.scale


def counting(m, x):
    m.count += 1
    return m.a(x) * m.count


def counting_in_a_buffer(m, x):
    m.steps += 1
    return m.a(x) * m.steps


def counting_in_a_global(m, x):
    global SCALE
    SCALE += 1
    return m.a(x) * SCALE


def counting_in_a_class(m, x):
    type(m).scale += 1
    return m.times(m.a(x))


def counting_in_a_cell():
    count = 0

    def forward(m, x):
        nonlocal count
        count += 1
        return m.a(x) * count

    return forward


def counting_in_a_default(m, x, counts=[0]):  # noqa: B006
    counts[0] += 1
    return m.a(x) * counts[0]


def keeping(m, x):
    m.hidden = m.a(x).detach()
    return m.a(x)


def noting(m, x):
    m.items.append(len(x))
    return m.a(x) * len(m.items)


def averaging(m, x):
    m.ones.lerp_(x[0], 0.1)
    return m.a(x) * m.ones


def clipping(m, x):
    m.a.weight.data.clamp_(-0.1, 0.1)
    return m.a(x)


def without_gradients(m, x):
    with torch.no_grad():
        gate = m.a(x).sigmoid()
    return m.a(x) * gate


def swallowing(m, x):
    try:
        return m.a(x).cumsum(1)
    except BaseException:
        return m.a(x)


def catching(m, x):
    try:
        return m.a(x) @ torch.linalg.cholesky(x[:1].T * x[:1] + x[0, 0] * torch.eye(4))
    except torch.linalg.LinAlgError:
        return m.a(x)


def hooking(m, x):
    (h := m.a(x)).register_hook(torch.neg)
    return h


def importing(m, x):
    from random import random

    return m.a(x) * random()


def by_size(m, x):
    return m.a(x) + (torch.rand(4) if len(x) == 5 else 0)


def aliasing(m, x):
    h = m.a(x)
    kept = h.detach()
    h.mul_(2)
    return h + kept


def stashing(m, x):
    Settings.hidden = m.a(x)
    return m.a(x)


class Gated(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight, bias) * SCALE


class Mode(enum.Enum):
    plain, doubled = 1, 2


def assign(name, value, target=lambda m: m):
    return lambda m: setattr(target(m), name, value)


def set_global(name, value):
    return lambda _: globals().update({name: value})


# The forward, and what changes between calls.
FOLLOWED = {
    "a global": (lambda m, x: m.a(x) * SCALE, set_global("SCALE", 3.0)),
    "a global object": (lambda m, x: m.a(x) * SETTINGS.scale, assign("scale", 3.0, lambda _: SETTINGS)),
    "a global tensor": (lambda m, x: m.a(x) * TENSOR, lambda _: TENSOR.mul_(3)),
    "an attribute": (lambda m, x: m.a(x) * m.count, assign("count", 3)),
    "an attribute by name": (
        lambda m, x: m.a(x) * getattr(m, "set" + "tings").scale,
        assign("scale", 3.0, lambda m: m.settings),
    ),
    "a new attribute": (lambda m, x: m.a(x) * getattr(m, "new", 1), assign("new", 3)),
    "a property": (lambda m, x: m.a(x) * m.settings.doubled, assign("scale", 3.0, lambda m: m.settings)),
    "a class": (lambda m, x: m.times(m.a(x)), assign("scale", 3.0, type)),
    "a list": (lambda m, x: m.a(x) * sum(m.items), lambda m: m.items.append(2)),
    "a nested dict": (lambda m, x: m.a(x) * m.table["deep"][0], lambda m: m.table["deep"].__setitem__(0, 3)),
    "the mode": (lambda m, x: m.a(x) * (2 if m.training else 1), lambda m: m.eval()),
    "a partial": (functools.partial(lambda m, x, by: m.a(x) * by[0], by=SEEN), lambda _: SEEN.insert(0, 3)),
    "a buffer": (lambda m, x: m.a(x) * m.ones, lambda m: m.ones.data.mul_(3)),
    "a folded buffer": (lambda m, x: m.a(x) * m.ones.cumsum(0), lambda m: m.ones.data.mul_(3)),
    "a branch on a buffer": (lambda m, x: m.a(x) * (2 if m.steps > 1 else 1), lambda m: m.steps.data.add_(5)),
    "a buffer's new memory": (lambda m, x: m.a(x)[:, m.order], assign("data", torch.tensor([3, 0]), lambda m: m.order)),
    "a weight's new memory": (lambda m, x: m.a(x), lambda m: setattr(m.a.weight, "data", m.a.weight.data * 2)),
    "a transposed weight": (lambda m, x: m.a(x), lambda m: setattr(m.a.weight, "data", m.a.weight.data.t())),
    "a frozen weight": (lambda m, x: m.a(m.a(x)), lambda m: m.a.weight.requires_grad_(False)),
    "another layer": (lambda m, x: m.a(x), lambda m: setattr(m, "a", nn.Sequential(m.a, nn.Tanh()))),
    "an overridden helper": (lambda m, x: m.gated(m.a(x)[:, None])[:, 0], set_global("SCALE", 3.0)),
    "a warning": (lambda m, x: (m.count or warnings.warn("no count", stacklevel=1)) * m.a(x), assign("count", 3)),
    "an enum": (lambda m, x: m.a(x) * (2 if m.mode is Mode.doubled else 1), assign("mode", Mode.doubled)),
    "numpy's arithmetic": (lambda m, x: m.a(x) / np.sqrt(m.count), assign("count", 3)),
}
# These need no change to go wrong, if a recording takes something for fixed that is not.
REPLAYED = {
    "a counter in a buffer": counting_in_a_buffer,
    "slots": lambda m, x: m.a(x) * m.slotted.scale,
    "an array": lambda m, x: m.a(x) * m.array[0],
    "a branch that is cut off": lambda m, x: torch.stack([m.a(x), m.b(x)], 1)[:, 0],
    "the size in a sum": lambda m, x: m.a(x) + x / torch.ones_like(x[:, 0]).sum(),
    "a running mean": averaging,
    "a clipped weight": clipping,
    "torch's generator": lambda m, x: m.a(x) + x.new_empty(4).normal_(),
    "a generator of torch's own": lambda m, x: m.a(x) + torch.rand(4, generator=m.torch_generator),
    "noise of the same shape": lambda m, x: m.a(x) + torch.randn_like(x),
    "dropped paths": lambda m, x: m.a(x) * x.new_empty(len(x), 1).bernoulli_(0.5),
    "dropped weights": lambda m, x: F.linear(x, F.dropout(m.a.weight, 1e-9)) + m.a.bias,
    "the environment": lambda m, x: m.a(x) * len(os.environ.get("SCALE", "1")),
    "the gradient mode": lambda m, x: m.a(x) * (1 + torch.is_grad_enabled()),
    "a branch on the data": lambda m, x: m.a(x) * (2 if x[0, 0] > 0 else 1),
    "a branch on a weight": lambda m, x: m.a(x) * m.a.bias[0].item(),
    "a list of the data": lambda m, x: m.a(x) * x.tolist()[0][0],
    "rows that are picked": lambda m, x: m.a(x)[x[:, 0] > 0],
    "the count of picked rows": lambda m, x: m.a(x) * len(x[x[:, 0] > 0]),
    "the batch's mean": lambda m, x: m.a(x) - x.mean(0),
    "the first row": lambda m, x: m.a(x) + x[0],
    "the row before": lambda m, x: m.a(x) + x.roll(1, 0),
    "pairs of rows": lambda m, x: (m.a(x) @ x.T).sum(1),
    "the row's number": lambda m, x: m.a(x) + torch.arange(len(x))[:, None],
    "the batch's size": lambda m, x: m.a(x) + len(x),
    "the size in a tensor": lambda m, x: m.a(x) + torch.tensor(0.1 * len(x)),
    "a constant that is changed in place": lambda m, x: m.a(x) * torch.tensor([1.0, 2, 3, 4]).add_(x[0]),
    "a branch on the size": by_size,
    "another layer for the size": lambda m, x: (m.a if len(x) < 4 else m.b)(x),
    "three rows only": lambda m, x: m.a(x)[:3],
    "no gradients": without_gradients,
    "an own function": lambda m, x: Reversal.apply(m.a(x)),
    "a swallowed refusal": swallowing,
    "a detached alias": aliasing,
    "float64": lambda m, x: m.a(x).double().exp().float(),
    "an index of a maximum": lambda m, x: m.a(x) * x.max(1)[1][:, None],
    "a sparse matrix": lambda m, x: torch.sparse.mm(m.sparse, m.a(x).T),
    "an output tensor": lambda m, x: m.a(x) * torch.add(x, 1, out=torch.empty(0)),
}
REFUSED = {
    "a counter": (counting, "changes count"),
    "a counter in a global": (counting_in_a_global, "changes SCALE"),
    "a counter in a class": (counting_in_a_class, "changes ByClass.scale"),
    "a counter in a cell": (None, "changes count"),
    "a counter in a default": (counting_in_a_default, "changes counting_in_a_default.__defaults__"),
    "an iterator": (lambda m, x: m.a(x) * next(m.iterator), "uses iterator"),
    "a kept output": (keeping, "changes hidden"),
    "an output kept in a class": (stashing, "changes Settings.hidden"),
    "a growing list": (noting, "changes items"),
    "Python's generator": (lambda m, x: m.a(x) * random.random(), "random.random (test_hostile.py, line"),
    "numpy's generator": (lambda m, x: m.a(x) * np.random.rand(), "rand"),
    "an own generator": (lambda m, x: m.a(x) * m.generator.random(), "random"),
    "a new generator of torch's": (lambda m, x: m.a(x) * torch.rand(4, generator=torch.Generator()), "has made itself"),
    "a seed": (lambda m, x: m.a(x) * torch.rand(4, generator=torch.manual_seed(3)), "generator"),
    "an import": (importing, "random"),
    "the clock": (lambda m, x: m.a(x) * (time.time() > 0), "time.time"),
    "printing": (lambda m, x: print(end="") or m.a(x), "print"),
    "numpy's view of the data": (lambda m, x: m.a(x) * float(x.numpy().sum()), "numpy()"),
    "a changed array": (lambda m, x: m.a(x) * torch.from_numpy(np.ones(4, np.float32)).add_(x[0]), "numpy array"),
    "a caught error": (catching, "catches an error"),
    "a weight's gradient": (lambda m, x: m.a(x) * (m.a.bias.grad is None), "reads a tensor's grad"),
}
# A whole step can do these. A node of autograd cannot, since its caller goes on with the tensors.
ONLY_IN_A_STEP = {
    "a hook on a tensor": (hooking, "gradient hook"),
    "a changed input": (lambda m, x: m.a(x.mul_(2)), "changes what it is given"),
}


def hostile_network(forward):
    global SCALE
    SCALE, SETTINGS.scale, ByClass.scale, SEEN[:], counting_in_a_default.__defaults__[0][0] = 1.0, 1.0, 1.0, [1], 0
    TENSOR.fill_(1)
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    parts = {"a": (a := nn.Linear(4, 4)), "b": copy.deepcopy(a), "count": 1, "items": [1], "settings": Settings()}
    parts |= {"table": collections.OrderedDict(deep=[1]), "ones": torch.ones(4), "steps": torch.tensor(0)}
    parts |= {"order": torch.tensor([1, 2]), "gated": Gated(1, 1, 1), "mode": Mode.plain}
    parts |= {"iterator": itertools.count(1), "generator": random.Random(0), "slotted": Slotted(), "array": np.ones(1)}
    network = ByClass(forward or counting_in_a_cell(), torch_generator=torch.Generator().manual_seed(1), **parts)
    network.sparse = torch.ones(4, 4).tril().to_sparse()
    return network


ROWS = [8, 8, 5, 8, 5, 3, 8]


def afterwards(network):
    return [network.items, SCALE, torch.rand(1), np.random.rand(), random.random()]


def trained(forward, change, wrap):
    """All that can be seen of some passes: outputs, gradients, state, inputs and the generators."""
    network = hostile_network(forward)
    run, seen = wrap(network), []
    for number, rows in enumerate(ROWS):
        if number == 3 and change:
            change(network)
        network.zero_grad()
        (y := run(x := torch.randn(rows, 4))).sin().sum().backward()
        seen.append([x, y.detach(), [p.grad for p in network.parameters()], copy.deepcopy(network.state_dict())])
    return seen, afterwards(network)


def stepped(forward, change, engine):
    """The same for whole steps, and the engine that made the last."""
    network, seen = hostile_network(forward), []
    generator = torch.Generator().manual_seed(0)
    batches = [(torch.randn(rows, 4, generator=generator),) for rows in ROWS]
    loss = BatchLoss(lambda network, batch: ((y := network(batch[0])).sin().sum(), y))
    run = Trainer(network, torch.optim.SGD(network.parameters(), 0.01), loss, {"train": batches}, engine=engine)
    run.add_hook(lambda r: seen.append([r["batch.outputs"], copy.deepcopy(network.state_dict())]), every="1 step")
    run.add_hook(lambda _: change and change(network), "change", every="3 steps", times=1)
    run.add_hook(lambda _: seen.append(afterwards(network)), "afterwards", every="finish")
    return run.fit(epochs=1)["run.engine"], [seen, batches]


def plainly(network):
    return network


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_can_be_watched_is_followed(name):
    ours = trained(*FOLLOWED[name], natively)
    assert_alike(ours, trained(*FOLLOWED[name], plainly))
    with pytest.raises((AssertionError, TypeError)):
        assert_alike(ours, trained(FOLLOWED[name][0], None, plainly))
    assert_alike(stepped(*FOLLOWED[name], "native")[1], stepped(*FOLLOWED[name], "torch")[1])


@pytest.mark.parametrize("name", REPLAYED)
def test_what_depends_only_on_tensors_is_replayed(name, log):
    forward = REPLAYED[name]
    ours, theirs = (trained(forward, None, wrap) for wrap in (accelerate, plainly))
    steps = [stepped(forward, None, engine)[1] for engine in ("native", "torch")]
    if name == "dropped weights":  # Only torch's own dropout draws from its generator.
        ours, theirs, steps = ours[0][0], theirs[0][0], [each[0][:-1] for each in steps]
    assert_alike(ours, theirs)
    assert_alike(*steps)
    assert not any("accelerate leaves" in message for message in log)


@pytest.mark.parametrize("name", REFUSED | ONLY_IN_A_STEP)
def test_the_rest_is_left_to_torch_and_the_attempt_leaves_no_trace(name, log):
    forward, reason = (REFUSED | ONLY_IN_A_STEP)[name]
    torch.testing.assert_close(*(trained(forward, None, wrap) for wrap in (accelerate, plainly)))
    assert len(log) == 1 and reason in log[0]
    engine, ours = stepped(forward, None, "auto")
    assert_alike(ours, stepped(forward, None, "torch")[1])
    assert (engine == "native") == (name in ONLY_IN_A_STEP)


def test_a_refusal_names_the_cause_and_the_line():
    def forward(m, x):
        return x * x.numpy().max()

    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(UnsupportedError, match=rf"it calls a tensor's numpy\(\) \(test_hostile.py, line {line}\)"):
        natively(nn.Sequential(nn.Sequential(Net(forward)), nn.Linear(4, 4)))(torch.ones(2, 4))


def test_a_forward_that_fills_its_argument_or_compares_its_arguments_is_left_to_torch():
    cache, x = [], torch.ones(2, 4)
    accelerate(Net(lambda m, x, cache: cache.append(h := m.a(x)) or h, a=nn.Linear(4, 4)))(x, cache)
    assert len(cache) == 1
    assert accelerate(Net(lambda m, x, z: x * (1 + 1e-5 * (x is z))))(x, x).gt(1).all()


def test_parameters_that_share_memory_are_trained_as_by_torch():
    def trained(engine):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        network[1].weight.data = network[0].weight.data
        (run := small_run(network, engine=engine)).fit(steps=7)
        return weights(run)

    assert_alike(trained("native"), trained("torch"))


@pytest.mark.parametrize("index", [-1, 5, 2**40])
def test_an_index_out_of_range_is_torchs_to_refuse(isa, index):
    network = accelerate(nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3)))
    network(torch.tensor([0, 4]))
    before = copy.deepcopy(network.state_dict())
    with pytest.raises(IndexError):
        network(torch.tensor([0, index]))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_whole_numbers_that_float32_would_round_stay_exact():
    network = Net(lambda m, ids: m.table(ids * 3 - 3 * 5_600_000), table=nn.Embedding(9, 2))
    ids = torch.tensor([5_600_001, 5_600_002])
    assert accelerate(network)(ids).equal(network(ids))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("mask_check", [True, False])
def test_an_encoder_that_torch_would_run_on_nested_tensors_gives_torchs_result(mask_check):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1, mask_check=mask_check)
    network = Net(lambda m, x, padding: m.encoder(x, src_key_padding_mask=padding).mean(1), encoder=encoder).eval()
    fast, x = accelerate(network), torch.randn(4, 5, 8)
    for padding in (torch.zeros(4, 5, dtype=torch.bool), torch.arange(5) > torch.tensor([[4], [1], [2], [3]])):
        with torch.no_grad():
            torch.testing.assert_close(fast(x, padding), network(x, padding))
