"""One-thread workers on `small`: samples a second, and test accuracy.

Alone, it runs one worker and then two on loopback. Under torchrun, it runs as the workers given.
"""

import argparse
import math
import os
import statistics
import time

import torch
from loguru import logger
from torch import nn
from workloads import WORKLOADS, fashion

import trainer
from trainer.distributed.launch import launch
from trainer.distributed.workers import Workers

SMALL = WORKLOADS["small"]


def ours(network, workers, length, job):
    strategy, _, engine = job.partition(" on ")
    sharing = {"strategy": strategy} if workers.count > 1 else {}
    data = {"train": SMALL.data()}
    run = trainer.Trainer(
        network,
        SMALL.optimizer_for(network),
        nn.CrossEntropyLoss(),
        data,
        batch_size=64,
        distributed=sharing,
        engine=engine or "auto",
        schedule={"type": "cosine"},
    )
    began = time.perf_counter()
    return run.fit(steps=length // (64 * workers.count))["run.samples"] / (time.perf_counter() - began)


def plain(network, workers, length, _):
    x, y = SMALL.data()
    optimizer = SMALL.optimizer_for(network)
    steps = length // (64 * workers.count)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    began = time.perf_counter()
    shared = nn.parallel.DistributedDataParallel(network) if workers.count > 1 else network
    order = torch.cat([trainer.batch_order(len(x), 0, epoch) for epoch in range(math.ceil(length / len(x)))])
    for rows in order[workers.rank :: workers.count].split(64)[:steps]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(shared(x.index_select(0, rows)), y[rows]).backward()
        optimizer.step()
        schedule.step()
    return steps * 64 * workers.count / (time.perf_counter() - began)


def work(address, length, turns=0):
    logger.remove()
    torch.set_num_threads(1)
    workers = Workers.connect(120, address)
    x, y = fashion("t10k")
    jobs = (
        {"merge": ours, "ddp": ours, "ddp on torch": ours, "plain torch": plain}
        if workers.count > 1
        else {"native": ours, "plain torch": plain}
    )
    for name, job in jobs.items():
        job(SMALL.network(), workers, 1280, name)
        network = SMALL.network()
        speed = job(network, workers, length, name)
        accuracy = (network(x).argmax(1) == y).float().mean()
        if workers.rank == 0:
            print(f"{workers.count} x {name}: {speed:,.0f} samples/s, test accuracy {accuracy:.4f}", flush=True)
    if workers.count > 1 and turns:  # An all-reduce's time varies too much to compare two long runs.
        ratios = {"ddp": [], "ddp on torch": []}
        for _ in range(turns):
            peer = plain(SMALL.network(), workers, 60_000, None)
            for name, found in ratios.items():
                found.append(ours(SMALL.network(), workers, 60_000, name) / peer)
        if workers.rank == 0:
            for name, found in ratios.items():
                median = statistics.median(found)
                print(f"{name} over plain: median {median:.3f}, {min(found):.2f} to {max(found):.2f}")
    workers.leave()
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=600_000)
    samples = parser.parse_args().samples
    work(None, samples)
    if "WORLD_SIZE" not in os.environ:
        launch(2, work, samples, 21)
