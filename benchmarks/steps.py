"""Microseconds a training step of plain networks, beside every peer: `python benchmarks/steps.py [NAME ...]`."""

import argparse

import contestants
import torch
from loguru import logger
from racing import empty_compile_cache, race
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logger.remove()
    print(machine(), end="\n\n")
    starts = {name: {} for name in arguments.workloads}
    with empty_compile_cache():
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


if __name__ == "__main__":
    main()
