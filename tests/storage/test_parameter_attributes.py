"""A binary network keeps its real weights in an attribute of each parameter, outside its `state_dict`."""

import pytest
import torch
from support import assert_same, blobs, small_run
from torch import nn
from torch.nn import functional

from trainer import load_model
from trainer.hooks import EarlyStop


class Binary(nn.Linear):
    def forward(self, x):
        if not hasattr(self.weight, "real_values"):
            self.weight.real_values = self.weight.data.clone()
        self.weight.data = self.weight.real_values.sign()
        return super().forward(x) / 4


def network():
    torch.manual_seed(0)
    return nn.Sequential(Binary(6, 8), nn.Tanh(), nn.Linear(8, 3))


def make(out=None):
    run = small_run(made := network(), lambda parameters: torch.optim.Adam(parameters, 0.1), out=out)
    weight = made[0].weight
    run.add_hook(lambda _: weight.data.copy_(weight.real_values), "before", every="1 step", phase="gradients")
    run.add_hook(lambda _: weight.real_values.copy_(weight.data.clamp_(-1, 1)), "after", every="1 step", priority=-50)
    return run


def test_a_resume_a_profile_and_a_fork_keep_the_real_weights():
    (whole := make("whole")).fit(steps=20)
    for steps in (7, 10, 20):
        (resumed := make("run")).fit(steps=steps, resume=True)
    assert_same(resumed, whole)
    (profiled := make()).profile(steps=5)
    profiled.fit(steps=20)
    assert_same(profiled, whole)
    (fork := make("fork")).fit(steps=20, resume="run", at=13)
    assert_same(fork, whole)


def test_the_summary_scores_the_restored_weights_and_a_further_fit_goes_on_from_the_live_ones():
    def stopping(out):
        # The worst loss is the earliest, so the restored weights are far from the live ones.
        (run := make(out)).add_hook(EarlyStop("scores.validation.loss", mode="max", patience=99, restore_best=True))
        return run

    summary = (run := stopping("run")).fit(epochs=4)
    inputs, targets = blobs(21, 1)
    saved = functional.cross_entropy(load_model("run", network()).network(inputs), targets).item()
    assert summary["run.exported"] and summary["scores.validation.loss"] == pytest.approx(saved)
    run.fit(epochs=6)
    (whole := stopping("whole")).fit(epochs=6)
    assert run.history()["train.loss"].drop_nulls()[-1] == whole.history()["train.loss"].drop_nulls()[-1]
