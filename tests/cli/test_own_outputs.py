"""A command writes again over its own earlier output, and over nothing else."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import command, config, small_run

from trainer import load_model, maximise, save_found

MAXIMISE = ("maximise", "run", "--target", "1", "--desired-cost", "9", "--out")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (("report", "run", "--out"), "out.html"),
        (("merge", "run", "run", "--out"), "out.safetensors"),
        (("export", "run", "--format", "torch", "--out"), "out.pt2"),
        pytest.param(("export", "run", "--format", "onnx", "--out"), "out.onnx", marks=pytest.mark.long),
        (("check", "c.toml", "--out"), "out.md"),
        (("check", "c.toml", "--out"), "out.json"),
        (MAXIMISE, "out.csv"),
        (MAXIMISE, "out.npy"),
        (MAXIMISE, "out.png"),
    ],
)
def test_only_an_earlier_output_is_overwritten(words, name):
    small_run(out="run").fit(steps=1)
    words = [config() if word == "c.toml" else word for word in words]
    np.save("array.npy", np.zeros((1, 6), np.float32))
    np.savez("archive.npz", np.zeros(1))
    for theirs in ("run/model.safetensors", "run/summary.json", "array.npy", "archive.npz"):
        shutil.copy(theirs, name)
        assert "exists and is not" in " ".join(command(*words, name, code=2).stderr.split())
        assert Path(name).read_bytes() == Path(theirs).read_bytes()
    os.remove(name)
    os.mkdir(name)
    command(*words, name, code=2)
    os.rmdir(name)

    Path(f"real-{name}").touch()
    os.symlink(f"real-{name}", name)
    command(*words, name)
    first = os.stat(name).st_ino
    os.link(f"real-{name}", "keeps-the-number-taken")
    command(*words, name)
    assert Path(name).is_symlink() and os.stat(name).st_ino != first


def test_numpy_reads_what_maximise_writes():
    small_run(out="run").fit(steps=1)
    found = maximise(load_model("run"), "all", max_steps=2)
    for name in ("found.npy", "found.npz") * 2:
        save_found(found, name)
    np.testing.assert_array_equal(np.load("found.npy"), [each.input.numpy() for each in found])
