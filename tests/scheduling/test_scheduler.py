import itertools
import signal
import threading

import pytest
import torch
from support import Script, assert_same, metrics, refused, small_run, watch, weights

from trainer import Hook
from trainer.hooks import EarlyStop, RunningMean
from trainer.scorers import Accuracy


class Trace(Hook):
    def __init__(self, events):
        self._events = events

    def setup(self, registry):
        self._events.append(f"setup {self.name}")

    def invoke(self, registry):
        self._events.append(f"{self.name} {registry['run.step']}/{registry['run.epoch']}")

    def teardown(self, registry):
        self._events.append(f"teardown {self.name}")


def test_a_whole_trace_over_two_fits(engine):
    run, events = small_run(engine=engine), []
    for name, every in [
        ("start", "start"),
        ("resume", "resume"),
        ("three", "3 steps"),
        ("epoch", None),
        ("stop", "stop"),
    ]:
        run.add_hook(Trace(events), name, every=every)
    run.fit(steps=7)
    run.fit(epochs=2)
    names = ["start", "resume", "three", "epoch", "stop"]
    setups, teardowns = [f"setup {n}" for n in names], [f"teardown {n}" for n in reversed(names)]
    assert events == [
        *setups, "start 0/0", "three 3/0", "epoch 5/1", "three 6/1", "stop 7/1", *teardowns,
        *setups, "resume 7/1", "three 9/1", "epoch 10/2", "stop 10/2", *teardowns,
    ]  # fmt: skip


def test_phases_run_for_each_micro_batch_of_a_due_step():
    run, events = small_run(batch_size=5, accumulate=2), []
    for phase in ("update", "gradients", "loss", "batch"):
        run.add_hook(Trace(events), phase, phase=phase, every="2 steps", times=1)
    run.fit(steps=5)
    assert events[4:-4] == ["batch 1/0", "loss 1/0", "batch 1/0", "loss 1/0", "gradients 1/0", "update 2/0"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every": "2 epochs"}, [10, 20]),
        ({"every": ["5 steps", "1 epoch", "7 steps"]}, [5, 7, 10, 14, 15, 20]),
        ({"every": "4 steps", "after": "8 steps", "until": "16 steps"}, [8, 12, 16]),
        ({"every": "3 steps", "after": "1 epoch", "until": "2 epochs"}, [6, 9]),
        ({"every": "2 steps", "when": "run.step > 5", "times": 2}, [6, 8]),
        ({"when": "run.epoch >= 3"}, [15, 20]),
        ({"when": "run.step == 7"}, [7]),
        ({"when": "scores.validation.loss > 0"}, [5, 10, 15, 20]),
        ({"when": lambda registry: registry["run.epoch"] == 2}, [10]),
        ({"phase": "gradients"}, [4, 9, 14, 19]),
        ({"enabled": False}, []),
    ],
)
def test_schedules(options, steps, engine):
    run = small_run(engine=engine)
    seen = watch(run, **options)
    run.fit(epochs=4)
    assert seen == steps


def test_a_schedule_can_change_in_mid_run(engine):
    run = small_run(engine=engine)
    seen = watch(run, name="mine", every="2 steps")
    run.add_hook(Script("hooks.mine.every", ["7 steps"]), every="5 steps", times=1)
    run.fit(steps=20)
    assert seen == [2, 4, 7, 14]


def test_timed_hooks_fire_while_paused_and_nothing_trains():
    run, events = small_run(), []
    run.add_hook(Script("run.paused", [True]), every="3 steps", times=1)
    run.add_hook(lambda r: "pause 3/0" in events and r.assign("run.paused", False), "go_on", every="0.01 s")
    for event in ("pause", "continue"):
        run.add_hook(Trace(events), event, every=event)
    run.fit(steps=6)
    assert events[2:-2] == ["pause 3/0", "continue 3/0"]


def test_order_follows_priority_then_kind_then_keys():
    run, events = small_run(), []
    run.add_hook(Trace(events), "late", priority=1)
    run.add_hook(Trace(events), "reader", reads="shared.x")
    run.add_hook(Trace(events), "rollback", reads="scores.validation.loss", writes="layers.**")
    run.add_hook(Trace(events), "first_updater", reads="optimizer.lr", writes="optimizer.lr")
    run.add_hook(Trace(events), "second_updater", writes="optimizer.lr")
    run.add_hook(Trace(events), "writer", writes="shared.x")
    run.add_hook(Trace(events), "merge", writes="layers.*.weight")
    run.add_hook(Trace(events), "early", priority=-1)
    run.registry.subscribe(lambda path: path == "scores.validation.loss" and events.append("validation 5/1"))
    run.fit(epochs=1)
    order = [event.split()[0] for event in events if "/" in event]
    assert order == [
        "early",
        "merge",
        "validation",
        "rollback",
        "first_updater",
        "second_updater",
        "writer",
        "reader",
        "late",
    ]


def test_a_cycle_names_its_members():
    run = small_run()
    for name, read, write in ("abc", "bca", "cab"):
        run.add_hook(Trace([]), name, reads=f"shared.{read}", writes=f"shared.{write}")
    with refused("b -> c -> a -> b", "priority"):
        run.fit(epochs=1)


class Halve(Hook):
    when = "plateau(scores.validation.accuracy, 2, mode='max')"
    writes = ("optimizer.lr",)

    def invoke(self, registry):
        registry["optimizer.lr"] /= 2


def test_every_order_of_adding_gives_the_same_run():
    parts = [
        lambda run: run.add_scorer(Accuracy()),
        lambda run: run.add_hook(Halve()),
        lambda run: run.add_hook(EarlyStop("scores.validation.accuracy", patience=5)),
    ]
    runs = []
    for order in itertools.permutations(parts):
        runs.append(run := small_run())
        for add in order:
            add(run)
        assert run.fit(epochs=200)["run.epoch"] < 200 and run.registry["optimizer.lr"] < 0.01
        assert_same(run, runs[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"when": "scores.validation.acuracy > 0.9"}, "did you mean scores.validation.accuracy"),
        ({"reads": "shared.nothing"}, "no hook declares"),
        ({"reads": "grads.9.weight"}, "no key grads.9.weight"),
        ({"reads": "activations.hidden"}, "no key activations.hidden"),
        ({"writes": "optimizer.rate"}, "no key optimizer.rate"),
        ({"writes": "run.step"}, "read-only"),
        ({"writes": "batch.inputs"}, "only in phase batch or loss"),
        ({"reads": "grads.**", "phase": "batch"}, "does not exist yet"),
        ({"background": True}, "list them"),
        ({"background": True, "reads": "run.step", "writes": "optimizer.lr"}, "only shared.* and scores.*"),
        ({"evry": "1 step"}, "did you mean every"),
        ({"phase": "after"}, "'gradients'"),
        ({"options": {"x": 1}}, "options is not a hook option"),
    ],
)
def test_mistakes_fail_before_step_1(options, message):
    run = small_run()
    run.add_scorer(Accuracy())
    with refused(message):
        run.add_hook(Trace([]), "mine", **options)
        run.fit(epochs=1)
    assert run.registry["run.step"] == 0


def test_a_reserved_constructor_argument_is_refused():
    class Mine(Trace):
        def __init__(self, every):
            pass

    with refused("'every'", "reserved"):
        small_run().add_hook(Mine(1))


def test_a_hook_may_have_an_argument_named_options():
    class Mine(Trace):
        def __init__(self, options):
            super().__init__([])
            self.options = options

    run = small_run()
    run.add_hook(Mine("fast"))
    assert run.registry["hooks.mine.options"] == "fast"


def test_a_helper_is_attached_once_for_equal_arguments_and_schedule():
    class Needy(Trace):
        requires = (RunningMean(window=3),)

    run = small_run()
    first, second = run.add_hook(Needy([])), run.add_hook(Trace([]), requires=[RunningMean(window=3)])
    run.add_hook(Trace([]), requires=[RunningMean(window=4), RunningMean(window=3).scheduled(every="1 step")])
    assert first.requires[0] is second.requires[0] is not Needy.requires[0]
    assert sum(isinstance(hook, RunningMean) for hook in run.registry["hooks"].values()) == 3


def test_an_error_names_hook_and_step_and_everything_is_put_back():
    run, events = small_run(threads=3), []
    before = signal.getsignal(signal.SIGINT), torch.get_num_threads(), torch.get_rng_state()
    run.add_hook(Trace(events), "a", every="start")
    run.add_hook(lambda _: 1 / 0, "broken", every="3 steps")
    with pytest.raises(ZeroDivisionError) as caught:
        run.fit(epochs=1)
    assert caught.value.__notes__ == ["in hook broken, at step 3"] and events[-1] == "teardown a"
    assert (signal.getsignal(signal.SIGINT), torch.get_num_threads()) == before[:2]
    assert torch.equal(torch.get_rng_state(), before[2])


def test_each_hook_has_its_own_seeded_generator():
    def draws(seed):
        run = small_run(seed=seed)
        return [float(torch.rand((), generator=run.add_hook(Trace([]), name).generator)) for name in "ab"]

    assert draws(0) == draws(0) and len({*draws(0), *draws(1)}) == 4


class Slow(Hook):
    """Cannot finish until training has gone on, and then reports the weights that it was given."""

    every, background = "4 steps", True
    reads, writes = ("layers.0.weight",), ("shared.sum",)

    def __init__(self):
        self._go = threading.Semaphore(0)

    def invoke(self, registry):
        assert self._go.acquire(timeout=60)
        registry["shared.sum"] = float(registry["layers.0.weight"].sum())


def test_a_background_hook_sees_step_k_and_is_delivered_at_its_next_firing(engine):
    run, sums, seen = small_run(engine=engine, out="run"), {}, []
    slow = run.add_hook(Slow())
    run.add_hook(lambda r: sums.update({r["run.step"]: float(weights(run)["0.weight"].sum())}), every="4 steps")
    run.add_hook(lambda _: slow._go.release(), every="1 step", when="run.step == 6 or run.step == 10")
    run.add_hook(lambda r: seen.append((r["run.step"], r["shared.sum"])), when="shared.sum < 100")
    run.fit(steps=11)
    assert seen == [(8, sums[4]), (11, sums[8])]
    assert {row["run.step"]: row["shared.sum"] for row in metrics("run") if "shared.sum" in row} == sums


def test_a_background_error_fails_the_run():
    run = small_run()
    run.add_hook(lambda registry: registry["optimizer.lr"], "peek", background=True, reads="run.step")
    with refused("hook peek, in the background, for step 5", "optimizer"):
        run.fit(epochs=1)


@pytest.mark.parametrize(
    ("when", "steps"),
    [
        ("repeated(scores.validation.loss < 9 and train.epoch_loss < 9, 3)", [15]),
        ("new_min(train.epoch_loss) or train.loss > 99", [5, 10, 15]),
    ],
)
def test_keys_of_different_clocks_in_one_condition(when, steps):
    seen = watch(run := small_run(), when=when)
    run.fit(epochs=3)
    assert seen == steps


def test_editing_an_option_keeps_the_firing_that_is_due():
    (run := small_run()).add_hook(Script("hooks.mine.times", [99]), every="4 steps")
    seen = watch(run, name="mine", every="2 steps")
    run.fit(steps=10)
    assert seen == [2, 4, 6, 8, 10]


def test_a_hook_is_set_up_once_it_is_enabled_and_the_engine_follows():
    run, events = small_run(), []
    run.add_hook(Trace(events), "late", every="1 step", phase="loss", enabled=False)
    run.add_hook(lambda _: events.append("begun"), every="start")
    run.add_hook(Script("hooks.late.enabled", [True]), every="3 steps")
    assert run.fit(steps=5)["run.engine"] == "torch"
    assert events == ["begun", "setup late", "late 3/0", "late 4/0", "teardown late"]


def test_a_broken_hook_can_be_replaced_and_the_run_goes_on():
    (run := small_run()).add_hook(lambda registry: registry["lr"], "mine")
    with refused("did you mean optimizer.lr"):
        run.fit(epochs=2)
    run.remove_hook("mine")
    seen = watch(run, name="mine")
    run.fit(epochs=2)
    assert seen == [10]
