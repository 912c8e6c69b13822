"""Optimizers take turns by `after` and `until`, and hooks can run before an epoch."""

import pytest
import torch
from support import assert_near, assert_resumes, assert_same, blobs, config, mlp, refused, small_run
from torch import nn

from trainer import Hook, Trainer


def phased(first, second, out=None, loss="cross_entropy", data=None, **options):
    network = mlp()
    optimizers = {
        "adam": {"optimizer": torch.optim.Adam(network.parameters(), 0.01), **first},
        "sgd": {"optimizer": torch.optim.SGD(network.parameters(), 0.1), **second},
    }
    data = {"train": data or blobs()}
    return Trainer(network, optimizers, loss, data, batch_size=10, shuffle=False, out=out, **options)


def by_hand(switch, dtype):
    network = mlp().to(dtype)
    optimizers = [torch.optim.Adam(network.parameters(), 0.01), torch.optim.SGD(network.parameters(), 0.1)]
    x, y = blobs()
    for step in range(20):
        rows = slice(step % 5 * 10, step % 5 * 10 + 10)
        network.zero_grad()
        nn.functional.cross_entropy(network(x[rows].to(dtype)), y[rows]).backward()
        optimizers[step >= switch].step()
    return network


@pytest.mark.parametrize("engine", ["native", "hybrid", "torch"])
@pytest.mark.parametrize(
    ("until", "after", "switch"),
    [("7 steps", "7 steps", 7), ("2 epochs", "2 epochs", 10), ("2 epochs", "10 steps", 10)],
)
def test_each_step_belongs_to_one_optimizer(engine, until, after, switch):
    (run := phased({"until": until}, {"after": after}, engine=engine)).fit(epochs=4)
    assert_near(run, lambda dtype: by_hand(switch, dtype))


def test_phases_resume():
    assert_resumes(lambda out: phased({"until": "10 steps"}, {"after": "10 steps"}, out), steps=20)


def test_the_loss_of_a_phase_that_has_ended_is_not_counted():
    losses = {"adam": "cross_entropy", "sgd": lambda outputs, _: outputs.square().mean()}
    (run := phased({"until": "7 steps"}, {"after": "7 steps"}, loss=losses)).fit(steps=9)
    assert run.registry["train.loss"] == pytest.approx(run.registry["train.sgd"])


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"until": "7 steps"}, {"after": "9 steps"}, "no optimizer would be stepped from step 8 on"),
        ({"until": "1 epoch"}, {"after": "2 epochs"}, "from epoch 2 on"),
        ({"until": "1 epoch"}, {"after": "6 steps"}, "from step 6 on"),
        ({"until": "7 steps"}, {"until": "19 steps"}, "from step 20 on"),
        ({"after": "1 step"}, {"after": "1 step"}, "from step 1 on"),
        ({}, {"after": "9 steps", "until": "9 steps"}, "swap them"),
        ({}, {"after": "9 s"}, "counted in steps or epochs"),
    ],
)
def test_a_gap_is_refused_before_step_1(first, second, words):
    steps = []
    with refused(words):
        run = phased(first, second)
        run.add_hook(steps.append, every="1 step")
        run.fit(epochs=4)
    assert not steps


def test_a_gap_in_a_stream_ends_the_run():
    class Stream:
        def __iter__(self):
            return iter([blobs(10)] * 3)

    with refused("from step 4 on"):
        phased({"until": "1 epoch"}, {"after": "9 steps"}, data=Stream()).fit(epochs=4)


def test_a_config_shares_parameters_only_between_phases():
    tables = {"a": {"type": "sgd", "lr": 0.1, "until": "5 steps"}, "b": {"type": "adam", "after": "4 steps"}}
    with refused("a and b have no match"):
        Trainer.from_config(config(), {"optimizer": None, "optimizers": tables})


class Starts(Hook):
    every = "epoch start"

    def __init__(self):
        self.seen = []

    def invoke(self, registry):
        self.seen.append((registry["run.epoch"], registry["run.step"]))
        registry["layers.0.bias"] = registry["layers.0.bias"].detach() / 2


def starting(out=None, **options):
    run = small_run(out=out, **options)
    run.add_hook(Starts())
    return run


def test_epoch_start_comes_once_before_each_epoch_that_is_trained():
    (run := starting()).fit(steps=7)
    run.fit(steps=10)
    run.fit(epochs=3)
    assert run.registry["hooks"]["starts"].seen == [(0, 0), (1, 5), (2, 10)]
    assert_resumes(starting, epochs=4)


def test_a_run_that_stops_as_an_epoch_starts_does_not_start_it_again():
    (run := starting("run")).add_hook(
        lambda r: r.assign("run.stop_reason", "now"), every="epoch start", after="1 epoch"
    )
    assert run.fit(epochs=3)["run.step"] == 5
    (resumed := starting("run")).fit(epochs=3, resume=True)
    (whole := starting()).fit(epochs=3)
    assert_same(resumed, whole)


def test_a_stream_is_opened_after_the_hooks():
    order = []

    class Stream:
        def __iter__(self):
            order.append("read")
            return iter([blobs(10)])

    run = small_run(data={"train": Stream()})
    run.add_hook(lambda _: order.append("hook"), every="epoch start")
    run.fit(epochs=2)
    assert order[-4:] == ["hook", "read"] * 2
