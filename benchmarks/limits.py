"""Odd shapes, shared cores and a long run: where the native engine could do badly."""

import multiprocessing
import resource
import time
from dataclasses import replace

import contestants
from loguru import logger
from steps import race
from torch import nn
from workloads import WORKLOADS, machine, table

import trainer

SMALL = WORKLOADS["small"]
SHAPES = {
    "small, batch 1": replace(SMALL, batch=1, rows=1000),
    "small, batch 16": replace(SMALL, batch=16, rows=16_000),
    "small, batch 1,024": replace(SMALL, batch=1024),
    "small, batch 4,096": replace(SMALL, batch=4096),
    "784-4096-4096-10, batch 1": replace(SMALL, sizes=(784, 4096, 4096, 10), batch=1, rows=20),
    "784-4096-4096-10, batch 64": replace(SMALL, sizes=(784, 4096, 4096, 10), rows=1024),
    "784-4096-4096-10, batch 1,024": replace(SMALL, sizes=(784, 4096, 4096, 10), batch=1024, rows=8192),
}


def timed_epochs(start, results):
    logger.remove()
    epoch = contestants.ours(SMALL)
    epoch()
    start.wait()
    began = time.perf_counter()
    for _ in range(5):
        epoch()
    results.put(time.perf_counter() - began)


def at_once(count):
    context = multiprocessing.get_context("spawn")
    start, results = context.Barrier(count), context.Queue()
    processes = [context.Process(target=timed_epochs, args=(start, results)) for _ in range(count)]
    for process in processes:
        process.start()
    return max(results.get() for _ in processes)


def memory():
    """The resident size in MiB at each tenth of a million steps, with a hook on every step."""
    tiny, sizes = WORKLOADS["tiny"], []
    network = tiny.network()
    run = trainer.Trainer(network, tiny.optimizer_for(network), nn.CrossEntropyLoss(), {"train": tiny.data()})

    def measure(_):
        with open("/proc/self/statm") as file:
            sizes.append(int(file.read().split()[1]) * resource.getpagesize() / 2**20)

    run.add_hook(lambda registry: registry["train.loss"], every="1 step")
    run.add_hook(measure, every="100000 steps")
    run.fit(steps=1_000_000)
    return sizes


def main():
    logger.remove()
    print(machine(), end="\n\n")
    sizes = memory()
    print(f"Resident memory: {sizes[0]:.1f} MiB at step 100,000 and {sizes[-1]:.1f} MiB at step 1,000,000\n")
    entrants = {"auto": lambda workload: contestants.ours(workload, "auto"), "torch": contestants.ours_on_torch}
    times = {name: race(workload, entrants, 2) for name, workload in SHAPES.items()}
    rows = [
        [name, f"{t['auto']:,.0f}", f"{t['torch']:,.0f}", f"{t['torch'] / t['auto']:.2f}x"] for name, t in times.items()
    ]
    table(["µs a step", "auto", "torch engine", "speed"], rows)
    print(f"Two runs of small at once take {at_once(2) / at_once(1):.2f}x the time of one")


if __name__ == "__main__":
    main()
