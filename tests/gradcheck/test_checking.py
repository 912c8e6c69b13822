import json

import pytest
import torch
from support import assert_same, command, config, mlp, refused, weights
from torch import nn

from trainer import check_gradients, nudge, ops


class Faulty(nn.Module):
    """A square dense layer whose backward pass goes through `spoil`."""

    def __init__(self, spoil, size=9, in_weight=False):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size, size) / size**0.5)

        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(x, weight)
                return x @ weight.T

            @staticmethod
            def backward(ctx, dy):
                x, weight = ctx.saved_tensors
                return (dy @ weight, spoil(dy.T @ x)) if in_weight else (spoil(dy @ weight), dy.T @ x)

        self.product = Product.apply

    def forward(self, x):
        return self.product(x, self.weight)


class Detached(nn.Module):
    def forward(self, x):
        return x * x.detach()


FAULTS = {
    "one percent": lambda n: Faulty(lambda g: 1.01 * g, n),
    "sign": lambda n: Faulty(torch.neg, n),
    "transposed": lambda n: Faulty(torch.t, n, in_weight=True),
    "nan": lambda n: Faulty(lambda g: g * float("nan"), n),
    "detach": lambda n: Detached(),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("size", [9, 300])
def test_a_planted_fault_fails_and_its_layer_is_named(fault, size):
    network = mlp(nn.ReLU(), nn.Sequential(nn.Tanh(), FAULTS[fault](size)), nn.Tanh(), hidden=size)
    report = check_gradients(network, torch.randn(3, 6))
    assert not report.passed and report.culprits == ["layers.2.1"] and "the fault is in layers.2.1" in repr(report)
    assert not {"layers.4.weight", "activations.2.1"} & set(report.failures)


def test_a_detach_between_layers_is_the_parents_fault():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            return self.b(self.a(x).detach())

    report = check_gradients(nn.Sequential(Parent()), torch.randn(2, 2))
    assert report.culprits == ["layers.0"] and "layers.0.a.weight gets no gradient" in report.findings["alive"]
    assert report.findings["frozen"] == ["inputs[0] gets no gradient"]


@pytest.mark.parametrize("seed", range(3))
def test_a_correct_float32_network_with_kinks_passes_and_is_untouched(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Conv2d(1, 2, 3),
        nn.BatchNorm2d(2),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8, 2),
    )
    x, before, random = torch.randn(3, 1, 6, 6), weights(network), torch.get_rng_state()
    report = check_gradients(network, x)
    assert report.passed and report.to_dict()["total"]["inconclusive"] > 0
    assert_same(network, before)
    assert torch.get_rng_state().equal(random) and network[0].weight.grad is None


def test_a_million_parameters_are_sampled():
    report = check_gradients(mlp(nn.ReLU(), width=1000, hidden=1000), torch.randn(4, 1000))
    assert report.passed and report.to_dict()["total"]["count"] < 500


def test_a_check_that_checked_nothing_does_not_pass():
    report = check_gradients(nn.Identity(), torch.arange(3))
    assert not report.passed and report.skipped == ["inputs[0] holds whole numbers"]
    assert not check_gradients(nn.ReLU(), torch.zeros(1)).passed
    parts = dict.fromkeys(("feedback", "learning", "activations", "frozen", "alive"), False)
    assert not check_gradients(mlp(), torch.ones(1, 6), **parts).passed


def test_frozen_and_unused_parameters_are_named():
    class Odd(nn.Linear):
        def forward(self, x):
            return x @ self.weight.requires_grad_().T

    findings = check_gradients(Odd(2, 2), torch.ones(1, 2)).findings
    assert findings == {
        "frozen": ["layers.weight gets a gradient though frozen"],
        "alive": ["layers.bias gets no gradient"],
    }


def test_the_reports_figures_and_forms():
    layer = Faulty(lambda g: 2 * g, 2)
    layer.weight.data = torch.tensor([[1.0, 2], [3, 4]])
    report = check_gradients(layer, torch.ones(1, 2), verbose=True, learning=False)
    (row,) = json.loads(report.to_json())["tensors"]
    assert row["absolute"] == pytest.approx({"min": 1, "mean": 2.5, "std": 1.25**0.5, "max": 4})
    assert row["relative"]["max"] == pytest.approx(1 / 3) and row["implemented"] == [[2, 4], [6, 8]]
    assert row["worst"] == {
        "tensor": "inputs[0]",
        "output": 1,
        "index": [0, 1],
        "implemented": 8,
        "measured": pytest.approx(4),
    }
    assert "| `inputs[0]` | 4 | 4 | 0 | 1.0e+00 |" in report.to_markdown() and "difference" in repr(report)


def test_parameters_are_chosen_by_pattern():
    report = check_gradients(mlp(), torch.ones(1, 6), parameters="layers.*.bias", feedback=False, activations=False)
    assert [each.name for each in report.comparisons] == ["layers.0.bias", "layers.2.bias"]


@pytest.mark.parametrize("activation", ["none", "relu", "sigmoid", "tanh"])
def test_our_own_ops_pass(activation):
    def forward(layer, x):
        return ops.softmax_cross_entropy(ops.dense(x, layer.weight, layer.bias, activation), torch.tensor([0, 4, 2]))

    assert check_gradients(nn.Linear(7, 5), torch.randn(3, 7), forward=forward).passed


def test_a_nudge_moves_one_element_and_refuses_what_it_cannot_do():
    network, x = mlp(), torch.ones(2, 6)
    with nudge(network, "activations.1", 0.5, (1, 3)):
        nudged = network(x)
    torch.testing.assert_close(nudged - network(x), torch.stack([torch.zeros(3), network[2].weight[:, 3] / 2]))
    for arguments, message in [
        (("9", 1, 0), "no layer '9'"),
        (("1", 0, 0), "nudges nothing"),
        (("1", 1), "needs an index"),
        (("1", 1, 0), "not one element"),
    ]:
        with refused(message), nudge(network, *arguments):
            network(x)


def test_the_command_and_the_hook_fail_on_a_faulty_layer():
    path = config(
        '[hooks.check]\ntype = "gradient_check"',
        mine="import torch\nclass Bad(torch.nn.Module):\n    def forward(self, x): return x * x.detach()",
    )
    assert "passed" in command("check", path, "--out", "report.json").stdout
    broken = ("--set", 'layers.hidden={name="bad", type="mine.py:Bad"}')
    assert "the fault is in layers.bad" in command("check", path, *broken, code=1).stdout
    assert "hook check, at step 0" in command("fit", path, *broken, code=1).stderr
