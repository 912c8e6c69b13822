"""Microseconds a training step, beside the peers in the same run: `make bench`."""

import argparse
import math
import os
import tempfile
import time

import contestants
import torch
from loguru import logger
from workloads import WORKLOADS, machine, print_table

from trainer.native import core

OURS = "hooktrainer"
HOOKED = "hooktrainer, a Python hook on every step"
ENGINE = "hooktrainer, torch engine"
LOOP = "Torch loop"
SCAN = "JAX scan"
COMPILED = "torch.compile"
CONTESTANTS = {
    OURS: contestants.ours,
    HOOKED: contestants.ours_with_hook,
    "Torch loop with accelerate": contestants.accelerated_loop,
    SCAN: contestants.jax_scan,
    LOOP: contestants.torch_loop,
    COMPILED: contestants.compiled_loop,
    ENGINE: contestants.ours_on_torch,
    "Ignite": contestants.ignite,
    "Lightning": contestants.lightning,
}


def race(workload, entrants, rounds, starts=None):
    """Returns each entrant's best epoch, in microseconds a step. They take turns, so noise affects them alike.

    `starts` gets the seconds that each one's first epoch took beyond its best: compiling, or recording.
    """
    epochs = {name: epoch for name, make in entrants.items() if (epoch := make(workload))}
    seconds = {name: [] for name in epochs}
    for _ in range(rounds + 1):
        for name, epoch in epochs.items():
            time.sleep(0.05)  # This lets the previous entrant's threads stop spinning.
            began = time.perf_counter()
            epoch()
            seconds[name].append(time.perf_counter() - began)
    if starts is not None:
        starts |= {name: max(0, each[0] - min(each[1:])) for name, each in seconds.items()}
    return {name: min(each[1:]) / workload.steps * 1e6 for name, each in seconds.items()}


def chart(times, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 4.4), layout="constrained")
    everyone = [OURS, SCAN, COMPILED, LOOP, "Lightning"]
    panels = figure.subplots(2, math.ceil(len(times) / 2), sharey=True).flat
    for axes, (name, each) in zip(panels, times.items(), strict=False):
        speeds = [each[LOOP] / each[who] if who in each else 0 for who in everyone]
        bars = axes.barh(everyone, speeds, color=["#1f6fb2" if who == OURS else "#a9b1b8" for who in everyone])
        axes.bar_label(bars, [f"{speed:.1f}" if speed else "" for speed in speeds], padding=3)
        axes.set(title=name, xticks=[], xlim=(0, 1.3 * max(speeds)), ylim=(len(everyone) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("speed over a hand-written torch loop", fontsize=10)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="a .png to draw")
    arguments = parser.parse_args()
    logger.remove()
    print(machine(), end="\n\n")
    starts = {name: {} for name in arguments.workloads}
    with tempfile.TemporaryDirectory() as cache:  # so that the compile times are those of a first run
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        times = {name: race(WORKLOADS[name], CONTESTANTS, arguments.rounds, starts[name]) for name in starts}
    peaks = {n: max(core.peak_flops(n) for _ in range(10)) for n in {1, torch.get_num_threads()}}
    rows = [[who, *(f"{each[who]:,.1f}" if who in each else "" for each in times.values())] for who in CONTESTANTS]
    print_table(["µs a step", *times], rows)

    def ratios(slow, fast):
        return [f"{each[slow] / each[fast]:.2f}x" if slow in each else "" for each in times.values()]

    shares = [
        WORKLOADS[name].flops / each[OURS] * 1e6 / peaks[1 if name == "tiny" else torch.get_num_threads()]
        for name, each in times.items()
    ]
    rows = [
        ["Speed over the torch loop", *ratios(LOOP, OURS)],
        ["Speed over the JAX scan", *ratios(SCAN, OURS)],
        ["Speed over torch.compile", *ratios(COMPILED, OURS)],
        ["Speed over Lightning", *ratios("Lightning", OURS)],
        ["With a hook on every step, over the torch loop", *ratios(LOOP, HOOKED)],
        ["Share of the FMA peak", *(f"{share:.0%}" for share in shares)],
        ["The torch engine's time over the torch loop's", *ratios(ENGINE, LOOP)],
        *([f"Seconds to start: {who}", *(f"{each[who]:.1f}" for each in starts.values())] for who in (OURS, COMPILED)),
    ]
    print_table(["", *times], rows)
    print("FMA peak: " + ", ".join(f"{peak / 1e9:.0f} GFLOP/s on {n}" for n, peak in peaks.items()))
    if arguments.chart:
        chart(times, arguments.chart)


if __name__ == "__main__":
    main()
