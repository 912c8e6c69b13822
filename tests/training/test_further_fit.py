"""A second `fit`, a resume and an unbroken run end alike, wherever the first `fit` ended."""

import pytest
import torch
from support import assert_same, metrics, mlp, refused, small_run
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer import Hook, hooks

IMPROVED = "new_min(scores.validation.loss)"


class Counts(Hook):
    """Its state decides the rate, and it changes that state in place."""

    when, writes = IMPROVED, ("optimizer.lr", "shared.count")

    def __init__(self):
        self._count = torch.zeros(())

    def invoke(self, registry):
        self._count += 1 + torch.rand((), generator=self.generator) + torch.rand(())
        registry["optimizer.lr"], registry["shared.count"] = 0.01 / self._count.item(), self._count.item()

    def state_dict(self):
        return {"count": self._count}

    def load_state_dict(self, state):
        self._count = state["count"]


def shrink(registry):
    with torch.no_grad():
        registry["network.self"][0].weight *= 0.9
        next(iter(registry["optimizer.self"].state.values()))["exp_avg"].zero_()


def reduce_on_plateau(run):
    scheduler = ReduceLROnPlateau(run.registry["optimizer.self"], patience=0, factor=0.7, threshold=0.5)
    run.add_hook(hooks.TorchSchedule(scheduler))


CASES = {
    "a rate": lambda run: run.add_hook(lambda r: r.assign("optimizer.lr", r["optimizer.lr"] / 3), "cut", when=IMPROVED),
    "a hook's state": lambda run: run.add_hook(Counts()),
    "weights and moments": lambda run: run.add_hook(shrink, when=IMPROVED),
    "weights at the stop": lambda run: run.add_hook(shrink, every="stop"),
    "freezing": lambda run: run.add_hook(
        lambda r: r.assign("layers.0.frozen", True), "ice", when=IMPROVED, after="6 steps"
    ),
    "a torch scheduler": reduce_on_plateau,
    "patience": lambda run: run.add_hook(hooks.EarlyStop(patience=3, min_delta=1, restore_best=True)),
    "the background": lambda run: (run.add_validation("validation", background=True), run.add_hook(Counts())),
}


def make(case, out=None):
    def two_rates(parameters):
        first, *others = parameters
        return torch.optim.Adam([{"params": [first]}, {"params": others, "lr": 0.007}], 0.03)

    run = small_run(mlp(nn.Dropout(0.1)), two_rates, out=out)
    CASES[case](run)
    return run


@pytest.mark.parametrize("case", CASES)
def test_a_second_fit_is_like_a_resume_and_an_unbroken_run(case):
    (whole := make(case, "whole")).fit(steps=30)
    make(case, "resumed").fit(steps=7)
    (resumed := make(case, "resumed")).fit(steps=30, resume=True)
    for further in (make(case, "further"), make(case)):
        further.fit(steps=7), further.describe(), further.fit(steps=13), further.fit(steps=30)
        assert_same(further, whole)
        assert further.history().equals(whole.history())
    assert_same(resumed, whole)
    assert metrics("further") == metrics("resumed") == metrics("whole")


@pytest.mark.parametrize("out", [None, "run"])
def test_a_hook_with_times_runs_no_more_often_for_a_second_fit(out):
    run = small_run(out=out)
    run.add_hook(lambda r: r.assign("optimizer.lr", r["optimizer.lr"] / 2), "half", when=IMPROVED, times=1)
    run.fit(steps=3), run.fit(steps=20)
    assert run.registry["optimizer.lr"] == 0.005


def test_what_the_user_changes_between_two_fits_stays():
    run = make("a rate")
    run.add_hook(shrink, every="stop")
    run.fit(steps=7)
    run.registry["optimizer.lr"], run.registry["layers.0.weight"] = 0.0, 0.25
    run.remove_hook("shrink")
    run.fit(steps=9)
    assert run.registry["layers.0.weight"].eq(0.25).all()


def test_a_length_that_would_train_nothing_is_refused():
    (run := small_run()).fit(epochs=2)
    with refused("totals", "fit(epochs=4)"):
        run.fit(epochs=2)
    with refused("totals"):
        run.fit(epochs=1)
    assert run.fit(epochs=3)["run.step"] == 15


def test_a_record_that_a_hook_or_the_program_keeps_of_each_fit_stays():
    class Noting(Hook):
        def __init__(self, notes):
            self._notes = notes

        def invoke(self, registry):
            self._notes.append(registry["run.step"])

    run, ends, scored, unshared = small_run(), [], [], []
    run.add_hook(Noting(ends), "ends", every="stop")
    for name, notes in (("scored", scored), ("unshared", unshared)):
        run.add_hook(Noting(notes), name, when="scores.validation.loss > 0")
    for steps in (3, 7, 10):
        run.fit(steps=steps)
        scored.append("mine")
    assert ends == [3, 7, 10] and scored == [3, "mine", 5, 7, "mine", 10, "mine"]
    assert unshared == [5, 10]  # as in an unbroken run
