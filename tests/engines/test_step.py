"""The seams of a step: several updates, and an engine from outside."""

import copy

import torch
from support import assert_same, blobs, mlp, small_run, watch
from torch import nn

from trainer.data.input_spec import InputSpec
from trainer.data.prepare import prepare
from trainer.distributed.strategies import Strategy
from trainer.distributed.workers import Workers
from trainer.engines import choice
from trainer.engines.engine import Engine
from trainer.engines.step import Update
from trainer.native.tensors import UnsupportedError
from trainer.networks.objective import Objective
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.training.builders import assemble_step
from trainer.training.length import RunLength
from trainer.training.options import RunOptions
from trainer.training.session import Session


def test_updates_are_made_in_turn_and_their_optimizers_together():
    def parts(network):
        first = [torch.optim.SGD([network[0].weight], 0.1), torch.optim.Adam([network[0].bias], 0.1)]
        last = [torch.optim.RMSprop(network[2].parameters())]
        return [(nn.CrossEntropyLoss(), first), (nn.CrossEntropyLoss(label_smoothing=0.5), last)]

    (x, y), theirs = blobs(), copy.deepcopy(ours := mlp())
    options, prepared = (
        RunOptions(batch_size=10, shuffle=False, engine="torch"),
        prepare({"train": (x, y)}, (), InputSpec(), 0),
    )
    updates = [Update(Objective(loss), tuple(map(ScheduledOptimizer, each))) for loss, each in parts(ours)]
    step = assemble_step(ours, updates, prepared.sets.values(), options, Strategy())
    Session(step, prepared, options, Workers()).fit(RunLength(5, 9), False, None)
    plan = parts(theirs)
    for inputs, targets in zip(x.split(10), y.split(10), strict=True):
        for loss, optimizers in plan:
            theirs.zero_grad()
            loss(theirs(inputs), targets).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_same(ours, theirs)


class Minimal(Engine):
    phases = ("batch",)

    def __init__(self, step, batcher, options):
        if step.compile:
            raise UnsupportedError("it compiles nothing")
        self.network = step.network

    def refresh(self):
        pass

    def zero_grad(self):
        self.network.zero_grad()

    def forward(self, update, batch, step, activations):
        return update.objective(self.network, batch.inputs, batch.targets), {}

    def backward(self, loss):
        loss.backward()

    def expose_gradients(self):
        pass

    def step_optimizers(self, update, loss, closure, skip):
        update.optimizers[0].optimizer.step()


def test_an_engine_needs_only_the_protocol_and_a_line_in_the_list(monkeypatch):
    monkeypatch.setattr(choice, "ENGINES", {"minimal": Minimal} | choice.ENGINES)
    run, reference = small_run(), small_run(engine="torch")
    rows = watch(run, "batch.inputs", every="1 step", phase="batch")
    assert run.fit(epochs=2)["run.engine"] == "minimal" and len(rows) == 10
    reference.fit(epochs=2)
    assert_same(run, reference)
    watch(other := small_run(), "grads.0.bias", phase="gradients", reads="grads.0.bias")
    assert other.fit(epochs=1)["run.engine"] == "native"
