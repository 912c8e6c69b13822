"""The training loops that are compared. Each takes a workload, and returns a function that trains one more epoch."""

import itertools
import logging
import warnings

import torch
from torch import nn
from workloads import Workload, call_network, cross_entropy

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
    """Shuffled batches that are gathered by indexing, which is far faster than a DataLoader."""

    def __init__(self, workload):
        self.x, self.y = workload.data()
        self.workload = workload

    def __len__(self):
        return self.workload.steps

    def __iter__(self):
        for rows in torch.randperm(len(self.y)).split(self.workload.batch):
            if isinstance(self.x, tuple):
                x = tuple(each.index_select(0, rows) for each in self.x)
            else:
                x = self.x.index_select(0, rows)
                if x.ndim == 4:
                    x = x.contiguous(memory_format=torch.channels_last)
            yield x, self.y.index_select(0, rows)


def _loss_function(workload):
    if callable(workload.loss):
        return workload.loss
    return nn.functional.cross_entropy if workload.data()[1].ndim == 1 else cross_entropy


def _make_step(workload, wrap=lambda network: network):
    network = wrap(workload.network())
    loss = _loss_function(workload)
    optimizer = workload.optimizer_for(network)

    def step(x, y):
        optimizer.zero_grad()
        loss(call_network(network, x), y).backward()
        optimizer.step()

    return step


def torch_loop(workload, wrap=lambda network: network):
    step = _make_step(workload, wrap)
    batches = Batches(workload)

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

    step = _make_step(workload)
    batches = Batches(workload)
    return lambda: Engine(lambda _, batch: step(*batch)).run(batches)


def lightning(workload):
    import lightning as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    loss = _loss_function(workload)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = workload.network()
            self.torch_optimizer = workload.optimizer_for(self.network)

        def training_step(self, batch):
            return loss(call_network(self.network, batch[0]), batch[1])

        def configure_optimizers(self):
            return self.torch_optimizer

    module = Module()
    batches = Batches(workload)
    return lambda: pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(module, batches)


def jax_scan(workload):
    """Trains an epoch as one `jax.lax.scan`. Returns None unless the workload is a chain of dense layers."""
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
        def step(state, batch):
            weights, moments = state
            rows, dropout_key = batch
            value, gradients = jax.value_and_grad(loss)(weights, x[rows], y[rows], dropout_key)
            updates, moments = optimizer.update(gradients, moments, weights)
            return (optax.apply_updates(weights, updates), moments), value

        return jax.lax.scan(step, state, (order, jax.random.split(key, len(order))))

    state = (parameters, optimizer.init(parameters))
    seeds = itertools.count()

    def epoch():
        nonlocal state
        # A scan cannot take a short last batch, so that one is left out.
        order = torch.randperm(len(x))[: len(x) // workload.batch * workload.batch].view(-1, workload.batch).numpy()
        state, losses = scan(state, x, y, order, jax.random.key(next(seeds)))
        losses.block_until_ready()

    return epoch
