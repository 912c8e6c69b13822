"""Microseconds a training step, beside the peers in the same run: `make bench`."""

import argparse
import time

import contestants
import torch
from loguru import logger
from workloads import WORKLOADS, machine, table

from trainer.native import core

OURS, HOOKED, LOOP, SCAN = "hooktrainer", "hooktrainer, a Python hook on every step", "Torch loop", "JAX scan"
ENGINE = "hooktrainer, torch engine"
CONTESTANTS = {
    OURS: contestants.ours,
    HOOKED: contestants.ours_with_hook,
    SCAN: contestants.jax_scan,
    LOOP: contestants.torch_loop,
    ENGINE: contestants.ours_on_torch,
    "Ignite": contestants.ignite,
    "Lightning": contestants.lightning,
}


def race(workload, entrants, rounds):
    """The best epoch of each, in microseconds a step. They take turns, so noise meets them alike."""
    epochs = {name: make(workload) for name, make in entrants.items()}
    best = dict.fromkeys(epochs, float("inf"))
    for turn in range(rounds + 1):
        for name, epoch in epochs.items():
            time.sleep(0.05)  # the last contestant's threads stop spinning
            began = time.perf_counter()
            epoch()
            if turn:  # the first is the warm-up
                best[name] = min(best[name], (time.perf_counter() - began) / workload.steps * 1e6)
    return best


def chart(times, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 2.7), layout="constrained")
    for axes, (name, each) in zip(figure.subplots(1, len(times), sharey=True), times.items(), strict=True):
        shown = {who: each[LOOP] / spent for who, spent in each.items() if who != ENGINE}
        labels = [who.replace("hooktrainer, a Python hook", "with a hook") for who in shown]
        bars = axes.barh(
            labels, shown.values(), color=["#1f6fb2" if "hooktrainer" in who else "#a9b1b8" for who in shown]
        )
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(title=name, xticks=[], xlim=(0, 1.15 * max(shown.values())), ylim=(len(shown) - 0.5, -0.5))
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
    times = {name: race(WORKLOADS[name], CONTESTANTS, arguments.rounds) for name in arguments.workloads}
    peaks = {n: max(core.peak_flops(n) for _ in range(10)) for n in {1, torch.get_num_threads()}}
    table(["µs a step", *times], [[who, *(f"{each[who]:,.1f}" for each in times.values())] for who in CONTESTANTS])

    def ratios(slow, fast):
        return [f"{each[slow] / each[fast]:.2f}x" for each in times.values()]

    shares = [
        WORKLOADS[name].flops / each[OURS] * 1e6 / peaks[1 if name == "tiny" else torch.get_num_threads()]
        for name, each in times.items()
    ]
    rows = [
        ["Speed over the torch loop", *ratios(LOOP, OURS)],
        ["Speed over the JAX scan", *ratios(SCAN, OURS)],
        ["Speed over Lightning", *ratios("Lightning", OURS)],
        ["With a hook on every step, over the torch loop", *ratios(LOOP, HOOKED)],
        ["Share of the FMA peak", *(f"{share:.0%}" for share in shares)],
        ["The torch engine's time over the torch loop's", *ratios(ENGINE, LOOP)],
    ]
    table(["", *times], rows)
    print("FMA peak: " + ", ".join(f"{peak / 1e9:.0f} GFLOP/s on {n}" for n, peak in peaks.items()))
    if arguments.chart:
        chart(times, arguments.chart)


if __name__ == "__main__":
    main()
