"""Recomputes batch norm's running statistics, which no merge of weights gets right."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainer.core.containers import find_nested
from trainer.core.randomness import fork_rng
from trainer.networks.activations import eval_mode
from trainer.networks.forward_calls import call_network


def recompute_statistics(network: nn.Module, inputs: Iterable[Any], keep: Collection[str] = ()) -> None:
    """Replaces each batch norm's running statistics with their means over the batches in `inputs`.

    Each batch is weighted by its number of samples, and dropout is off. The layers that `keep` names stay as they are.
    """
    layers = (layer for name, layer in network.named_modules() if name not in keep)
    norms = [layer for layer in layers if isinstance(layer, _BatchNorm) and layer.track_running_stats]
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    seen = 0
    synced = [norm for norm in norms if isinstance(norm, nn.SyncBatchNorm)]
    with torch.no_grad(), fork_rng(0), eval_mode(network):
        try:
            for layer in synced:  # The other workers may not be making this call, so nothing can be synchronised.
                vars(layer)["forward"] = functools.partial(_BatchNorm.forward, layer)
            for batch in inputs:
                rows = next((len(each) for each in find_nested(batch, Tensor) if each.ndim), 1)
                if rows == 1 and isinstance(batch, Tensor) and seen:  # A single row has no variance.
                    continue
                seen += rows
                for norm in norms:
                    norm.training = True
                    norm.momentum = rows / seen
                call_network(network, batch)
        finally:
            for layer in synced:
                vars(layer).pop("forward", None)
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
