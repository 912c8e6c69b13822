"""Each recipe, beside its hand-written loop: `python benchmarks/recipes.py [NAME ...]`."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time

from hand_loops import LOOPS
from loguru import logger
from workloads import machine, print_table

from trainer import Trainer

STEPS = {"gpt": 5, "gan": 58, "vae": 115, "distillation": 270, "lora": 1, "images": 12}  # in each turn
TURNS = 16


def race(name, folder):
    """Times the run and the hand loop, in turns inside one `fit`, and returns the row for the table.

    The run has its default hooks and writes its files. Neither side validates or draws.
    """
    subprocess.run([sys.executable, "-m", "trainer", "init", name, f"{folder}/{name}"], check=True, capture_output=True)
    path = f"{folder}/{name}/config.toml"
    steps = STEPS[name]
    loop = LOOPS[name](Trainer.from_config(path).registry, steps * (TURNS + 1))
    run = Trainer.from_config(path, out=f"{folder}/{name}/run")
    ours = []
    hand = []
    began = 0.0
    for hook in {"score_validation", "sample", "draw"} & set(run.registry["hooks"]):
        run.registry[f"hooks.{hook}.enabled"] = False

    def take_turn(_):
        nonlocal began
        now = time.perf_counter()
        ours.append(now - began)
        for _ in itertools.islice(loop, steps):
            pass
        began = time.perf_counter()
        hand.append(began - now)

    run.add_hook(take_turn, every=f"{steps} steps")
    run.fit(steps=steps * (TURNS + 1))
    ratio = statistics.median(b / a for a, b in zip(ours[1:], hand[1:], strict=True))
    return [name, *(f"{1e3 * statistics.median(each[1:]) / steps:.2f}" for each in (ours, hand)), f"{ratio:.2f}x"]


if __name__ == "__main__":
    logger.remove()
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        rows = [race(name, scratch) for name in sys.argv[1:] or LOOPS]
    print_table(["Recipe", "Ours, ms a step", "Hand loop", "Our speed over it"], rows)
