"""The training loops that are compared.

Each takes a workload, and returns a function that takes a turn. That trains an epoch, and returns its seconds.
"""

import itertools
import logging
import time
import warnings

import torch
from torch import nn
from workloads import Workload

import trainer.ops


def _timed(epoch):
    def turn():
        began = time.perf_counter()
        epoch()
        return time.perf_counter() - began

    return turn


def ours(workload, engine="auto", hook=None):
    """Each `fit` has a cost of its own, which short epochs would magnify. So later turns time the second of two."""
    run = workload.run(engine)
    marks = []
    run.add_hook(lambda _: marks.append(time.perf_counter()), "clock", every="1 epoch")
    if hook:
        run.add_hook(hook, every="1 step")

    def turn():
        done = run.registry["run.epoch"]
        marks.append(time.perf_counter())
        run.fit(epochs=done + 2 if done else 1)
        return marks[-1] - marks[-2]

    return turn


def ours_with_hook(workload):
    worst = [0.0]

    def watch(registry):
        worst[0] = max(worst[0], registry["train.loss"])

    return ours(workload, hook=watch)


def ours_on_torch(workload):
    return ours(workload, "torch")


class Batches:
    """An epoch of shuffled batches. They are gathered by indexing, which is far faster than a DataLoader."""

    def __init__(self, workload):
        self.workload = workload

    def __len__(self):
        return self.workload.steps

    def __iter__(self):
        return self.workload.batches()


def _channels_last(workload):
    return workload.network().to(memory_format=torch.channels_last)


def _make_step(workload, network, loss_of):
    optimizer = workload.optimizer_for(network)

    def step(batch):
        optimizer.zero_grad()
        loss_of(network, batch).backward()
        optimizer.step()

    return step


def _loop(workload, network, loss_of):
    step = _make_step(workload, network, loss_of)

    def epoch():
        for batch in workload.batches():
            step(batch)

    return _timed(epoch)


def torch_loop(workload):
    return _loop(workload, _channels_last(workload), workload.loss_of)


def channels_first_loop(workload):
    """Returns None unless the network has convolutions, for which either memory format may be the faster one."""
    network = workload.network().to(memory_format=torch.contiguous_format)
    has_pictures = any(isinstance(module, nn.Conv2d) for module in network.modules())
    return _loop(workload, network, workload.loss_of) if has_pictures else None


def accelerated_loop(workload):
    return _loop(workload, trainer.ops.accelerate(workload.network()), workload.loss_of)


def compiled_loop(workload):
    """Compiles the loss together with the network that it calls."""
    torch.compiler.reset()
    return _loop(workload, _channels_last(workload), torch.compile(workload.loss_of))


def ignite(workload):
    from ignite.engine import Engine

    step = _make_step(workload, _channels_last(workload), workload.loss_of)
    batches = Batches(workload)
    return _timed(lambda: Engine(lambda _, batch: step(batch)).run(batches))


def lightning(workload):
    import lightning as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = _channels_last(workload)
            self.torch_optimizer = workload.optimizer_for(self.network)

        def on_train_epoch_start(self):
            self.began = time.perf_counter()

        def on_train_epoch_end(self):
            self.seconds = time.perf_counter() - self.began

        def training_step(self, batch):
            return workload.loss_of(self.network, batch)

        def configure_optimizers(self):
            return self.torch_optimizer

    module = Module()
    batches = Batches(workload)

    def turn():
        pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(module, batches)
        return module.seconds

    return turn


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

    return _timed(epoch)
