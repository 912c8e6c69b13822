"""A fork is its parent up to any step, and without changes it ends in its parent's bits."""

import json
import random
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from eventful import eventful, events, keep_only_first_checkpoint, losses, make_eventful_run, send
from forks import forked_workers
from safetensors.torch import load_file
from support import ROOT, Script, assert_same, blobs, command, config, metrics, refused, small_run, until
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer import RunError, hooks
from trainer.storage import channel


def model(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("engine", ["native", "hybrid", "torch"])
def test_forks_at_random_steps_end_in_the_parents_bits(engine, log):
    parent = make_eventful_run("parent", engine=engine)
    assert {"edit", "timer", "wrote", "resume"} <= {event["kind"] for event in events("parent")}
    keep_only_first_checkpoint("parent")
    for at in (
        0,
        7,
        31,
        60,
        75,
        *random.Random(engine).sample(range(8, 30), 1),
        *random.Random(engine).sample(range(32, 59), 1),
    ):
        fork = eventful(f"fork-{at}", lr=0.01 if at < 31 else 0.02, engine=engine)
        fork.fit(resume="parent", at=at)
        assert_same(fork, parent)
        assert Path(f"fork-{at}/steps.bin").read_bytes() == Path("parent/steps.bin").read_bytes()
        assert losses(f"fork-{at}") == losses("parent")
        origin = json.loads(Path(f"fork-{at}/origin.json").read_text())
        assert (origin["parent"], origin["step"]) == (str(Path("parent").resolve()), at)
    assert "nothing was changed" not in " ".join(log)
    second = eventful("second", engine=engine)
    second.fit(resume="fork-0", at=12)
    assert_same(second, parent)


def test_a_change_holds_from_the_step_on_and_outlasts_the_parents_edit_of_it():
    send(parent := small_run(out="parent"), {20: [["set", {"optimizer.lr": 0.5, "optimizer.eps": 0.1}]]})
    parent.fit(steps=30)
    fork = small_run(optimizer=lambda each: torch.optim.Adam(each, 0.003), out="fork")
    fork.fit(steps=30, resume="parent", at=13)
    by_hand = small_run()
    by_hand.fit(steps=13)
    by_hand.registry["optimizer.lr"] = 0.003
    by_hand.fit(steps=20)
    by_hand.registry["optimizer.eps"] = 0.1
    by_hand.fit(steps=30)
    assert_same(fork, by_hand)
    difference = fork.diff("parent")
    assert difference.first_step == 15 and difference.settings == {"optimizer.lr": [0.003, 0.01]}


def test_a_fork_that_is_interrupted_still_repeats_the_later_edits():
    parent = make_eventful_run("parent")
    send(fork := eventful("fork"), {15: [["stop", None]]})
    assert fork.fit(resume="parent", at=3)["run.step"] == 15
    (resumed := eventful("fork")).fit(steps=75, resume=True)
    assert_same(resumed, parent)


def test_an_edit_during_a_pause_comes_after_that_steps_hooks():
    def make(out):
        run = small_run(out=out)
        run.add_hook(lambda r: r.assign("optimizer.lr", r["optimizer.lr"] / 2), "halve", every="5 steps")
        return run

    def steer():
        until(lambda: parent.registry["run.paused"])
        time.sleep(0.1)
        channel.ask(Path("parent"), ["set", {"optimizer.lr": 0.2}])
        channel.ask(Path("parent"), ["continue", None])

    send(parent := make("parent"), {10: [["pause", None]]})
    threading.Thread(target=steer).start()
    parent.fit(steps=14)
    keep_only_first_checkpoint("parent")
    (fork := make("fork")).fit(resume="parent", at=2)
    assert fork.registry["optimizer.lr"] == 0.2
    assert_same(fork, parent)


@pytest.mark.parametrize("options", [{"after": "0.003 s"}, {"until": "0.02 s"}, {"when": "run.train_seconds > 0.01"}])
def test_a_window_of_time_opens_at_the_recorded_step(options):
    def make(out, delay):
        run = small_run(
            loss=lambda x, y: time.sleep(*delay) or nn.functional.cross_entropy(x, y), out=out, engine="torch"
        )
        run.add_hook(
            lambda r: r.assign("layers.0.bias", r["layers.0.bias"].detach() / 2), "shrink", every="1 step", **options
        )
        return run

    (parent := make("parent", [0.002])).fit(steps=25)
    (fork := make("fork", [0.0])).fit(resume="parent", at=1)
    assert_same(fork, parent)


def test_a_checkpoint_can_stand_for_its_run_also_when_it_is_alone():
    (parent := small_run(out="parent")).add_hook(hooks.Checkpoint(keep=None), "all", every="4 steps")
    parent.fit(steps=15)
    shutil.copy("parent/checkpoints/all-000000008.safetensors", "alone.safetensors")
    for path, at in (
        ("parent/checkpoints/all-000000008.safetensors", None),
        ("alone.safetensors", None),
        ("parent", 9),
    ):
        (fork := small_run(out=f"fork-{len(path)}")).fit(steps=15, resume=path, at=at)
        assert_same(fork, parent)
    with refused("not a checkpoint", "load_weights"):
        small_run(out="other").fit(steps=15, resume="parent/model.safetensors")


def test_weights_that_the_program_changes_between_fits_are_kept_for_later_forks(log):
    (parent := small_run(out="parent")).fit(steps=6)
    parent.registry["layers.0.bias"] = 3.0
    parent.fit(steps=12)
    parent.fit(steps=18)
    for path in Path("parent/checkpoints").glob("autosave*"):
        path.unlink()
    (fork := small_run(out="late")).fit(resume="parent", at=9)
    assert_same(fork, parent)
    assert "built anew" not in " ".join(log)
    small_run(out="early").fit(resume="parent", at=3)
    assert "had its weights changed between two calls" in " ".join(log)


class Noise:
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        for _ in range(12):
            x = self.draw()
            yield x, x[:, :3].argmax(1)


SOURCES = {
    "a loader": lambda: DataLoader(TensorDataset(*blobs()), 10, shuffle=True),
    "a stream of torch's random numbers": lambda: Noise(lambda: torch.randn(5, 6)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_other_sources_of_batches(name):
    (parent := small_run(data={"train": SOURCES[name]()}, out="parent")).fit(steps=30)
    (fork := small_run(data={"train": SOURCES[name]()}, out="fork")).fit(resume="parent", at=17)
    assert_same(fork, parent)


def test_a_stream_that_keeps_no_state_is_found_out_and_leaves_no_folder():
    def make(out):
        return small_run(data={"train": Noise(lambda: torch.randn(5, 6) + time.time() % 1)}, out=out)

    make("parent").fit(steps=30)
    with pytest.raises(RunError, match=r"not exact.*at step 1 its loss is"):
        make("fork").fit(resume="parent", at=17)
    assert sorted(path.name for path in Path().iterdir()) == ["parent"]


def test_hooks_with_state_and_frozen_weights_are_forked_too():
    def make(out):
        network = nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))
        torch.manual_seed(0)
        network.apply(lambda each: isinstance(each, nn.Linear) and each.reset_parameters())
        run = small_run(network, out=out, frozen="layers.1", seed=0)
        run.add_hook(hooks.EMA())
        run.add_hook(Script("optimizer.lr", [0.02, 0.001, 0.03]), every="6 steps")
        run.add_hook(hooks.Checkpoint(keep=1), "best", when="new_min(scores.validation.loss)")
        return run

    (parent := make("parent")).fit(steps=22)
    (fork := make("fork")).fit(resume="parent", at=14)
    shutil.rmtree("parent/checkpoints")
    assert_same(fork.registry["shared.ema.network"], parent.registry["shared.ema.network"])
    assert metrics("fork") == metrics("parent") and fork.replay(first=2, last=2)[0]["step"] == 2


def test_wrong_arguments_are_refused():
    (parent := small_run(out="parent")).fit(steps=6)
    small_run(out="taken").fit(steps=1)
    for make, arguments, message in (
        (lambda: small_run(out="a"), {"resume": "parent", "at": 7}, "from 0 to 6"),
        (lambda: small_run(out="a"), {"resume": True, "at": 2}, "makes a fork"),
        (lambda: small_run(out="a"), {"resume": "nowhere"}, "not a run's folder"),
        (lambda: small_run(out="a", seed=5), {"resume": "parent", "at": 2}, "the seed was"),
        (lambda: small_run(out="taken"), {"resume": "parent"}, "holds an earlier run"),
        (small_run, {"resume": "parent"}, "new folder as out"),
        (lambda: parent, {"resume": "taken"}, "make a new Trainer"),
    ):
        with refused(message):
            make().fit(steps=9, **arguments)
    assert "made in Python" in command("fork", "parent", "--out", "a", code=2).stderr


def test_the_command_follows_resumes_that_built_the_run_anew():
    path = config()
    command("fit", path, "--out", "parent", "--set", "run.steps=12")
    command("fit", path, "--out", "parent", "--resume", "--set", "run.steps=24", "--set", "optimizer.lr=0.002")
    command("fit", path, "--out", "parent", "--resume", "--set", "run.steps=36", "--set", "run.batch_size=7")
    command(
        "fit", path, "--out", "parent", "--resume", "--set", "run.steps=48", "--set", "optimizer.schedule.type=cosine"
    )
    for each in Path("parent/checkpoints").glob("autosave*"):
        each.unlink()
    for at in (5, 12, 24, 30, 41):
        assert "warning" not in command("fork", "parent", "--at", at, "--out", f"fork-{at}").stderr
        assert_same(model(f"fork-{at}"), model("parent"))
        assert json.loads(command("diff", "parent", f"fork-{at}", "--json").stdout)["first_step"] is None
    lines = command("replay", "parent", "--from", 22, "--to", 38, "--log", "run.batch_size", "train.loss").stdout
    assert [json.loads(line)["run.batch_size"] for line in lines.splitlines()][2:5] == [16, 7, 7]


@pytest.mark.parametrize("change", ["run.batch_size=7", "optimizer.lr=0.02"])
def test_a_fork_that_repeats_its_parents_resume_has_no_edit_of_its_own(change):
    path = config()
    command("fit", path, "--out", "parent", "--set", "run.steps=6")
    command("fit", path, "--out", "parent", "--resume", "--set", "run.steps=9", "--set", change)
    command("fork", "parent", "--at", 3, "--out", "fork")
    assert json.loads(command("diff", "parent", "fork", "--json").stdout)["edits"] == [[], []]


def test_the_command_makes_what_a_resume_with_those_changes_does():
    path = config()
    changes = ("--set", "optimizer.lr=0.1", "--set", "run.batch_size=5", "--set", "run.steps=33")
    command("fit", path, "--out", "parent", "--set", "run.steps=40")
    command("fit", path, "--out", "by-hand", "--set", "run.steps=17")
    command("fit", path, "--out", "by-hand", "--resume", *changes)
    assert (
        "cannot resume" in command("fork", "parent", "--at", 17, "--out", "fork", "--set", "run.seed=3", code=2).stderr
    )
    command("fork", "parent", "--at", 17, "--out", "fork", *changes)
    assert_same(model("fork"), model("by-hand"))
    for run in ("fork", "by-hand"):
        command("fit", f"{run}/config.toml", "--resume", "--set", "run.steps=45")
    assert_same(model("fork"), model("by-hand"))
    assert json.loads(Path("fork/origin.json").read_text())["step"] == 17
    assert "Step 18 is the first" in command("diff", "parent", "fork").stdout


@pytest.mark.long
def test_the_commands_start_the_runs_workers():
    with forked_workers():
        command("fit", config(), "--out", "parent", "--set", "run.steps=20", "--workers", 2)
        command("fit", "config.toml", "--out", "parent", "--set", "run.steps=30", "--resume")
        command("fork", "parent", "--at", 9, "--out", "fork")
    assert_same(model("fork"), model("parent"))


def test_a_released_run_is_forked_as_far_as_its_checkpoints_allow():
    shutil.copytree(ROOT / "tests/fixtures/version_2", ".", dirs_exist_ok=True)
    assert "its first is at step 7" in command("fork", "parts", "--at", 3, "--out", "early", code=2).stderr
    command("fork", "parts", "--at", 7, "--out", "fork")
    command("fit", "parts/config.toml", "--resume")
    assert_same(model("fork"), model("parts"))
    command("fork", "parts", "--at", 9, "--out", "later")
    assert_same(model("later"), model("parts"))
