"""Every scheduler that torch has gives a hand-written loop's rates."""

import inspect
import math

import pytest
import torch
from support import assert_resumes, assert_same, blobs, command, config, mlp, refused, small_run, watch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim import swa_utils

from trainer import Trainer, hooks, scorers

EPOCHS, PER_EPOCH = 6, 5
ARGUMENTS = {
    "LambdaLR": lambda o: {"lr_lambda": [lambda n: 1 / (1 + n), lambda n: 0.9**n]},
    "MultiplicativeLR": lambda o: {"lr_lambda": lambda n: 0.9},
    "StepLR": lambda o: {"step_size": 2, "gamma": 0.7},
    "MultiStepLR": lambda o: {"milestones": [2, 4, 20], "gamma": 0.5},
    "ExponentialLR": lambda o: {"gamma": 0.9},
    "CosineAnnealingLR": lambda o: {"T_max": 4, "eta_min": 0.001},
    "CosineAnnealingWarmRestarts": lambda o: {"T_0": 2, "T_mult": 2},
    "CyclicLR": lambda o: {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2, "mode": "triangular2"},
    "OneCycleLR": lambda o: {"max_lr": [0.1, 0.2], "total_steps": EPOCHS * PER_EPOCH},
    "SequentialLR": lambda o: {
        "schedulers": [schedulers.LinearLR(o, 0.1, total_iters=3), schedulers.CosineAnnealingLR(o, 30)],
        "milestones": [3],
    },
    "ChainedScheduler": lambda o: {"schedulers": [schedulers.ConstantLR(o, 0.5, 2), schedulers.ExponentialLR(o, 0.9)]},
    "ReduceLROnPlateau": lambda o: {"patience": 0, "factor": 0.5, "threshold": 0.5},
    "SWALR": lambda o: {"swa_lr": 0.01, "anneal_epochs": 4},
}
KINDS = {
    name: kind
    for module in (schedulers, swa_utils)
    for name, kind in inspect.getmembers(module, inspect.isclass)
    if issubclass(kind, schedulers.LRScheduler) and kind is not schedulers.LRScheduler and name[0] != "_"
}


def two_groups(network):
    groups = [{"params": network[0].parameters()}, {"params": network[2].parameters(), "lr": 0.03}]
    return torch.optim.SGD(groups, 0.1, momentum=0.9)


def scheduler_of(name, optimizer):
    return KINDS[name](optimizer=optimizer, **ARGUMENTS.get(name, lambda o: {})(optimizer))


def settings_of(optimizer):
    return [(group["lr"], group["momentum"]) for group in optimizer.param_groups]


def by_hand(by_step=(), by_epoch=()):
    """Returns the network, and each group's rate and momentum in each step."""
    optimizer, seen = two_groups(network := mlp()), []
    by_step, by_epoch = ([scheduler_of(name, optimizer) for name in names] for names in (by_step, by_epoch))
    (x, y), held_out = blobs(), blobs(21, 1)
    for _ in range(EPOCHS):
        for inputs, targets in zip(x.split(10), y.split(10), strict=True):
            seen.append(settings_of(optimizer))
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs), targets).backward()
            optimizer.step()
            for scheduler in by_step:
                scheduler.step()
        loss = nn.functional.cross_entropy(network(held_out[0]), held_out[1]).item()
        for scheduler in by_epoch:
            scheduler.step(loss) if isinstance(scheduler, schedulers.ReduceLROnPlateau) else scheduler.step()
    return network, seen


def scheduled_run(by_step=(), by_epoch=(), **options):
    """The schedulers are made after the Trainer, and so set their first rates behind its back."""
    optimizer = two_groups(network := mlp())
    run = small_run(network, lambda _: optimizer, shuffle=False, **options)
    for every, names in (("1 step", by_step), ("1 epoch", by_epoch)):
        for name in names:
            hook = hooks.TorchSchedule(scheduler_of(name, optimizer))
            run.add_hook(hook, name.lower(), **({} if name == "ReduceLROnPlateau" else {"every": every}))
    return run


def rates_in(run):
    seen = []
    run.add_hook(lambda r: seen.append(settings_of(r["optimizer.self"])), "rates", every="1 step", phase="batch")
    return seen


CASES = [
    pytest.param({unit: [name]}, id=f"{name}-{unit}")
    for name in KINDS
    for unit in ("by_step", "by_epoch")
    if (name, unit) != ("ReduceLROnPlateau", "by_step")
]
CASES.append(pytest.param({"by_step": ["LinearLR"], "by_epoch": ["StepLR", "ReduceLROnPlateau"]}, id="several"))


def test_the_listing_finds_torchs_schedulers():
    assert len(KINDS) >= 16 and set(ARGUMENTS) <= set(KINDS)


@pytest.mark.parametrize("case", CASES)
def test_the_rates_and_weights_are_a_hand_loops(case):
    network, expected = by_hand(**case)
    assert len({str(each) for each in expected}) > 1
    seen = rates_in(run := scheduled_run(**case, engine="torch"))
    run.fit(epochs=EPOCHS)
    assert seen == expected
    assert_same(run, network)
    (native := scheduled_run(**case, engine="native")).fit(epochs=EPOCHS)
    torch.testing.assert_close(native.registry["network.self"].state_dict(), network.state_dict())


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_scheduler_goes_on_as_an_unbroken_one(case):
    scheduled_run(**case, out="run", engine="torch").fit(steps=13)
    seen = rates_in(run := scheduled_run(**case, out="run", engine="torch"))
    run.fit(epochs=EPOCHS, resume=True)
    assert seen == by_hand(**case)[1][13:]


def given(make, **options):
    optimizer = torch.optim.SGD((network := mlp()).parameters(), 0.1)
    return small_run(network, lambda _: optimizer, schedule=make(optimizer), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: schedulers.StepLR(o, 10),
        lambda o: schedulers.MultiStepLR(o, [15]),
        lambda o: schedulers.ExponentialLR(o, 0.9),
        lambda o: schedulers.CosineAnnealingLR(o, 30),
        lambda o: schedulers.CosineAnnealingLR(o, 30, eta_min=0.01),
        lambda o: schedulers.OneCycleLR(o, 0.1, 30),
        lambda o: schedulers.PolynomialLR(o, 30),
        lambda o: schedulers.LambdaLR(o, lambda epoch: max(0, 1 - epoch / 30)),
        lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, 25)], [5]),
    ],
)
def test_a_scheduler_that_is_meant_for_epochs_is_a_question(make):
    run = given(make)
    with refused('every = "1 epoch"'):
        run.fit(epochs=30)
    assert run.registry["run.step"] == 0
    answered = given(lambda o: hooks.TorchSchedule(make(o)).scheduled(every="1 epoch"))
    assert answered.fit(epochs=30)["run.step"] == 150


@pytest.mark.parametrize(
    "make",
    [
        lambda o: schedulers.StepLR(o, 50),
        lambda o: schedulers.ExponentialLR(o, 0.001 ** (1 / 150)),
        lambda o: schedulers.CosineAnnealingLR(o, 150),
        lambda o: schedulers.CosineAnnealingWarmRestarts(o, 5),
        lambda o: schedulers.CyclicLR(o, 0.001, 0.1, 5),
        lambda o: schedulers.OneCycleLR(o, 0.1, 150),
        lambda o: schedulers.LinearLR(o, 0.01, total_iters=10),
        lambda o: schedulers.LambdaLR(o, lambda step: min((step + 1) / 10, (10 / (step + 1)) ** 0.5)),
        lambda o: hooks.TorchSchedule(schedulers.StepLR(o, 10)).scheduled(every="1 step"),
    ],
)
def test_a_scheduler_that_is_meant_for_steps_is_not(make):
    rates = watch(run := given(make), "optimizer.current_lr", every="1 step")
    run.fit(epochs=30)
    optimizer, expected = torch.optim.SGD(mlp().parameters(), 0.1), []
    scheduler = getattr(made := make(optimizer), "_scheduler", made)
    for _ in range(150):
        optimizer.step(), scheduler.step()
        expected.append(optimizer.param_groups[0]["lr"])
    assert rates == expected


def test_a_function_that_gives_the_rate_itself_is_no_question():
    def triangle(optimizer):
        optimizer.param_groups[0]["lr"] = 1.0
        return schedulers.LambdaLR(optimizer, lambda step: 0.01 * (1 - abs(step - 75) / 75))

    rates = watch(run := given(triangle), "optimizer.current_lr", every="75 steps")
    run.fit(epochs=30)
    assert rates == [0.01, 0]


def test_without_a_length_the_question_comes_after_the_first_epoch():
    class Batches:
        def __iter__(self):
            return zip(*(each.split(10) for each in blobs()), strict=True)

    run = given(lambda o: schedulers.StepLR(o, 10), data={"train": Batches()})
    with refused('every = "1 epoch"'):
        run.fit(epochs=30)
    assert run.registry["run.step"] == 6


def test_a_changed_argument_of_an_inner_scheduler_refuses_a_resume():
    def make(gamma):
        return given(lambda o: schedulers.ChainedScheduler([schedulers.ExponentialLR(o, gamma)]), out="run")

    make(0.99).fit(steps=3)
    with refused("other arguments"):
        make(0.98).fit(steps=6, resume=True)


def test_a_scheduler_by_epoch_resumes_with_its_metrics():
    assert_resumes(lambda out: scheduled_run(by_epoch=["StepLR"], out=out), epochs=4)


def test_a_scheduler_that_format_2_stepped_with_the_runs_step_is_put_right():
    run = scheduled_run(by_epoch=["StepLR"])
    hook = run.registry["hooks.steplr"]
    wrong = hook.state_dict()["scheduler"] | {"last_epoch": 20, "_step_count": 5}
    hook.setup(run.registry)
    hook.load_state_dict(hook.state_dict() | {"scheduler": wrong, "rates": [(0.1 * 0.7**10, 0.1)]})
    assert run.registry["optimizer.current_lr"] == pytest.approx(0.1 * 0.7**2)


def test_reduce_on_plateau_knows_which_way_its_score_is_better():
    with refused('mode = "max"'):
        given(lambda o: hooks.TorchSchedule(schedulers.ReduceLROnPlateau(o), "scores.validation.accuracy"))
    with refused('mode = "min"', "key"):
        given(lambda o: schedulers.ReduceLROnPlateau(o, "max"))
    schedule = {"type": "torch.optim.lr_scheduler:ReduceLROnPlateau", "key": "scores.validation.accuracy"}
    assert (
        Trainer.from_config(config(), {"optimizer.schedule": schedule}).registry["hooks.schedule"]._scheduler.mode
        == "max"
    )
    command(
        "describe",
        "config.toml",
        "--set",
        "optimizer.schedule={type='torch.optim.lr_scheduler:StepLR', step_size=5}",
        code=2,
    )


@pytest.mark.parametrize(("name", "sign"), [("accuracy", 1), ("top5_acc", 1), ("dice_loss", -1), ("rmse", -1)])
def test_a_score_that_improves_is_no_plateau(name, sign):
    run = small_run()
    key = f"scores.own.{name}"
    run.add_hook(lambda r: r.__setitem__(key, sign * min(r["run.step"], 6)), "score", every="1 step", writes=key)
    steps = watch(run, when=f"plateau({key}, 3)")
    run.fit(steps=10)
    assert steps == [9]


def test_a_plateau_of_a_score_whose_name_says_nothing_needs_its_mode():
    run = small_run()
    run.add_scorer(scorers.Accuracy(), name="hits")
    with refused("scores.validation.hits", 'mode="max"'):
        run.add_hook(hooks.Stop(), when="plateau(scores.validation.hits, 3)")


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize(
    "make",
    [
        lambda o: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=0, threshold=0.9, min_lr=0.01),
        lambda o: schedulers.CosineAnnealingLR(o, 30, eta_min=0.01),
        lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    ],
    ids=["plateau", "cosine", "lambda"],
)
def test_a_scheduler_goes_on_from_a_warm_up_that_is_written_to_param_groups(make, engine):
    def warm_up(optimizer, step):
        if step < 8:
            optimizer.param_groups[0]["lr"] = 0.1 * step / 8

    def build(out):
        optimizer = torch.optim.SGD((network := mlp()).parameters(), 0.1)
        data = {"train": blobs(), "validation": blobs()}
        run = Trainer(
            network, optimizer, "cross_entropy", data, schedule=make(optimizer), batch_size=10, engine=engine, out=out
        )
        run.add_hook(lambda registry: warm_up(optimizer, registry["run.step"]), "warm_up", every="1 step", priority=0)
        return run

    rates = watch(run := build(None), "optimizer.current_lr", every="1 step", phase="gradients")
    run.fit(steps=30)
    scheduler, expected = make(optimizer := torch.optim.SGD(mlp().parameters(), 0.1)), []
    is_plateau = isinstance(scheduler, schedulers.ReduceLROnPlateau)
    for step in range(1, 31):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if not is_plateau:
            scheduler.step()
        warm_up(optimizer, step)
        if is_plateau and not step % 5:
            scheduler.step(1.0)
    assert rates == pytest.approx(expected, rel=1e-12)
    assert_resumes(build, breaks=(5, 15), steps=30)


def test_a_function_need_not_have_a_value_beyond_the_run():
    data = {"train": iter([blobs(10)] * 6)}
    (run := small_run(data=data, schedule=lambda step, _: math.sqrt(1 - step / 8))).fit(epochs=1)
    assert run.registry["optimizer.current_lr"] == pytest.approx(run.registry["optimizer.lr"] / 2)


def test_a_function_needs_the_runs_length_only_if_it_uses_it():
    class Batches:
        def __iter__(self):
            return zip(*(each.split(10) for each in blobs()), strict=True)

    (run := small_run(data={"train": Batches()}, schedule=lambda step, _: 0.5**step)).fit(epochs=1)
    assert run.registry["optimizer.current_lr"] == pytest.approx(run.registry["optimizer.lr"] / 32)
    with refused("needs the run's length"):
        small_run(data={"train": Batches()}, schedule=lambda step, total: step < 9 or step / total).fit(epochs=1)


@pytest.mark.parametrize("first", [0, 0.3])
@pytest.mark.parametrize("pause", [None, 4])
def test_schedulers_that_a_hook_steps_keep_their_rates_in_a_further_fit_and_a_resume(first, pause):
    def schedule(step):
        return 0 if step == pause else min(1, first + step / 7)

    def build(out):
        optimizer = torch.optim.SGD((network := mlp()).parameters(), 0.1)
        scheduler = schedulers.LambdaLR(optimizer, schedule)
        run = Trainer(network, optimizer, "cross_entropy", {"train": blobs()}, batch_size=10, engine="torch", out=out)
        run.add_hook(lambda _: scheduler.step(), "step", every="1 step")
        return run

    rates = watch(run := build(None), "optimizer.current_lr", every="1 step", phase="gradients")
    for steps in range(1, 13):
        run.fit(steps=steps)
    assert rates == [0.1 * schedule(step) for step in range(12)]
    assert_resumes(build, breaks=(2, 4, 5, 9), steps=12)
