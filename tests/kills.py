"""Kills a run again and again, and compares its end with an unbroken run's: kills.py [COUNT]."""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

from loguru import logger

from trainer import Trainer

CONFIG = Path(__file__).resolve().parent.parent / "configs/merging.toml"


def fit(out, steps):
    logger.remove()
    settings = {
        "run.steps": steps,
        "hooks.often": {"type": "checkpoint", "every": "37 steps", "keep": 2},
        "optimizer.schedule": {"type": "cosine"},
    }
    Trainer.from_config(CONFIG, settings, out=out).fit(resume=True)


def killed_run(folder, kills):
    context, chooser, steps = multiprocessing.get_context("forkserver"), random.Random(0), 300 * kills
    context.set_forkserver_preload(["trainer.facade", "torch._dynamo"])
    counts, checkpoints = {"kills": 0, "during a save": 0}, folder / "broken/checkpoints"
    while True:
        process = context.Process(target=fit, args=(folder / "broken", steps))
        before = set(checkpoints.glob("*.safetensors"))
        process.start()
        if counts["kills"] < kills:
            # A third come while it starts, a third while it trains, and a third as a save begins.
            kind = counts["kills"] % 3
            while kind and process.is_alive() and set(checkpoints.glob("*.safetensors")) <= before:
                time.sleep(0.002)
            time.sleep(chooser.uniform(0, 0.05 if kind else 0.5))
            while kind == 2 and process.is_alive() and not any(checkpoints.glob(".*")):
                pass
            process.kill()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -9
        counts["kills"] += 1
        counts["during a save"] += any(checkpoints.glob(".*"))
    process = context.Process(target=fit, args=(folder / "whole", steps))
    process.start(), process.join()
    from safetensors.torch import load_file

    broken, whole = (load_file(folder / name / "model.safetensors") for name in ("broken", "whole"))
    assert all(broken[name].equal(tensor) for name, tensor in whole.items())
    assert (folder / "broken/metrics.jsonl").read_text() == (folder / "whole/metrics.jsonl").read_text()
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(
            killed_run(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 200),
            "; the weights and metrics are an unbroken run's",
        )
