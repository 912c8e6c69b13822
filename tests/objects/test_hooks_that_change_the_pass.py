"""Hooks that switch the network's mode, or change what a layer or the loss holds."""

import copy
from pathlib import Path

import pytest
import torch
from support import assert_same, blobs, mlp, small_run
from torch import nn
from torch.nn import functional

from trainer import hooks, load_weights

X, Y = blobs()
DATA = {"train": (X, Y), "validation": (X, Y)}


@pytest.mark.parametrize(("every", "trains"), [("1 epoch", True), ("2 steps", True), ("start", False)])
def test_the_mode_after_a_hooks_eval_is_the_same_in_one_fit_in_two_and_in_a_resume(every, trains, log):
    modes = []

    def make(out=None):
        (run := small_run(network := mlp(nn.Dropout()), out=out)).add_hook(
            lambda _: network.eval(), "test", every=every
        )
        run.add_hook(lambda _: modes.append(network.training), "look", every="1 step", phase="batch")
        return run

    (whole := make()).fit(epochs=4)
    assert modes == [trains] * 20
    assert sum("hook test left the network in evaluation mode" in line for line in log) == 1
    (twice := make()).fit(epochs=2), twice.fit(epochs=4)
    make("run").fit(epochs=2), (resumed := make("run")).fit(epochs=4, resume=True)
    assert_same(twice, whole)
    assert_same(resumed, whole)


class Widening(nn.Module):
    def __init__(self, is_buffer):
        super().__init__()
        if is_buffer:
            self.register_buffer("radius", torch.zeros(()))
        else:
            self.radius = torch.zeros(())

    def forward(self, outputs, targets):
        return functional.cross_entropy(outputs, targets) + self.radius


@pytest.mark.parametrize("is_buffer", [False, True])
def test_the_summary_is_scored_with_what_the_last_hook_gave_the_loss(is_buffer):
    run = small_run(network := mlp(), loss=(loss := Widening(is_buffer)), data=DATA | {"test": (X, Y)})
    run.add_hook(lambda _: loss.radius.add_(1), "widen", every="1 step")
    summary = run.fit(epochs=2)
    right = functional.cross_entropy(network(X), Y).item() + 10
    assert [summary["scores.validation.loss"], summary["scores.test.loss"]] == pytest.approx([right, right])


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = mlp()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, inputs):
        return self.student(inputs)


def test_the_best_weights_can_be_chosen_by_the_score_of_a_part_of_the_network():
    run = small_run(network := Both(), data=DATA, out="run")

    def follow(registry):  # The teacher gets worse from the third epoch on.
        sign = 1 if registry["run.step"] <= 10 else -1
        network.teacher.load_state_dict({name: each * sign for name, each in network.student.state_dict().items()})

    run.add_hook(follow, every="1 step", writes="layers.teacher.**")
    run.registry["shared.teacher"] = network.teacher
    run.add_validation("teacher", data="validation", network="shared.teacher")
    run.add_hook(hooks.EarlyStop("scores.teacher.loss", restore_best=True))
    run.add_hook(hooks.Checkpoint(keep=1), "best", when="new_min(scores.teacher.loss)")
    best = run.fit(epochs=4)["shared.early_stop.best"]
    for path in ("run", *Path("run/checkpoints").glob("best-*")):
        load_weights(loaded := Both(), path)
        assert functional.cross_entropy(loaded.teacher(X), Y).item() == pytest.approx(best)


class Wired(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = first = nn.Linear(6, 5)
        self.features = lambda inputs: first(inputs).tanh()
        self.last = nn.Linear(5, 3)

    def forward(self, inputs):
        return self.last(self.features(inputs))


def test_an_average_uses_its_own_layer_where_a_lambda_calls_that():
    (run := small_run(Wired(), data=DATA)).add_hook(hooks.EMA(0.9), "ema")
    run.add_validation("ema", data="validation", network="shared.ema.network")
    score = run.fit(epochs=3)["scores.ema.loss"]
    (fresh := Wired()).load_state_dict(run.registry["shared.ema.network"].state_dict())
    assert score == pytest.approx(functional.cross_entropy(fresh(X), Y).item())


def test_weights_that_a_hook_loads_at_the_end_are_in_the_summary_and_leave_the_curve_as_it_was():
    (plain := small_run(out="plain")).fit(epochs=2)
    first = copy.deepcopy((network := mlp()).state_dict())
    run = small_run(network, out="run")
    untrained = run.validate()["scores.validation.loss"]
    run.add_hook(lambda _: network.load_state_dict(first), "reload", every="stop", writes="layers.**")
    assert run.fit(epochs=2)["scores.validation.loss"] == untrained
    assert run.history()["scores.validation.loss"][-1] == plain.history()["scores.validation.loss"][-1] < untrained
