"""A save that fails is never reported as one, and a run removes only its own files."""

import contextlib
import errno
import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import Script, assert_same, command, config, refused, small_run, weights

from trainer import RunError, hooks
from trainer.storage import atomic


@contextlib.contextmanager
def full_disk(is_full=lambda name: True):
    def sync(path):
        if path.name.endswith(atomic.PARTIAL) and is_full(path.name):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch.object(atomic, "sync", sync):
        yield


def test_a_run_whose_last_checkpoint_is_missing_fails_and_can_be_resumed():
    with full_disk(lambda name: "autosave" in name), pytest.raises(RunError, match="autosave did not save.*No space"):
        small_run(out="run").fit(steps=7)
    assert json.loads(Path("run/summary.json").read_text())["run.failure"]
    (run := small_run(out="run")).fit(steps=7, resume=True)
    (whole := small_run()).fit(steps=7)
    assert_same(run, whole)


def test_a_later_checkpoint_makes_up_for_one_that_failed():
    (run := small_run(out="run")).add_hook(hooks.Checkpoint(), every="2 steps")
    with full_disk(lambda name: "000000002" in name):
        assert run.fit(steps=5)["run.stop_reason"] == "finished"


def test_the_best_weights_are_saved_at_the_end_if_their_first_save_failed():
    run, seen = small_run(out="run"), {}
    run.add_hook(Script("shared.score", [1, 3, 2, 0]), every="1 step")
    run.add_hook(lambda registry: seen.update({registry["run.step"]: weights(run)}), every="1 step")
    run.add_hook(hooks.Checkpoint(keep=1), "best", when="new_max(shared.score)")
    with full_disk(lambda name: "best-000000002.safetensors" in name):
        run.fit(steps=4)
    assert_same(load_file("run/checkpoints/best-000000002.model.safetensors"), seen[2])


def test_a_signal_that_could_not_save_exits_with_1_and_not_with_its_own_code():
    sender = f"import os\ndef send(registry):\n    os.kill(os.getpid(), {int(signal.SIGTERM)})\n"
    path = config('[hooks.send]\ntype = "mine.py:send"\nevery = "3 steps"', mine=sender)
    with full_disk(lambda name: "autosave" in name):
        assert "did not save" in command("fit", path, "--out", "run", code=1).stderr
    command("fit", path, "--out", "run", "--resume", code=143)


def test_a_checkpoint_hook_without_a_folder_is_refused_before_step_1():
    (run := small_run()).add_hook(hooks.Checkpoint())
    with refused("out="):
        run.fit(steps=3)
    assert run.registry["run.step"] == 0


def test_pruning_and_resuming_leave_other_files_alone():
    small_run(out="run").fit(steps=1)
    theirs = {"autosave-000000000.safetensors", "autosave-1.safetensors", "autosave-000000003.safetensors"}
    for name in theirs:
        save_file({"mine": torch.ones(1)}, f"run/checkpoints/{name}")
    Path("run/checkpoints/.notes.partial").write_text("mine")
    os.mkdir("mine"), Path("mine/a.txt").touch(), Path("run/control").symlink_to(Path("mine").resolve())
    for steps in range(2, 8):
        small_run(out="run").fit(steps=steps, resume=True)
    kept = [path for path in Path("run/checkpoints").iterdir() if b'"mine"' in path.read_bytes()[:200]]
    assert len(kept) == 3 and Path("run/checkpoints/.notes.partial").exists() and os.listdir("mine") == ["a.txt"]


@pytest.mark.parametrize("name", ["metrics.jsonl", "log.txt"])
def test_a_resume_writes_through_no_link(name):
    small_run(out="run").fit(steps=1)
    os.link(f"run/{name}", "backup")
    before = Path("backup").read_bytes()
    small_run(out="run").fit(steps=2, resume=True)
    Path("run", name).unlink(), Path("run", name).symlink_to(Path("backup").resolve())
    with refused("is a link"):
        small_run(out="run").fit(steps=3, resume=True)
    assert Path("backup").read_bytes() == before


def test_another_programs_folder_is_not_taken_for_a_run():
    os.mkdir("theirs")
    for name in (".lock", "origin.json", "config.toml"):
        Path("theirs", name).write_text("{}")
    with refused("not a run's"):
        small_run(out="theirs").fit(steps=1, resume=True)
    assert [path.read_text() for path in Path("theirs").iterdir()] == ["{}"] * 3
