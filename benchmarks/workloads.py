"""The networks and data that the benchmarks share."""

import functools
import gzip
import itertools
import math
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networks
import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import trainer

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@functools.cache
def fashion(part="train"):
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.from_numpy(images.reshape(-1, 784) / np.float32(255)), torch.from_numpy(labels.astype(np.int64))


class _BaseWorkload:
    @property
    def steps(self):
        return math.ceil(self.rows / self.batch)

    def optimizer_for(self, network):
        return getattr(torch.optim, self.optimizer)(network.parameters(), self.lr, fused=True)

    @functools.cached_property
    def _data(self):
        return self.data()

    def batches(self):
        x, y = self._data
        for rows in torch.randperm(len(y)).split(self.batch):
            inputs = tuple(each.index_select(0, rows) for each in x) if isinstance(x, tuple) else _rows_of(x, rows)
            yield inputs, y.index_select(0, rows)

    def loss_of(self, network, batch):
        x, y = batch
        loss = self.loss if callable(self.loss) else nn.functional.cross_entropy if y.ndim == 1 else cross_entropy
        return loss(call_network(network, x), y)

    def run(self, engine):
        network = self.network()
        data = {"train": self._data}
        return trainer.Trainer(
            network, self.optimizer_for(network), self.loss, data, batch_size=self.batch, engine=engine
        )

    @functools.cached_property
    def flops(self):
        """Returns the FLOPs of a step's products, convolutions and attention, as torch counts them."""
        x, y = tree_map(lambda each: each[: self.batch], self.data())
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            cross_entropy(call_network(self.network(), x), y).backward()
        return counter.get_total_flops()


def _rows_of(x, rows):
    x = x.index_select(0, rows)
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def call_network(network, x):
    return network(*x) if isinstance(x, tuple) else network(x)


def cross_entropy(outputs, labels):
    return nn.functional.cross_entropy(outputs.flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Workload(_BaseWorkload):
    """A chain of dense layers with ReLU."""

    sizes: tuple
    batch: int
    optimizer: str = "Adam"
    lr: float = 1e-3
    dropout: tuple = ()
    rows: int = 60_000
    loss = "cross_entropy"

    def data(self):
        if self.sizes[0] == 784:
            return tuple(each[: self.rows] for each in fashion())
        x = torch.randn(self.rows, self.sizes[0], generator=torch.Generator().manual_seed(0))
        return x, (x[:, 0] * x[:, 1] > 0).long()

    def network(self, seed=0):
        torch.manual_seed(seed)
        layers = []
        for i, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes)):
            if self.dropout:
                layers.append(nn.Dropout(self.dropout[i]))
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        return nn.Sequential(*layers[:-1])


@dataclass(frozen=True)
class ModuleWorkload(_BaseWorkload):
    """One of `networks`, on the random rows that `draw` makes."""

    make: Callable
    draw: Callable
    batch: int
    rows: int
    loss: Any = "cross_entropy"
    optimizer = "AdamW"
    lr = 1e-3

    def data(self):
        torch.manual_seed(0)
        return self.draw(self.rows)

    def network(self, seed=0):
        torch.manual_seed(seed)
        network = self.make()
        has_pictures = any(isinstance(module, nn.Conv2d) for module in network.modules())
        return network.to(memory_format=torch.channels_last) if has_pictures else network


def table_rows(rows):
    return (torch.randn(rows, 20), torch.randint(50, (rows, 4))), torch.randint(5, (rows,))


def pictures(*shape):
    return lambda rows: (
        torch.randn(rows, *shape).contiguous(memory_format=torch.channels_last),
        torch.randint(10, (rows,)),
    )


def texts(length):
    return lambda rows: (torch.randint(65, (rows, length)), torch.randint(65, (rows, length)))


def padded(length):
    def draw(rows):
        is_kept = torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))
        return torch.randint(1, 1000, (rows, length)) * is_kept, torch.randint(4, (rows,))

    return draw


def focal_loss(outputs, labels):
    each = nn.functional.cross_entropy(outputs, labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


WORKLOADS = {
    "tiny": Workload((30, 64, 32, 2), 32, rows=48_000),
    "small": Workload((784, 256, 128, 10), 64),
    "wide": Workload((784, 1000, 800, 10), 100, "Adagrad", 0.02, (0.2, 0.4, 0.4), rows=20_000),
    "deep": Workload((*[64] * 9, 2), 256, rows=102_400),
    "residual": ModuleWorkload(networks.Residual, table_rows, 256, 51_200),
    "own loss": ModuleWorkload(networks.Residual, table_rows, 256, 51_200, focal_loss),
    "cnn": ModuleWorkload(networks.Cnn, pictures(1, 28, 28), 64, 3200),
    "resnet": ModuleWorkload(networks.ResNet, pictures(3, 32, 32), 64, 1600),
    "gpt": ModuleWorkload(networks.Gpt, texts(64), 12, 480),
    "encoder": ModuleWorkload(networks.Encoder, padded(32), 32, 3200),
}


def machine():
    from trainer.native import core

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if "model name" in line]
    name = names[0] if names else platform.processor()
    return f"{name}, {torch.get_num_threads()} threads, {core.instruction_set()} kernels, torch {torch.__version__}"


def print_table(head, rows):
    lines = [head, ["---"] + ["---:"] * (len(head) - 1), *rows]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), end="\n\n", flush=True)
