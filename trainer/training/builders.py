"""Builds the parts of a run from its options: the `Step`, the distribution strategy and the batcher."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from trainer.core.devices import resolve_device
from trainer.core.errors import UsageError
from trainer.core.modules import own_parameters, set_statistics_frozen
from trainer.core.randomness import track_device_generator
from trainer.data.batching.batchers import Batcher, RowBatcher
from trainer.data.batching.datasets import Data, IndexedData
from trainer.data.batching.stream_batcher import StreamBatcher
from trainer.distributed.fsdp import FullySharded
from trainer.distributed.strategies import DataParallel, Strategy
from trainer.distributed.workers import Workers
from trainer.engines.step import PrecisionPolicy, Step, Update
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
    """Moves the network, the losses and the data to the run's device and precision, and returns the step."""
    parameters = set(network.parameters())
    if all(parameters.isdisjoint(optimizer.parameters()) for update in updates for optimizer in update.optimizers):
        raise UsageError("the optimizer has none of this network's parameters; make it from network.parameters()")
    if options.compile and strategy.is_sharded:
        raise UsageError('compile does not go with strategy = "fsdp"; turn it off, or use ddp')
    device = resolve_device(options.device, network)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    track_device_generator(device)
    loss_modules = [module for update in updates for module in update.objective.modules()]
    optimizers = [each.optimizer for update in updates for each in update.optimizers]
    strategy.place(network, device)
    for module in loss_modules:
        module.to(device)
    for data in sets:
        data.to(device)
    precision: str = options.precision
    half_type = widen_half_weights([network, *loss_modules], optimizers, sets)
    if half_type and precision == "float32":
        train_set = next(iter(sets))
        if needs_autocast(network, updates, train_set, PrecisionPolicy(half_type, device)):
            precision = half_type
    channels_last = isinstance(network, Graph) if options.channels_last is None else options.channels_last
    if channels_last:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for optimizer in optimizers:
        move_state(optimizer)
    return Step(network, tuple(updates), PrecisionPolicy(precision, device), strategy, options.compile)


def strategy_for(options: DistributedOptions, workers: Workers, update_count: int) -> Strategy:
    """Returns how the workers share gradients. With one worker, or with "merge", they share none."""
    if workers.count > 1 and options.strategy == "fsdp":
        return FullySharded(workers, None if options.shard is None else as_patterns(options.shard))
    if workers.count > 1 and options.strategy == "ddp":
        # Each of several losses may reach only some of the parameters.
        return DataParallel(workers, options.find_unused_parameters or update_count > 1)
    return Strategy()


def batcher_for(data: Any, options: RunOptions, workers: Workers) -> Batcher:
    """Returns the batcher for the training set. The run's `shuffle` and `drop_last` win over a loader's own."""
    is_order_given = options.shuffle is not None or options.drop_last is not None
    if is_order_given and not isinstance(data, IndexedData):
        if data.as_map_style is not None:
            data = data.as_map_style
        elif options.shuffle or (options.drop_last and not data.drop_last):
            name = "shuffle" if options.shuffle else "drop_last"
            raise UsageError(
                f"{name} = true cannot apply to a stream, or to a loader with its own sampler, whose batches are used "
                f"as they come; leave {name} out, and have the stream or its DataLoader do that"
            )
    batch_size = data.batch_size or options.batch_size
    if not isinstance(data, IndexedData):
        return StreamBatcher(data, batch_size, options.accumulate, options.seed, workers)
    shuffle = next(choice for choice in (options.shuffle, data.shuffle, True) if choice is not None)
    drop_last = bool(data.drop_last if options.drop_last is None else options.drop_last)
    return RowBatcher(data, batch_size, options.accumulate, options.seed, workers, shuffle, drop_last)


def freeze(registry: Registry, patterns: Sequence[str]) -> None:
    """Freezes the matching parameters and layers. A layer whose parameters all match keeps its statistics too."""
    if not patterns:
        return
    frozen = set(parameters_matching(registry, patterns))
    for parameter in frozen:
        set_frozen(parameter, True)
    for match in registry.select(patterns).values():
        if isinstance(match, nn.Module):
            freeze_layer(match, True)
    for layer in registry["network.self"].modules():
        own = set(own_parameters(layer))
        if own and own <= frozen:
            set_statistics_frozen(layer, True)
