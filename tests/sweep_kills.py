"""Kills sweeps again and again, and compares their ends with unbroken ones': sweep_kills.py [COUNT [KIND ...]]."""

import random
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


def work(kind, out):
    logger.remove()
    often = {"hooks.often": {"type": "checkpoint", "every": "37 steps", "keep": 2}, "run.epochs": 12}
    sweep(CONFIG, KINDS[kind] | often, out=out, resume=True)


def outcome(folder):
    models = {str(path.relative_to(folder)): load_file(path) for path in folder.glob("**/model.safetensors")}
    models = {path: {name: tensor.tolist() for name, tensor in each.items()} for path, each in models.items()}
    texts = {str(path.relative_to(folder)): path.read_text() for path in folder.glob("**/metrics.jsonl")}
    trials = {trial.name: trial for trial in Journal(folder).trials()}
    return trials | models | texts | {"best.toml": (folder / "best.toml").read_text()}


def killed_sweeps(folder, kind, kills):
    """Returns how many kills left a checkpoint inside a trial."""
    chooser = random.Random(0)
    (process := CONTEXT.Process(target=work, args=(kind, folder / "whole"))).start()
    process.join()
    made = inside = 0
    while made < kills:
        out = Path(tempfile.mkdtemp(dir=folder))
        while True:
            began = time.time_ns()
            (process := CONTEXT.Process(target=work, args=(kind, out))).start()
            if made < kills:
                # Most kills wait for the checks to end, which is when origin.json is written.
                origin = out / "origin.json"
                while made % 5 and process.is_alive() and not (origin.exists() and origin.stat().st_mtime_ns > began):
                    time.sleep(0.005)
                time.sleep(chooser.uniform(0, 0.5))
                process.kill()
            process.join()
            if process.exitcode == 0:
                break
            assert process.exitcode == -9
            made += 1
            inside += any(not (each.parent / "summary.json").exists() for each in out.glob("**/checkpoints"))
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
