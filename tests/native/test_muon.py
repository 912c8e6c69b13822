"""Muon's native update against torch's, and against the same iteration in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_resumes, assert_same, blobs, small_run, threads, weights
from torch import nn
from torch.optim import Muon

from trainer.native.muon import MuonUpdates


def exact_direction(x, iterations):
    """Each singular value goes through Muon's polynomial."""
    left, values, right = torch.linalg.svd(x.double() / x.double().norm(), full_matrices=False)
    for _ in range(iterations):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def step(optimizer, natively, updates=None):
    updates = updates or MuonUpdates()
    assert updates.can_step(optimizer)
    updates.step(optimizer) if natively else optimizer.step()


@pytest.mark.parametrize("shape", [(40, 150), (150, 40), (64, 64), (1, 9), (9, 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_it_is_as_near_to_the_exact_update_as_torch(isa, shape, is_transposed):
    torch.manual_seed(0)
    gradient = torch.randn(shape[::-1]).T if is_transposed else torch.randn(shape)
    errors = []
    for natively in (True, False):
        weight = nn.Parameter(torch.zeros_like(gradient))
        weight.grad = gradient.clone()
        step(Muon([weight], 1.0), natively)
        exact = -(max(1, shape[0] / shape[1]) ** 0.5) * exact_direction(gradient, 5)
        errors.append((weight.detach() - exact).norm())
    assert errors[0] < 2 * errors[1]


@given(
    st.sampled_from([(5, 17), (33, 8), (12, 12)]),
    st.booleans(),
    st.sampled_from([0, 0.3, 0.95]),
    st.sampled_from([None, "original", "match_rms_adamw"]),
    st.integers(0, 5),
)
def test_every_option_and_a_change_of_each_between_steps(shape, nesterov, momentum, adjustment, iterations):
    moves, averages = [], []
    for natively in (True, False):
        torch.manual_seed(0)
        matrices = [nn.Parameter(torch.randn(shape)) for _ in range(3)]
        before = torch.stack(matrices).detach()
        optimizer = Muon(matrices, 0.1, 0.02, momentum, nesterov, ns_steps=iterations, adjust_lr_fn=adjustment)
        updates = MuonUpdates()
        for number in range(4):
            for each in matrices[: 3 - number % 2]:
                each.grad = torch.randn(shape)
            step(optimizer, natively, updates)
            optimizer.zero_grad()
            if number == 1:
                optimizer.param_groups[0] |= {"lr": 0.3, "ns_coefficients": (1.5, -0.5, 0), "nesterov": not nesterov}
        moves.append(torch.stack(matrices).detach() - before)
        averages.append([optimizer.state[each]["momentum_buffer"] for each in matrices])
    torch.testing.assert_close(*averages)
    assert (moves[0] - moves[1]).norm() < 0.02 * moves[1].norm()  # a few roundings of bfloat16


def test_a_gradient_of_zeros_only_decays_the_weight():
    weight = nn.Parameter(torch.ones(4, 9))
    weight.grad = torch.zeros(4, 9)
    step(Muon([weight], 0.5, weight_decay=0.5), natively=True)
    assert weight.eq(0.75).all()


def run_of(engine="native", **options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 130, bias=False), nn.Tanh(), nn.Linear(130, 130, bias=False))
    run = small_run(network, lambda each: Muon(each, 0.02), data={"train": blobs()}, engine=engine, seed=0, **options)
    run.registry["optimizer.clip_norm"] = 0.5
    return run


@pytest.mark.parametrize("engine", ["native", "hybrid"])
def test_a_run_uses_it_and_agrees_with_torch(engine, monkeypatch):
    before = weights(run_of())
    (theirs := run_of("torch")).fit(steps=6)
    monkeypatch.setattr(torch.optim._muon, "muon", None)
    (ours := run_of(engine)).fit(steps=6)
    for name, start in before.items():
        assert (weights(ours)[name] - weights(theirs)[name]).norm() < 0.15 * (weights(theirs)[name] - start).norm()
    states = [
        [each["momentum_buffer"] for each in run.registry["optimizer.self"].state.values()] for run in (ours, theirs)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=2e-3)


def test_its_bits_depend_neither_on_threads_nor_on_a_resume():
    (one := run_of()).fit(steps=4)
    with threads(3):
        (other := run_of()).fit(steps=4)
    assert_same(one, other)
    assert_resumes(lambda out: run_of(out=out), (3, 7), steps=9)


def test_a_hook_on_its_step_still_runs():
    run, calls = run_of(), []
    run.registry["optimizer.self"].register_step_post_hook(lambda *_: calls.append(1))
    run.fit(steps=3)
    assert len(calls) == 3
