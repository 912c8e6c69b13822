"""Puts a network, its losses and its data on their device, and describes the step that trains it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.randomness import use_generator_of
from trainer.data.batching import Batcher, RowBatcher
from trainer.data.sets import Data, Indexed
from trainer.data.stream_batching import StreamBatcher
from trainer.distributed.sharding import FullySharded
from trainer.distributed.strategies import DataParallel, Strategy
from trainer.distributed.workers import Workers
from trainer.engines.step import Precision, Step, Update
from trainer.networks.graph import Graph
from trainer.optim.groups import parameters_matching
from trainer.optim.state import move_state
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import Registry
from trainer.registry.views import set_frozen
from trainer.training.options import DistributedOptions, RunOptions, device_of


def assemble_step(
    network: nn.Module, updates: Sequence[Update], sets: Iterable[Data], options: RunOptions, strategy: Strategy
) -> Step:
    own = set(network.parameters())
    if all(own.isdisjoint(optimizer.parameters()) for update in updates for optimizer in update.optimizers):
        raise UsageError("the optimizer has none of this network's parameters; make it from network.parameters()")
    if options.compile and strategy.is_sharded:
        raise UsageError('compile does not go with strategy = "fsdp"; turn it off, or use ddp')
    device = device_of(options.device, network)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    use_generator_of(device)
    for thing in (network, *(module for update in updates for module in update.objective.modules()), *sets):
        if isinstance(thing, nn.Module | Data):
            thing.to(device)
    for optimizer in (each.optimizer for update in updates for each in update.optimizers):
        move_state(optimizer)
    if options.precision == "float16" and any(p.requires_grad and p.dtype is torch.float16 for p in own):
        raise UsageError('precision = "float16" needs the weights that learn in float32; call network.float()')
    if isinstance(network, Graph) if options.channels_last is None else options.channels_last:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Step(network, tuple(updates), Precision(options.precision, device), strategy, options.compile)


def strategy_for(options: DistributedOptions, workers: Workers, passes: int) -> Strategy:
    if workers.count > 1 and options.strategy == "fsdp":
        return FullySharded(workers, None if options.shard is None else as_patterns(options.shard))
    shares_gradients = workers.count > 1 and options.strategy == "ddp"
    has_unused = options.find_unused_parameters or passes > 1  # each of several losses may reach only a part
    return DataParallel(workers, has_unused) if shares_gradients else Strategy()


def batcher_for(data: Any, options: RunOptions, workers: Workers) -> Batcher:
    if (options.shuffle, options.drop_last) != (None, None) and not isinstance(data, Indexed):
        if data.unordered is None:
            logger.warning("shuffle and drop_last do not apply to a stream, or to a loader with its own sampler")
        else:
            data = data.unordered
    common = (data, data.batch_size or options.batch_size, options.accumulate, options.seed, workers)
    if not isinstance(data, Indexed):
        return StreamBatcher(*common)
    shuffle = next(choice for choice in (options.shuffle, data.shuffle, True) if choice is not None)
    return RowBatcher(*common, shuffle, bool(data.drop_last if options.drop_last is None else options.drop_last))


def freeze(registry: Registry, patterns: Sequence[str]) -> None:
    for parameter in parameters_matching(registry, patterns):
        set_frozen(parameter, True)
