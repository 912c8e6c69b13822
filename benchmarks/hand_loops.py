"""Each recipe as a hand-written loop, for the tests and the benchmark.

A loop takes its first weights, its data and the user's own functions from a run that has not been trained, and yields
after each step. Optimizers, schedules, weighting and augmentation are its own.
"""

import itertools
import math
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim import Adam, AdamW, Muon
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils.data import DataLoader

from trainer import batch_order


def cosine(optimizer, total, warmup=0):
    def factor(step):
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2

    return LambdaLR(optimizer, factor)


def batches(registry, size):
    """Returns an endless iterator over the batches of training tensors that are in memory."""
    data = registry["data.train.self"]
    whole = next(data.batches(data.size))
    x, y = whole.inputs if isinstance(whole.inputs, tuple) else (whole.inputs, whole.targets)
    torch.manual_seed(0)
    return ((x[rows], y[rows]) for epoch in itertools.count() for rows in batch_order(len(x), 0, epoch).split(size))


def epoch_loaders(registry, size):
    """Yields a `DataLoader` for each epoch."""
    data = registry["data.train.self"]
    rows = torch.arange(data.size) if data.rows is None else data.rows
    torch.manual_seed(0)
    for epoch in itertools.count():
        order = rows[batch_order(data.size, 0, epoch)].tolist()
        yield DataLoader(data.dataset, size, sampler=order, collate_fn=data.collate, generator=torch.Generator())


def gpt(registry, steps):
    network = registry["network.self"]
    matrices = [layer.weight for layer in network.blocks.modules() if isinstance(layer, nn.Linear)]
    rest = [p for p in network.parameters() if not any(p is matrix for matrix in matrices)]
    muon = Muon(matrices, 5e-3)
    adamw = AdamW(rest, 3e-3)
    schedules = [cosine(muon, steps), cosine(adamw, steps, 20)]
    for x, y in itertools.chain.from_iterable(epoch_loaders(registry, 16)):
        network.zero_grad()
        functional.cross_entropy(network(x).flatten(0, 1), y.flatten()).backward()
        nn.utils.clip_grad_norm_(rest, 1.0)
        for each in (muon, adamw, *schedules):
            each.step()
        yield


def gan(registry, steps):
    network = registry["network.self"]
    losses = [each.function for each in registry.select("losses.{critic,generator}.self").values()]
    optimizers = [Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in (network.critic, network.generator)]
    for batch in batches(registry, 64):
        optimizers[0].zero_grad()
        losses[0](network, batch)["loss"].backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        losses[1](network, batch).backward()
        optimizers[1].step()
        yield


def vae(registry, steps):
    network = registry["network.self"]
    optimizer = Adam(network.parameters(), 2e-3)
    bound = sys.modules[type(network).__module__].evidence_bound
    for step, batch in enumerate(batches(registry, 64)):
        optimizer.zero_grad()
        bound(network, batch, min(1.0, step // 50 * 50 / 500))["loss"].backward()
        optimizer.step()
        yield


def distillation(registry, steps):
    network = registry["network.self"]
    loss = registry["loss.self"].function
    optimizer = Adam(network.parameters(), 1e-2)
    schedule = cosine(optimizer, steps)
    for batch in batches(registry, 32):
        optimizer.zero_grad()
        loss(network, batch)["loss"].backward()
        optimizer.step()
        schedule.step()
        yield


def lora(registry, steps):
    network = registry["network.self"]
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = AdamW(learning, 1e-3)
    schedule = cosine(optimizer, steps, 3)
    for loader in map(iter, epoch_loaders(registry, 4)):
        while pair := list(itertools.islice(loader, 2)):
            optimizer.zero_grad()
            counts = [(batch["labels"][:, 1:] != -100).sum() for batch in pair]
            for batch, count in zip(pair, counts, strict=True):
                (network(**batch).loss * count / sum(counts)).backward()
            nn.utils.clip_grad_norm_(learning, 1.0)
            optimizer.step()
            schedule.step()
            yield


def images(registry, steps):
    network = registry["network.self"]
    flips, crops, blends = (registry[f"hooks.{name}"].generator for name in ("flip", "crop", "mixup"))
    optimizer = AdamW(network.parameters(), 1e-2)
    schedule = OneCycleLR(optimizer, 1e-2, steps, cycle_momentum=False)
    for x, y in batches(registry, 32):
        mirrored = torch.rand(len(x), generator=flips) < 0.5
        x[mirrored] = x[mirrored].flip(-1)
        corners = torch.randint(5, (2, len(x)), generator=crops).T.tolist()
        padded = functional.pad(x, [2] * 4)
        x = torch.stack(
            [each[:, top : top + 32, left : left + 32] for each, (top, left) in zip(padded, corners, strict=True)]
        )
        share = np.random.default_rng(int(torch.randint(2**62, (), generator=blends))).beta(0.2, 0.2)
        others = torch.randperm(len(x), generator=blends)
        y = functional.one_hot(y, 3).float()
        optimizer.zero_grad()
        functional.cross_entropy(network(x[others].lerp(x, share)), y[others].lerp(y, share)).backward()
        optimizer.step()
        schedule.step()
        yield


LOOPS = {loop.__name__: loop for loop in (gpt, gan, vae, distillation, lora, images)}
