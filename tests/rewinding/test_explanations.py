"""`explain` finds planted causes, and blames no row where none is at fault."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from eventful import planted, send, with_huge_row
from support import blobs, command, config, mlp, small_run
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from trainer import BatchLoss, RunError, batch_order


def sgd(lr):
    return lambda parameters: torch.optim.SGD(parameters, lr)


def explained(make, fails=False, at=None, **length):
    if fails:
        with pytest.raises(Exception, match=r"(?s).") as failure:
            make("run").fit(**length)
        assert "explain('run')" in " ".join([str(failure.value), *getattr(failure.value, "__notes__", ())])
    else:
        make("run").fit(**length)
    return make(None).explain("run", at)


@pytest.mark.parametrize("engine", ["native", "hybrid", "torch"])
def test_one_huge_row(engine):
    found = explained(lambda out: planted(out, engine=engine), steps=40)
    assert (found.step, found.rows, found.layer) == (14, [137], "layers.0")
    assert "inputs reach 1e+04" in found.text


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"shuffle": True}, {"precision": "bfloat16"}], ids=str)
def test_one_huge_row_among_other_settings(options):
    found = explained(lambda out: planted(out, **options), epochs=1)
    place = int((batch_order(400, 0, 0) == 137).nonzero()) if "shuffle" in options else 137
    assert (found.step, found.rows) == (place // (10 * options.get("accumulate", 1)) + 1, [137])


def test_a_huge_target_that_wrecks_the_weights_is_traced_from_the_failure():
    x = torch.randn(600, 6)
    y = x[:, :3].clone()
    y[[411, 415]] = torch.tensor([[1e4], [1e7]])

    def make(out):
        return small_run(mlp(nn.ReLU()), sgd(0.05), nn.MSELoss(), {"train": (x, y)}, out=out, shuffle=False)

    found = explained(make, fails=True, epochs=1)
    assert (found.step, found.rows) == (42, [415, 411]) and "targets reach" in found.text


@pytest.mark.parametrize("unlabelled", [0, 9])
def test_rows_are_numbered_as_in_the_table_and_the_failure_names_the_command(unlabelled):
    path = config()
    lines = Path("data/iris.csv").read_text().splitlines()
    lines[1 + 77] = "1e30,1e30,-1e30," + lines[1 + 77].split(",", 3)[3]
    lines[1 : 1 + unlabelled] = ["1,2,3,4,"] * unlabelled
    Path("data/iris.csv").write_text("\n".join(lines))
    settings = ("preprocess=[]", "optimizer.type=sgd", "run.batch_size=4", "layers.0.activation=leaky_relu")
    settings += ("data.train.missing_target=drop", "data.validation.split=0.05")
    failed = command("fit", path, "--out", "run", *(f"--set={each}" for each in settings), code=1)
    assert failed.stderr.strip().endswith("trainer explain run")
    assert json.loads(command("explain", "run", "--json").stdout)["rows"] == [77]


@pytest.mark.parametrize("count", [32, 12])
def test_wrong_labels(count):
    x, y = blobs(9600)
    wrong = range(8000, 8000 + count)
    y[wrong] = x[wrong, :3].argmin(1)

    def make(out):
        return small_run(data={"train": (x, y)}, out=out, shuffle=False, batch_size=32)

    found = explained(make, epochs=1)
    assert (found.step, found.layer) == (251, "loss") and "labels" in found.text
    assert set(found.rows) <= set(wrong) and len(found.rows) > count / 2


@pytest.mark.parametrize("schedule", [None, {"type": "warmup", "warmup": "300 steps"}])
def test_a_rate_that_is_too_high(schedule):
    x = torch.randn(400, 6)

    def make(out, lr=3.0):
        return small_run(mlp(nn.ReLU()), sgd(lr), nn.MSELoss(), {"train": (x, x[:, :3])}, out=out, schedule=schedule)

    found = explained(make, fails=True, steps=400)
    assert found.rows == [] and "No row is to blame" in found.text and "lower rate" in found.text
    assert (found.step < 6) == (schedule is None) and found.layer.startswith("layers.")


class Log(nn.Module):
    def forward(self, x):
        return x.abs().log()


def test_a_logarithm_of_zero_in_a_layer():
    x, y = blobs(400)
    x[222, 4] = 0

    def make(out):
        return small_run(nn.Sequential(Log(), mlp()), data={"train": (x, y)}, out=out, shuffle=False)

    found = explained(make, fails=True, epochs=1)
    assert (found.step, found.rows, found.layer) == (23, [222], "layers.0")
    assert "(test_explanations.py, line" in found.text and "log was given zero" in found.text


def test_a_root_of_zero_that_only_the_gradient_shows():
    x, y = blobs(400)
    x[222] = 0

    def loss(network, batch):
        return (
            F.cross_entropy(network(batch[0]), batch[1])
            + F.linear(batch[0], network[0].weight).square().sum(1).sqrt().mean() / 9
        )

    found = explained(
        lambda out: small_run(loss=BatchLoss(loss), data={"train": (x, y)}, out=out, shuffle=False), True, epochs=1
    )
    assert (found.step, found.rows, found.layer) == (
        23,
        [222],
        "loss",
    ) and "the gradient of sqrt was given zero" in found.text


def test_a_label_that_makes_torch_raise():
    x, y = blobs(400)
    y[301] = 7

    def make(out):
        return small_run(
            loss=lambda x, y: F.nll_loss(x.log_softmax(1), y), data={"train": (x, y)}, out=out, shuffle=False
        )

    found = explained(make, fails=True, epochs=1)
    assert (found.step, found.rows) == (31, [301]) and "out of bounds" in found.text


def scale_gradients(registry):
    registry["grads.2.weight"] = registry["grads.2.weight"] * 1e5


MEDDLERS = {
    "the rate": (lambda r: r.assign("optimizer.lr", 300.0), {}, "changed optimizer.lr from 0.1 to 300", 52, None),
    "a weight": (lambda r: r["layers.2.weight"].detach().mul_(-40), {}, "changed layers.2.weight", 51, "layers.2"),
    "the batch": (
        lambda r: r.assign("batch.inputs", -1e3 * r["batch.inputs"]),
        {"phase": "batch"},
        "batch.inputs",
        50,
        "layers.0",
    ),
    "a gradient": (
        scale_gradients,
        {"phase": "gradients", "writes": "grads.2.weight"},
        "grads.2.weight",
        50,
        "layers.2",
    ),
}


@pytest.mark.parametrize("name", MEDDLERS)
def test_a_hooks_edit(name):
    hook, options, text, step, layer = MEDDLERS[name]

    def make(out):
        run = small_run(mlp(nn.ReLU()), sgd(0.1), data={"train": blobs(1000)}, out=out)
        run.add_hook(hook, "meddler", every="50 steps", times=1, **options)
        return run

    found = explained(make, steps=53)
    assert (found.step, found.rows) == (step, []) and found.layer == (layer or found.layer)
    assert "hook meddler" in found.text and text in found.text and "No row is to blame" in found.text


def test_a_live_edit():
    def make(out):
        run = small_run(mlp(nn.ReLU()), sgd(0.1), data={"train": blobs(1000)}, out=out)
        if out:
            send(run, {40: [["set", {"optimizer.lr": 200}]]})
        return run

    assert "After step 40, a live edit changed optimizer.lr from 0.1 to 200" in explained(make, steps=44).text


def test_a_row_of_a_stream_is_named_by_its_place():
    x, y = with_huge_row()
    batches = list(zip(x.split(10), y.split(10), strict=True))
    found = explained(lambda out: small_run(mlp(nn.ReLU()), sgd(0.01), data={"train": batches}, out=out), epochs=1)
    assert found.step == 14 and "sample 7 of batch 13" in found.text


@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_run_has_no_trouble(seed, log):
    def make(out):
        return small_run(
            data={"train": DataLoader(TensorDataset(*blobs(640, seed)), 32, shuffle=True)}, out=out, seed=seed
        )

    found = explained(make, epochs=40)
    assert (found.step, found.rows, found.layer) == (None, [], None) and "far above" not in " ".join(log)
    asked = make(None).explain("run", at=50)
    assert (asked.step, asked.rows) == (50, []) and "Nothing went wrong" in asked.text


def test_a_failure_in_a_hook_is_not_put_down_to_a_step():
    def make(out):
        run = small_run(out=out)
        run.add_hook(lambda r: {}["missing"], "broken", every="7 steps")
        return run

    with pytest.raises(KeyError):
        make("run").fit(steps=9)
    found = make(None).explain("run")
    assert found.step is None and "ordinary one: KeyError" in found.text


def test_a_run_without_the_record_of_every_step_is_replayed_to_find_its_spike():
    planted("run", row=377).fit(steps=40)
    Path("run/steps.bin").unlink()
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    kept = [{key: value for key, value in row.items() if "max_" not in key} for row in rows]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    found = planted(None, row=377).explain("run")
    assert (found.step, found.rows) == (38, [377])


def test_other_data_is_refused_and_not_explained():
    planted("run").fit(steps=20)
    with pytest.raises((RunError, ValueError), match="build the run as it was"):
        planted(None, row=3).explain("run")


def test_a_huge_row_that_earlier_weights_got_right_by_chance():
    def make(out):
        torch.manual_seed(0)
        x = torch.randn(3200, 6)
        y = (x[:, 0] > 0).long()
        run = small_run(mlp(nn.ReLU(), outputs=2), sgd(0.1), data={"train": (x, y)}, shuffle=False, out=out)
        return run, x, y

    # The row lies on the border between the classes, and crosses it just before its step.
    run, x, y = make(None)
    candidates = 1000 * torch.randn(5000, 6)
    network = run.registry["network.self"]
    seen = []
    run.add_hook(lambda _: seen.append(network(candidates).argmax(1)), every="1 step")
    run.fit(steps=120)
    margins = network(candidates).diff().abs()[:, 0] * (seen[-1] != seen[-9]) * (seen[-1] != seen[-2])
    row, chosen = 120 * run.registry["run.batch_size"] + 3, margins.argmax()
    x[row], y[row] = candidates[chosen], seen[-2][chosen]

    def planted_there(out):
        return small_run(mlp(nn.ReLU(), outputs=2), sgd(0.1), data={"train": (x, y)}, shuffle=False, out=out)

    assert explained(planted_there, at=121, steps=125).rows == [row]


def test_a_hook_that_spoils_one_batch_is_named_and_not_its_rows():
    def make(out):
        run = small_run(optimizer=sgd(0.2), data={"train": blobs(400)}, out=out)
        run.add_hook(lambda r: r.assign("batch.inputs", -r["batch.inputs"]), "flip", phase="batch", every="150 steps")
        run.add_hook(lambda r: r.assign("batch.inputs", r["batch.inputs"] + 0.01), "shift", phase="batch", every="step")
        return run

    found = explained(make, steps=160)
    assert (found.step, found.rows) == (150, []) and "hook flip changed the batch" in found.text


@pytest.mark.parametrize("decay", [lambda step: np.float64(1e-9 * (100 + step)), lambda step: 1e-9 * (step % 2)])
def test_a_hook_that_follows_a_schedule_of_its_own_does_not_get_the_batch_blamed(decay):
    x = torch.randn(400, 6)

    def make(out):
        schedule = {"type": "warmup", "warmup": "300 steps"}
        run = small_run(mlp(nn.ReLU()), sgd(3.0), nn.MSELoss(), {"train": (x, x[:, :3])}, out=out, schedule=schedule)
        group = run.registry["optimizer.self"].param_groups[0]
        run.add_hook(lambda r: group.update(weight_decay=decay(r["run.step"])), "decay", every="1 step", phase="batch")
        return run

    text = explained(make, fails=True, steps=400).text
    assert "skip such a batch" not in text and ("lower rate" in text or decay(0) == 0)
