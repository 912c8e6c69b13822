"""Each operation that is recorded, forward and backward, against torch in float64."""

import math

import pytest
import torch
from forwards import Net, assert_like_torch, natively, passes, unsettled
from hypothesis import assume, given
from hypothesis import strategies as st
from support import threads
from torch import nn
from torch.nn import functional as F

from trainer.native.planning import plan
from trainer.native.planning.tasks import Call

ACTIVATIONS = [
    nn.ReLU(),
    nn.ReLU(True),
    nn.LeakyReLU(0.2),
    nn.Sigmoid(),
    nn.Tanh(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.SiLU(True),
    nn.SELU(),
    nn.ELU(0.7),
    nn.Mish(),
    nn.Softplus(),
    nn.Softplus(3, 4),
    nn.ReLU6(),
    nn.Hardtanh(),
    nn.Hardswish(),
    nn.Hardsigmoid(),
    nn.LogSigmoid(),
    nn.PReLU(),
    nn.GLU(),
    nn.Softmax(1),
    nn.LogSoftmax(-1),
    nn.Softsign(),
    torch.sin,
    torch.cos,
    torch.erf,
    torch.abs,
    torch.neg,
    torch.square,
]


def named(function):
    return getattr(function, "__name__", None) or str(function)


@pytest.mark.parametrize("scale", [1e-3, 1, 30, 3e4])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=named)
def test_activations(isa, activation, scale):
    network = Net(lambda m, x: m.activation(x * m.ones), activation=activation, ones=(40,))
    nn.init.ones_(network.ones)
    assert_like_torch(network, torch.randn(19, 40) * scale, retries=0)


@pytest.mark.parametrize(
    "function", [*ACTIVATIONS[:15], torch.sin, torch.exp, torch.log, torch.sqrt, torch.rsqrt], ids=named
)
def test_odd_values_go_where_torchs_do(isa, function):
    x = torch.tensor([[math.nan, 0.0, -1.0, 1e-30, 1e30, -1e30, 88.0, 89.0, -100.0]])
    network = Net(lambda m, x: m.function_(x + 0), function_=function)
    torch.testing.assert_close(natively(network)(x), network(x), equal_nan=True)


def filled(m, x):
    out = torch.zeros(len(x), 5, 6, dtype=x.dtype)
    out[:, 1:3] = x[:, :2] * m.scale
    out[:, 2] += m.a(x[:, 3])
    out[:, :, 0] = 7
    return out


def through_views(m, x):
    h = m.a(x)
    part = h[:, 1:].transpose(1, 2)
    part.mul_(2).add_(m.scale[:, None])
    return torch.cat([h, part.mT], 1)


def bins(m, x):
    """Piecewise-linear bins, and a small dense layer for each feature."""
    h = torch.addcmul(m.scale, m.table[:4], x[..., :1])
    h = torch.cat([h[..., :1].clamp_max(1), h[..., 1:-1].clamp(0, 1), h[..., -1:].clamp_min(0)], -1)
    return (h.transpose(0, 1) @ m.each).transpose(0, 1)


# On x of the shape (batch, 4, 6).
FORWARDS = {
    "leading axes": lambda m, x: m.a(m.a(x).transpose(0, 1)).transpose(0, 1),
    "rows of samples": lambda m, x: m.a(x.reshape(-1, 6)).view(len(x), -1),
    "time first": lambda m, x: m.a(x.permute(1, 0, 2)),
    "broadcasts": lambda m, x: m.a(x) * m.a(x)[:, :1] + m.a(x)[..., 2:3] - m.table[:4] / (1 + m.a(x).square()),
    "numbers": lambda m, x: (3 - m.a(x)) * 0.3 / 7 + 2 / (4 + m.a(x).abs()) + torch.add(x, m.a(x), alpha=-2),
    "learnt scales": lambda m, x: x * m.scale.exp() * m.scale[2].sigmoid() + m.scale.softmax(0),
    "tied": lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.t()) @ m.a.weight + m.a.bias,
    "part of a weight": lambda m, x: F.linear(x[..., :3], m.a.weight[1:5, 2:5], m.a.bias[1:5]) + m.a(x)[..., :4],
    "weight first": lambda m, x: m.table[:, :4] @ m.a(x),
    "vector": lambda m, x: m.a(x) @ m.scale + F.linear(x, m.scale),
    "computed weight": lambda m, x: F.linear(x, F.normalize(m.a.weight), m.a.bias * 2),
    "addmm": lambda m, x: torch.addmm(m.scale, x[:, 0], m.a.weight, beta=0.5, alpha=2),
    "each feature": lambda m, x: torch.einsum("bfi,fio->bfo", m.a(x), m.each) + (x[..., None, :] @ m.each).squeeze(-2),
    "each number": lambda m, x: x[..., 0, None] * m.table[:4] + (x[..., :1, None] @ m.table[:4, None])[:, :, 0],
    "bins": bins,
    "bucketize": lambda m, x: m.embedding(torch.bucketize(x, torch.tensor([-1.0, 0.0, 0.5], dtype=x.dtype))),
    "cat and stack": lambda m, x: torch.stack(
        [torch.cat([x, m.a(x), x[:, :1]], 1), torch.cat([m.a(x)] * 2 + [x[:, 3:]], 1)], -1
    ),
    "slices": lambda m, x: (
        m.a(x)[:, ::2, 1:].flip(1).roll(2, 2)[:, [1, 1, 0]] * math.prod(m.a(x)[:, 1:].chunk(6, -1)[:2])
    ),
    "running sums": lambda m, x: m.a(x).cumsum(-1) + m.a(x).mT.cumsum(-1).mT.flip(0, 2) * (x > 0).cumsum(1).flip(1),
    "whole division": lambda m, x: m.a(x) * ((x * 9).long() % 4 + (x * 9).long() // 3),
    "classes second": lambda m, x: m.a(x).transpose(1, 2).log_softmax(1) * x.mT,
    "masked columns": lambda m, x: m.a(x)[:, m.mask],
    "pads": lambda m, x: F.pad(m.a(x), (1, 2), value=0.5) + F.pad(m.a(x), (2, 1), "reflect").tril(),
    "means": lambda m, x: m.a(x).mean(1) + m.a(x).sum((1, 2))[:, None] + m.a(x).mean(-1, keepdim=True)[:, 0],
    "spreads": lambda m, x: m.a(x).var(-1) + m.a(x).std(-1, unbiased=False) + m.a(x).norm(dim=2),
    "largest": lambda m, x: m.a(x).max(1).values.sum(-1) + m.a(x).max(-1)[0][:, 0],
    "ties": lambda m, x: (
        m.a(x).relu().amax((1, 2))[:, None, None] + torch.maximum(m.a(x), m.a(x).abs()) - torch.minimum(x, m.scale)
    ),
    "near zero": lambda m, x: (
        (m.a(x).abs() * 1e-6).log1p() * 1e6 + m.a(x).abs().log1p() + F.celu(m.a(x), 0.5) * torch.FloatTensor([4])
    ),
    "powers": lambda m, x: (h := m.a(x).abs() + 0.1) ** 3 + h.rsqrt() + h.log() + 2**h + h**-2,
    "choices": lambda m, x: torch.where((x > 0) & (x <= 1) | ~(x != x), m.a(x), m.scale).masked_fill(x < -1, 3),
    "token": lambda m, x: m.a(torch.cat([m.a(m.scale.expand(len(x), 1, 6)), x], 1)),
    "constants": lambda m, x: m.a(x + torch.ones_like(x) * torch.arange(6) + x.new_zeros(len(x), 1, 1)),
    "places": lambda m, x: x + m.embedding(torch.arange(4)) + m.table[:4],
    "detached": lambda m, x: m.a(x) * m.a(x).detach(),
    "filled": filled,
    "through views": through_views,
    "several outputs": lambda m, x: {"a": m.a(x), "b": (x * 2, None), "penalty": m.scale.square().sum()},
    "batched products": lambda m, x: (m.a(x) @ x.mT).softmax(-1) @ m.a(x) + torch.bmm(x[..., :4].mT, m.a(x)),
    "split": lambda m, x: sum(part.sin() * i for i, part in enumerate(m.a(x).split(2, -1))),
}


@pytest.mark.parametrize("rows", [1, 3, 37])
@pytest.mark.parametrize("name", FORWARDS)
def test_forwards(isa, name, rows):
    parts = {"a": nn.Linear(6, 6), "scale": (6,), "table": (5, 6), "each": (4, 6, 3), "embedding": nn.Embedding(4, 6)}
    assert_like_torch(
        Net(FORWARDS[name], mask=torch.tensor([True, False, True, True]), **parts), torch.randn(rows, 4, 6)
    )


NORMS = {
    "batch": (lambda: nn.BatchNorm1d(19, momentum=0.3), (19,)),
    "batch, bare": (lambda: nn.BatchNorm1d(19, affine=False, track_running_stats=False), (19,)),
    "batch over time": (lambda: nn.BatchNorm1d(5), (5, 19)),
    "batch over pictures": (lambda: nn.BatchNorm2d(3), (3, 5, 19)),
    "layer": (lambda: nn.LayerNorm(19), (19,)),
    "layer over two axes": (lambda: nn.LayerNorm((5, 19), bias=False), (2, 5, 19)),
    "layer, bare": (lambda: nn.LayerNorm(19, elementwise_affine=False), (3, 19)),
    "rms": (lambda: nn.RMSNorm(19, 1e-6), (3, 19)),
    "group": (lambda: nn.GroupNorm(2, 6), (6, 3, 19)),
    "instance": (lambda: nn.InstanceNorm2d(6, affine=True), (6, 3, 19)),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", NORMS)
def test_norms(isa, name, training):
    make, shape = NORMS[name]
    network = Net(lambda m, x: (m.norm(h := m.a(x) + 30) + h.sin()).relu(), a=nn.Linear(19, 19), norm=make())
    assert_like_torch(unsettled(network).train(training), torch.randn(21, *shape))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.float32])
@pytest.mark.parametrize("width", [1, 8, 37])
def test_embeddings_of_integer_inputs(isa, dtype, width):
    def forward(m, x, codes, flags):
        codes = codes.long()
        rows = m.table(codes + m.offsets) * flags[..., None] + m.other[codes[:, 0]][:, None]
        return F.linear(rows * x[..., None], m.table.weight) + F.one_hot(codes, 12).to(x.dtype)

    network = Net(
        forward, table=nn.Embedding(12, width, padding_idx=5), other=(4, width), offsets=torch.tensor([0, 4, 8])
    )
    assert_like_torch(network, torch.randn(23, 3), torch.randint(4, (23, 3)).to(dtype), torch.rand(23, 3) < 0.7)


@pytest.mark.parametrize("shape", [(70, 1100, 130), (300, 130, 700), (1100, 33, 21), (2, 2100, 600)])
def test_dense_layers_across_blocks(isa, shape):
    rows, inputs, outputs = shape
    network = nn.Sequential(nn.Linear(5, inputs), nn.Linear(inputs, outputs), nn.Tanh(), nn.Linear(outputs, 3))
    assert_like_torch(network, torch.randn(rows, 5), retries=0)


@pytest.mark.parametrize("rows", [1, 3, 6, 12, 17])
def test_dense_layers_over_time_with_few_samples(isa, rows):
    network = Net(
        lambda m, x: m.c((m.b(h := m.a(x)) + h).relu()),
        a=nn.Linear(40, 350),
        b=nn.Linear(350, 350),
        c=nn.Linear(350, 37),
    )
    assert_like_torch(network, torch.randn(rows, 21, 40), retries=0)


small = st.integers(1, 3)


@given(st.data(), st.sampled_from([1, 2]), st.sampled_from([1, 2, 9]), small, st.sampled_from([1, 2, 7]), st.booleans())
def test_convolutions(isa, data, axes, groups, inputs, outputs, is_channels_last):
    def each(strategy):
        return tuple(data.draw(strategy) for _ in range(axes))

    kernel, stride, dilation, padding = each(small), each(small), each(st.integers(1, 2)), each(st.integers(0, 2))
    if data.draw(st.booleans()) and all(size % 2 for size in kernel):
        stride, padding = 1, "same"
    layer = getattr(nn, f"Conv{axes}d")(
        groups * inputs, groups * outputs, kernel, stride, padding, dilation, groups, data.draw(st.booleans())
    )
    x = torch.randn(data.draw(st.sampled_from([1, 5, 19])), groups * inputs, *each(st.integers(5, 9)))
    if axes == 2 and is_channels_last:
        layer, x = layer.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    assert_like_torch(Net(lambda m, x: m.layer(x * m.scale), layer=layer, scale=tuple(x.shape[1:])), x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_across_blocks(isa, layout):
    network = nn.Sequential(
        nn.Conv2d(1, 83, 3), nn.Conv2d(83, 140, 3, padding=1, padding_mode="reflect"), nn.Conv2d(140, 9, 1)
    )
    assert_like_torch(network.to(memory_format=layout), torch.randn(9, 1, 9, 8), retries=0)


@given(
    st.data(),
    st.sampled_from([1, 2]),
    st.sampled_from(["Max", "Avg", "AdaptiveMax", "AdaptiveAvg"]),
    st.sampled_from([1, 11]),
)
def test_pooling(isa, data, axes, kind, channels):
    def each(strategy):
        return tuple(data.draw(strategy) for _ in range(axes))

    settings, sizes = {}, each(st.integers(1, 4))
    if "Adaptive" not in kind:
        settings = {
            "stride": each(small),
            "padding": data.draw(st.integers(0, min(sizes) // 2)),
            "ceil_mode": data.draw(st.booleans()),
        }
        settings |= (
            {"dilation": each(st.integers(1, 2))} if kind == "Max" else {"count_include_pad": data.draw(st.booleans())}
        )
    pool, x = getattr(nn, f"{kind}Pool{axes}d")(sizes, **settings), torch.randn(5, channels, *each(st.integers(7, 10)))
    assume(pool(x).isfinite().all())
    assert_like_torch(
        Net(lambda m, x: m.pool((x * m.scale).relu()), pool=pool, scale=(channels, *[1] * axes)), x.round()
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "forward", [lambda m, h: m.pool(h), lambda m, h: m.pool(h.relu()), lambda m, h: m.pool(h.relu()) + h[..., :4, :4]]
)
def test_a_pool_after_a_batch_norm_whose_weights_have_any_sign(isa, forward, training):
    layers = {"first": nn.Conv2d(2, 5, 1), "norm": unsettled(nn.BatchNorm2d(5)), "pool": nn.MaxPool2d(3, 2, 1)}
    network = Net(lambda m, x: forward(m, m.norm(m.first(x))), **layers)
    network.norm.weight.data = torch.tensor([1.5, -0.7, 0.0, 0.2, -2.0])
    assert_like_torch(network.train(training), torch.randn(11, 2, 8, 7), retries=0)


@given(
    st.sampled_from([1, 5, 13, 30]),
    st.sampled_from([1, 7, 30]),
    st.sampled_from([1, 5, 16]),
    st.sampled_from(["none", "causal", "shared", "padding", "added", "grouped"]),
)
def test_attention(isa, queries, keys, width, kind):
    def forward(m, q, k, padding):
        mask = {"shared": m.shared, "padding": padding[:, None, None], "added": k[:, :, None, :, 0]}.get(kind)
        k = k[:, :2] if kind == "grouped" else k
        options = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped", "scale": 0.7 if width == 5 else None}
        return F.scaled_dot_product_attention(m.q(q), m.k(k), m.v(k), mask, **options)

    layers = {"q": nn.Linear(3, width), "k": nn.Linear(3, width), "v": nn.Linear(3, 6)}
    network = Net(forward, shared=torch.rand(queries, keys) < 0.6, **layers)
    assert_like_torch(network, torch.randn(9, 4, queries, 3), torch.randn(9, 4, keys, 3), torch.rand(9, keys) < 0.6)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers(isa, kind):
    assert_like_torch(kind(5, 7, 2, batch_first=True, bidirectional=True), torch.randn(9, 6, 5))


def operations_left_to_torch():
    """Of the plan that was used last."""
    return {task.node.name for task in [*plan._plans.values()][-1].tasks if isinstance(task, Call)}


@given(
    st.sampled_from([(1, 1, 1), (7, 3, 9), (4, 17, 40), (3, 6, 100)]),
    st.fixed_dictionaries({"bias": st.booleans(), "bidirectional": st.booleans(), "num_layers": st.integers(1, 2)}),
    st.sampled_from(["outputs", "last states", "both"]),
)
def test_lstms_with_a_learnt_first_state(isa, sizes, options, used):
    def forward(m, x):
        outputs, states = m.lstm(m.a(x), (m.first[0], m.first[1]))
        return {"outputs": outputs, "last states": states, "both": (outputs, states[1])}[used]

    steps, batch, units = sizes
    first = (2, options["num_layers"] * (1 + options["bidirectional"]), batch, units)
    network = Net(forward, a=nn.Linear(3, 5), lstm=nn.LSTM(5, units, **options), first=first)
    assert_like_torch(network, torch.randn(steps, batch, 3))
    assert not operations_left_to_torch()


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=40).filter(any),
    st.sampled_from([1, 8, 37, 300]),
    st.sampled_from(["sum", "mean", "weighted", "learnt weights", "max"]),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_embedding_bags(isa, lengths, width, mode, padding, has_last_offset):
    def forward(m, indices, offsets, weights):
        return m.bag(indices, offsets, {"weighted": weights, "learnt weights": weights * m.scale}.get(mode))

    kind = "sum" if "weight" in mode else mode
    bag = nn.EmbeddingBag(9, width, mode=kind, padding_idx=padding, include_last_offset=has_last_offset)
    offsets = torch.tensor([0, *lengths]).cumsum(0)[: len(lengths) + has_last_offset]
    network = Net(forward, bag=unsettled(bag), scale=(1,))
    assert_like_torch(network, torch.randint(9, (sum(lengths),)), offsets, torch.randn(sum(lengths)))
    assert bool(operations_left_to_torch()) == (mode in ("learnt weights", "max"))


@pytest.mark.parametrize(("indices", "offsets"), [([0, 9, 1], [0, 1]), ([0, 1, 1], [1, 2]), ([0, 1, 1], [0, 4])])
def test_a_bag_that_is_out_of_range_gets_torchs_error(indices, offsets):
    bag = natively(nn.EmbeddingBag(9, 4))
    bag(torch.tensor([0, 1, 2]), torch.tensor([0, 1]))
    with pytest.raises((RuntimeError, IndexError), match=r"offsets|idx|[Ii]ndex"):
        bag(torch.tensor(indices), torch.tensor(offsets))


def encoder(**options):
    layer = nn.TransformerEncoderLayer(12, 3, 20, **{"dropout": 0.0, "batch_first": True} | options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


TRANSFORMERS = {
    "encoder": (encoder, lambda m, x, padding: m.part(x)),
    "padded": (
        lambda: encoder(norm_first=True, activation="gelu"),
        lambda m, x, padding: m.part(x, src_key_padding_mask=padding),
    ),
    "causal": (encoder, lambda m, x, padding: m.part(x, m.causal)),
    "both masks": (encoder, lambda m, x, padding: m.part(x, m.causal < 0, padding)),
    "time first": (lambda: encoder(batch_first=False), lambda m, x, padding: m.part(x.transpose(0, 1))),
    "with weights": (
        lambda: nn.MultiheadAttention(12, 2, batch_first=True),
        lambda m, x, padding: m.part(x, x, x, padding),
    ),
    "cross": (
        lambda: nn.MultiheadAttention(12, 2, batch_first=True),
        lambda m, x, padding: m.part(x[:, :2], x, x, need_weights=False),
    ),
    "decoder": (
        lambda: nn.TransformerDecoderLayer(12, 2, 9, 0.0, batch_first=True),
        lambda m, x, padding: m.part(x, x[:, 2:], m.causal),
    ),
    "by hand": (
        lambda: nn.Linear(12, 12),
        lambda m, x, padding: (m.part(x) @ x.mT / 3).masked_fill(m.causal != 0, -math.inf).softmax(-1) @ x,
    ),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(isa, name, training):
    make, forward = TRANSFORMERS[name]
    network = Net(forward, part=unsettled(make()), causal=nn.Transformer.generate_square_subsequent_mask(7))
    assert_like_torch(network.train(training), torch.randn(11, 7, 12), torch.arange(7) > torch.randint(7, (11, 1)))


NOISY = {
    "plain": lambda m, x: F.dropout(m.a(x), 0.3) + F.dropout(m.a(x).transpose(0, 1), 0.6, inplace=True).transpose(0, 1),
    "channels": lambda m, x: F.dropout1d(m.a(x), 0.4),
    "alpha": lambda m, x: F.alpha_dropout(m.a(x), 0.4, True),
    "attention": lambda m, x: F.scaled_dot_product_attention(m.a(x), x, m.a(x), dropout_p=0.3, is_causal=True),
    "encoder": lambda m, x: m.part(x),
}


@pytest.mark.parametrize("name", NOISY)
def test_dropouts_gradient_is_torchs_for_the_same_masks(isa, name):
    network = Net(NOISY[name], a=nn.Linear(12, 12), part=encoder(dropout=0.2))
    forward, x = natively(network), torch.randn(21, 15, 12)
    total = (y := forward(x)).sin().mean()
    assert not y.equal(forward(x))
    # A gradient that can be differentiated comes from torch's own forward pass.
    ours, theirs = (
        torch.autograd.grad(total, network.parameters(), retain_graph=True, create_graph=by_torch, allow_unused=True)
        for by_torch in (False, True)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("rows", [5, 70, 300])
def test_the_bits_do_not_depend_on_the_threads(isa, rows):
    def forward(m, x):
        h = m.pictures(x).flatten(2).mT
        return m.head(m.part(h + m.table(x.flatten(1)[:, :1].abs().long())).flatten(1))

    pictures = nn.Sequential(
        nn.Conv2d(2, 24, 3, padding=1),
        nn.BatchNorm2d(24),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(24, 24, 3, groups=24),
        nn.GroupNorm(4, 24),
        nn.Conv2d(24, 12, 1),
        nn.AvgPool2d(2, 1),
    )
    head = nn.Sequential(nn.Linear(192, 300), nn.BatchNorm1d(300), nn.SiLU(), nn.Linear(300, 7))
    network, x = (
        Net(forward, pictures=pictures, part=encoder(dropout=0.1), table=nn.Embedding(9, 12), head=head),
        torch.randn(rows, 2, 14, 14),
    )
    forward, results = natively(network), []
    for count in (1, 2, 5):
        with threads(count):
            torch.manual_seed(0)
            results.append(passes(network, forward, x)[:2])
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_place_of_an_extreme_is_torchs_among_ties_and_odd_values(isa, name, dim):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0, 1, 1, 2, 2, -3])
    x = values[torch.randint(len(values), (5, 3, 19), generator=torch.Generator().manual_seed(0))]
    x[1] = -math.inf
    x[2] = x[2].nan_to_num(0.5)
    network = Net(lambda m, x: getattr(x + 0, name)(dim) + getattr(x, name)(dim, True).sum())
    assert natively(network)(x).equal(network(x)) and name not in str(operations_left_to_torch())
