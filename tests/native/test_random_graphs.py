"""Networks drawn at random, trained on each engine."""

import functools

import pytest
import torch
from forwards import Net, unsettled
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, assert_same, on_each_instruction_set, small_run, threads, watch, weights
from torch import nn
from torch.nn import functional as F

# Each takes two earlier values of the shape (batch, time, width), and a layer of its own or an earlier one's.
STEPS = {
    "dense": (lambda t, w: nn.Linear(w, w), lambda layer, a, b: layer(a)),
    "residual": (lambda t, w: nn.Linear(w, w, bias=False), lambda layer, a, b: (layer(a) + b).relu()),
    "over time": (lambda t, w: nn.Linear(t, t), lambda layer, a, b: layer(a.mT).mT),
    "joined": (lambda t, w: nn.Linear(2 * w, w), lambda layer, a, b: layer(torch.cat([a, b], -1))),
    "gated": (lambda t, w: nn.Linear(w, 2 * w), lambda layer, a, b: F.glu(layer(a))),
    "squeezed": (lambda t, w: nn.Linear(w, w), lambda layer, a, b: a * layer(b.mean(1, keepdim=True)).sigmoid()),
    "flat": (lambda t, w: nn.Linear(t * w, t * w), lambda layer, a, b: layer(a.flatten(1)).view(a.shape)),
    "layer norm": (lambda t, w: nn.LayerNorm(w, 0.1), lambda layer, a, b: layer(a)),
    "rms norm": (lambda t, w: nn.RMSNorm((t, w), 0.1), lambda layer, a, b: layer(a)),
    "batch norm": (lambda t, w: nn.BatchNorm1d(w, 0.1), lambda layer, a, b: (layer(a.mT).mT + b).relu()),
    "convolution": (lambda t, w: nn.Conv1d(t, t, 3, padding=1), lambda layer, a, b: layer(a)),
    "depthwise": (lambda t, w: nn.Conv1d(w, w, 3, padding=1, groups=w), lambda layer, a, b: layer(a.mT).mT),
    "pooled norm": (
        lambda t, w: nn.Sequential(nn.BatchNorm1d(w, 0.1), nn.ReLU(), nn.MaxPool1d(3, 1, 1)),
        lambda layer, a, b: layer(a.mT).mT,
    ),
    "pool": (lambda t, w: nn.AvgPool1d(3, 1, 1), lambda layer, a, b: layer(a)),
    "attention": (
        lambda t, w: nn.MultiheadAttention(w, 1, batch_first=True),
        lambda layer, a, b: layer(a, b, b, need_weights=False)[0],
    ),
    "scale": (lambda t, w: nn.PReLU(t), lambda layer, a, b: layer(a)),
    "activation": (lambda t, w: nn.Mish(), lambda layer, a, b: layer(a) - b.sin()),
    "product": (lambda t, w: nn.Tanh(), lambda layer, a, b: layer(a) * b),
    "shifted": (lambda t, w: nn.Identity(), lambda layer, a, b: torch.cat([a[:, 1:], b[:, :1]], 1)),
}


def run_steps(m, x, codes):
    values = [m.first(x), m.table(codes)]
    for (name, one, other), layer in zip(m.steps, m.layers, strict=True):
        values.append(STEPS[name][1](layer, values[-1 - one % len(values)], values[-1 - other % len(values)]))
    return m.last(values[-1] + values[-2])


steps = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 3), st.integers(0, 5))


@pytest.mark.long
@given(
    st.lists(st.tuples(steps, st.booleans(), st.booleans()), min_size=1, max_size=7),
    st.sampled_from([2, 5]),
    st.sampled_from([3, 17]),
    st.sampled_from([4, 19, 70]),
    st.sampled_from([1, 2]),
    st.sampled_from([None, 0.5]),
)
def test_a_random_network_trains_as_on_the_torch_engine(drawn, time, width, batch_size, accumulate, clip_norm):
    torch.manual_seed(0)
    layers, made = nn.ModuleList(), {}
    for (name, _, _), is_tied, is_frozen in drawn:
        made[name] = (
            made[name] if is_tied and name in made else STEPS[name][0](time, width).requires_grad_(not is_frozen)
        )
        layers.append(made[name])
    parts = {"first": nn.Linear(3, width), "table": nn.Embedding(7, width), "last": nn.Linear(width, 4)}
    network = unsettled(Net(run_steps, steps=[step for step, _, _ in drawn], layers=layers, **parts))
    rows = batch_size * accumulate + 3
    data = {"train": (torch.randn(rows, time, 3), torch.randint(7, (rows, time)), torch.randint(4, (rows, time)))}

    def trained(dtype, engine="torch", hook=None):
        options = {"batch_size": batch_size, "accumulate": accumulate, "clip_norm": clip_norm, "dtype": dtype}
        run = small_run(
            network,
            lambda p: torch.optim.SGD(p, 0.05, 0.5, weight_decay=0.1),
            "cross_entropy",
            data,
            engine=engine,
            **options,
        )
        hook and watch(run, every="1 step", **hook)
        run.fit(steps=3)
        return weights(run)

    reference = functools.cache(trained)

    def check():
        with threads(1):
            assert_near(fused := trained(torch.float32, "native"), reference)
        assert_near(trained(torch.float32, "hybrid"), reference)
        with threads(3):
            assert_same(trained(torch.float32, "native", {"reads": ("activations.**", "grads.**")}), fused)

    on_each_instruction_set(check)
