"""`run.profile` and `trainer profile`."""

import json
import time
from pathlib import Path

import pytest
import torch
from forwards import Net
from support import assert_same, blobs, command, config, mlp, refused, small_run
from torch import nn

from trainer import Hook, hooks


def odd(m, x):
    return m.rest(x.cumprod(1))


@pytest.mark.parametrize("engine", ["native", "hybrid", "torch"])
def test_it_names_layers_operations_and_the_line_of_what_torch_runs(engine):
    profile = small_run(Net(odd, rest=mlp(nn.BatchNorm1d(9), nn.Tanh())), engine=engine).profile(steps=7)
    assert (profile.engine, profile.steps) == (engine, 7)
    assert {"network", "layers.rest.0", "layers.rest.1", "layers.rest.3", "loss"} <= profile.layers.keys()
    (unknown,) = (each for each in profile.operations if each["name"] == "cumprod")
    assert (unknown["by"], unknown["line"]) == ("torch", f"test_profile.py, line {odd.__code__.co_firstlineno + 1}")
    assert {each["by"] for each in profile.operations if each["name"] == "addmm"} == {
        "torch" if engine == "torch" else "native"
    }
    parts = [profile.data, profile.passes, profile.optimizer, sum(profile.hooks.values()), profile.other]
    assert min(parts[:4]) > 0 and sum(parts) == pytest.approx(profile.seconds)
    assert sum(profile.layers.values()) == pytest.approx(profile.passes)


def test_a_slow_source_and_a_slow_hook_are_each_charged_their_wait():
    class Slow:
        def __iter__(self):
            for _ in range(30):
                time.sleep(0.004)
                yield blobs(10)

    run = small_run(data={"train": Slow()})
    run.add_hook(lambda _: time.sleep(0.012), "sleepy", every="2 steps")
    profile = run.profile(steps=4)
    assert profile.data >= 0.004 and profile.hooks["sleepy"] >= 0.006


class Halving(Hook):
    every = "3 steps"

    def __init__(self):
        self.count = 0

    def invoke(self, registry):
        self.count += 1
        registry["optimizer.lr"] = registry["optimizer.lr"] / 2
        registry["layers.2.p"] = 0.5 / self.count
        registry["layers.0.frozen"] = self.count % 2 == 1


@pytest.mark.parametrize("out", [None, "run"])
def test_it_leaves_the_run_as_it_was(out, engine):
    def fitted(is_profiled):
        network = mlp(nn.BatchNorm1d(9), nn.Dropout())
        options = {"schedule": {"type": "cosine"}, "engine": engine, "out": out and f"{out}-{is_profiled}"}
        run = small_run(network, **options)
        hook = run.add_hook(Halving())
        run.add_hook(hooks.EarlyStop(patience=100))
        for steps in (4, 11):
            if is_profiled:
                run.profile(steps=5)
            run.fit(steps=steps)
        return run, hook.count, run.history().drop("run.train_seconds", strict=False).height, torch.rand(1)

    ours, theirs = fitted(True), fitted(False)
    assert_same(ours[0], theirs[0])
    assert ours[1:] == theirs[1:]


def test_an_iterator_is_not_used_up():
    with refused("iterator"):
        small_run(data={"train": iter([blobs(10)] * 50)}).profile()


def test_the_command_prints_tables_or_json_and_writes_nothing():
    path = config()
    before = set(Path().rglob("*"))
    assert "forward and backward" in command("profile", path).stdout
    found = json.loads(command("profile", path, "--steps", "3", "--json").stdout)
    assert (found["engine"], found["steps"]) == ("native", 3) and "layers.hidden" in found["layers"]
    assert set(Path().rglob("*")) == before


CHANGES = {
    "a new layer": lambda network: network.__setitem__(1, nn.ReLU()),
    "a forward hook": lambda network: network[0].register_forward_hook(lambda *given: 2 * given[2]),
    "a gradient hook": lambda network: network[0].weight.register_hook(lambda gradient: -gradient),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_hook_does_to_the_networks_structure_is_taken_back(change):
    plain, profiled = small_run(), small_run()
    for run in (plain, profiled):
        run.add_hook(lambda r: CHANGES[change](r["network.self"]), "change", every="5 steps", times=1)
    profiled.profile(steps=2)
    for run in (plain, profiled):
        run.fit(steps=8)
    assert_same(profiled, plain)


def test_a_run_without_a_length_is_profiled_within_its_one_cycle():
    network = mlp()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=50)
    assert small_run(network, lambda _: optimizer, schedule=schedule).profile().steps == 20


def test_the_passes_that_the_native_engine_leaves_to_torch_are_timed():
    batches = [blobs(rows) for rows in range(10, 50)]
    profile = small_run(data={"train": batches}).profile(steps=10)
    assert profile.engine == "native"
    assert {each["by"] for each in profile.operations} == {"torch"} and profile.layers["layers.0"] > 0
