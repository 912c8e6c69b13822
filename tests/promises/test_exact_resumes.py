"""A resume ends in the unbroken run's bits, applies what may change and refuses what may not."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from eventful import send
from support import assert_same, blobs, config, mlp, refused, small_run, watch
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

from trainer import Trainer, hooks
from trainer.preprocessors import Normalise, Standardise

X, Y = blobs()


def with_hook(hook, **options):
    (run := small_run(**options)).add_hook(hook, "mine")
    return run


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(9), persistent=False)

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


class Skipping(nn.Linear):
    def forward(self, x):
        return x if self.training and random.random() + np.random.rand() < 1 else super().forward(x)


class Shuffler(Sampler):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 50

    def __iter__(self):
        return iter(self.generator.permutation(50).tolist())


def rate_set_on_the_optimizer(registry):
    registry["optimizer.self"].param_groups[0]["lr"] /= 2


def seeded(make):
    torch.manual_seed(0)
    return make()


JOBS = {
    "a buffer outside the state_dict": lambda **o: small_run(mlp(Drifting()), **o),
    "a layer that Python's generator skips": lambda **o: small_run(mlp(seeded(lambda: Skipping(9, 9))), **o),
    "a lazy layer": lambda **o: small_run(mlp(nn.LazyLinear(9)), **o),
    "a sampler's own generator": lambda **o: small_run(
        data={"train": DataLoader(TensorDataset(X, Y), 10, sampler=Shuffler())}, **o
    ),
    "a rate set on the optimizer": lambda **o: with_hook(rate_set_on_the_optimizer, **o),
    "a layer put in evaluation mode": lambda **o: with_hook(
        lambda r: r["network.self"][1].eval(), network=mlp(nn.BatchNorm1d(9)), **o
    ),
    "a weight that stops needing gradients": lambda **o: with_hook(
        lambda r: r["network.self"][0].weight.requires_grad_(False), **o
    ),
    "LBFGS": lambda **o: small_run(optimizer=lambda each: torch.optim.LBFGS(each, 0.1, 2), **o),
    "NAdam": lambda **o: small_run(optimizer=torch.optim.NAdam, **o),
    "ASGD": lambda **o: small_run(optimizer=torch.optim.ASGD, **o),
    "bfloat16": lambda **o: small_run(mlp(nn.Dropout()), precision="bfloat16", **o),
    "accumulation with rows left over": lambda **o: small_run(batch_size=4, accumulate=3, drop_last=True, **o),
}


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_a_run_that_is_stopped_in_its_second_epoch_ends_in_the_same_bits(name):
    (whole := JOBS[name](seed=0)).fit(steps=13)
    JOBS[name](seed=0, out="run").fit(steps=7)
    (resumed := JOBS[name](seed=0, out="run")).fit(steps=13, resume=True)
    assert_same(resumed, whole)


def test_a_schedule_is_stretched_over_the_new_length():
    small_run(schedule={"type": "cosine"}, out="run").fit(steps=4)
    run = small_run(schedule={"type": "cosine"}, out="run")
    rates = watch(run, "optimizer.current_lr", every="1 step", phase="gradients")
    run.fit(steps=10, resume=True)
    assert rates == pytest.approx([0.005 * (1 + np.cos(np.pi * step / 10)) for step in range(4, 10)])


def test_a_changed_dropout_is_applied_and_logged(log):
    small_run(mlp(nn.Dropout(0.5)), out="run").fit(steps=3)
    small_run(network := mlp(nn.Dropout(0.1)), out="run").fit(steps=5, resume=True)
    assert network[1].p == 0.1 and any("layers.1.p" in line for line in log)


def two_groups(parameters):
    first, *others = parameters
    return torch.optim.Adam([{"params": [first]}, {"params": others}], 0.01)


@pytest.mark.parametrize(
    "change",
    [{"preprocess": [Normalise()]}, {"preprocess": []}, {"optimizer": two_groups}],
    ids=["another", "none", "groups"],
)
def test_other_preprocessing_or_groups_are_refused(change):
    small_run(preprocess=[Standardise()], out="run").fit(steps=2)
    with refused("cannot resume"):
        small_run(**{"preprocess": [Standardise()]} | change, out="run").fit(steps=4, resume=True)


def test_other_initialisers_are_refused():
    Trainer.from_config(path := config(), out="run").fit(steps=2)
    with refused("cannot resume", "initialisers"):
        Trainer.from_config(path, {"initialisers": {"layers.*.bias": {"type": "constant"}}}, out="run").fit(
            steps=4, resume=True
        )


def test_the_newest_three_checkpoints_are_kept():
    run = small_run(out="run")
    run.add_hook(hooks.Checkpoint(), "often", every="1 step")
    run.fit(steps=5)
    assert sorted(int(path.stem[-9:]) for path in Path("run/checkpoints").glob("often*")) == [3, 4, 5]


@pytest.mark.long
def test_a_checkpoint_that_was_asked_for_is_never_deleted():
    send(run := small_run(out="run"), {1: [["save", None]]})
    run.registry["hooks.autosave.every"] = ["1 step", "write", "stop"]
    run.fit(steps=7)
    small_run(out="run").fit(steps=9, resume=True)
    assert list(Path("run/checkpoints").glob("*-000000001.safetensors"))
