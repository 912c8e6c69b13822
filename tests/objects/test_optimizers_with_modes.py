"""A schedule-free optimizer is scored and saved at its average, as its own loop does with `train` and `eval`."""

import pytest
import torch
from support import assert_resumes, assert_same, blobs, mlp, small_run, weights
from torch.nn import functional

from trainer import load_model

X, Y = blobs()


class Averaging(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.3, "is_training": False, "count": 0})

    def switch(self, is_training, share):
        group = self.param_groups[0]
        if group["is_training"] != is_training:
            group["is_training"] = is_training
            for parameter in filter(self.state.get, group["params"]):
                parameter.data.lerp_(self.state[parameter]["fast"], share)

    def train(self):
        self.switch(True, 0.5)

    def eval(self):
        self.switch(False, -1.0)

    def step(self):
        group = self.param_groups[0]
        assert group["is_training"]
        group["count"] += 1
        for parameter in group["params"]:
            fast = self.state[parameter].setdefault("fast", parameter.detach().clone())
            fast.sub_(group["lr"] * parameter.grad)
            parameter.data.lerp_(fast, 1 / (1 + group["count"]))


def make(**options):
    return small_run(
        optimizer=Averaging, data={"train": (X, Y), "validation": (X, Y)}, shuffle=False, seed=0, **options
    )


@pytest.mark.parametrize("steps", [10, 12])
def test_the_score_and_the_model_are_of_the_average(steps):
    optimizer = Averaging((network := mlp()).parameters())
    for step in range(steps):
        rows = slice(step % 5 * 10, step % 5 * 10 + 10)
        optimizer.train(), optimizer.zero_grad(), functional.cross_entropy(network(X[rows]), Y[rows]).backward()
        optimizer.step()
        if step % 5 == 4 or step == steps - 1:
            optimizer.eval()
    score = make(out="run").fit(steps=steps)["scores.validation.loss"]
    assert score == pytest.approx(functional.cross_entropy(network(X), Y).item(), rel=1e-5)
    torch.testing.assert_close(load_model("run", mlp()).network.state_dict(), network.state_dict())


def test_a_resume_and_a_further_fit_go_on_from_the_weights_that_train():
    assert_resumes(lambda out: make(out=out), epochs=4)
    broken, whole = make(), make()
    broken.fit(steps=7), broken.fit(steps=12), whole.fit(steps=12)
    assert_same(weights(broken), weights(whole))
