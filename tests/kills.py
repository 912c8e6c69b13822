"""Kills runs again and again, and compares each one's end with an unbroken run's: kills.py [COUNT [FIRST_JOB]]."""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from forks import CONTEXT
from loguru import logger
from safetensors.torch import load_file

from trainer import Trainer
from trainer.distributed.workers import LostWorkerError, Workers

CONFIG = Path(__file__).resolve().parent.parent / "configs/merging.toml"
JOBS = [  # workers, strategy, engine
    (1, None, "native"),
    (1, None, "torch"),
    (2, "merge", "native"),
    (2, "merge", "torch"),
    (2, "ddp", "hybrid"),
    (2, "ddp", "torch"),
    (2, "fsdp", "torch"),
]


def fit(out, steps, job, rank, address):
    logger.remove()
    torch.set_num_threads(1)
    count, strategy, engine = job
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    settings = {
        "run.steps": steps,
        "run.engine": engine,
        "hooks.often": {"type": "checkpoint", "every": f"{37 if engine == 'native' else 7} steps", "keep": 2},
        "optimizer.schedule": {"type": "cosine"},
    }
    try:
        workers = Workers.connect(60, address)
        Trainer.from_config(CONFIG, settings | ({"distributed.strategy": strategy} if strategy else {}), out=out).fit(
            resume=True
        )
        workers.leave()
    except LostWorkerError:
        os._exit(9)


def started(out, steps, job):
    address = f"file://{tempfile.mkdtemp(dir=out.parent)}/meeting"
    processes = [CONTEXT.Process(target=fit, args=(out, steps, job, rank, address)) for rank in range(job[0])]
    for process in processes:
        process.start()
    return processes


def killed_run(folder, kills, job=JOBS[0]):
    chooser, steps = random.Random(0), (300 if job[2] == "native" else 40) * kills
    counts, checkpoints = {"kills": 0, "during a save": 0}, folder / "broken/checkpoints"
    while True:
        before = set(checkpoints.glob("*.safetensors"))
        processes = started(folder / "broken", steps, job)
        victim = chooser.choice(processes)
        if counts["kills"] < kills:
            # A third come while it starts, a third while it trains, and a third as a save begins.
            kind = counts["kills"] % 3
            while kind and victim.is_alive() and set(checkpoints.glob("*.safetensors")) <= before:
                time.sleep(0.002)
            time.sleep(chooser.uniform(0, 0.05 if kind else 0.5))
            while kind == 2 and victim.is_alive() and not any(checkpoints.glob(".*")):
                time.sleep(0)
            victim.kill()
        victim.join()
        for process in processes:  # as a launcher does, after a moment in which the other goes on alone
            process.join(chooser.uniform(0, 0.2) if victim.exitcode else None)
            process.kill(), process.join()
        if not any(process.exitcode for process in processes):
            break
        assert victim.exitcode == -9 and all(process.exitcode in (-9, 0, 9) for process in processes)
        counts["kills"] += 1
        counts["during a save"] += any(checkpoints.glob(".*"))
    for process in started(folder / "whole", steps, job):
        process.join()
    broken, whole = (load_file(folder / name / "model.safetensors") for name in ("broken", "whole"))
    assert all(broken[name].equal(tensor) for name, tensor in whole.items())
    assert (folder / "broken/metrics.jsonl").read_text() == (folder / "whole/metrics.jsonl").read_text()
    return counts


if __name__ == "__main__":
    total = int(sys.argv[1]) if sys.argv[1:] else 1000
    for job in JOBS[int(sys.argv[2]) if sys.argv[2:] else 0 :]:
        with tempfile.TemporaryDirectory() as scratch:
            counts = killed_run(Path(scratch), -(-total // len(JOBS)), job)
        print(*job, counts, "; the weights and metrics are an unbroken run's", flush=True)
