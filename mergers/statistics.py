"""Batch norm's running statistics, which no merge of weights gets right."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import inside
from trainer.core.randomness import fork_rng
from trainer.networks.activations import evaluating
from trainer.networks.calling import call


def recompute_statistics(network: nn.Module, inputs: Iterable[Any]) -> None:
    """Replaces them with the means over batches of `inputs`, by sample, with dropout off."""
    norms = [m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.track_running_stats]
    if not norms:
        return
    momenta, seen = [norm.momentum for norm in norms], 0
    synced = [norm for norm in norms if isinstance(norm, nn.SyncBatchNorm)]
    with torch.no_grad(), fork_rng(0), evaluating(network):
        try:
            for each in synced:  # the other workers may not be here to meet
                vars(each)["forward"] = functools.partial(nn.modules.batchnorm._BatchNorm.forward, each)
            for batch in inputs:
                rows = next((len(each) for each in inside(batch, Tensor) if each.ndim), 1)
                if rows == 1 and isinstance(batch, Tensor) and seen:  # it has no variance
                    continue
                seen += rows
                for norm in norms:
                    norm.training, norm.momentum = True, rows / seen
                call(network, batch)
        finally:
            for each in synced:
                vars(each).pop("forward", None)
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
