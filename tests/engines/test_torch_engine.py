import copy
import os

import pytest
import torch
from support import Script, assert_near, assert_same, blobs, in_type, mlp, on_torch, refused, small_run, watch, weights
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from trainer import BatchLoss, Graph, Hook, RunError, Trainer, batch_order, parameter_groups
from trainer.hooks import GradientCheck, Maximise
from trainer.scorers import Accuracy


def by_hand(network, optimizer, epochs=3, loss=None, after=lambda: None, before=lambda: None):
    x, y = in_type(next(network.parameters()).dtype, blobs())
    torch.manual_seed(0)
    for epoch in range(epochs):
        for rows in batch_order(len(x), 0, epoch).split(8):

            def closure(rows=rows):
                optimizer.zero_grad()
                value = (loss or (lambda x, y: functional.cross_entropy(network(x), y)))(x[rows], y[rows])
                value.backward()
                before()
                return value

            optimizer.step(closure)
            after()
    return network


OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, 0.01),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "sgd": lambda p: torch.optim.SGD(p, 0.1, 0.9, dampening=0.1),
    "nesterov": lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, centered=True, momentum=0.5),
    "radam": torch.optim.RAdam,
    "lbfgs": lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_are_a_hand_written_loops_bit_for_bit(name):
    network = mlp(nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(0.2))
    run = small_run(copy.deepcopy(network), OPTIMIZERS[name], batch_size=8, engine="torch")
    assert run.fit(epochs=3)["run.engine"] == "torch" and not os.listdir()
    assert_same(run, by_hand(network, OPTIMIZERS[name](network.parameters())))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"type": "cosine"}, lambda o: lr_scheduler.CosineAnnealingLR(o, 21)),
        ({"type": "step", "every": "1 epoch", "gamma": 0.5}, lambda o: lr_scheduler.StepLR(o, 7, 0.5)),
        ({"type": "one_cycle"}, lambda o: lr_scheduler.OneCycleLR(o, 0.01, 21, cycle_momentum=False)),
        ({"type": "warmup", "warmup": "4 steps"}, lambda o: lr_scheduler.LinearLR(o, 0.25, total_iters=3)),
        (lambda step, total: 1 - step / total, lambda o: lr_scheduler.PolynomialLR(o, 21)),
        (None, lambda o: lr_scheduler.OneCycleLR(o, 0.02, 22)),
        (None, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
    ],
)
def test_schedules_are_torchs(ours, theirs, engine):
    def reference(dtype):
        other = torch.optim.Adam((twin := mlp().to(dtype)).parameters(), 0.01)
        return by_hand(twin, other, after=theirs(other).step)

    optimizer = torch.optim.Adam((network := mlp()).parameters(), 0.01)
    run = Trainer(
        network,
        optimizer,
        nn.CrossEntropyLoss(),
        {"train": blobs()},
        batch_size=8,
        engine=engine,
        schedule=ours or theirs(optimizer),
    )
    run.fit(epochs=3)
    assert_near(run, reference)


@pytest.mark.parametrize(
    "schedule",
    [
        {"type": "step", "every": "2 steps", "gamma": 0.5},
        {"type": "torch.optim.lr_scheduler:StepLR", "step_size": 2, "gamma": 0.5},
    ],
)
def test_no_schedule_erases_a_written_rate(schedule, engine):
    run = small_run(schedule=schedule, engine=engine)
    run.add_hook(Script("optimizer.lr", [0.08]), every="3 steps", times=1)
    rates = watch(run, "optimizer.current_lr", every="1 step", phase="gradients")
    run.fit(steps=6)
    assert rates == pytest.approx([0.01, 0.01, 0.005, 0.04, 0.02, 0.02]) and run.registry["optimizer.lr"] == 0.08


@pytest.mark.parametrize(
    ("option", "clip"), [("clip_norm", nn.utils.clip_grad_norm_), ("clip_value", nn.utils.clip_grad_value_)]
)
def test_clipping_is_torchs(option, clip, engine):
    def reference(dtype):
        optimizer = OPTIMIZERS["nesterov"]((network := mlp().to(dtype)).parameters())
        return by_hand(network, optimizer, before=lambda: clip(network.parameters(), 0.05))

    run = small_run(optimizer=OPTIMIZERS["nesterov"], batch_size=8, engine=engine, **{option: 0.05})
    run.fit(epochs=3)
    assert_near(run, reference)


def test_parameter_groups_by_pattern(engine, log):
    def reference(dtype):
        twin = mlp().to(dtype)
        manual = [
            {"params": [twin[0].weight, twin[2].weight]},
            {"params": [twin[0].bias, twin[2].bias], "lr": 0.2, "weight_decay": 0},
        ]
        return by_hand(twin, torch.optim.SGD(manual, 0.1, weight_decay=0.1))

    network = mlp()
    groups = parameter_groups(network, {"biases": {"match": "layers.**.bias", "weight_decay": 0, "lr_scale": 2}})
    run = small_run(network, lambda _: torch.optim.SGD(groups, 0.1, weight_decay=0.1), batch_size=8, engine=engine)
    run.fit(epochs=3)
    assert_near(run, reference)
    assert "group biases covers 2 of the network's 4 tensors" in log


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]), ignore_index=2),
        nn.CrossEntropyLoss(reduction="sum"),
    ],
)
def test_accumulation_is_the_large_batch_with_a_partial_last_window(loss):
    def trained(dtype, size=18, count=1):
        options = {"batch_size": size, "accumulate": count, "engine": "torch", "dtype": dtype}
        summary = (run := small_run(optimizer=OPTIMIZERS["nesterov"], loss=loss, **options)).fit(epochs=2)
        assert summary["run.step"] == 6
        return weights(run), summary["train.epoch_loss"], summary["scores.validation.loss"]

    for position, small in enumerate(trained(torch.float32, 3, 6)):
        assert_near(small, lambda dtype, position=position: trained(dtype)[position])


def by_hand_with(loss):
    def reference(dtype):
        network = mlp().to(dtype)
        return by_hand(network, OPTIMIZERS["adam"](network.parameters()), loss=lambda x, y: loss(network, x, y))

    return reference


class Mixup(Hook):
    every, phase = "1 step", "batch"

    def invoke(self, registry):
        for key, values in (
            ("inputs", registry["batch.inputs"]),
            ("targets", functional.one_hot(registry["batch.targets"], 3)),
        ):
            registry[f"batch.{key}"] = 0.7 * values + 0.3 * values.flip(0)


def test_mixup_as_a_users_hook(engine):
    run = small_run(batch_size=8, engine=engine)
    run.add_hook(Mixup())
    run.fit(epochs=3)

    def mixed(network, x, y):
        outputs = network(0.7 * x + 0.3 * x.flip(0))
        return 0.7 * functional.cross_entropy(outputs, y) + 0.3 * functional.cross_entropy(outputs, y.flip(0))

    assert_near(run, by_hand_with(mixed))


def test_an_added_loss_term_as_a_users_hook():
    def sparse(registry):
        registry["batch.loss"] = registry["batch.loss"] + 0.1 * registry["activations.1"].abs().mean()

    run = small_run(batch_size=8)
    run.add_hook(sparse, every="1 step", phase="loss", reads="activations.1")
    assert run.fit(epochs=3)["run.engine"] == "torch"

    def penalised(network, x, y):
        hidden = network[:2](x)
        return functional.cross_entropy(network[2](hidden), y) + 0.1 * hidden.abs().mean()

    assert_near(run, by_hand_with(penalised))


class RollBack(Hook):
    reads, writes = ("scores.validation.loss",), ("layers.**",)
    best = float("inf")

    def invoke(self, registry):
        if registry["scores.validation.loss"] < self.best:
            self.best = registry["scores.validation.loss"]
            self.kept = {path: tensor.clone() for path, tensor in registry.select("layers.**<parameter>").items()}
        for path, tensor in self.kept.items():
            registry[path] = tensor


def test_a_roll_back_as_a_users_hook(engine):
    good, run = small_run(engine=engine), small_run(engine=engine)
    run.add_hook(RollBack())
    run.add_hook(Script("optimizer.lr", [50.0]), after="2 epochs")
    assert run.fit(epochs=4)["scores.validation.loss"] == good.fit(epochs=2)["scores.validation.loss"]
    assert_same(run, good)


@pytest.mark.parametrize("background", [False, True])
def test_observing_never_changes_training(engine, background):
    plain, observed = (small_run(mlp(nn.Dropout(0.3)), data=data, engine=engine) for data in ({"train": blobs()}, None))
    observed.add_scorer(Accuracy(), every="2 steps")
    observed.add_hook(Maximise(1, max_steps=5), every="3 steps", background=background)
    observed.add_hook(GradientCheck(), every="7 steps")
    observed.add_validation("validation", background=background)
    plain.fit(epochs=3), observed.fit(epochs=3)
    assert_same(plain, observed)


def test_a_loss_that_is_not_finite_stops_before_the_update(engine):
    run, before = small_run(mlp(nn.Linear(9, 9), nn.ReLU()), engine=engine), {}

    def poison(registry):
        registry["layers.1.bias"] = float("nan")
        before.update(weights(run))

    run.add_hook(poison, every="3 steps")
    with pytest.raises(RunError, match="nan at step 4.*layers.1: its bias is not finite"):
        run.fit(epochs=1)
    torch.testing.assert_close(weights(run), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": mlp(width=5)}, "fails on its first rows"),
        ({"network": mlp(outputs=2)}, "label 2 is out of range"),
        ({"loss": nn.MSELoss()}, "outputs of shape (3,)"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": nn.CrossEntropyLoss}, "an instance"),
        ({"network": mlp(nn.BatchNorm1d(9)), "batch_size": 7}, "batch of one"),
        ({"optimizer": lambda _: torch.optim.SGD(mlp().parameters())}, "none of this network's"),
        ({"batchsize": 3}, "did you mean batch_size"),
        ({"device": "gpu"}, '"cuda"'),
        ({"frozen": "layers.7"}, "no key layers.7"),
        ({"data": {"train": (torch.zeros(4, 6), torch.zeros(3))}}, "same number of rows"),
    ],
)
def test_a_run_is_checked_before_step_1(options, message):
    with refused(message):
        small_run(**options).fit(epochs=1)


def test_epochs_are_totals(engine):
    whole, parts = (small_run(mlp(nn.Dropout()), engine=engine) for _ in range(2))
    whole.fit(epochs=3), parts.fit(steps=7), torch.rand(3), parts.fit(epochs=3)
    assert_same(whole, parts)
    assert parts.registry["run.samples"] == 150


def test_losses_are_by_step_and_their_mean_by_sample(engine):
    run = small_run(batch_size=20, engine=engine)
    each = watch(run, "train.loss", every="1 step")
    summary = run.fit(epochs=2)
    assert run.registry["train.losses"].tolist() == each[3:]
    assert summary["train.epoch_loss"] == pytest.approx((20 * each[3] + 20 * each[4] + 10 * each[5]) / 50)


def test_a_batch_loss_gets_the_network_and_the_whole_batch():
    def step(network, batch):
        outputs = network(batch[0])
        return functional.cross_entropy(outputs, batch[1]), outputs

    plain, own = small_run(engine="torch"), small_run(loss=BatchLoss(step), engine="torch")
    for run in (plain, own):
        run.add_scorer(Accuracy())
    assert plain.fit(epochs=2)["scores.validation.accuracy"] == own.fit(epochs=2)["scores.validation.accuracy"]
    assert_same(plain, own)


def test_bfloat16_computes_coarsely_and_keeps_float32_weights():
    run = small_run(precision="bfloat16")
    outputs = watch(run, "batch.outputs")
    assert run.fit(epochs=10)["scores.validation.loss"] < 0.7
    assert (outputs[0].dtype, run.registry["layers.0.weight"].dtype) == (torch.bfloat16, torch.float32)


def test_a_compiled_network_has_the_same_names_and_weights(monkeypatch):
    torch.compiler.reset()  # An earlier test may have had torch give up on some of our functions.
    compile_, calls = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda module: calls.append(1) or compile_(module, backend="aot_eager"))
    plain, compiled = small_run(engine="torch"), small_run(compile_(mlp()), out="run")
    compiled.fit(epochs=2)
    assert calls == [1] and list(compiled.registry.select("layers.**")) == list(plain.registry.select("layers.**"))
    assert_near(compiled, on_torch(epochs=2))


def test_channels_last_is_the_default_only_for_graphs():
    layers = [{"type": "conv2d", "channels": 4}, {"type": "flatten"}, {"type": "dense", "size": 3}]
    data = {"train": (torch.randn(10, 2, 4, 4), blobs(10)[1])}
    for wrap, options, expected in [
        (lambda g: g, {}, True),
        (nn.Sequential, {}, False),
        (nn.Sequential, {"channels_last": True}, True),
    ]:
        graph = Graph(layers, (2, 4, 4))
        small_run(wrap(graph), data=data, **options).fit(epochs=1)
        assert graph.get_submodule("0").weight.is_contiguous(memory_format=torch.channels_last) == expected
