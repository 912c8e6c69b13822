"""Finds where a number that is not finite came from."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import find_nested
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher, RowBatcher
from trainer.engines.step import PrecisionPolicy
from trainer.native.finite import count_non_finite, stored
from trainer.networks.objective import Objective


def _has_non_finite(value: Any) -> bool:
    return any(map(count_non_finite, find_nested(value, Tensor)))


def non_finite_rows(values: Any, rows: int) -> Tensor:
    """Returns the positions of the rows that hold NaN or infinity in any tensor of `values`."""
    is_bad = torch.zeros(rows, dtype=torch.bool)
    for tensor in find_nested(values, Tensor):
        if tensor.shape[:1] == (rows,) and tensor.layout is torch.strided and tensor.numel():
            is_bad |= ~tensor.isfinite().reshape(rows, -1).all(1).cpu()
    return is_bad.nonzero().flatten()


def describe_bad_data(batches: list[Batch], batcher: Batcher) -> str | None:
    """Says which of the step's inputs or targets are not finite, or returns None if all are."""
    rows_before = 0
    for batch in batches:
        for what, value in (("inputs", batch.inputs), ("targets", batch.targets)):
            if _has_non_finite(value):
                positions = non_finite_rows(value, batch.rows) + rows_before
                return f"the batch's {what} are not finite{_in_rows(positions, batches, batcher)}; mend the data"
        rows_before += batch.rows
    return None


def _in_rows(positions: Tensor, batches: list[Batch], batcher: Batcher) -> str:
    """Returns a phrase that names the data's rows at these positions of the step, or "" if they are not known."""
    if not (isinstance(batcher, RowBatcher) and len(positions)):
        return ""
    rows = batcher.last_rows()
    if len(rows) != sum(batch.rows for batch in batches):
        return ""
    return f" in {batcher.data.place(rows.cpu()[positions])}"


def _describe_bad_layer(
    network: nn.Module, objective: Objective, precision: PrecisionPolicy, batch: Batch
) -> str | None:
    """Runs the batch again, and names the first layer whose output is not finite."""
    faults: list[str] = []

    def check_output(name: str, module: nn.Module, _: object, output: Any) -> None:
        if _has_non_finite(output):
            bad = [key for key, parameter in module.named_parameters(recurse=False) if _has_non_finite(parameter)]
            detail = f"its {bad[0]} is not finite" if bad else "its output is not finite"
            where = f"layers.{name}" if name else "the network's own forward"
            faults.append(f"the first layer at fault is {where}: {detail}; try a lower lr")

    handles = [module.register_forward_hook(partial(check_output, name)) for name, module in network.named_modules()]
    try:
        with precision.autocast():
            objective(network, batch.inputs, batch.targets)
    finally:
        for handle in handles:
            handle.remove()
    return faults[0] if faults else None


def describe_bad_loss(
    network: nn.Module, objective: Objective, precision: PrecisionPolicy, batches: list[Batch]
) -> str:
    """Says whether a loss that is not finite arose in a layer, and in which, or in the loss function."""
    for batch in batches:
        if fault := _describe_bad_layer(network, objective, precision, batch):
            return fault
    return "every layer's output is finite, so it arose in the loss; try a lower lr"


def describe_bad_gradient(network: nn.Module) -> str:
    """Names the last gradient that is not finite, since its fault spreads to the layers before it."""
    bad = [name for name, p in network.named_parameters() if p.grad is not None and _has_non_finite(p.grad)]
    return f"the gradient of layers.{bad[-1]}" if bad else "a gradient"


class FiniteWeights:
    """The check behind `run.find_non_finite`. It allows the infinities that a network began with, as in a mask."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._allowed = {name: count for name, t in self._tensors(None).items() if (count := count_non_finite(t))}

    def _tensors(self, weights: Any) -> dict[str, Tensor]:
        state = self._network.state_dict() if weights is None else weights
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def __call__(self, weights: Any = None) -> str | None:
        """Says which of the network's tensors, or of other `weights` for it, is no longer finite."""
        for name, tensor in self._tensors(weights).items():
            if count_non_finite(tensor) > self._allowed.get(name, 0) and "_extra_state" not in name:
                return f"layers.{name} holds {'NaN' if stored(tensor).isnan().any() else 'an infinity'}"
        return None
