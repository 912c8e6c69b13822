"""Times three jobs on a device, each beside a hand-written loop with its data there and a fused optimizer."""

import time

import torch
from torch import nn

from trainer import Trainer


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(1000, 256)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)))
        self.head = nn.Linear(256, 10)

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens)).mean(1))


def dense():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), torch.randn(4096, 784)


def convolutional():
    layers = []
    for inputs, outputs in ((3, 64), (64, 128), (128, 256)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 10)), torch.randn(4096, 3, 32, 32)


def transformer():
    return Encoder(), torch.randint(1000, (4096, 64))


JOBS = (dense, convolutional, transformer)


def _made(job, device):
    torch.manual_seed(0)
    network, inputs = job()
    return network.to(device), inputs, torch.randint(10, (len(inputs),))


def _now(network):
    """Returns the time at which the device has finished its work so far."""
    next(network.parameters()).sum().item()
    return time.perf_counter()


def _by_hand(job, device, steps, batch_size):
    network, inputs, targets = _made(job, device)
    inputs, targets, times = inputs.to(device), targets.to(device), []
    optimizer, batches = torch.optim.AdamW(network.parameters(), 1e-4, fused=True), []
    for step in range(1, 2 * steps + 1):
        batches = batches or list(torch.randperm(len(inputs), device=device).split(batch_size))
        rows = batches.pop()
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        if step % steps == 0:
            times.append(_now(network))
    return steps / (times[1] - times[0])


def _ours(job, device, steps, batch_size, **options):
    network, *data = _made(job, device)
    optimizer, times = torch.optim.AdamW(network.parameters(), 1e-4), []
    run = Trainer(network, optimizer, nn.CrossEntropyLoss(), {"train": tuple(data)}, batch_size=batch_size, **options)
    run.add_hook(lambda _: times.append(_now(network)), "clock", every=f"{steps} steps")
    run.fit(steps=2 * steps)
    return steps / (times[1] - times[0])


def compare(job, device, steps, batch_size):
    """The first `steps` of each contestant warm it up, and as many again are timed."""
    loop, ours = _by_hand(job, device, steps, batch_size), _ours(job, device, steps, batch_size)
    free = _ours(job, device, steps, batch_size, deterministic=False)
    return f"loop {loop:.0f} steps/s; ours {ours / loop:.2f}x that, and {free / loop:.2f}x with deterministic = false"
