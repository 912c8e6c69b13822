"""A resumed run has lost its recordings and the code's own caches. It must still end with the unbroken run's bits."""

import random

import pytest
import torch
from forwards import Net
from support import assert_same, blobs, metrics, mlp, small_run
from torch import nn
from torch.nn import functional as F

from trainer import BatchLoss


def with_cache(key):
    """A layer whose cache is filled by operations that have kernels, and that dropout counts."""
    cache = {}

    def forward(m, x):
        if m.training and key(x) not in cache:
            cache[key(x)] = (torch.ones_like(x[:1]) @ torch.arange(81.0).view(9, 9).sin()).exp().sigmoid()
        return x * cache[key(x)] if m.training else x

    return mlp(Net(forward), nn.Dropout(0.2), nn.LayerNorm(9), nn.Tanh())


def cached(key=lambda x: 0, loss=None):
    return lambda out: small_run(with_cache(key), loss=loss, data={"train": blobs(45)}, out=out)


def impure_loss(network, batch):
    random.random()
    return F.cross_entropy(network(batch[0]), batch[1])


def with_setting(forward, value):
    def make(out):
        layer = Net(forward, setting=value(0))
        run = small_run(mlp(layer, nn.Dropout(0.2)), data={"train": blobs()}, out=out)
        run.add_hook(lambda r: setattr(layer, "setting", value(r["run.step"])), "set", every=("1 step", "resume"))
        return run

    return make


JOBS = {
    "a cache": (cached(), True, (1, 2, 7)),
    "a cache for each shape": (cached(len), True, (1, 5, 7)),
    "a cache under a loss with side effects": (cached(len, BatchLoss(impure_loss)), False, (1, 2, 3, 4, 5, 6, 10)),
    "three values in turn": (with_setting(lambda m, x: x * m.setting, lambda step: 1.0 + step % 3), True, (2, 6)),
    "ten values in turn": (with_setting(lambda m, x: x * m.setting, lambda step: 1.0 + step % 10), False, (6, 9)),
    "new values that change nothing": (
        with_setting(lambda m, x: x if m.setting < 99 else -x, lambda step: step),
        False,
        (1, 2, 3, 15, 16, 17),
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_it_stays_native_or_gives_up_as_the_unbroken_run_does(name):
    make, stays_native, stops = JOBS[name]
    engine = (whole := make(None)).fit(steps=20)["run.engine"]
    assert (engine == "native") == stays_native
    for stop in stops:
        make(f"run{stop}").fit(steps=stop)
        resumed = make(f"run{stop}")
        assert resumed.fit(steps=20, resume=True)["run.engine"] == engine
        assert_same(resumed, whole)


def test_a_cache_that_validation_fills_changes_no_score():
    def make(out):
        cache = {}
        layer = Net(lambda m, x: x * (cache[len(x)] if len(x) in cache else cache.setdefault(len(x), torch.ones(9))))
        data = {"train": blobs(), "validation": blobs(203, 1)}
        run = small_run(mlp(layer, nn.GELU()), loss=lambda y, t: F.cross_entropy(y, t), data=data, out=out)
        run.add_validation("validation")
        return run

    make("whole").fit(steps=15)
    make("broken").fit(steps=5)
    make("broken").fit(steps=15, resume=True)
    whole, broken = ([line["scores.validation.loss"] for line in metrics(each)] for each in ("whole", "broken"))
    assert len(whole) == 3 and whole == broken
