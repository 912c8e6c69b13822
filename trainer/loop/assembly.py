"""Puts a network, an optimizer and data on their device, as the parts that the engines work on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.data.feed import Feed, RowFeed, StreamFeed
from trainer.data.prepare import Prepared
from trainer.data.sets import Data, Indexed
from trainer.distributed.workers import Workers
from trainer.errors import UsageError
from trainer.loop.parts import Parts
from trainer.loop.rates import Rates
from trainer.loop.state import RunState
from trainer.networks.graph import Graph
from trainer.networks.objective import Objective
from trainer.options import DistributedOptions, RunOptions, device_of
from trainer.registry.tree import Registry
from trainer.registry.views import set_frozen


def assembled(
    network: nn.Module, optimizer: Optimizer, objective: Objective, prepared: Prepared,
    options: RunOptions, sharing: DistributedOptions,
) -> Parts:  # fmt: skip
    own = set(network.parameters())
    if not any(parameter in own for group in optimizer.param_groups for parameter in group["params"]):
        raise UsageError("the optimizer has none of this network's parameters; make it from network.parameters()")
    device = device_of(options.device, network)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for thing in (network, objective.loss, *prepared.sets.values()):
        if isinstance(thing, nn.Module | Data):
            thing.to(device)
    if isinstance(network, Graph) if options.channels_last is None else options.channels_last:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    workers = Workers.joined(sharing.timeout)
    feed = _feed(prepared.sets["train"], options, workers)
    together = workers.count > 1 and sharing.strategy == "ddp"
    return Parts(
        network, objective, Rates(optimizer), feed, RunState(), workers, options.seed, device,
        options.precision, options.compile, together, sharing.find_unused_parameters,
    )  # fmt: skip


def _feed(data: Any, options: RunOptions, workers: Workers) -> Feed:
    common = (data, data.batch_size or options.batch_size, options.accumulate, options.seed, workers)
    if not isinstance(data, Indexed):
        return StreamFeed(*common)
    shuffle = next(choice for choice in (options.shuffle, data.shuffle, True) if choice is not None)
    return RowFeed(*common, shuffle, bool(data.drop_last if options.drop_last is None else options.drop_last))


def freeze(registry: Registry, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        found = [value for value in registry.select(pattern).values() if isinstance(value, nn.Module | nn.Parameter)]
        if not found:
            raise registry.no_match(pattern)
        for each in found:
            for parameter in each.parameters() if isinstance(each, nn.Module) else [each]:
                set_frozen(parameter, True)
