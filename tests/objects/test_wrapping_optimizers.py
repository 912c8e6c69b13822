"""Optimizers that wrap another, and whose `state_dict` leaves some of their state out."""

from collections import defaultdict

import pytest
import torch
from support import assert_resumes, assert_same, small_run, weights
from torch.optim import Optimizer


class Sharp(Optimizer):
    """As SAM, it shares its groups with an inner optimizer, whose state its own `state_dict` lacks."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base = torch.optim.SGD(self.param_groups, 0.1, 0.9)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


class Ahead(Optimizer):
    """As Lookahead, it passes all on to the inner optimizer, and keeps slow weights that nothing saves."""

    def __init__(self, parameters):
        self.inner, self.count, self.state = torch.optim.Adam(parameters, 0.02), 0, defaultdict(dict)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["slow"] = parameter.detach().clone()

    param_groups = property(lambda self: self.inner.param_groups)

    def slow(self, place, parameter):
        return self.state[parameter]["slow"]

    def step(self):
        self.inner.step()
        self.count += 1
        for place, parameter in enumerate(self.param_groups[0]["params"] if self.count % 3 == 0 else ()):
            parameter.data.copy_(self.slow(place, parameter).lerp_(parameter.data, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class AheadInAList(Ahead):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.copies = [state["slow"].clone() for state in self.state.values()]

    def slow(self, place, parameter):
        return self.copies[place]


pytestmark = pytest.mark.parametrize("optimizer", [Sharp, Ahead, AheadInAList])


def test_a_resume_is_exact_and_a_schedule_still_reaches_the_inner_optimizer(optimizer):
    assert_resumes(lambda out: small_run(optimizer=optimizer, schedule={"type": "cosine"}, out=out), epochs=4)


def test_a_profile_and_a_range_test_leave_no_trace(optimizer):
    probed, plain = small_run(optimizer=optimizer, seed=0), small_run(optimizer=optimizer, seed=0)
    probed.fit(steps=4), plain.fit(steps=4)
    probed.profile(4), probed.find_lr(1e-4, 1, 10)
    probed.fit(steps=12), plain.fit(steps=12)
    assert_same(weights(probed), weights(plain))
