"""Kills sweeps again and again, and compares their ends with unbroken ones': sweep_kills.py [COUNT [KIND ...]]."""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from forks import CONTEXT
from loguru import logger
from safetensors.torch import load_file

from trainer.experiments import sweep
from trainer.experiments.journal import Journal

CONFIG = Path(__file__).resolve().parent.parent / "configs/sweep.toml"
KINDS = {
    "tpe": {"sweep.trials": 14, "hooks.prune.min_trials": 2},
    "folds": {"sweep.trials": 5, "hooks.prune.min_trials": 2, "data.validation": {"folds": 2}},
    "population": {
        "sweep.trials": 4,
        "sweep.method": "population",
        "sweep.every": "3 epochs",
        "sweep.merger": "average",
    },
}


def die_if_armed(registry):
    if os.environ.get("DIE_INSIDE_TRIAL"):
        os.kill(os.getpid(), signal.SIGKILL)


def work(kind, out, dies_inside_trial=False):
    """Runs or resumes the sweep. With `dies_inside_trial`, it is killed one step after a trial's first checkpoint."""
    logger.remove()
    if dies_inside_trial:
        os.environ["DIE_INSIDE_TRIAL"] = "1"
    settings = {
        "hooks.often": {"type": "checkpoint", "every": "37 steps", "keep": 2},
        "hooks.die": {"type": "sweep_kills:die_if_armed", "every": "38 steps"},
        "run.epochs": 12,
    }
    sweep(CONFIG, KINDS[kind] | settings, out=out, resume=True)


def outcome(folder):
    models = {str(path.relative_to(folder)): load_file(path) for path in folder.glob("**/model.safetensors")}
    models = {path: {name: tensor.tolist() for name, tensor in each.items()} for path, each in models.items()}
    texts = {str(path.relative_to(folder)): path.read_text() for path in folder.glob("**/metrics.jsonl")}
    trials = {trial.name: trial for trial in Journal(folder).trials()}
    return trials | models | texts | {"best.toml": (folder / "best.toml").read_text()}


def has_interrupted_trial(folder):
    runs = {path.parent.parent for path in folder.glob("**/checkpoints/[!.]*.safetensors")}
    return any(not (run / "summary.json").exists() for run in runs)


def killed_sweeps(folder, kind, kills):
    """Returns how many kills left a checkpoint inside a trial.

    The first kill comes at a fixed step of a trial, whatever the machine's speed. The others come at random times.
    """
    chooser = random.Random(0)
    (process := CONTEXT.Process(target=work, args=(kind, folder / "whole"))).start()
    process.join()
    made = inside = 0
    while made < kills:
        out = Path(tempfile.mkdtemp(dir=folder))
        while True:
            began = time.time_ns()
            is_placed = made == 0
            (process := CONTEXT.Process(target=work, args=(kind, out, is_placed))).start()
            if made < kills and not is_placed:
                # Most kills wait for the checks to end, which is when origin.json is written.
                origin = out / "origin.json"
                while (
                    made % 5 != 1 and process.is_alive() and not (origin.exists() and origin.stat().st_mtime_ns > began)
                ):
                    time.sleep(0.005)
                time.sleep(chooser.uniform(0, 0.5))
                process.kill()
            process.join()
            if process.exitcode == 0:
                assert not is_placed, "no trial reached the step at which it was to be killed"
                break
            assert process.exitcode == -9
            made += 1
            inside += has_interrupted_trial(out)
        ours, whole = outcome(out), outcome(folder / "whole")
        differing = [key for key in ours | whole if ours.get(key) != whole.get(key)]
        assert not differing, (
            f"{differing[0]} is {ours.get(differing[0])!s:.2000}, not {whole.get(differing[0])!s:.2000}"
        )
    return inside


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    for name in sys.argv[2:] or KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            inside = killed_sweeps(Path(scratch), name, count)
            print(
                f"{name}: {count} kills, {inside} inside a trial; trials, weights and metrics are an unbroken sweep's"
            )
