"""Puts a network, its losses and its data on their device, and describes the step that trains it."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from trainer.core.devices import device_of
from trainer.core.errors import UsageError
from trainer.core.modules import hold_statistics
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
from trainer.registry.views import freeze_layer, set_frozen
from trainer.training.half_weights import needs_autocast, widen_half_weights
from trainer.training.options import DistributedOptions, RunOptions


def assemble_step(
    network: nn.Module, updates: Sequence[Update], sets: Collection[Data], options: RunOptions, strategy: Strategy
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
    modules = [network, *(module for update in updates for module in update.objective.modules())]
    optimizers = [each.optimizer for update in updates for each in update.optimizers]
    strategy.place(network, device)
    for module in modules[1:]:
        module.to(device)
    for data in sets:
        data.to(device)
    precision: str = options.precision
    if (half := widen_half_weights(modules, optimizers, sets)) and precision == "float32":
        precision = half if needs_autocast(network, updates, next(iter(sets)), Precision(half, device)) else precision
    for optimizer in optimizers:
        move_state(optimizer)
    if isinstance(network, Graph) if options.channels_last is None else options.channels_last:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Step(network, tuple(updates), Precision(precision, device), strategy, options.compile)


def strategy_for(options: DistributedOptions, workers: Workers, passes: int) -> Strategy:
    if workers.count > 1 and options.strategy == "fsdp":
        return FullySharded(workers, None if options.shard is None else as_patterns(options.shard))
    shares_gradients = workers.count > 1 and options.strategy == "ddp"
    has_unused = options.find_unused_parameters or passes > 1  # each of several losses may reach only a part
    return DataParallel(workers, has_unused) if shares_gradients else Strategy()


def batcher_for(data: Any, options: RunOptions, workers: Workers) -> Batcher:
    if (options.shuffle, options.drop_last) != (None, None) and not isinstance(data, Indexed):
        if data.unordered is not None:
            data = data.unordered
        elif options.shuffle or (options.drop_last and not data.drop_last):
            name = "shuffle" if options.shuffle else "drop_last"
            raise UsageError(
                f"{name} = true cannot apply to a stream, or to a loader with its own sampler, whose batches are used "
                f"as they come; leave {name} out, and have the stream or its DataLoader do that"
            )
    common = (data, data.batch_size or options.batch_size, options.accumulate, options.seed, workers)
    if not isinstance(data, Indexed):
        return StreamBatcher(*common)
    shuffle = next(choice for choice in (options.shuffle, data.shuffle, True) if choice is not None)
    return RowBatcher(*common, shuffle, bool(data.drop_last if options.drop_last is None else options.drop_last))


def freeze(registry: Registry, patterns: Sequence[str]) -> None:
    parameters = set(parameters_matching(registry, patterns))
    for parameter in parameters:
        set_frozen(parameter, True)
    for layer in (each for each in registry.select(patterns).values() if isinstance(each, nn.Module)):
        freeze_layer(layer, True)
    for layer in registry["network.self"].modules() if patterns else ():
        own = set(layer.parameters(recurse=False))
        if own and own <= parameters:
            hold_statistics(layer, True)
