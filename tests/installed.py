"""Uses an installed package, which should train on the given engine: installed.py native|torch."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from trainer import ops


def trainer(*arguments):
    done = subprocess.run([sys.executable, "-m", "trainer", *arguments], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout + done.stderr


engine = sys.argv[1]
assert not shutil.which("c++")
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    trainer("init", "demo"), trainer("describe", "demo/config.toml")
    trainer("fit", "demo/config.toml", "--set", "run.epochs=2")
    trainer("fit", "demo/config.toml", "--resume", "--set", "run.epochs=40")
    summary = json.loads(Path("runs/001/summary.json").read_text())
    assert summary["run.engine"] == engine and summary["scores.validation.accuracy"] > 0.95
    trainer("init", "--from", "demo/data/digits.csv", "--target", "digit", "table")
    said = trainer("fit", "table/config.toml", "--set", "run.epochs=1")
    assert said.count("pip install -v .") == (engine == "torch"), said
    trainer("predict", "runs/002", "demo/data/digits.csv", "--out", "predictions.csv")
    trainer("report", "runs", "--out", "report.html")

x, layer = torch.randn(512, 512), torch.nn.Linear(512, 512)
for found in (ops.accelerate(layer)(x), ops.dense(x, layer.weight, layer.bias)):
    torch.testing.assert_close(found, layer(x))
(runtime,) = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libgomp" in line}
assert Path(runtime).is_relative_to(Path(torch.__file__).parent), f"{runtime} is not torch's OpenMP"
print(f"the installed package trains on the {engine} engine")
