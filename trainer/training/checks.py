"""What is tried before step 1, apart from the hooks' own declarations."""

from collections.abc import Mapping
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn

from trainer.core.errors import TrainerError, UsageError, at
from trainer.core.randomness import fork_rng
from trainer.data.batches import Batch
from trainer.data.batching import Batcher, RowBatcher
from trainer.data.sets import Arrays, Data, Mapped
from trainer.engines.evaluation import lacks_a_column
from trainer.engines.step import Precision
from trainer.native.ops import check_labels
from trainer.networks.activations import evaluating
from trainer.networks.losses import conformed_targets, is_known
from trainer.networks.objective import BatchLoss, Objective, call


def dry_run(
    network: nn.Module, objective: Objective, precision: Precision, sets: Mapping[str, Data], batch_size: int
) -> None:
    """Tries the network and the loss on a few rows of each set of arrays, and checks all labels."""
    for name, data in sets.items():
        if not isinstance(data, Arrays | Mapped) or isinstance(objective.loss, BatchLoss):
            continue
        with at(f"data.{name}"), fork_rng(), torch.no_grad(), evaluating(network), precision.autocast():
            batch = next(data.batches(min(2, batch_size)))
            try:
                outputs = call(network, batch.inputs)
                _check_targets(objective, data, batch, outputs, is_train=name == "train")
                if name == "train" and lacks_a_column(outputs, batch.targets) and not is_known(objective.loss):
                    logger.warning(
                        "outputs have one column and targets none, so `outputs - targets` in your loss would "
                        "pair every row with every other; squeeze the outputs there if you have not"
                    )
                objective.of_outputs(outputs, batch.targets)
            except (RuntimeError, IndexError, ValueError) as error:
                if isinstance(error, TrainerError):
                    raise
                shape = getattr(batch.inputs, "shape", None)
                given = f", of {batch.inputs.dtype} {tuple(shape)}" if shape else ""
                notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
                raise UsageError(f"the network or the loss fails on its first rows{given}: {error}{notes}") from error


def _check_targets(objective: Objective, data: Data, batch: Batch, outputs: Any, is_train: bool) -> None:
    loss = objective.loss
    if not (objective.takes_labels and isinstance(outputs, Tensor) and isinstance(batch.targets, Tensor)):
        return
    targets = data.targets if isinstance(data, Arrays) else batch.targets
    labels = conformed_targets(loss, torch.empty(len(targets), *outputs.shape[1:], device="meta"), targets)
    classes = outputs.shape[objective.class_axis]
    if data.labels and classes != len(data.labels) and not (classes > len(data.labels) and data.labels[0] == 0):
        raise UsageError(
            f"it has {len(data.labels)} labels but the network {classes} outputs; "
            f"make the last layer's size {len(data.labels)}"
        )
    if loss.weight is not None and len(loss.weight) != classes:
        raise UsageError(f"the loss has {len(loss.weight)} class weights for {classes} classes")
    check_labels(labels, classes, loss.ignore_index)
    if is_train and isinstance(data, Arrays) and loss.weight is None:
        objective.counts_rows = labels.ndim == 1 and not bool((labels == loss.ignore_index).any())


def check_last_batch(network: nn.Module, batcher: Batcher) -> None:
    if not isinstance(batcher, RowBatcher) or batcher.smallest_batch > 1 or len(batcher.data.shape or (0, 0)) > 1:
        return
    if any(isinstance(module, nn.BatchNorm1d) and module.training for module in network.modules()):
        raise UsageError(
            f"{batcher.data.size} samples in batches of {batcher.batch_size} leave a batch of one, "
            "which batch norm cannot train on; set drop_last = true, or change batch_size"
        )
