"""Peak memory of each of two workers under `ddp` and `fsdp`, with 101 million parameters and AdamW.

Each job trains, validates, saves a checkpoint and writes its model. A second job resumes from that checkpoint.
"""

import resource
import tempfile
import time

import torch
from loguru import logger
from torch import nn

import trainer
from trainer.distributed.launch import launch
from trainer.distributed.workers import Workers


def work(address, strategy, out, steps):
    logger.remove()
    workers = Workers.connect(600, address)
    torch.manual_seed(0)
    network = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(24)), nn.Linear(2048, 10))
    data = {
        name: (torch.randn(rows, 2048), torch.randint(10, (rows,)))
        for name, rows in (("train", 64), ("validation", 32))
    }
    run = trainer.Trainer(
        network,
        torch.optim.AdamW(network.parameters()),
        nn.CrossEntropyLoss(),
        data,
        batch_size=8,
        engine="torch",
        distributed={"strategy": strategy},
        out=out,
    )
    began = time.perf_counter()
    run.fit(steps=steps, resume=True)
    peaks = workers.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    if workers.rank == 0:
        print(f"{strategy} to step {steps}: {peaks} MiB at the peak, {time.perf_counter() - began:.0f} s", flush=True)
    workers.leave()
    return 0


if __name__ == "__main__":
    for strategy in ("ddp", "fsdp"):
        with tempfile.TemporaryDirectory() as folder:
            for steps in (6, 12):
                launch(2, work, strategy, folder, steps)
