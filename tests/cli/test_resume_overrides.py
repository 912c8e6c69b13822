"""`--resume` goes on with the config and the overrides that made the run, and with no other project's."""

import os
import shutil
import tomllib
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import assert_same, command, config, metrics, refused, small_run

from trainer import Trainer, load_model


def sets(*settings):
    return [word for each in settings for word in ("--set", each)]


def stored(run="runs/001"):
    return tomllib.loads(Path(run, "config.toml").read_text())


def test_the_first_commands_overrides_hold_for_a_plain_resume():
    path, first = config(), sets("run.batch_size=8", "layers.hidden.size=5", "optimizer.lr=0.003", "hooks.stop=none")
    command("fit", path, *first, *sets("run.epochs=2"))
    assert "keeping run.batch_size = 8" in command("fit", path, "--resume", *sets("run.epochs=4")).stderr
    command("fit", path, "--resume")
    command("fit", path, "--out", "whole", *first, *sets("run.epochs=4"))
    assert_same(load_file("runs/001/model.safetensors"), load_file("whole/model.safetensors"))
    assert stored() == stored("whole") and os.listdir("runs") == ["001"]


def test_a_length_in_steps_replaces_an_earlier_one_in_epochs():
    command("fit", path := config(), *sets("run.epochs=1"))
    command("fit", path, "--resume", *sets("run.steps=11"))
    command("fit", path, "--resume")
    assert metrics("runs/001")[-1]["run.step"] == 11 and "epochs" not in stored()["run"]


def test_an_edit_of_the_file_replaces_only_the_override_of_that_key():
    command("fit", path := config(), *sets("run.epochs=1", "optimizer.lr=0.003", "run.batch_size=8"))
    path.write_text(path.read_text().replace("1e-2", "3e-2"))
    command("fit", path, "--resume", *sets("run.epochs=2"))
    assert (stored()["optimizer"]["lr"], stored()["run"]["batch_size"]) == (0.03, 8)


def test_python_keeps_them_too():
    Trainer.from_config(path := config(), {"run.batch_size": 8}, out="run").fit(epochs=1)
    run = Trainer.from_config(path, out="run")
    assert run.fit(epochs=2, resume=True)["run.step"] == 30 and run.registry["run.batch_size"] == 8


def test_a_run_with_folds_by_override_is_found_and_keeps_them():
    command("fit", path := config(), *sets("run.epochs=1", "data.validation={folds=2}"))
    command("fit", path, "--resume", *sets("run.epochs=2"))
    assert os.listdir("runs") == ["001"] and metrics("runs/001/fold-2")[-1]["run.epoch"] == 2


def other_project():
    command("init", "iris", "first")
    command("fit", "first/config.toml", *sets("run.epochs=1"))
    command("init", "iris", "second")
    path = Path("second/config.toml")
    path.write_text(path.read_text().replace("1e-2", "0.5"))
    return path, Path("runs/001/model.safetensors").read_bytes()


@pytest.mark.parametrize("is_gone", [False, True])
def test_another_projects_run_is_never_taken_over(is_gone):
    path, model = other_project()
    if is_gone:
        shutil.rmtree("first")
    command("fit", path, "--resume", *sets("run.epochs=2"))
    assert "is another config" in command("fit", path, "--resume", "--out", "runs/001", code=2).stderr
    with refused("is another config"):
        Trainer.from_config(path, out="runs/001").fit(resume=True)
    assert sorted(os.listdir("runs")) == ["001", "002"] and Path("runs/001/model.safetensors").read_bytes() == model


def test_a_config_that_was_moved_and_edited_is_accepted_by_name():
    path, _ = other_project()
    command("fit", path, "--resume", "--out", "runs/001", *sets("run.epochs=2", "run.accept_changes=config"))
    command("fit", path, "--resume", *sets("run.epochs=3"))
    assert metrics("runs/001")[-1]["run.epoch"] == 3 and "accept_changes" not in stored()["run"]


@pytest.mark.parametrize("out", ["nowhere://bucket/run", ""])
def test_an_address_is_not_taken_for_a_folder(out):
    path = config()
    before = sorted(os.listdir())
    with refused():
        small_run(out=out)
    command("fit", path, "--out", out, code=2)
    command("report", ".", "--out", out, code=2)
    with refused():
        load_model(out)
    assert sorted(os.listdir()) == before


def test_a_checkpoints_path_is_not_taken_for_true():
    small_run(out="run").fit(steps=2)
    with refused("holds an earlier run"):
        small_run(out="run").fit(steps=4, resume="run/checkpoints/autosave-000000002.safetensors")
