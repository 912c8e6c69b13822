"""Run folders that a released version wrote must open and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from forks import forked_workers
from polars.testing import assert_frame_equal
from safetensors.torch import load_file
from support import ROOT, command, metrics

from trainer import load_model

STOPPED = ROOT / "tests/fixtures/version_1/stopped"


def test_version_1_files_still_open():
    shutil.copytree(ROOT / "tests/fixtures/version_1", "old")
    expected = json.loads(Path("old/expected.json").read_text())
    predictions = load_model("old/run").predict("old/animals.csv")
    assert predictions.labels == expected["labels"]
    np.testing.assert_allclose(predictions.values, expected["probabilities"], atol=1e-6)
    command("report", "old/run", "--out", "page.html")
    command("fit", "old/config.toml", "--out", "old/run", "--resume", "--set", "run.steps=12")
    summary = json.loads(Path("old/run/summary.json").read_text())
    assert {key: summary[key] for key in expected["resumed"]} == pytest.approx(expected["resumed"], rel=1e-4)


def assert_ends_as_released(name):
    """Another processor rounds differently, but any state that is lost moves these by over 1e-2."""
    assert "resuming from" in Path(name, "log.txt").read_text()
    torch.testing.assert_close(
        load_file(f"{name}/model.safetensors"), load_file(f"{name}.safetensors"), rtol=1e-3, atol=1e-4
    )
    summary, expected = (json.loads(Path(path).read_text()) for path in (f"{name}/summary.json", f"{name}.json"))
    for key, value in expected.items():
        assert summary[key] == (pytest.approx(value, rel=1e-3) if isinstance(value, float) else value), key
    steps = [row["run.step"] for row in metrics(name)]
    assert steps == sorted(set(steps)) and {5, 10, 15} <= set(steps)


@pytest.mark.parametrize("name", sorted(path.stem for path in STOPPED.glob("*.toml")))
def test_a_version_1_run_stopped_in_mid_epoch_ends_as_it_would_have(name):
    shutil.copytree(STOPPED, ".", dirs_exist_ok=True)
    arguments = ("fit", f"{name}.toml", "--out", name, "--resume")
    if "workers" in name:
        with forked_workers():
            command(*arguments, "--workers", 2)
        text = Path(name, "log.txt").read_text().lower()
        assert "resuming" in text and "warning" not in text
    else:
        assert "warning" not in command(*arguments).stderr
    assert_ends_as_released(name)


def test_a_version_1_run_resumes_after_its_classes_were_renamed():
    shutil.copytree(STOPPED, ".", dirs_exist_ok=True)
    for path in (Path("mine.py"), *Path().glob("*.toml")):
        path.write_text(path.read_text().replace("Tally", "Sum").replace("Swish", "Silu"))
    names = [path.stem for path in Path().glob("*.toml") if "Sum" in path.read_text() or "Silu" in path.read_text()]
    assert names
    for name in (name for name in names if "workers" not in name):
        command("fit", f"{name}.toml", "--out", name, "--resume", "--set", "run.accept_changes=config")  # it has moved
        assert_ends_as_released(name)


def test_a_version_1_table_keeps_its_one_hot_dates_and_its_own_na_in_predictions_and_resumed_runs():
    shutil.copytree(STOPPED.parent / "untyped", ".", dirs_exist_ok=True)
    released = np.loadtxt("predictions.csv", skiprows=1)
    np.testing.assert_allclose(load_model("run").predict("t.csv").values[:, 0], released, atol=1e-6)
    for epochs in (3, 4):
        command("fit", "c.toml", "--out", "run", "--resume", "--set", f"run.epochs={epochs}")
    torch.testing.assert_close(load_file("run/model.safetensors"), load_file("finished.safetensors"))


@pytest.mark.parametrize("name", ["folds", "sweep", "parts", "sharded"])
def test_a_version_2_folder_stopped_in_mid_epoch_ends_as_it_would_have(name):
    shutil.copytree(ROOT / "tests/fixtures/version_2", ".", dirs_exist_ok=True)
    command("report", name, "--out", "page.html")
    one_worker = ("--set", "run.batch_size=8", "--set", "distributed=none") * (name == "sharded")
    command("sweep" if name == "sweep" else "fit", f"{name}.toml", "--out", name, "--resume", *one_worker)
    assert any("resuming from" in path.read_text() for path in Path(name).rglob("log.txt"))
    command("predict", name, "shops.csv", "--out", "found.csv")
    assert_frame_equal(pl.read_csv("found.csv"), pl.read_csv(f"{name}.csv"), rel_tol=1e-3, abs_tol=1e-4)


def assert_predicts_as_released(run, name):
    command("predict", run, "flats.csv", "--out", "found.csv")
    assert_frame_equal(pl.read_csv("found.csv"), pl.read_csv(f"{name}.csv"), rel_tol=1e-3, abs_tol=1e-4)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("name", ["prose", "sweep", "journalled", "ported"])
def test_a_version_3_folder_stopped_in_mid_epoch_ends_as_it_would_have(name):
    shutil.copytree(ROOT / "tests/fixtures/version_3", ".", dirs_exist_ok=True)
    command("report", name, "--out", "page.html")
    command("sweep" if name == "sweep" else "fit", f"{name}.toml", "--out", name, "--resume")
    assert any("resuming from" in path.read_text() for path in Path(name).rglob("log.txt"))
    if name == "ported":
        found, released = load_file("ported/model.safetensors"), load_file("ported.safetensors")
        torch.testing.assert_close(found, released, rtol=1e-3, atol=1e-4)
    else:
        assert_predicts_as_released(name, name)


def test_a_fork_of_a_version_3_run_repeats_its_journal():
    shutil.copytree(ROOT / "tests/fixtures/version_3", ".", dirs_exist_ok=True)
    command("fork", "journalled", "--at", 0, "--out", "fork")
    assert_predicts_as_released("fork", "journalled")
