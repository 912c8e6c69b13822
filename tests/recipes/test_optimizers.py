"""Several optimizers, together or in turn."""

import json
from pathlib import Path

import pytest
import torch
from forks import forked_workers
from safetensors.torch import load_file
from support import (
    Script,
    assert_near,
    assert_resumes,
    assert_same,
    blobs,
    command,
    config,
    in_type,
    mlp,
    refused,
    watch,
)
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import StepLR

from trainer import BatchLoss, Trainer

X, Y = blobs(48)


def penalty(outputs, _):
    return outputs.square().mean()


def optimizers(network):
    return torch.optim.SGD(network[0].parameters(), 0.1, 0.9), torch.optim.Adam(network[2].parameters(), 0.01)


def make(in_turn, out=None, **options):
    body, head = optimizers(network := mlp())
    named = {
        "body": body,
        "head": {"optimizer": head, "every": "2 steps", "schedule": {"type": "warmup", "warmup": "8 steps"}},
    }
    loss = {"body": "cross_entropy", "head": penalty} if in_turn else "cross_entropy"
    data = {"train": (X, Y), "validation": (X, Y)}
    options = {
        "batch_size": 12,
        "clip_norm": {"body": 0.1},
        "schedule": StepLR(body, 3, 0.5),
        "shuffle": False,
    } | options
    run = Trainer(network, named, loss, data, out=out, **options)
    run.add_hook(Script("optimizers.head.lr", [0.05]), every="5 steps", times=1)
    return run


def by_hand(in_turn, dtype=torch.float32):
    body, head = optimizers(network := in_type(dtype, mlp()))
    schedule = StepLR(body, 3, 0.5)
    for step, (x, y) in enumerate([*zip(X.to(dtype).split(12), Y.split(12), strict=True)] * 3, 1):
        network.zero_grad()
        functional.cross_entropy(network(x), y).backward()
        nn.utils.clip_grad_norm_(network[0].parameters(), 0.1)
        body.step(), schedule.step()
        if step % 2 == 0:
            if in_turn:
                network.zero_grad()
                penalty(network(x), y).backward()
            head.param_groups[0]["lr"] = (0.01 if step <= 5 else 0.05) * min(1, step / 8)
            head.step()
    return network


@pytest.mark.parametrize("in_turn", [False, True])
def test_each_has_its_own_schedule_clipping_period_and_edits(in_turn):
    summary = (run := make(in_turn, engine="torch")).fit(steps=12)
    assert (summary["run.step"], summary["run.samples"]) == (12, 144)
    assert_same(run, by_hand(in_turn))
    (accumulated := make(in_turn, batch_size=4, accumulate=3)).fit(steps=12)
    assert_near(accumulated, lambda dtype: by_hand(in_turn, dtype))
    assert_resumes(lambda out: make(in_turn, out), (3, 4, 7), steps=12)


def test_each_loss_has_its_keys_and_hooks_know_which_is_under_way():
    run = make(True)
    passes, batches = (
        watch(run, "run.loss_name", every="1 step", phase="gradients"),
        watch(run, every="1 step", phase="batch"),
    )
    gradients = watch(run, "grads.2.bias", every="2 steps", reads="grads.**")
    summary, registry = run.fit(steps=2), run.registry
    assert passes == ["body", "body", "head"] and batches == [0, 1] and len(gradients) == 1
    assert registry["train.loss"] == pytest.approx(registry["train.body"] + registry["train.head"])
    outputs = registry["network.self"](X)
    wanted = [functional.cross_entropy(outputs, Y).item(), penalty(outputs, Y).item()]
    assert [summary[f"scores.validation.{key}"] for key in ("body", "head", "loss")] == pytest.approx(
        [*wanted, sum(wanted)]
    )
    assert registry["optimizer.self"] is registry["optimizers.body.self"]
    assert {"train.body", "train.head", "optimizers.head.current_lr"} < set(run.history().columns)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ({"body": penalty}, {}, "optimizer head: there is no loss 'head'"),
        (dict.fromkeys(("body", "head", "tail"), penalty), {}, "no optimizer follows the loss tail"),
        ({"body": penalty, "head": BatchLoss(penalty)}, {}, "either all are a BatchLoss or none"),
        (penalty, {"clip_norm": {"hed": 1}}, "did you mean head"),
    ],
)
def test_names_that_do_not_fit_are_refused(loss, options, message):
    with refused(message):
        Trainer(
            network := mlp(),
            dict(zip(("body", "head"), optimizers(network), strict=True)),
            loss,
            {"train": (X, Y)},
            **options,
        )


TWO = {
    "optimizer": None,
    "optimizers.first": {"type": "sgd", "lr": 0.1, "match": "layers.*.weight"},
    "optimizers.second": {"type": "adam", "match": "layers.*.bias"},
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizers.second.match": "layers.**"}, "is matched by the optimizers first and second"),
        ({"optimizers.second.match": "layers.out.bias"}, "would learn, but no optimizer matches it"),
        ({"optimizers.second.match": "layers.nothing"}, "optimizers.second.match"),
        ({"optimizers.first.match": None, "optimizers.second.match": None}, "only one can take the rest"),
        ({"optimizers.second.every": "1 epoch"}, "counted in steps"),
        ({"optimizers.second.loss": "other"}, "no loss 'other'"),
    ],
)
def test_a_config_that_leaves_a_parameter_in_doubt_is_refused(change, message):
    with refused(message):
        Trainer.from_config(config(), TWO | change)


def test_a_config_may_freeze_the_rest_and_set_the_first_as_optimizer():
    frozen = {"optimizers.second.match": "layers.out.bias", "run.frozen": "layers.hidden.bias", "optimizer.lr": 0.3}
    run = Trainer.from_config(config(), {"optimizer": None} | TWO | frozen)
    assert run.fit(epochs=1)["run.engine"] == "native" and run.registry["optimizers.first.lr"] == 0.3


LOSSES = """
import torch
def fit(outputs, labels):
    kept = labels > 0
    return {"loss": torch.nn.functional.cross_entropy(outputs, labels, ignore_index=0), "weight": kept.sum()}
def small(outputs, labels):
    return outputs.square().mean()
"""
IN_TURN = """
run = { steps = 12, batch_size = 16 }
data = { train = { path = "data/iris.csv", target = "species" }, validation = { split = 0.14 } }
layers = [{ name = "a", type = "dense", size = 4 }, { name = "b", type = "dense", size = 3 }]
preprocess = [{ type = "standardise" }]
losses = { fit = { type = "mine.py:fit" }, small = { type = "mine.py:small" } }
optimizers.fit = { type = "sgd", lr = 0.1, match = "layers.a" }
optimizers.small = { type = "sgd", lr = 0.1, every = "2 steps" }
"""


def test_two_workers_with_weighed_losses_in_turn_are_one_with_twice_the_batch():
    config(mine=LOSSES).write_text(IN_TURN)
    with forked_workers():
        command("fit", "config.toml", "--out", "two", "--workers", 2, "--set", "run.batch_size=8")
    command("fit", "config.toml", "--out", "one")
    assert "error" not in Path("two/log.txt").read_text().lower()
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in ("one", "two")))
    one, two = (json.loads(Path(run, "summary.json").read_text()) for run in ("one", "two"))
    assert all(two[key] == pytest.approx(one[key], 1e-5) for key in one if key.startswith("scores."))
