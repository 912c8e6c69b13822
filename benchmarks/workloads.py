"""The networks and data that the benchmarks share."""

import functools
import gzip
import itertools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@functools.cache
def fashion(part="train"):
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.from_numpy(images.reshape(-1, 784) / np.float32(255)), torch.from_numpy(labels.astype(np.int64))


@dataclass(frozen=True)
class Workload:
    sizes: tuple
    batch: int
    optimizer: str = "Adam"
    lr: float = 1e-3
    dropout: tuple = ()
    rows: int = 60_000

    def data(self):
        if self.sizes[0] == 784:
            return tuple(each[: self.rows] for each in fashion())
        x = torch.randn(self.rows, self.sizes[0], generator=torch.Generator().manual_seed(0))
        return x, (x[:, 0] * x[:, 1] > 0).long()

    def network(self, seed=0):
        torch.manual_seed(seed)
        layers = []
        for i, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes)):
            layers += [nn.Dropout(self.dropout[i])] if self.dropout else []
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    def optimizer_for(self, network):
        return getattr(torch.optim, self.optimizer)(network.parameters(), self.lr, fused=True)

    @property
    def steps(self):
        return -(-self.rows // self.batch)

    @property
    def flops(self):
        """Forward, weight gradient and input gradient, which the first layer does not need."""
        weights = [a * b for a, b in itertools.pairwise(self.sizes)]
        return 2 * self.batch * (3 * sum(weights) - weights[0])


WORKLOADS = {
    "tiny": Workload((30, 64, 32, 2), 32, rows=48_000),
    "small": Workload((784, 256, 128, 10), 64),
    "wide": Workload((784, 1000, 800, 10), 100, "Adagrad", 0.02, (0.2, 0.4, 0.4)),
}


def machine():
    from trainer.native import core

    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    name = names[0] if names else platform.processor()
    return f"{name}, {torch.get_num_threads()} threads, {core.instruction_set()} kernels, torch {torch.__version__}"


def table(head, rows):
    lines = [head, ["---"] + ["---:"] * (len(head) - 1), *rows]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), end="\n\n", flush=True)
