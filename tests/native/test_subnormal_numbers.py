"""Numbers below 1.2e-38 count as zero in the kernels only where no result can tell."""

import functools

import pytest
import torch
from forwards import Net, natively
from support import assert_near, blobs, in_type, on_each_instruction_set, small_run, threads, weights
from torch import nn
from torch.nn import functional

X, Y = blobs(40)
TINY = 1e-40


def with_one(value):
    """Positive inputs, of which one is `value`. It is past the first batch, which alone is checked against torch."""
    x = X.sigmoid()
    x[25, 0] = value
    return x


INPUTS = {
    "an epsilon in a logarithm": (lambda x: (x + 1e-45).log() / 50, 0.0),
    "a floor under a logarithm": (lambda x: x.clamp(min=1e-42).log() / 50, 0.0),
    "the logarithm of an input": (lambda x: x.log() / 50, TINY),
    "the logarithm of a product": (lambda x: (x * x).log() / 50, 1e-21),
    "an epsilon in a divisor": (lambda x: x / (x + TINY), 0.0),
    "a quotient of inputs": (lambda x: x / (x * 2), TINY),
    "a power of two as the divisor": (lambda x: (x / 2.0**-140).clamp(max=2), 2.0**-140),
    "an inverse root": (lambda x: x.rsqrt() * 1e-20, TINY),
    "a root": (lambda x: (x.sqrt() * 1e5 * 1e5 * 1e5 * 1e5).clamp(max=2), TINY),
    "a large factor": (lambda x: (x * 1e38).clamp(max=2), 1e-38),
    "a comparison": (lambda x: x + (x > 0), TINY),
    "a truth value": (lambda x: x + x.bool(), TINY),
}


@pytest.mark.parametrize("name", INPUTS)
def test_training_and_validation_give_torchs_result(name):
    function, value = INPUTS[name]
    network = Net(lambda m, x: m.dense(m.function_of_inputs(x)), dense=nn.Linear(6, 3), function_of_inputs=function)
    data = dict.fromkeys(("train", "validation"), (with_one(value), Y))

    def trained(engine):
        sgd = functools.partial(torch.optim.SGD, lr=0.1)
        run = small_run(network, sgd, data=data, dtype=torch.float32, engine=engine, shuffle=False)
        return run.fit(epochs=1)["scores.validation.loss"], weights(run)

    def check():
        for engine in ("native", "hybrid"):
            torch.testing.assert_close(trained(engine), expected, rtol=1e-5, atol=1e-6)

    expected = trained("torch")
    on_each_instruction_set(check)


def test_the_logarithm_is_right_for_every_size_of_number(isa):
    x = (2.0 ** torch.arange(-149, 127, 0.25, dtype=torch.float64)).float().view(-1, 4)
    assert_near(natively(Net(lambda m, x: x.log()))(x), lambda dtype: x.to(dtype).log())


@pytest.mark.parametrize("function", [functools.partial(functional.softmax, dim=1), functional.softplus, torch.exp])
def test_a_tiny_output_reaches_the_callers_logarithm(isa, function):
    x = torch.stack([torch.zeros(12), torch.linspace(-86, -97, 12)], 1)
    ours = natively(Net(lambda m, x: function(x)))(x)
    torch.testing.assert_close(ours.log(), function(x.double()).log().float(), rtol=0, atol=0.01)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
def test_a_subnormal_epsilon_guards_an_optimizers_division(kind):
    x = X * torch.tensor([0.0, 1, 1, 1, 1, 1])  # so that some weights have no gradient

    def trained(dtype, engine="torch"):
        optimizer = functools.partial(kind, lr=0.01, eps=TINY)
        run = small_run(optimizer=optimizer, data={"train": (x, Y)}, dtype=dtype, engine=engine)
        run.fit(steps=3)
        return run

    assert_near(trained(torch.float32, "native"), trained)


@pytest.mark.parametrize("function", [torch.tanh, torch.exp])
def test_moments_never_linger_among_the_slow_subnormal_numbers(function):
    x = X.clone()
    network = Net(lambda m, x: m.last(function(m.first(x))), first=nn.Linear(6, 4), last=nn.Linear(4, 3))
    run = small_run(network, data={"train": (x, Y)}, batch_size=1, engine="native")
    run.add_hook(lambda _: x[:, 0].zero_(), every="2 steps", times=1)
    run.fit(steps=1000)  # 0.9 ** 1000 is 2e-46, and rounding alone would leave the moment a little above that
    moments = run.registry["optimizer.self"].state[network.first.weight]["exp_avg"].abs()
    assert not ((moments > 0) & (moments < torch.finfo(torch.float32).tiny)).any()
    assert moments[:, 0].max() < 1e-36 < moments[:, 1].min()


def test_every_thread_keeps_them():
    network = nn.Sequential(Net(lambda m, x: x.log() / 100), nn.Linear(300, 300))
    x = torch.full((64, 300), TINY)
    with threads(3):
        assert_near(natively(network)(x), lambda dtype: in_type(dtype, network)(x.to(dtype)))


def test_a_softmax_over_a_vocabulary_is_as_exact_as_torchs(isa):
    x = torch.randn(8, 50_000) * 3
    exact = x.double().log_softmax(1)
    ours = natively(Net(lambda m, x: x.log_softmax(1)))(x)
    our_error, torchs_error = ((each - exact).abs().mean() for each in (ours, x.log_softmax(1)))
    assert our_error < 1.5 * torchs_error
