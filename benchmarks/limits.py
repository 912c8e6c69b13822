"""Odd shapes, shared cores and a long run: where the native engine could do badly."""

import functools
import multiprocessing
import resource
from dataclasses import replace

import contestants
import networks
from loguru import logger
from racing import race
from torch import nn
from workloads import WORKLOADS, machine, print_table, texts

import trainer

SMALL = WORKLOADS["small"]


def sized(name, batch, steps, **changes):
    return replace(WORKLOADS[name], batch=batch, rows=batch * steps, **changes)


HUGE = (784, 4096, 4096, 10)
WIDE_GPT = functools.partial(networks.Gpt, 512, 2)
SHAPES = {
    "small, batch 1": sized("small", 1, 500),
    "small, batch 16": sized("small", 16, 500),
    "small, batch 1,024": sized("small", 1024, 50),
    "small, batch 4,096": sized("small", 4096, 14),
    "784-4096-4096-10, batch 1": sized("small", 1, 15, sizes=HUGE),
    "784-4096-4096-10, batch 64": sized("small", 64, 8, sizes=HUGE),
    "784-4096-4096-10, batch 1,024": sized("small", 1024, 2, sizes=HUGE),
    "residual, batch 4,096": sized("residual", 4096, 8),
    "cnn, batch 1": sized("cnn", 1, 100),
    "cnn, batch 4": sized("cnn", 4, 100),
    "cnn, batch 512": sized("cnn", 512, 3),
    "resnet of 64 to 256 channels, batch 16": sized("resnet", 16, 4, make=functools.partial(networks.ResNet, 64)),
    "gpt, batch 1": sized("gpt", 1, 30),
    "gpt, batch 4": sized("gpt", 4, 20),
    "gpt of width 512, batch 8": sized("gpt", 8, 4, make=WIDE_GPT),
    "gpt of context 512, batch 8": sized(
        "gpt", 8, 4, make=functools.partial(networks.Gpt, 64, 2, 512), draw=texts(512)
    ),
}
HEAVY = {name: SHAPES[name] for name in ("residual, batch 4,096", "cnn, batch 512", "gpt of context 512, batch 8")}
HEAVY |= {
    name: replace(WORKLOADS[name], rows=8 * WORKLOADS[name].batch)
    for name in ("wide", "residual", "cnn", "resnet", "gpt")
}


def report_peak_memory(name, engine, results):
    logger.remove()
    contestants.ours(HEAVY[name], engine)()
    with open("/proc/self/status") as file:
        results.put(next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 1024)


def peak_memory(name, engine):
    """Trains an epoch in a process of its own, and returns its peak memory in MiB."""
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    context.Process(target=report_peak_memory, args=(name, engine, results)).start()
    return results.get()


def timed_epochs(start, results):
    logger.remove()
    turn = contestants.ours(SMALL)
    turn()
    start.wait()
    results.put(sum(turn() for _ in range(4)))


def time_concurrent_runs(count):
    context = multiprocessing.get_context("spawn")
    start = context.Barrier(count)
    results = context.Queue()
    processes = [context.Process(target=timed_epochs, args=(start, results)) for _ in range(count)]
    for process in processes:
        process.start()
    return max(results.get() for _ in processes)


def memory():
    """Returns the resident size in MiB after every 100,000 of a million steps, with a hook on every step."""
    tiny = WORKLOADS["tiny"]
    sizes = []
    network = tiny.network()
    run = trainer.Trainer(network, tiny.optimizer_for(network), nn.CrossEntropyLoss(), {"train": tiny.data()})

    def measure(_):
        with open("/proc/self/statm") as file:
            sizes.append(int(file.read().split()[1]) * resource.getpagesize() / 2**20)

    run.add_hook(lambda registry: registry["train.loss"], every="1 step")
    run.add_hook(measure, every="100000 steps")
    run.fit(steps=1_000_000)
    return sizes


def shapes():
    entrants = {engine: functools.partial(contestants.ours, engine=engine) for engine in ("native", "torch")}
    rows = []
    for name, workload in SHAPES.items():
        times = race(workload, entrants, 3)
        rows.append([name, f"{times['torch']:,.0f}", f"{times['torch'] / times['native']:.2f}x"])
    print_table(["", "µs a step on torch", "native speed"], rows)


def main():
    logger.remove()
    print(machine(), end="\n\n")
    sizes = memory()
    shapes()
    print_table(
        ["Peak MiB", "native", "torch"],
        [[name, *(f"{peak_memory(name, e):,.0f}" for e in ("native", "torch"))] for name in HEAVY],
    )
    print(f"Resident memory: {sizes[0]:.1f} MiB at step 100,000 and {sizes[-1]:.1f} MiB at step 1,000,000\n")
    print(f"Two runs of small at once take {time_concurrent_runs(2) / time_concurrent_runs(1):.2f}x the time of one")


if __name__ == "__main__":
    main()
