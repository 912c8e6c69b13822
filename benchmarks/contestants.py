"""Each contestant takes a workload, and gives a function that trains one more epoch."""

import itertools
import logging
import warnings

import torch
from torch import nn
from workloads import Workload, called, cross_entropy

import trainer
import trainer.ops


def ours(workload, engine="auto", hook=None):
    network = workload.network()
    data = {"train": workload.data()}
    run = trainer.Trainer(
        network, workload.optimizer_for(network), workload.loss, data, batch_size=workload.batch, engine=engine
    )
    if hook:
        run.add_hook(hook, every="1 step")
    return lambda: run.fit(epochs=run.registry["run.epoch"] + 1)


def ours_with_hook(workload):
    worst = [0.0]

    def watch(registry):
        worst[0] = max(worst[0], registry["train.loss"])

    return ours(workload, hook=watch)


def ours_on_torch(workload):
    return ours(workload, "torch")


class Batches:
    """Gathered by indexing, which is far faster than a DataLoader's sample by sample."""

    def __init__(self, workload):
        (self.x, self.y), self.workload = workload.data(), workload

    def __len__(self):
        return self.workload.steps

    def __iter__(self):
        for rows in torch.randperm(len(self.y)).split(self.workload.batch):
            x = (
                tuple(each.index_select(0, rows) for each in self.x)
                if isinstance(self.x, tuple)
                else self.x.index_select(0, rows)
            )
            yield (
                x.contiguous(memory_format=torch.channels_last) if getattr(x, "ndim", 0) == 4 else x,
                self.y.index_select(0, rows),
            )


def _loss_of(workload):
    if callable(workload.loss):
        return workload.loss
    return nn.functional.cross_entropy if workload.data()[1].ndim == 1 else cross_entropy


def _stepper(workload, wrap=lambda network: network):
    network, loss = wrap(workload.network()), _loss_of(workload)
    optimizer = workload.optimizer_for(network)

    def step(x, y):
        optimizer.zero_grad()
        loss(called(network, x), y).backward()
        optimizer.step()

    return step


def torch_loop(workload, wrap=lambda network: network):
    step, batches = _stepper(workload, wrap), Batches(workload)

    def epoch():
        for x, y in batches:
            step(x, y)

    return epoch


def accelerated_loop(workload):
    return torch_loop(workload, trainer.ops.accelerate)


def compiled_loop(workload):
    torch.compiler.reset()
    return torch_loop(workload, torch.compile)


def ignite(workload):
    from ignite.engine import Engine

    step, batches = _stepper(workload), Batches(workload)
    return lambda: Engine(lambda _, batch: step(*batch)).run(batches)


def lightning(workload):
    import lightning as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    loss = _loss_of(workload)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = workload.network()
            self.kept = workload.optimizer_for(self.network)

        def training_step(self, batch):
            return loss(called(self.network, batch[0]), batch[1])

        def configure_optimizers(self):
            return self.kept

    module, batches = Module(), Batches(workload)
    return lambda: pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(module, batches)


def jax_scan(workload):
    """Of dense chains only."""
    if not isinstance(workload, Workload):
        return None
    import jax
    import optax
    from jax import numpy as jnp

    x, y = (jnp.asarray(each.numpy()) for each in workload.data())
    dense = [layer for layer in workload.network() if isinstance(layer, nn.Linear)]
    parameters = [(jnp.asarray(d.weight.detach().T.numpy()), jnp.asarray(d.bias.detach().numpy())) for d in dense]
    optimizer = getattr(optax, workload.optimizer.lower())(workload.lr)

    def loss(parameters, h, labels, key):
        for i, (weight, bias) in enumerate(parameters):
            if workload.dropout:
                keep = 1 - workload.dropout[i]
                h = jnp.where(jax.random.bernoulli(jax.random.fold_in(key, i), keep, h.shape), h / keep, 0)
            h = h @ weight + bias
            h = jax.nn.relu(h) if i < len(parameters) - 1 else h
        return optax.softmax_cross_entropy_with_integer_labels(h, labels).mean()

    @jax.jit
    def scan(state, x, y, order, key):
        def step(state, given):
            value, gradients = jax.value_and_grad(loss)(state[0], x[given[0]], y[given[0]], given[1])
            updates, moments = optimizer.update(gradients, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), value

        return jax.lax.scan(step, state, (order, jax.random.split(key, len(order))))

    state, seeds = [(parameters, optimizer.init(parameters))], itertools.count()

    def epoch():  # a scan takes no short last batch, so it leaves that one out
        order = torch.randperm(len(x))[: len(x) // workload.batch * workload.batch].view(-1, workload.batch).numpy()
        state[0], losses = scan(state[0], x, y, order, jax.random.key(next(seeds)))
        losses.block_until_ready()

    return epoch
