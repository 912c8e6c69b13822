"""A replay must be the step that Python would have made. There is a section for each way in which it could differ."""

import collections
import functools
import random
import re
import types

import pytest
import torch
from forwards import Net
from support import assert_same, blobs, mlp, small_run, weights
from torch.nn import functional as F

from trainer import BatchLoss, RunError, Trainer
from trainer.native.optimizers import has_step_hook
from trainer.native.planning import plan
from trainer.native.planning.rules import RULES
from trainer.native.replaying import replay
from trainer.ops import accelerate

SGD = functools.partial(torch.optim.SGD, lr=0.05)


def run_of(function, engine="auto", network=None, rows=50, **options):
    """A run whose loss is `function(loss, outputs, batch)`, with statistics that a failed pass must keep."""

    def loss(network, batch):
        outputs = network(batch[0] + 0.1 * torch.randn(batch[0].shape))
        return function(F.cross_entropy(outputs, batch[1]), outputs, batch)

    network = network or mlp(torch.nn.BatchNorm1d(9), torch.nn.Tanh())
    return small_run(network, SGD, BatchLoss(loss), {"train": blobs(rows)}, engine=engine, seed=0, **options)


def engine_of_both(make, steps=12):
    """Holds the run that `make(engine)` gives against the torch engine's, and returns the engine that it ends on."""
    runs = []
    for engine in ("auto", "torch"):
        runs.append(make(engine))
        runs[-1].fit(steps=steps)
    torch.testing.assert_close(*map(weights, runs), rtol=1e-4, atol=1e-5)
    return runs[0].registry["run.engine"]


# Values that Python has read from tensors, and shapes that depend on the data.

READS = {
    "a branch": (lambda loss, y, batch: 3 * loss if batch[0].sum() > 0 else loss, "native"),
    "a branch on the outputs": (lambda loss, y, batch: 3 * loss if (y[0, 0] > y[0, 1]).item() else loss, "native"),
    "a count": (lambda loss, y, batch: loss * (1 + int(batch[1][0])), "native"),
    "a list": (lambda loss, y, batch: loss * sum((batch[0][0, :2] > 0).tolist(), 1), "native"),
    "equal tensors": (lambda loss, y, batch: loss * (1 + torch.equal(batch[1][0], batch[1][1])), "native"),
    "picked rows": (lambda loss, y, batch: loss + y[:3][batch[0][:3, 0] > 0].sum(), "native"),
    "distinct labels": (lambda loss, y, batch: loss * len(batch[1][:3].unique()), "native"),
    "a float that is new each time": (lambda loss, y, batch: loss / loss.item(), "hybrid"),
}


@pytest.mark.parametrize("name", READS)
def test_a_value_that_was_read_is_checked(name):
    function, engine = READS[name]
    assert (engine_of_both(functools.partial(run_of, function)) == "native") == (engine == "native")


@pytest.mark.parametrize("name", ["a branch", "picked rows", "a float that is new each time"])
def test_a_run_with_checks_resumes_to_the_same_bits(name):
    (whole := run_of(READS[name][0])).fit(steps=14)
    for step in (3, 6, 9, 12, 14):
        (resumed := run_of(READS[name][0], out="run")).fit(steps=step, resume=step > 3)
    assert_same(resumed, whole)


# Python state that the code has read.


def annealed(every, engine):
    weight = {"value": 1.0}
    run = run_of(lambda loss, y, batch: loss + weight["value"] * y.square().mean(), engine)
    run.add_hook(lambda _: weight.update(value=weight["value"] * 0.7), every=every)
    return run


def test_an_annealed_weight_needs_no_new_plan(monkeypatch):
    plans, make = [], plan.Plan
    monkeypatch.setattr(plan, "Plan", lambda *given: plans.append(1) or make(*given))
    monkeypatch.setattr(plan, "_plans", {})
    assert engine_of_both(functools.partial(annealed, "3 steps")) == "native" and len(plans) == 1


def test_state_that_changes_in_every_step_leaves_the_loss_to_python():
    assert engine_of_both(functools.partial(annealed, "1 step")) != "native"


@pytest.mark.parametrize("key", ["run.step", "run.epoch", "optimizer.lr"])
def test_what_the_run_changes_without_a_hook_is_followed(key):
    def make(engine):
        found = {}
        schedule = lambda done, _: 1.0 if done < 7 else 0.5  # noqa: E731
        run = run_of(lambda loss, y, batch: loss * (1 + found["read"]()), engine, rows=200, schedule=schedule)
        group = run.registry["optimizer.self"].param_groups[0]
        counters = run._session.counters
        reads = {
            "run.step": lambda: counters.step / 9,
            "run.epoch": lambda: counters.epoch,
            "optimizer.lr": lambda: 20 * group["lr"],
        }
        found["read"] = reads[key]
        return run

    engine_of_both(make, steps=25)


def test_the_registry_may_be_read_by_the_loss():
    def make(engine):
        run = run_of(lambda loss, y, batch: loss * min(1.0, (1 + run.registry["run.step"]) / 8), engine, rows=200)
        return run

    engine_of_both(make)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_tensor_that_no_optimizer_trains_collects_its_gradient(accumulate):
    def gradient(engine):
        scale = torch.ones((), requires_grad=True)
        run = run_of(lambda loss, y, batch: loss * scale, engine, accumulate=accumulate)
        run.add_hook(lambda _: setattr(scale, "grad", None), every="5 steps", times=1)
        assert run.fit(steps=9)["run.engine"] == engine
        return scale.grad

    torch.testing.assert_close(gradient("native"), gradient("torch"))


def test_a_tensor_that_is_both_the_batch_and_a_global_is_not_taken_for_the_batch():
    x, y = blobs(30)
    batches = list(zip(x.split(10), y.split(10), strict=True))

    def make(engine):
        loss = BatchLoss(lambda network, batch: F.cross_entropy(network(batch[0] - batches[0][0] + x[:10]), batch[1]))
        return small_run(None, SGD, loss, {"train": batches}, engine=engine)

    assert engine_of_both(make) == "native"


# Batches that are more than their separate tensors.


def run_on(make_batch, loss, engine):
    """Trains on `make_batch(number, x, y)` for each of six batches."""
    x, y = blobs(60)
    batches = [make_batch(number, *rows) for number, rows in enumerate(zip(x.split(10), y.split(10), strict=True))]
    return small_run(None, SGD, BatchLoss(loss), {"train": batches}, engine=engine)


@pytest.mark.parametrize(("kind", "scale"), [(list, float), (dict, torch.tensor), (collections.UserDict, bool)])
@pytest.mark.parametrize("is_read", [True, False])
def test_an_attribute_of_a_list_or_a_mapping_is_not_taken_from_the_first_batch(kind, scale, is_read):
    batch_type = type("Batch", (kind,), {})

    def make_batch(number, x, y):
        batch = batch_type([x, y] if kind is list else {0: x, 1: y})
        batch.scale = scale(number % 2)
        return batch

    def loss(network, batch):
        mean = F.cross_entropy(network(batch[0]), batch[1])
        if is_read:
            return mean * (2 if batch.scale else 1)
        return mean

    assert (engine_of_both(functools.partial(run_on, make_batch, loss), 6) == "native") != is_read


def test_an_attribute_that_only_later_batches_have_is_read():
    def make_batch(number, x, y):
        batch = collections.UserDict(x=x, y=y)
        if number > 2:
            batch.scale = 3.0
        return batch

    def loss(network, batch):
        return F.cross_entropy(network(batch["x"]), batch["y"]) * getattr(batch, "scale", 1.0)

    engine_of_both(functools.partial(run_on, make_batch, loss), 6)


def test_a_tensor_in_an_attribute_of_a_results_list_is_not_taken_from_the_recording():
    result_type = type("Result", (list,), {})

    def forward(m, x):
        result = result_type([m.layers(x)])
        result.scale = x.abs().mean()
        return result

    network = accelerate(Net(forward, layers=mlp()))
    for x in torch.randn(3, 4, 6):
        torch.testing.assert_close(network(x).scale, x.abs().mean())


@pytest.mark.parametrize("first", [0, 2])
def test_a_change_to_a_tensor_reaches_another_that_shares_its_memory(first):
    def make_batch(number, x, y):
        x = x.clone()
        return x, x[:] if number >= first else x.clone(), y.clone()

    def loss(network, batch):
        return F.cross_entropy(network(batch[0].neg_() + batch[1]), batch[2])

    engine_of_both(functools.partial(run_on, make_batch, loss), 6)


def test_labels_may_be_bytes():
    loss = lambda network, batch: F.cross_entropy(network(batch[0]), batch[1].byte())  # noqa: E731
    assert engine_of_both(functools.partial(run_on, lambda _, x, y: (x, y), loss)) == "native"


# Backward passes that are not linear, and so must start from the micro-batch's own factor.


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


@pytest.mark.parametrize("weight", [None, lambda y: 7, lambda y: 1 + y.sum()])
@pytest.mark.parametrize("by_hook", [True, False])
def test_accumulated_gradients_are_clipped_after_they_are_weighted(by_hook, weight):
    def loss(network, batch):
        outputs = network(batch[0])
        mean = F.cross_entropy(outputs if by_hook else ClippedGradient.apply(outputs), batch[1])
        return {"loss": mean, "weight": weight and weight(batch[1])}

    def make(engine):
        network = mlp()
        if by_hook:
            network[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return small_run(network, SGD, BatchLoss(loss), {"train": blobs(70)}, engine=engine, accumulate=3)

    assert engine_of_both(make, steps=6) == "native"


# Changes to an optimizer that leave its dicts as they were.


def test_betas_in_a_list_may_be_changed_in_place():
    def make(engine):
        betas = [0.9, 0.99]
        run = small_run(optimizer=lambda given: torch.optim.Adam([{"params": given, "betas": betas}]), engine=engine)
        run.add_hook(lambda _: betas.__setitem__(0, 0.1), every="3 steps", times=1)
        return run

    assert engine_of_both(make) == "native"


def test_rows_that_are_cut_off_a_parameter_leave_the_gradients_norm():
    def make(engine):
        network = mlp()
        table = network.table = torch.nn.Parameter(torch.randn(400, 3))
        run = run_of(lambda loss, y, batch: loss + (y * table[:3].sum(0)).mean(), engine, network)
        run.registry["optimizer.clip_norm"] = 0.1
        run.add_hook(lambda _: setattr(table, "data", table.data[:3]), every="3 steps", times=1)
        return run

    assert engine_of_both(make) == "native"


@pytest.mark.parametrize("is_outermost", [True, False])
def test_a_wrapper_of_the_optimizers_step_is_not_taken_for_a_schedulers(is_outermost):
    def make(engine):
        run = small_run(network := mlp(), SGD, engine=engine)
        optimizer = run.registry["optimizer.self"]

        def step(*_):
            torch.optim.SGD.step(optimizer)
            network[0].weight.data.clamp_(-0.1, 0.1)

        if not is_outermost:
            optimizer.step = types.MethodType(step, optimizer)
        torch.optim.lr_scheduler.StepLR(optimizer, 100)
        if is_outermost:
            optimizer.step = functools.wraps(optimizer.step)(step)
        return run

    engine_of_both(make)


def test_a_scheduler_alone_leaves_the_update_to_the_kernels():
    optimizer = SGD(mlp().parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 100)
    assert not has_step_hook(optimizer)


def test_one_of_several_optimizers_may_get_the_networks_last_parameter():
    def make(engine):
        network = mlp()
        optimizers = {"a": SGD(network[0].parameters()), "b": SGD([network[-1].weight])}
        loss = BatchLoss(lambda network, batch: F.cross_entropy(network(batch[0]), batch[1]))
        run = Trainer(network, optimizers, {"a": loss, "b": loss}, {"train": blobs()}, batch_size=10, engine=engine)
        run.add_hook(lambda _: optimizers["b"].add_param_group({"params": network[-1].bias}), every="3 steps", times=1)
        return run

    assert engine_of_both(make) == "native"


# Side effects and impure calls.


@pytest.mark.parametrize("effect", ["list", "print", "generator"])
def test_side_effects_happen_once_in_each_step(effect, capsys):
    def observed(engine):
        seen = []
        effects = {"list": lambda: seen.append(1), "print": lambda: print("step"), "generator": random.random}
        run = run_of(lambda loss, y, batch: loss * (1 + (effects[effect]() or 0)), engine)
        run.add_hook(lambda _: seen.append(random.random()), every="finish")
        run.fit(steps=8)
        return run.registry["run.engine"], weights(run), (seen, capsys.readouterr().out)

    ours, theirs = observed("auto"), observed("torch")
    assert ours[0] != "native" and ours[2] == theirs[2]
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=1e-5)


def test_a_cache_that_the_first_call_fills_changes_no_bit():
    cache = {}

    def function(loss, y, batch):
        if "scale" not in cache:
            cache["scale"] = torch.full((), 2.0)
        return loss * cache["scale"]

    runs = [run_of(function) for _ in range(2)]
    runs[0].add_hook(lambda _: cache.clear(), every="start")  # The checks before step 1 have filled it.
    for run in runs:
        assert run.fit(steps=6)["run.engine"] == "native"
    assert_same(*runs)


def test_a_batchs_dict_is_changed_as_python_would_change_it():
    def make(engine):
        def loss(network, batch):
            batch["x"] = batch["x"] * 0.5
            return F.cross_entropy(network(batch["x"]), batch["y"])

        x, y = blobs(20)
        batches = [{"x": x[:10], "y": y[:10]}, {"x": x[10:], "y": y[10:]}]
        return small_run(None, SGD, BatchLoss(loss), {"train": batches}, engine=engine)

    engine_of_both(make, steps=6)


# Whatever was missed.


def unwatched(monkeypatch):
    """A run whose loss reads a factor, and guards that see nothing."""
    factor = [1.0]
    monkeypatch.setattr(replay.Replay, "changed", lambda self: None)
    return factor, run_of(lambda loss, y, batch: loss * factor[0])


def test_a_change_that_was_missed_ends_the_run_with_its_place(monkeypatch):
    factor, run = unwatched(monkeypatch)
    run.add_hook(lambda _: factor.insert(0, 2.0), every="5 steps", times=1)
    with pytest.raises(RunError, match=r"mul gets 2.0 where it got 1.0 \(test_replay_rules.py, line \d+\)"):
        run.fit(steps=100)
    assert run.registry["run.step"] == 64


def test_a_change_that_was_missed_between_two_fits_is_followed(monkeypatch):
    def fitted(engine):
        factor, run = (
            unwatched(monkeypatch) if engine == "auto" else ((f := [1.0]), run_of(lambda loss, *_: loss * f[0], engine))
        )
        run.fit(steps=4)
        factor[0] = 3.0
        run.fit(steps=8)
        return weights(run)

    torch.testing.assert_close(fitted("auto"), fitted("torch"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["a branch", "a list", "picked rows"])
def test_a_review_changes_no_bit_and_takes_no_branch_for_a_change(name, monkeypatch):
    (plain := run_of(READS[name][0])).fit(steps=30)
    monkeypatch.setattr(replay, "_FIRST_REVIEW", 1)
    monkeypatch.setattr(replay, "_REVIEW_GROWTH", 2)
    (reviewed := run_of(READS[name][0])).fit(steps=30)
    assert_same(reviewed, plain)


def test_a_wrong_kernel_is_caught_before_it_changes_a_weight(monkeypatch, log):
    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setitem(RULES, "tanh", RULES["sigmoid"])
    assert engine_of_both(functools.partial(run_of, lambda loss, *_: loss)) == "torch"
    assert "a native result differs from torch's" in log[0]


def test_patterns_that_other_code_compiles_do_not_end_the_replays():
    run = run_of(lambda loss, *_: loss * len(re.sub("a", "", "ab")))
    run.add_hook(lambda registry: re.compile(f"step {registry['run.step']}"), every="1 step")
    assert run.fit(steps=40)["run.engine"] == "native"
