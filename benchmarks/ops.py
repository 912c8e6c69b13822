"""Forward plus backward of trainer.ops, beside torch.nn's."""

import functools
import timeit

import torch
from torch.nn import functional
from workloads import machine, table

from trainer import ops

DENSE = [
    (100, 784, 1000),
    (64, 784, 256),
    (32, 784, 256),
    (16, 784, 1000),
    (1, 784, 1000),
    (64, 256, 128),
    (32, 30, 64),
    (1024, 784, 256),
    (4096, 64, 64),
    (4096, 1000, 2),
    (512, 4096, 4096),
]
LOSS = [(64, 10), (1024, 10), (100, 1000), (64, 50_000)]


def microseconds(functions, *inputs):
    def both_ways(function):
        output = function(*inputs)
        torch.autograd.grad(output, [t for t in inputs if t.requires_grad], torch.ones_like(output))

    timers = [timeit.Timer(functools.partial(both_ways, function)) for function in functions]
    count = max(1, int(0.05 / min(timers[1].repeat(2, 1))))
    rounds = [[timer.timeit(count) / count * 1e6 for timer in timers] for _ in range(7)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}x"


def main():
    print(machine(), end="\n\n")
    rows = []
    for batch, inputs, outputs in DENSE:
        tensors = [torch.randn(shape, requires_grad=True) for shape in ((batch, inputs), (outputs, inputs), (outputs,))]
        functions = (functools.partial(ops.dense, activation="relu"), lambda *t: functional.linear(*t).relu())
        rows.append([f"dense {inputs} to {outputs}, batch {batch}", *microseconds(functions, *tensors)])
    for batch, classes in LOSS:
        tensors = [torch.randn(batch, classes, requires_grad=True), torch.randint(classes, (batch,))]
        functions = (ops.softmax_cross_entropy, functional.cross_entropy)
        rows.append([f"cross-entropy of {classes} classes, batch {batch}", *microseconds(functions, *tensors)])
    table(["µs", "trainer.ops", "torch", "speed"], rows)


if __name__ == "__main__":
    main()
